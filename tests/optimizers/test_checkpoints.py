"""Optimizer state is saved with Orbax. `format_1` holds the state that `halfway` gives."""

from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.optimizers.training import make_grads, make_params, stepper

FORMAT_1 = Path(__file__).parent.resolve() / "format_1"
OPTIMIZERS = {
    "lazy": joh.lazy(optax.adam(0.1)),
    "accumulate": joh.accumulate(optax.adam(0.1), 2),
    "rowwise_adagrad": joh.rowwise_adagrad(0.1),
    "ftrl": joh.ftrl(0.1),
}
STEPS = {name: jax.jit(tx.step) for name, tx in OPTIMIZERS.items()}


def fresh(name):
    params, sizes = make_params(), [make_grads([0, 0, 0])] if name == "accumulate" else []
    return {"params": params, "state": OPTIMIZERS[name].init(params, *sizes)}


def train(name, run, batches):
    params, state = run["params"], run["state"]
    for seed, ids in enumerate(batches):
        params, state = STEPS[name](make_grads(ids, seed), state, params)
    return {"params": params, "state": state}


def halfway(name):
    """Three steps, so that a micro-batch is pending."""
    return train(name, fresh(name), [[0, 0, 3], [3, 1, 1], [5, 2, 5]])


def finish(name, run):
    return train(name, run, [[4, 0, 1], [2, 2, 2]])


def round_trip(path, saved, target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, target)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_bit_for_bit(name, tmp_path):
    restored = round_trip(tmp_path / "run", halfway(name), fresh(name))
    assert_close(finish(name, restored), finish(name, halfway(name)), 0, 0)


def test_accumulation_saves_before_its_first_step(tmp_path):
    state = OPTIMIZERS["accumulate"].init(make_params())
    assert_close(round_trip(tmp_path / "run", state, state), state)


def test_dense_and_lazy_runs_share_checkpoints(tmp_path):
    dense, params, grads = optax.adam(0.1), make_params(), make_grads(list(range(6)))
    step = lambda state: stepper(dense)(joh.todense(grads), state, params)[1]
    state = round_trip(tmp_path / "dense", step(dense.init(params)), fresh("lazy")["state"])
    state = STEPS["lazy"](grads, state, params)[1]
    state = round_trip(tmp_path / "lazy", state, dense.init(params))
    assert_close(step(state), step(step(step(dense.init(params)))))


def by_row(run):
    """`run`, with pending gradients as tables, since each platform has its own order of ids."""
    state = run["state"]
    if not hasattr(state, "ids"):
        return run

    def pending(ids, rows, table):
        return joh.RowSparse(ids, rows, table.shape).todense() if ids.ndim else rows

    rows = jax.tree.map(pending, state.ids, state.rows, run["params"])
    ids = jax.tree.map(lambda ids: np.sort(np.atleast_1d(ids)), state.ids)
    return {**run, "state": state._replace(ids=ids, rows=rows)}


def test_format_1_opens():
    target = jax.tree.map(np.asarray, {name: fresh(name) for name in OPTIMIZERS})
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(FORMAT_1, target)
    assert set(restored) == set(OPTIMIZERS)
    for name, run in restored.items():
        assert_close(by_row(run), by_row(halfway(name)), atol=1e-5)
        assert_close(by_row(finish(name, run)), by_row(finish(name, halfway(name))), atol=1e-5)


def test_format_1_has_the_layout_that_is_saved_today(tmp_path):
    def layout(path):
        # Read without a target, a checkpoint shows its own names, shapes and dtypes.
        with ocp.StandardCheckpointer() as checkpointer:
            tree = checkpointer.metadata(path).item_metadata.tree
        return {keys: (x.shape, x.dtype) for keys, x in jax.tree.leaves_with_path(tree)}

    today = {name: jax.tree.map(np.asarray, halfway(name)) for name in OPTIMIZERS}
    round_trip(tmp_path / "today", today, today)
    assert len(layout(FORMAT_1)) == len(jax.tree.leaves(today))
    assert layout(tmp_path / "today") == layout(FORMAT_1)
