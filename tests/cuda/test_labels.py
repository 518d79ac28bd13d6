import jax.numpy as jnp
import pytest

import jaxonehot as joh
from tests.helpers import MB, spec


@pytest.mark.parametrize("labels", [50_000, joh.Vocabulary(range(0, 100_000, 2))])
@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float32])
def test_onehot_is_a_gather(h100, labels, dtype):
    lookup = lambda values, table: joh.onehot(values, labels, default=0) @ table
    compiled = h100.compile(lookup, spec(2048, dtype=dtype), spec(50_000, 64))
    assert compiled.temp_bytes < MB
    assert compiled.loops == 0


@pytest.mark.parametrize("labels", [None, range(1, 50_001)])
def test_onecold_stores_no_copy_of_the_scores(h100, labels):
    assert h100.compile(lambda s: joh.onecold(s, labels), spec(2048, 50_000)).temp_bytes < 8 * MB


def test_hashed_features_are_a_gather(h100):
    x = joh.hash_features({"a": range(2048), "b": ["x"] * 2048}, 2**20, ["a", ("a", "b")])
    assert h100.compile(lambda x, table: x @ table, x, spec(2**20, 64)).temp_bytes < 2 * MB


def test_columns_of_lists_are_pooled(h100):
    rows = [list(range(row % 8)) for row in range(512)]
    for x in joh.multihot(rows, 2**20), joh.hash_features(rows, 2**20, bags=True):
        assert h100.compile(lambda x, table: x @ table, x, spec(2**20, 64)).temp_bytes < 2 * MB
    traced = lambda rows, table: joh.multihot(rows, 2**20) @ table
    assert h100.compile(traced, spec(512, 4, dtype=jnp.int32), spec(2**20, 64)).temp_bytes < 2 * MB
