"""XLA's kernels for GPUs, run on this machine's devices for its values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot._kernels import Entries, IndexedSlices, add_rows_in_order, gpu, reference, scans
from jaxonehot._kernels.indexed_slices import Unmerged, joinable
from tests.helpers import assert_close, spec
from tests.kernels.cases import CASES, random_contribution, runs_with_nan, small_numbers
from tests.kernels.test_backends import assert_is_merged
from tests.kernels.test_update import make_update, momentum_program, outcome, sgd_program


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_JOINED", 200)
    monkeypatch.setattr(gpu, "_MOST_AT_ONCE", 100)
    monkeypatch.setattr(gpu, "_NUM_CHUNKS", 3)
    # A function of its own, so that no other test's trace of it is used.
    return gpu.BACKEND._replace(update_rows=lambda updates: gpu.update_rows(updates))


@pytest.mark.parametrize("in_chunks", [False, True])
def test_tables_that_share_a_sort_are_updated_as_if_alone(in_chunks, request, rng):
    backend = request.getfixturevalue("small_chunks") if in_chunks else gpu.BACKEND
    updates = [
        make_update(rng, momentum_program, 9, 2, 10),
        make_update(rng, sgd_program, 9, 2, 4),
        make_update(rng, momentum_program, 70, 2, 40),
        make_update(rng, momentum_program, 1000, 2, 40, is_merged=True),
        make_update(rng, momentum_program, 30, 3, 4),
    ]
    expected = outcome(reference.BACKEND, updates)
    assert_close(outcome(backend, updates), expected, 1e-5, 1e-5)


def test_merging_together_keeps_each_table_apart(backend, rng):
    case = CASES["few ids"]
    cases = [
        case._replace(num_bags=40),
        case._replace(height=3, num_bags=30),
        case._replace(height=10**6, num_bags=30, is_ragged=True),
        case._replace(height=2**31 - 1, num_bags=30),
        case._replace(height=2**31 - 1),
        case._replace(row_shape=()),
    ]
    gradients = []
    for number, each in enumerate(cases):
        part = random_contribution(rng, each, weighted=number == 1)
        part.ids.flat[:4] = 0, each.height - 1, each.height, 0
        size = min(part.ids.size, each.height)
        gradients.append(Unmerged((part,), each.height, size, packed=number == 0))
    assert len(set(joinable(gradients))) == 4
    for each, merged in zip(gradients, jax.jit(backend.merge_together)(gradients), strict=True):
        assert len(merged.ids) == each.size
        assert_is_merged(merged, each.parts, each.height, each.packed)


def test_runs_of_any_length_are_summed_and_nan_stays_in_its_own(rng):
    count, height = 2500, 2**20
    merge = jax.jit(lambda part: gpu.BACKEND.merge((part,), height, count, True))
    for lengths in [count], [1] * count, [8, 120, 128, 2048], [7, 2, 127, 129, 1, 2049, 9]:
        ids, rows = runs_with_nan(rng, lengths, count, height)
        order = rng.permutation(count)
        part = IndexedSlices.of(ids[order], rows[order])
        assert_is_merged(merge(part), (part,), height, packed=True)


def test_a_long_bag_is_pooled_in_pieces_of_which_the_last_is_short(rng):
    table = small_numbers(rng, 9, 2)
    ids = rng.integers(0, 9, (2, 3, 37)).astype(np.int32)
    weights = small_numbers(rng, *ids.shape)
    pooled = gpu.BACKEND.pool(jnp.asarray(table), Entries(ids, weights), None)
    np.testing.assert_array_equal(pooled, (table[ids] * weights[..., None]).sum(2))


@pytest.mark.parametrize("height", [5, 2**31 - 1])
def test_spare_places_get_different_ids_that_are_no_row(height):
    ids = gpu.all_different(jnp.int32([[height, 4], [height, height]]), height).ravel().tolist()
    assert len(set(ids)) == 4
    assert [row for row in ids if 0 <= row < height] == [4]


def test_every_promise_of_distinct_ids_is_kept(small_chunks, rng, monkeypatch):
    kept = []
    all_different = gpu.all_different

    def checked(ids, height):
        ids = all_different(ids, height)
        jax.debug.callback(lambda ids: kept.append(len(np.unique(ids)) == ids.size), ids)
        return ids

    monkeypatch.setattr(gpu, "all_different", checked)
    updates = [
        make_update(rng, sgd_program, 3, 5, 4),
        make_update(rng, momentum_program, 70, 2, 40),
    ]
    assert updates[0].skips_merge
    outcome(small_chunks, updates)
    jax.effects_barrier()
    assert kept and all(kept)


def test_a_batch_of_symbolic_size_is_exported():
    def compute(table, ids):
        entries = Entries(ids.ravel(), None, jnp.sort(ids.ravel()))
        return gpu.BACKEND.pool(table, Entries(ids), None), gpu.BACKEND.pool(table, entries, 9)

    count, length = jax.export.symbolic_shape("count, length")
    arguments = spec(9, 2), spec(count, length, dtype=jnp.int32)
    exported = jax.export.export(jax.jit(compute))(*arguments)
    values = jnp.arange(18.0).reshape(9, 2), jnp.int32([[1, 2], [1, 8]])
    assert_close(exported.call(*values), jax.jit(compute)(*values))


def test_adding_in_order_is_transposed(branches):
    build = lambda rows: add_rows_in_order(jnp.zeros(4), jnp.arange(70) % 3, rows)
    (rows,) = jax.jit(jax.linear_transpose(build, jnp.zeros(70)))(jnp.arange(4.0))
    np.testing.assert_array_equal(rows, np.arange(70) % 3)


@pytest.mark.parametrize("has_64_bits", [False, True])
def test_the_kernels_trace_under_strict_promotion(has_64_bits, small_chunks, rng):
    """Every platform traces them, so they must not trouble a strict program on a CPU either."""
    updates = [make_update(rng, sgd_program, 9, 2, count) for count in (4, 4)]
    updates.append(make_update(rng, momentum_program, 70, 2, 40))
    with (
        jax.enable_x64(has_64_bits),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        jax.eval_shape(small_chunks.update_rows, updates)


@pytest.mark.parametrize("length, reverse", [(1, False), (4, True), (5, False), (39, True)])
@pytest.mark.parametrize("scan", [scans.by_pairs, functools.partial(scans.by_blocks, 4)])
def test_scans_compose_affine_maps_in_order(scan, length, reverse, rng):
    slopes = rng.choice(np.float32([-1, 1]), (length, 1))
    offsets = small_numbers(rng, length, 3)
    combine = lambda first, second: (first[0] * second[0], first[1] * second[0] + second[1])
    identity = lambda maps: (jnp.ones_like(maps[0]), jnp.zeros_like(maps[1]))
    _, before = jax.jit(lambda maps: scan(maps, combine, identity, reverse))((slopes, offsets))

    state = np.zeros(3)
    for place in range(length)[:: -1 if reverse else 1]:
        np.testing.assert_array_equal(before[place], state)
        state = state * slopes[place] + offsets[place]
