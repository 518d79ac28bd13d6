"""What `deferred` stored opens as the dense run, and goes on as that. See `stored_runs.py`.

`deferred_format_1/long_run` is older than the other fixtures, and `long_gradient` describes it.
"""

import functools
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxonehot as joh
from tests.helpers import assert_close
from tests.jit import stored_runs
from tests.jit.stored_runs import ADAMW, BATCHES, HEIGHT, MOMENTUM_AND_L2, RUNS, STEPS, table_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:On a CPU this version of JAX"),
    # Orbax says so of each checkpoint that it is to restore with no target.
    pytest.mark.filterwarnings("ignore:Sharding info not provided"),
]

FORMAT_1 = Path(__file__).parent.resolve() / "deferred_format_1"
OPTIMIZERS = Path(__file__).parents[1].resolve() / "optimizers"
KEY = jax.random.key(0)


def unpickled(name):
    return pickle.loads((FORMAT_1 / "runs.pickle").read_bytes())[name]


def restored(path):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path)


def dense_step(tx, loss, **extra):
    def step(carry, batch):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return step


def dense_run(tx, loss, params, batches, **extra):
    step = dense_step(tx, loss, **extra)
    return jax.jit(lambda params: lax.scan(step, (params, tx.init(params)), batches)[0])(params)


def gone_on(tx, loss, run, batches):
    """No scan, since the state of `accumulate` makes room for the first dense gradient."""
    step = jax.jit(dense_step(tx, loss))
    for batch in batches:
        run, _ = step(run, batch)
    return run


@functools.cache
def expected_of(name, steps=STEPS):
    run = RUNS[name]
    tx = optax.MultiSteps(run.rule, run.every) if run.every else run.rule
    params = jax.tree.map(np.float32, run.params())
    return dense_run(tx, run.loss, params, run.batches()[:steps], **run.extra_args or {})


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if not run.every])
def test_a_stored_run_opens_as_the_dense_run(name):
    run, stored = RUNS[name], unpickled(name)
    upgraded = joh.upgrade_deferred(run.rule, *stored, extra_args=run.extra_args)
    assert_close(upgraded, expected_of(name), atol=1e-5)
    was_behind = not np.allclose(stored[0]["table"], upgraded[0]["table"], atol=1e-3)
    assert was_behind == (name != "no idle steps")
    assert_close(stored, unpickled(name), 0, 0)


@pytest.mark.parametrize("name", ["mid-round", "grown in mid-round"])
def test_a_round_of_accumulate_goes_on(name):
    run = RUNS[name]
    tx = joh.accumulate(run.rule, run.every)
    params, state = joh.upgrade_deferred(tx, *unpickled(name))
    assert state.mini_step == 1
    params, state = gone_on(tx, run.loss, (params, state), run.batches()[STEPS:])
    expected, expected_state = expected_of(name, len(BATCHES))
    assert_close(params, expected, atol=1e-5)
    assert_close(state.inner_opt_state, expected_state.inner_opt_state, atol=1e-5)


def by_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", tree)
    return restored(folder / "run")


def by_flax(tree, folder):
    from flax import serialization

    return serialization.msgpack_restore(serialization.to_bytes(tree))


@pytest.mark.parametrize("round_trip", [by_orbax, by_flax])
@pytest.mark.parametrize("name", ["beside LAMB", "injected", "rounded in mid-round"])
def test_a_state_that_was_restored_with_no_target(name, round_trip, tmp_path):
    run, (params, state) = RUNS[name], unpickled(name)
    tx = joh.accumulate(run.rule, run.every) if run.every else run.rule
    stored = round_trip({"params": params, "state": state}, tmp_path)
    assert isinstance(stored["state"], dict)
    assert_close(joh.upgrade_deferred(tx, **stored), joh.upgrade_deferred(tx, params, state), 0, 0)


def test_a_rounded_run_keeps_its_key_only_for_an_optimizer_that_has_one():
    name = "rounded in mid-round"
    run, (params, stored) = RUNS[name], unpickled(name)
    plain = joh.accumulate(run.rule, 2)
    tx = joh.lazy(plain, stochastic_rounding=jax.random.key(1))
    upgraded, state = joh.upgrade_deferred(tx, params, stored)
    assert_close(state[1:], stored[1:], 0, 0)
    assert_close((upgraded, state.inner_state), joh.upgrade_deferred(plain, params, stored), 0, 0)

    upgraded, _ = gone_on(tx, run.loss, (upgraded, state), [BATCHES[STEPS]])
    assert upgraded["table"].dtype == jnp.bfloat16
    assert_close(jax.tree.map(np.float32, upgraded), expected_of(name, STEPS + 1)[0], 0.02, 0.01)


