"""`joh.jit` takes what `jax.jit` takes, and more."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import assert_close, spec
from tests.jit.runs import batches, by_rows, fresh, loss_fn, model, run, step_of

TX = optax.adamw(0.02)
STEP = step_of(TX)


def start():
    return fresh((model(), TX.init(model())))


def test_it_is_a_decorator_with_or_without_keywords():
    @joh.jit
    def double(x):
        """Twice."""
        return 2 * x

    @joh.jit(static_argnames="times")
    def repeat(x, times):
        return jnp.tile(x, times)

    assert (double.__name__, double.__doc__, double(3)) == ("double", "Twice.", 6)
    assert len(repeat(jnp.ones(2), 3)) == len(repeat(jnp.ones(3), times=2)) == 6


def test_it_binds_as_a_method():
    class Scale:
        factor = 3

        @joh.jit
        def apply(self, x):
            return self.factor * x

    assert Scale().apply(jnp.ones(())) == 3


def test_what_is_no_array_is_static_and_is_traced_once():
    traces = []

    @joh.jit
    def apply(config, x):
        traces.append(config["name"])
        return config["fun"](x) * config["scale"], config["name"]

    for name, scale in [("a", 1.0), ("a", 2.0), ("b", 2.0)]:
        result = apply({"name": name, "fun": jnp.exp, "scale": scale}, np.float32(0))
        assert result == (scale, name)
    assert traces == ["a", "b"]


def test_a_change_of_jax_settings_traces_anew():
    ones = joh.jit(lambda: jnp.ones(2))
    assert ones().dtype == jnp.float32
    with jax.enable_x64(True):
        assert ones().dtype == jnp.float64


RESULTS = {
    "an argument twice": lambda x, key: (x, x, key),
    "constants": lambda x, key: (1, 2.5, np.arange(3), None, {}),
    "one value twice": lambda x, key: [y := x + 1, y],
    "keys": lambda x, key: (jax.random.split(key), jax.random.normal(key, x.shape)),
    "weak types": lambda x, key: jnp.asarray(2.0) * 3,
    "an encoding": lambda x, key: joh.OneHot(x.astype(int), 3),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_those_of_jax(name):
    args = jnp.arange(3.0), jax.random.key(0)
    got, expected = (transform(RESULTS[name])(*args) for transform in (joh.jit, jax.jit))
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert (ours == theirs).all()


def test_what_is_returned_twice_or_as_it_came_can_be_donated_again():
    step = joh.jit(lambda a, b, rate: (y := a * rate + b, y, rate), donate_argnums=(0, 1, 2))
    for size in (3, 2**16):
        result = step(*step(*(jnp.full(size, x) for x in (1.0, 1.0, 2.0))))
        assert [x[0] for x in result] == [9, 9, 2]


def test_a_table_that_is_returned_as_it_came_is_another_array():
    table = jnp.ones(2**16)
    joh.jit(lambda table: table)(table).delete()
    assert table.sum() == 2**16


def test_effects_happen_once_and_in_order():
    seen = []

    def step(params, state, counter, ids):
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        params, state, loss = STEP(params, state, ids)
        jax.debug.callback(lambda row: seen.append(row.shape), params["table"][0], ordered=True)
        counter[...] += 1
        jax.debug.callback(lambda: seen.append("after"), ordered=True)
        return params, state, loss

    counter = jax.new_ref(jnp.zeros((), int))
    joh.jit(step, donate_argnums=(0, 1), sparse=True)(*start(), counter, batches(1)[0])
    jax.effects_barrier()
    assert (seen, counter[...]) == (["before", (4,), "after"], 1)


def test_donation_by_name_and_arguments_by_keyword():
    step = joh.jit(STEP, donate_argnames=("params", "state"), sparse=True)
    params, state = start()
    table = params["table"]
    for ids in batches(3):
        params, state, _ = step(state=state, ids=ids, params=params)
    assert table.is_deleted()
    assert_close(joh.todense(params), run(jax.jit(STEP), start(), batches(3))[0][0])


def test_without_donation_it_destroys_nothing_and_warns_once():
    step, history = joh.jit(STEP, sparse=True), [start()]
    with pytest.warns(UserWarning, match=r"params\['table'\] is not donated") as caught:
        for ids in batches(4):
            history.append(step(*history[-1], ids)[:2])
    assert len(caught) == 1
    for count in (2, 0, 4):
        expected, _ = run(jax.jit(STEP), start(), batches(4)[:count])
        assert_close(list(joh.todense(history[count])), list(expected))


@pytest.mark.parametrize("returned", ["the old table", "the gradient", "the updates"])
@pytest.mark.filterwarnings("ignore:.*is not donated", "ignore::jaxonehot.DenseGradientWarning")
def test_a_step_may_return_a_whole_table(returned):
    def step(params, state, ids):
        grads = jax.grad(loss_fn)(params, ids)
        updates, state = TX.update(grads, state, params)
        whole = {"the old table": params, "the gradient": grads, "the updates": updates}[returned]
        return optax.apply_updates(params, updates), state, whole

    ours = joh.jit(step, donate_argnums=(0, 1), sparse=True)
    got, expected = (run(f, start(), batches(4)) for f in (ours, jax.jit(step)))
    assert_close(joh.todense(got), expected)


def test_donating_the_state_alone_leaves_the_old_parameters_whole():
    step, (params, state) = joh.jit(STEP, donate_argnums=1, sparse=True), start()
    with pytest.warns(UserWarning, match=r"params\['table'\] is not donated"):
        first, state, _ = step(params, state, batches(2)[0])
    step(first, state, batches(2)[1])
    assert_close(joh.todense(first), STEP(*start(), batches(2)[0])[0])


def test_two_steps_with_an_eps_each_take_turns():
    def trained(jit):
        rules = [optax.adam(0.1, eps=eps) for eps in (1e-8, 0.1)]
        steps = [jit(step_of(tx), donate_argnums=(0, 1)) for tx in rules]
        carried = fresh((model(), rules[0].init(model())))
        for number, ids in enumerate(batches(12)):
            *carried, _ = steps[number // 2 % 2](*carried, ids)
        return carried[0]

    ours = trained(functools.partial(joh.jit, sparse=True))
    assert_close(joh.todense(ours), trained(jax.jit), atol=2e-5)


def test_batches_of_other_shapes_go_on_from_one_history():
    inputs = [ids[: 1 + number % 3] for number, ids in enumerate(batches(9))]
    step = joh.jit(STEP, donate_argnums=(0, 1), sparse=True)
    assert_close(joh.todense(run(step, start(), inputs)), run(jax.jit(STEP), start(), inputs))


TRANSFORMS = {
    "jit": lambda step, carry, ids: jax.jit(step)(*carry, ids[0])[:2],
    "scan": lambda step, carry, ids: lax.scan(lambda x, i: (step(*x, i)[:2], 0), carry, ids)[0],
    "vmap": lambda step, carry, ids: jax.vmap(step, (None, None, 0))(*carry, ids),
    "grad": lambda step, carry, ids: jax.grad(lambda p: step(p, carry[1], ids[0])[2])(carry[0]),
    "eval_shape": lambda step, carry, ids: jax.eval_shape(step, *carry, ids[0])[2].shape,
    "joh.jit": lambda step, carry, ids: joh.jit(lambda *args: step(*args))(*carry, ids[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_another_transform_it_returns_plain_arrays(name):
    ours = joh.jit(STEP, donate_argnums=(0, 1), sparse=True)
    got, expected = (TRANSFORMS[name](step, start(), batches(3)) for step in (ours, STEP))
    assert_close(got, expected)


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        got = joh.jit(STEP, sparse=True, donate_argnums=(0, 1))(*start(), batches(1)[0])
    assert_close(joh.todense(got), STEP(*start(), batches(1)[0]))


def two_tables(height):
    params = {"a": spec(height, 16), "b": spec(height, 16)}
    loss = lambda params, ids: (params["a"][ids] * params["b"][ids]).sum()
    return step_of(TX, loss), params, jax.eval_shape(TX.init, params), spec(64, dtype=jnp.int32)


@pytest.mark.parametrize(
    ("height", "sparse", "expected"),
    [
        (100_000, None, "ab"),
        (100_000, False, ""),
        (100_000, ({"a": False, "b": None},), "b"),
        (100, None, ""),
        (100, True, "ab"),
        (100, ({"a": True, "b": None},), "a"),
    ],
)
def test_sparse_chooses_by_leaf(height, sparse, expected):
    step, *args = two_tables(height)
    names = by_rows(joh.jit(step, sparse=sparse), *args)
    assert [x for x in names if x.startswith("params")] == [f"params['{x}']" for x in expected]


@pytest.mark.parametrize(
    ("tx", "shape", "num_ids", "goes_by_rows"),
    [
        (optax.adagrad(0.1), (3000, 64), 4096, False),
        (optax.adagrad(0.1), (20_000, 64), 4096, True),
        (optax.adam(0.1), (20_000, 64), 4096, False),
        (optax.adam(0.1), (20_000, 64), 64, True),
        (optax.adam(0.1), (2**21, 2), 2**17, False),
        (optax.adam(0.1), (2**21, 64), 2**17, True),
    ],
)
def test_the_default_weighs_the_ids_the_width_and_the_idle_steps(tx, shape, num_ids, goes_by_rows):
    step = joh.jit(step_of(tx, lambda table, ids: jnp.sin(table[ids]).sum()))
    args = spec(*shape), jax.eval_shape(tx.init, spec(*shape)), spec(num_ids, dtype=jnp.int32)
    assert step.explain(*args)[0].by_rows == goes_by_rows


def test_a_batch_that_fills_its_table_runs_whole_in_silence():
    params = {"table": jnp.ones((2**16, 16)), "head": jnp.ones(16)}
    args = params, TX.init(params), jnp.arange(2**16)
    step = joh.jit(STEP)
    assert "that is cheaper, for 65,536 ids" in step.explain(*args)[0].reason
    with warnings.catch_warnings(action="error"):
        assert isinstance(step(*args)[0]["table"], jax.Array)


def test_explain_names_the_line_to_change():
    def loss(params, ids):
        penalty = jnp.square(params["b"]).sum()
        return (params["a"][ids] * params["b"][ids]).sum() + penalty

    _, *args = two_tables(100_000)
    header, a, b, *state = str(joh.jit(step_of(TX, loss)).explain(*args)).splitlines()
    assert header.split() == ["leaf", "shape", "runs", "ids", "a", "step", "why"]
    assert a.split() == ["params['a']", "(100000,", "16)", "by", "rows", "64"]
    assert "whole" in b and 'penalty = jnp.square(params["b"]).sum()' in b
    assert ["by rows" in line for line in state] == [True, False, True, False]
    assert "not looked up" not in state[1]


@pytest.mark.parametrize(
    "cross_entropy",
    [
        optax.softmax_cross_entropy_with_integer_labels,
        lambda scores, y: -jax.nn.log_softmax(scores) * jax.nn.one_hot(y, 20),
    ],
    ids=["integer labels", "one-hot labels"],
)
def test_a_dense_classifier_is_no_table(cross_entropy):
    loss = lambda params, y: cross_entropy(jnp.ones((3, 8)) @ params[0] + params[1], y).mean()
    step, params = joh.jit(step_of(TX, loss), sparse=True), (jnp.ones((8, 20)), jnp.ones(20))
    with warnings.catch_warnings(action="error"):
        step(params, TX.init(params), jnp.arange(3))


def test_a_logged_norm_of_a_moment_is_reported():
    def step(params, state, ids):
        params, state, _ = STEP(params, state, ids)
        return params, state, optax.tree.norm(state[0].mu)

    with pytest.warns(joh.DenseGradientWarning, match=r"params\['table'\].*optax.tree.norm"):
        joh.jit(step, donate_argnums=(0, 1), sparse=True)(*start(), batches(1)[0])


def test_explain_of_an_evaluation():
    args = {"table": spec(100_000, 16), "head": spec(16)}, spec(3, dtype=jnp.int32)
    assert by_rows(joh.jit(loss_fn), *args) == ["params['table']"]
    (line,) = joh.jit(lambda params, ids: params["table"] @ params["head"]).explain(*args)
    assert not line.by_rows and "dot_general" in line.reason


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: joh.jit(3), TypeError, "needs a function, got 3"),
        (lambda: joh.jit(STEP, donate=0), TypeError, "donate"),
        (lambda: joh.jit(STEP, sparse="yes"), TypeError, "got 'yes'"),
        (lambda: joh.jit(STEP, sparse=({"x": True},))(*start(), 0), ValueError, "prefix"),
        (lambda: joh.jit(len)({1}), TypeError, "hashable"),
        (lambda: joh.jit(len, static_argnums=0)([1]), TypeError, "hashable"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_step_that_runs_whole_is_dispatched_by_jax_alone(monkeypatch):
    traces = []

    @joh.jit(static_argnames="power")
    def step(x, power):
        traces.append(x.shape)
        return x**power

    for size in 2, 3:
        step(jnp.full(size, 2.0), power=3)
    monkeypatch.setattr(step, "_call", None)
    assert [step(jnp.full(size, 2.0), power=3).sum() for size in (2, 3)] == [16, 24]
    assert traces == [(2,), (3,)]


def test_a_function_that_has_run_whole_can_still_take_more():
    @joh.jit(donate_argnums=0)
    def step(table, ids, mode=None):
        return table - jax.grad(lambda table: table.at[ids].get(mode=mode).sum())(table)

    ids = jnp.array([1, 1])
    assert step(jnp.zeros(4), ids)[1] == -2
    assert step(jnp.zeros(2**18), ids)[1] == -2
    assert step.explain(jnp.zeros(2**18), ids)[0].by_rows
    assert step(jnp.zeros(4), ids, "clip")[1] == -2


def test_a_function_that_has_run_whole_can_take_a_static_leaf():
    length = joh.jit(lambda x: len(x) * jnp.ones(()))
    assert [length(jnp.zeros(2)), length("three")] == [2, 5]


def test_compiler_options():
    doubled = joh.jit(lambda x: 2 * x, compiler_options={"xla_cpu_enable_fast_math": False})
    assert [doubled(jnp.ones(())) for _ in range(2)] == [2, 2]


def test_python_branches_on_values_where_jit_is_disabled():
    magnitude = joh.jit(lambda x: x if x > 0 else -x)
    with jax.disable_jit():
        assert magnitude(jnp.float32(-3)) == 3


def test_a_number_of_an_equinox_module_is_static_after_any_earlier_call():
    import equinox as eqx

    class Head(eqx.Module):
        values: jax.Array
        count: int | None

    first = joh.jit(lambda head: head.values[: head.count])
    assert [len(first(Head(jnp.ones(3), count))) for count in (None, 2)] == [3, 2]
