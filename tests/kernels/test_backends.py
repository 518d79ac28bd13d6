"""Every back end gives what the reference gives, which is what NumPy's dense matrices give."""

import jax
import numpy as np
import pytest

import jaxonehot as joh
from jaxonehot import native
from jaxonehot._kernels import IndexedSlices, barrier, dispatch, merge, merge_in_order
from tests.helpers import gpu_kernels, no_core
from tests.kernels.cases import (
    BACKENDS,
    CASES,
    matrix_of,
    random_contribution,
    small_numbers,
    table_of,
)


def test_every_back_end_in_use_is_tested():
    assert all(backend in BACKENDS.values() for backend in dispatch.BACKENDS.values())


@pytest.mark.parametrize("name", CASES)
def test_pooling_and_adding_equal_the_dense_products(backend, name, rng):
    case = CASES[name]
    table = small_numbers(rng, case.height, *case.row_shape)
    parts = tuple(random_contribution(rng, case, weighted) for weighted in (False, True))
    num_bags = case.num_bags if case.is_ragged else None

    @jax.jit
    def run(table, parts):
        pooled = [backend.pool(table, part.entries, num_bags) for part in parts]
        unpooled = [backend.unpool(part.rows, part.entries, case.height) for part in parts]
        return pooled, unpooled, backend.add_to_table(table, parts)

    pooled, unpooled, added = run(table, parts)
    for part, sums, scattered in zip(parts, pooled, unpooled, strict=True):
        np.testing.assert_array_equal(sums, np.tensordot(matrix_of(part.entries, case), table, 1))
        np.testing.assert_array_equal(scattered, table_of(part, case))
    np.testing.assert_array_equal(added, table + sum(table_of(part, case) for part in parts))


def assert_is_merged(merged, parts, height, packed):
    expected = {}
    for part in parts:
        for place, row in np.ndenumerate(part.ids):
            bag = place[0] if part.segments is None else part.segments[place]
            weight = 1 if part.weights is None else part.weights[place]
            expected[row] = expected.get(row, 0) + part.rows[bag] * weight
    expected.pop(height, None)

    ids, rows = jax.device_get(merged)
    is_row = ids < height
    assert sorted(ids[is_row]) == sorted(expected)
    for row, summed in zip(ids[is_row], rows[is_row], strict=True):
        np.testing.assert_array_equal(summed, expected[row])
    assert (ids[~is_row] == height).all() and not rows[~is_row].any()
    if packed:
        assert is_row[: is_row.sum()].all()


def with_nan_for_no_row(part, height):
    return part._replace(weights=np.where(part.ids < height, part.weights, np.float32(np.nan)))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if all(case[:3])])
def test_merge_equals_a_dictionary_of_sums(backend, name, packed, rng):
    case = CASES[name]
    other = case._replace(num_bags=7, bag_size=1, is_ragged=False)
    parts = (
        with_nan_for_no_row(random_contribution(rng, case, weighted=True), case.height),
        random_contribution(rng, other, weighted=False),
    )
    size = min(sum(part.ids.size for part in parts), case.height)
    merged = jax.jit(lambda parts: backend.merge(parts, case.height, size, packed))(parts)
    assert_is_merged(merged, parts, case.height, packed)


@pytest.mark.parametrize("packed", [False, True])
def test_merge_in_a_table_far_taller_than_the_batch(backend, packed, rng):
    height = 2**30
    candidates = np.append(rng.integers(0, height, 400) // 8 * 8, [0, height - 1, height, height])
    ids = rng.choice(candidates, (300, 4)).astype(np.int32)
    parts = (IndexedSlices(ids, small_numbers(rng, 300, 1)),)
    merged = jax.jit(lambda parts: backend.merge(parts, height, ids.size, packed))(parts)
    assert_is_merged(merged, parts, height, packed)


@pytest.mark.parametrize("name", ["few ids", "ragged", "no bags", "no rows"])
def test_merge_in_chunks_and_in_order(name, rng, branches):
    case = CASES[name]
    parts = (random_contribution(rng, case, weighted=True),)
    in_chunks = merge(parts, case.height, 16)
    assert len(in_chunks.ids) % 16 == 0
    assert_is_merged(in_chunks, parts, case.height, packed=True)
    in_order = jax.jit(lambda parts: merge_in_order(parts, case.height))(parts)
    assert in_order.ids.tolist() == sorted(in_order.ids.tolist())
    assert_is_merged(in_order, parts, case.height, packed=True)


def test_rows_are_read_written_and_added_and_no_id_is_left_out(backend):
    table = np.float32([[1, 2], [3, 4], [5, 6]])
    rows = np.float32([[10, 20], [np.nan, np.nan], [30, 40]])

    @jax.jit
    def run(table):
        read = backend.read_rows(table, np.int32([2, 3, 2]))
        written = backend.write_rows(table, np.int32([2, 3, 0]), rows)
        added = backend.add_rows(table, np.int32([2, 3, 2]), rows)
        return backend.barrier([read, written, added])

    read, written, added = run(table)
    assert read.tolist() == [[5, 6], [0, 0], [5, 6]]
    assert written.tolist() == [[30, 40], [3, 4], [10, 20]]
    assert added.tolist() == [[1, 2], [3, 4], [45, 66]]


@pytest.mark.parametrize("name", ["few ids", "ragged"])
def test_a_stack_of_contributions_is_summed(name, rng):
    case = CASES[name]
    parts = [random_contribution(rng, case, weighted=True) for _ in range(3)]
    total = jax.device_get(jax.tree.map(lambda *xs: np.stack(xs), *parts).summed())
    expected = sum(table_of(part, case) for part in parts)
    np.testing.assert_array_equal(
        table_of(total, case._replace(num_bags=len(total.rows))), expected
    )


@pytest.mark.cpu_only
def test_the_tests_own_switches_reach_a_function_that_is_already_compiled():
    gradient = joh.RowSparse(np.arange(600) % 7, np.ones((600, 4)), (1000, 4))
    merged = jax.jit(lambda gradient: gradient.coalesce().rows)
    text = lambda: merged.lower(gradient).as_text()
    default = text()
    with gpu_kernels():
        on_a_gpu = text()
    with no_core():
        by_xla = text()
    assert on_a_gpu not in (default, by_xla) and text() == default
    assert ("jaxonehot_" in default, "jaxonehot_" in by_xla) == (native.is_active(), False)


@pytest.mark.devices(2)
def test_a_barrier_keeps_an_explicit_sharding():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    array = jax.ShapeDtypeStruct((4,), "float32", sharding=sharding)
    assert jax.eval_shape(barrier, array).sharding.spec == jax.P("x")