def test_a_run_with_no_key_may_go_on_with_one():
    tx = joh.lazy(ADAMW, stochastic_rounding=KEY)
    params, state = joh.upgrade_deferred(tx, *unpickled("AdamW"))
    expected = tx.init(params)._replace(inner_state=expected_of("AdamW")[1])
    assert_close(state, expected, atol=1e-5)


def test_a_run_whose_steps_were_too_small_for_16_bits():
    """In that run each step moved the first 200 rows up, and all rows decayed."""
    adamw = optax.adamw(2**-13, eps=1e-4, weight_decay=0.5)
    params, state = pickle.loads((OPTIMIZERS / "rounding_format_1/run.pickle").read_bytes())
    upgraded = joh.upgrade_deferred(adamw, params, state)
    stored = restored(OPTIMIZERS / "rounding_format_1/orbax")
    assert_close(joh.upgrade_deferred(adamw, *stored), upgraded, 0, 0)

    loss = lambda params, _: -params["table"][:200].sum() - params["kernel"].sum()
    ones = jax.tree.map(lambda x: jnp.ones(x.shape), params)
    expected, _ = dense_run(adamw, loss, ones, np.arange(20))
    for rows in np.s_[:200], np.s_[200:]:
        moved = np.float64(upgraded[0]["table"][rows]).mean() - 1
        np.testing.assert_allclose(moved, expected["table"][rows].mean() - 1, rtol=0.1)


def test_the_pending_steps_of_a_rounded_run_are_rounded_without_bias():
    run, (params, state) = RUNS["rounded in mid-round"], unpickled("rounded in mid-round")
    tx = joh.accumulate(run.rule, 2)
    table = lambda *run: np.float32(joh.upgrade_deferred(tx, *run)[0]["table"])
    exact = table(jax.tree.map(np.float32, params), state)
    tables = [table(params, state._replace(rounding_step=step)) for step in range(16)]
    of_one, of_mean = (np.linalg.norm(x - exact) for x in (tables[0], np.mean(tables, 0)))
    assert 0 < of_mean < of_one / 3


@pytest.mark.parametrize("name, every", [("deferred", None), ("accumulate", 2)])
def test_a_stack(name, every):
    batches = np.int32([[1, 5, 99], [1, 7, 98], [2, 5, 99], [3, 7, 90], [1, 5, 98], [2, 8, 99]])
    stack = np.linspace(-1, 1, 3 * 100 * 2, dtype=np.float32).reshape(3, 100, 2)
    loss = lambda stack, ids: jnp.sin(stack[jnp.arange(3), ids]).sum()
    tx = dense = optax.adamw(0.1, weight_decay=0.1)
    if every:
        tx, dense = joh.accumulate(tx, every), optax.MultiSteps(tx, every)

    stored = pickle.loads((OPTIMIZERS / "stacks_format_1.pickle").read_bytes())[name]
    params, _ = gone_on(tx, loss, joh.upgrade_deferred(tx, *stored), batches[3:])
    assert_close(params, dense_run(dense, loss, stack, batches)[0], atol=1e-5)


def long_gradient(step):
    """That of the last 8 of 140,000 rows, from the end. Each is touched once in 520 steps."""
    return (step == 70 * jnp.arange(8)) * 1.0


def test_pending_steps_that_cross_two_levels():
    adamw = optax.adamw(optax.linear_schedule(0.02, 0, 1000), weight_decay=0.1)
    params, state = joh.upgrade_deferred(adamw, **restored(FORMAT_1 / "long_run"))
    with jax.enable_x64():
        loss = lambda rows, step: rows @ long_gradient(step)
        rows, expected = dense_run(adamw, loss, np.ones(8), np.arange(520))
    last = np.s_[:-9:-1]
    assert_close(params["table"][last], np.float32(rows), atol=1e-5)
    assert_close(state[0].mu["table"][last], np.float32(expected[0].mu))
    assert_close(state[0].nu["table"][last], np.float32(expected[0].nu), 1e-4, 0)


