"""Each back end's `update_rows` against the reference, and the reference against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot._kernels import (
    IndexedSlices,
    RowProgram,
    Write,
    cpu,
    gpu,
    merge_for_update,
    plan_update,
    reference,
)
from jaxonehot._kernels.cpu import choose_strategy, update_in_chunks
from jaxonehot._kernels.strategies import add_without_merging, update_at_once
from tests.helpers import assert_close, spec

ID = spec(dtype=jnp.int32)


def momentum_program(width):
    """It replaces one table, adds to another, and has a result that depends on the id."""

    def on_one_row(row_id, gradient, old, rate):
        momentum = old / 2 + gradient**2
        return [momentum, -rate * momentum, momentum + (row_id & 7)]

    operands = [ID, spec(width), spec(width), spec()]
    return RowProgram.trace(on_one_row, operands, [0], [Write(0, False), Write(1, True)])


def sgd_program(width):
    on_one_row = lambda row_id, gradient, rate: [jax.lax.mul(gradient, rate)]
    return RowProgram.trace(on_one_row, [ID, spec(width), spec()], [], [Write(0, True)])


def make_gradient(rng, height, width, num_bags):
    """Weighted padded bags and ragged bags, with repeated ids and some that stand for nothing."""
    floats = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    ids = lambda *shape: jnp.asarray(rng.integers(0, height + 1, shape), jnp.int32)
    segments = jnp.asarray(np.sort(rng.integers(0, num_bags, num_bags)), jnp.int32)
    padded = IndexedSlices(ids(num_bags, 3), floats(num_bags, width), floats(num_bags, 3))
    return padded, IndexedSlices(ids(num_bags), floats(num_bags, width), None, segments)


def make_update(rng, make_program, height, width, num_bags, is_merged=False):
    program = make_program(width)
    gradient = make_gradient(rng, height, width, num_bags)
    tables = [jnp.asarray(rng.normal(size=(height, width)), jnp.float32) for _ in program.writes]
    merged = merge_for_update(gradient, height) if is_merged else None
    return plan_update(program, gradient, height, tables, [jnp.float32(0.25)], merged)


def dense(ids, rows, height):
    table = np.zeros((height + 1, rows.shape[-1]), np.float32)
    np.add.at(table, np.asarray(ids), np.asarray(rows))
    return table[:height]


def outcome(backend, updates):
    """The new tables and the dense result of each update. Back ends order their ids differently."""
    outcomes = []
    for update, updated in zip(updates, jax.jit(backend.update_rows)(updates), strict=True):
        outcomes.append(updated.written)
        if updated.result is not None:
            outcomes.append(dense(updated.ids, updated.result, update.height))
    return outcomes


CASES = {
    "few ids, linear": (add_without_merging, sgd_program, 9, 2, 4),
    "many ids, linear": (update_at_once, sgd_program, 500, 2, 40),
    "more ids than rows": (update_at_once, momentum_program, 9, 2, 40),
    "chunks": (update_in_chunks, momentum_program, 3000, 512, 300),
    "chunks, already merged": (update_in_chunks, momentum_program, 3000, 512, 300, True),
}


def test_reference_steps_the_touched_rows_once(rng):
    update = make_update(rng, momentum_program, 20, 2, 4)
    gradient = sum(dense(part.ids, part.row_per_id(), 20) for part in update.gradient)
    all_ids = np.concatenate([np.ravel(part.ids) for part in update.gradient])
    row_ids = np.arange(20, dtype=np.float32)[:, None]
    is_touched = np.isin(row_ids, all_ids)
    assert 0 < is_touched.sum() < 16

    old, weights = map(np.asarray, update.tables)
    momentum = np.where(is_touched, old / 2 + gradient**2, old)
    expected = [
        [momentum, weights - is_touched * momentum / 4],
        is_touched * (momentum + row_ids % 8),
    ]
    assert_close(outcome(reference.BACKEND, [update]), expected)


def test_adding_without_merging_adds_every_copy(rng):
    update = make_update(rng, sgd_program, 9, 2, 4)
    gradient = sum(dense(part.ids, part.row_per_id(), 9) for part in update.gradient)
    assert_close(outcome(reference.BACKEND, [update]), [[update.tables[0] + gradient / 4]])


@pytest.mark.parametrize("backend", [cpu.BACKEND, gpu.BACKEND], ids=["cpu", "gpu"])
def test_back_end_matches_the_reference_on_tables_of_every_strategy(backend, rng):
    updates = [make_update(rng, *arguments) for _, *arguments in CASES.values()]
    assert list(map(choose_strategy, updates)) == [strategy for strategy, *_ in CASES.values()]
    assert_close(outcome(backend, updates), outcome(reference.BACKEND, updates), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "rule, is_linear",
    [
        (lambda g, rate: -(g * rate), True),
        (lambda g, rate: g * g, False),
        (lambda g, rate: g + rate, False),
        (lambda g, rate: rate, False),
        (lambda g, rate: (g * rate).astype(jnp.bfloat16), False),
    ],
)
def test_only_scaling_is_linear(rule, is_linear):
    on_one_row = lambda row_id, gradient, rate: [rule(gradient, rate)]
    assert RowProgram.trace(on_one_row, [ID, spec(), spec()]).is_linear == is_linear
