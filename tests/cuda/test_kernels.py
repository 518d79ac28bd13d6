"""What a GPU's step through XLA alone promises, read from its HLO and from its machine code."""

import re
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from jaxonehot._kernels import platforms
from tests.helpers import no_core, spec

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU this version of JAX")

ADAM = optax.adam(1e-3)
SGD = optax.sgd(0.1)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAM)
DONATED = {"donate_argnums": (0, 1)}


@pytest.fixture(autouse=True)
def through_xla():
    with no_core():
        yield


def atomics_in(ptx):
    return set(re.findall(r"\b(?:atom|red)\.[\w.]+", ptx))


def step_of(tx, loss, params, batch, way, grad=joh.grad):
    def step(params, state, batch):
        grads = grad(loss)(params, batch)
        if way == "step":
            return tx.step(grads, state, params)
        updates, state = tx.update(grads, state, params)
        apply = eqx.apply_updates if way == "equinox" else optax.apply_updates
        return apply(params, updates), state

    return step, params, jax.eval_shape(tx.init, params), batch


class Model(eqx.Module):
    table: jax.Array


def step_on_bags(rule, way, table, num_bags):
    def loss(params, ids):
        table = params.table if way == "equinox" else params
        return ((joh.MultiHot(ids, len(table)) @ table).astype(float) ** 2).sum()

    params = Model(table) if way == "equinox" else table
    return step_of(joh.lazy(rule), loss, params, spec(num_bags, 32, dtype=jnp.int32), way)


def step_on_tables(tx, grad, way, count):
    def loss(tables, ids):
        return (sum(table[some] for table, some in zip(tables, ids, strict=True)) ** 2).sum()

    tables = [spec(int(height), 64) for height in np.geomspace(10, 10**6, count)]
    return step_of(tx, loss, tables, [spec(1024, dtype=jnp.int32)] * count, way, grad)


@pytest.mark.parametrize(
    "rule, way, dtype, num_bags",
    [
        (ADAM, "step", jnp.bfloat16, 16),
        (ADAM, "update", jnp.bfloat16, 16),
        (ADAM, "equinox", jnp.bfloat16, 16),
        (CLIPPED, "step", jnp.float32, 16),
        (ADAM, "update", jnp.float32, 16),
        (ADAM, "equinox", jnp.float32, 16),
        # With so few ids a CPU would not merge them.
        (SGD, "step", jnp.float32, 1),
        (SGD, "update", jnp.float32, 1),
        (SGD, "equinox", jnp.float32, 1),
    ],
)
def test_a_step_writes_distinct_rows_by_plain_stores(h100, rule, way, dtype, num_bags):
    table = spec(10**6, 64, dtype=dtype)
    compiled, ptx = h100.compile_with_ptx(*step_on_bags(rule, way, table, num_bags), **DONATED)
    assert compiled.scatters
    assert all("unique_indices=true" in scatter for scatter in compiled.scatters)
    assert not atomics_in(ptx)
    assert compiled.temp_bytes < table.size


@pytest.mark.parametrize("way", ["step", "update"])
def test_deterministic_mode_keys_no_element_of_a_table_above_32_bits(h100, way):
    """To key the elements, XLA would sort them. The one sort left is that of the ids."""
    step = step_on_bags(optax.adagrad(0.1), way, spec(2**26 + 1, 64), 16)
    options = {"xla_gpu_deterministic_ops": True}
    compiled = h100.compile(*step, compiler_options=options, **DONATED)
    assert (compiled.sorts, compiled.loops) == (1, 0)


def test_a_row_sparse_is_merged_added_and_built_without_atomics(h100):
    def compute(table, ids, rows):
        gradient = joh.RowSparse(ids, rows, table.shape)
        return table + gradient, gradient.todense(), gradient.coalesce()

    arguments = spec(10**4, 64), spec(100, dtype=jnp.int32), spec(100, 64)
    assert not atomics_in(h100.compile_with_ptx(compute, *arguments)[1])


def test_bags_are_pooled_without_atomics_or_a_row_for_each_id(h100):
    def pool(table, ids, offsets):
        ragged = joh.MultiHot.from_offsets(ids.ravel(), offsets, len(table))
        return joh.MultiHot(ids, len(table)) @ table, ragged @ table

    ids = spec(64, 40, dtype=jnp.int32)
    compiled, ptx = h100.compile_with_ptx(pool, spec(10**6, 128), ids, spec(64, dtype=jnp.int32))
    assert not any("f32" in atomic or ".cas." in atomic for atomic in atomics_in(ptx))
    assert compiled.temp_bytes < ids.size * 128 * 4 / 2


def test_the_versions_that_warn_are_those_that_add_by_compare_and_swap(h100, monkeypatch):
    def transposed_product(ids, rows):
        return joh.OneHot(ids, 1000).T @ rows

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    platforms._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        h100.compile(*step_on_bags(SGD, "step", spec(1000, 8), 4))
        assert not caught
        for count in 50, 60:
            arguments = spec(count, dtype=jnp.int32), spec(count, 64)
            _, ptx = h100.compile_with_ptx(transposed_product, *arguments)

    assert atomics_in(ptx)
    swaps = any(".cas." in atomic for atomic in atomics_in(ptx))
    assert ["0.11.2 or later" in str(warning.message) for warning in caught] == [True] * swaps


def test_26_tables_share_a_sort_and_take_under_twice_the_dense_kernels(h100):
    dense = h100.compile(*step_on_tables(ADAM, jax.grad, "update", 26), **DONATED)
    for way in "step", "update":
        ours = h100.compile(*step_on_tables(joh.lazy(ADAM), joh.grad, way, 26), **DONATED)
        assert (ours.sorts, ours.loops) == (1, 0)
        assert ours.kernels <= 2 * dense.kernels


def test_tables_share_a_sort_under_clipping_too(h100):
    assert h100.compile(*step_on_tables(joh.lazy(CLIPPED), joh.grad, "step", 3)).sorts == 1


@pytest.mark.parametrize(
    "rule, way", [(SGD, "step"), (ADAM, "step"), (ADAM, "update"), (CLIPPED, "step")]
)
def test_a_large_batch_takes_under_a_row_and_a_half_for_each_id(h100, rule, way):
    compiled = h100.compile(*step_on_bags(rule, way, spec(10**7, 128), 65536), **DONATED)
    assert compiled.temp_bytes <= 1.5 * 65536 * 32 * 128 * 4


def test_large_tables_take_turns_with_their_temporaries(h100):
    """Each table is too large to share a merge, and too small for chunks."""
    tx = joh.lazy(ADAM)
    count = 100_000

    def step(tables, state, ids, rows):
        grads = [joh.RowSparse(*each, tables[0].shape) for each in zip(ids, rows, strict=True)]
        return tx.step(grads, state, tables)

    tables = [spec(10**6, 128)] * 4
    batch = [spec(count, dtype=jnp.int32)] * 4, [spec(count, 128)] * 4
    compiled = h100.compile(step, tables, jax.eval_shape(tx.init, tables), *batch, **DONATED)
    assert (compiled.sorts, compiled.loops) == (1, 0)
    assert compiled.temp_bytes <= 1.5 * 4 * count * 128 * 4