def dense_table(steps):
    loss = lambda table, ids: jnp.sin(table[ids]).sum()
    return dense_run(ADAMW, loss, table_of(HEIGHT, 2), BATCHES[:steps])


def test_an_equinox_model():
    stored = restored(FORMAT_1 / "models")["equinox"]
    (weight,) = jax.tree.leaves(stored["model"])
    model = eqx.tree_at(lambda model: model[0].weight, stored_runs.equinox_model(), weight)
    model, state = joh.upgrade_deferred(ADAMW, model, stored["state"])
    assert model[1].fn is jnp.sin
    fresh = ADAMW.init(eqx.filter(model, eqx.is_array))
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    actual = jax.tree.leaves((model[0].weight, state))
    assert_close(actual, jax.tree.leaves(dense_table(STEPS)), atol=1e-5)


def test_an_nnx_model_and_its_optimizer():
    from flax import nnx

    stored = restored(FORMAT_1 / "models")["nnx"]
    model = stored_runs.nnx_model()
    model.value[...] = stored["model"]["value"]["value"]
    model, state = joh.upgrade_deferred(ADAMW, model, stored["optimizer"]["opt_state"])
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    structure = jax.tree.structure(optimizer.opt_state)
    optimizer.opt_state = structure.unflatten(jax.tree.leaves(state))

    @nnx.jit
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(stored_runs.nnx_loss)(model, ids))

    step(model, optimizer, BATCHES[STEPS])
    assert_close(model.value[...], dense_table(STEPS + 1)[0], atol=1e-5)


@pytest.mark.devices(4)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table_stays_sharded(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices()[:4])

    def placed(leaf):
        spec = jax.P("x") if leaf.shape[:1] == (HEIGHT,) else jax.P()
        return jax.device_put(leaf, jax.NamedSharding(mesh, spec))

    stored = jax.tree.map(placed, unpickled("AdamW"))
    params, state = joh.upgrade_deferred(ADAMW, *stored)
    assert_close(jax.device_get((params, state)), expected_of("AdamW"), atol=1e-5)
    for array in params["table"], state[0].mu["table"]:
        assert array.sharding.is_equivalent_to(stored[0]["table"].sharding, 2)


@pytest.mark.parametrize(
    "name, tx, misfit",
    [
        ("AdamW", optax.adamw(stored_runs.RATE, weight_decay=0), "steps of another form"),
        ("AdamW", optax.adamw(stored_runs.RATE, eps_root=1e-8), "would have refused"),
        ("AdamW", optax.adamw(0.1), "holds 2/count"),
        ("AdamW", MOMENTUM_AND_L2, "lacks 1/0/trace"),
        ("AdamW", joh.accumulate(ADAMW, 2), "lacks mini_step"),
        ("mid-round", ADAMW, "lacks 0/count"),
    ],
)
def test_a_state_of_another_optimizer_is_refused_with_the_way_out(name, tx, misfit):
    with pytest.raises(ValueError, match=f"another optimizer: .*{misfit}.*that deferred wrapped"):
        joh.upgrade_deferred(tx, *unpickled(name))


def test_other_parameters_are_refused():
    params, state = unpickled("AdamW")
    others = {
        "kernel, which they lack": {"table": params["table"]},
        r"\(1000, 2\), but its stamps": params | {"table": table_of(1000, 2)},
        r"\(900, 2\), and not \(900, 3\)": params | {"table": table_of(HEIGHT, 3)},
    }
    for misfit, other in others.items():
        with pytest.raises(ValueError, match=f"other parameters: .*{misfit}.*same checkpoint"):
            joh.upgrade_deferred(ADAMW, other, state)


def test_a_state_that_deferred_did_not_make_is_refused():
    params, state = unpickled("AdamW")
    for other in ADAMW.init(params), {"params": params, "state": state}:
        with pytest.raises(ValueError, match=r"state alone.*needs no upgrade"):
            joh.upgrade_deferred(ADAMW, params, other)


def test_several_runs_are_upgraded_one_by_one():
    runs = jax.tree.map(lambda x: np.stack([x, x]), unpickled("AdamW"))
    with pytest.raises(ValueError, match=r"several runs.*x\[i\]"):
        joh.upgrade_deferred(ADAMW, *runs)


def test_a_keyword_needs_an_example():
    with pytest.raises(TypeError, match="extra_args="):
        joh.upgrade_deferred(RUNS["keyword"].rule, *unpickled("keyword"))
