"""Our layers and the stock ones compile for an H100 at the cost of the batch."""

import jax
import jax.numpy as jnp
import pytest

import jaxonehot as joh
from tests.helpers import MB, spec
from tests.layers.frameworks import FRAMEWORKS
from tests.layers.test_stock_layers import ROW_MAJOR, equinox_linear, loss_of

IDS = spec(2048, dtype=jnp.int32)


@pytest.mark.parametrize("layer", [*ROW_MAJOR, equinox_linear])
def test_a_one_hot_batch_through_a_stock_dense_layer(h100, layer):
    def compile(run):
        return h100.compile(lambda k, ids: run(k, joh.OneHot(ids, 50_000)), kernel, IDS)

    # Equinox stores the classes as columns.
    kernel = spec(64, 50_000) if layer is equinox_linear else spec(50_000, 64)
    backward = compile(joh.value_and_grad(loss_of(layer)))
    assert backward.memory.output_size_in_bytes < 4 * MB  # A dense gradient would take 12.8.

    for compiled in compile(joh.sparsify(layer)), backward:
        assert compiled.temp_bytes < 8 * MB
        assert compiled.loops == 0


@pytest.mark.parametrize("make", FRAMEWORKS)
@pytest.mark.parametrize("name", ["SparseLinear", "EmbeddingBag"])
def test_our_layers_on_ragged_rows(h100, make, name):
    params, apply = make(name, 65_536, 64)

    def loss(params, ids):
        return (apply(params, joh.MultiHot.from_offsets(ids, ids[:256], 65_536)) ** 2).sum()

    compiled = h100.compile(joh.value_and_grad(loss), jax.eval_shape(lambda: params), IDS)
    assert compiled.temp_bytes + compiled.memory.output_size_in_bytes < 4 * MB
    assert compiled.loops == 0
