"""Tables with one rule share one history, and each can still be used, kept or replaced alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.jit.runs import normal
from tests.jit.training import by_rows, dense_step, in_a_scan, start, train

PARAMS = {"a": normal(300, 4), "b": normal(300, 4, seed=1), "short": normal(70, seed=2)}
BATCHES = np.random.default_rng(1).integers(0, 300, (600, 2), np.int32)
SCHEDULE = optax.cosine_decay_schedule(0.02, 600, 0.1)
ADAMW = optax.adamw(SCHEDULE, weight_decay=0.1)

pytestmark = pytest.mark.usefixtures("small_histories")


def loss_fn(params, ids):
    return sum(((table[ids % len(table)] - 1) ** 2).sum() for table in params.values())


def histories(params):
    """For each table, the first that has its history."""
    first = {}
    return [first.setdefault(id(x._record.history), name) for name, x in sorted(params.items())]


def by_hand(rates):
    """Momentum whose rate is worked out again for each leaf, as Keras does."""

    def update(grads, state, params):
        count, momenta = state
        momenta = jax.tree.map(lambda m, g: 0.9 * m + g, momenta, grads)
        updates = {name: -rates[name] / (9 + count) * m for name, m in momenta.items()}
        return updates, (count + 1, momenta)

    return optax.GradientTransformation(lambda p: (0, optax.tree.zeros_like(p)), update)


def each_clipped_alone():
    def update(grads, state, params):
        step = lambda g, p: -0.1 * (g + 0.1 * p) / (1 + (g**2).sum())
        return jax.tree.map(step, grads, params), state

    return optax.GradientTransformation(optax.init_empty_state, update)


def unsteady_eps():
    inject = optax.inject_hyperparams(optax.adam, static_args=("b1", "b2", "eps_root"))
    return inject(0.02, eps=lambda count: jnp.where(count < 9, 1e-8, 1.0))


RULES = {
    "AdamW": (ADAMW, ["a", "a", "a"]),
    "an eps that jumps": (unsteady_eps(), ["a", "a", "a"]),
    "one without decay": (
        optax.adamw(SCHEDULE, weight_decay=0.1, mask={"a": True, "b": False, "short": True}),
        ["a", "b", "a"],
    ),
    "rates by hand": (by_hand({"a": 0.1, "b": 0.1, "short": 0.2}), ["a", "a", "short"]),
    "rates that follow each gradient": (each_clipped_alone(), ["a", "b", "short"]),
}


@pytest.mark.parametrize("name", RULES)
def test_tables_share_a_history_if_their_idle_steps_are_the_same(name):
    tx, expected = RULES[name]
    step = dense_step(tx, loss_fn)
    ours, dense = (train(jit(step), *start(tx, PARAMS), BATCHES[:30]) for jit in (by_rows, jax.jit))
    assert histories(ours.params) == expected
    assert_close(joh.todense(ours), dense, atol=1e-5)


def test_a_short_table_has_the_period_of_a_tall_one():
    steps, chunks = in_a_scan(dense_step(ADAMW, loss_fn)), BATCHES.reshape(3, 200, 2)
    ours, dense = (train(jit(steps), *start(ADAMW, PARAMS), chunks) for jit in (by_rows, jax.jit))
    assert_close(joh.todense(ours), dense, atol=1e-4)


def swapped(tree):
    return {**tree, "a": tree["b"], "b": tree["a"]}


def with_moments_swapped(params, state):
    adam = state[0]._replace(mu=swapped(state[0].mu), nu=swapped(state[0].nu))
    return swapped(params), (adam, *state[1:])


CHANGES = {
    "the first is replaced": lambda params, state: ({**params, "a": params["a"] / 2}, state),
    "another is replaced": lambda params, state: ({**params, "b": params["b"] / 2}, state),
    "one is made plain in place": lambda params, state: (
        {**params, "b": joh.todense(params["b"], donate=True)},
        state,
    ),
    "two change places": with_moments_swapped,
}


@pytest.mark.filterwarnings("ignore:What this step returns")
@pytest.mark.parametrize("name", CHANGES)
def test_one_table_changes_between_steps(name):
    def run(jit):
        step = jit(dense_step(ADAMW, loss_fn))
        params, state, _ = train(step, *start(ADAMW, PARAMS), BATCHES[:9])
        return joh.todense(train(step, *CHANGES[name](params, state), BATCHES[9:18]))

    assert_close(run(by_rows), run(jax.jit), atol=1e-5)


def test_a_table_that_is_left_out_outlives_the_steps_of_the_others():
    def run(jit):
        step = jit(dense_step(ADAMW, loss_fn))
        params, (adam, *rest), _ = train(step, *start(ADAMW, PARAMS), BATCHES[:9])
        left_out = [tree.pop("b") for tree in (params, adam.mu, adam.nu)]
        others = train(step, params, (adam, *rest), BATCHES[9:18])
        return joh.todense((left_out, others))

    assert_close(run(by_rows), run(jax.jit), atol=1e-5)
