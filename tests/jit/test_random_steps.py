"""Random losses, rules and ways to call, against `jax.jit`."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.jit.runs import assert_same_run, batches, normal, run
from tests.sparsify.test_random_losses import random_term

# Dividing by the root of a gradient that is all rounding error would magnify that error.
BEFORE = [
    optax.identity(),
    optax.clip_by_global_norm(0.05),
    optax.clip(0.01),
    optax.add_decayed_weights(0.05),
    optax.zero_nans(),
    optax.ema(0.5),
    optax.clip_by_block_rms(0.001),
]
RULES = [
    optax.sgd(0.3),
    optax.sgd(optax.linear_schedule(0.3, 0.0, 5), momentum=0.8, nesterov=True),
    optax.adagrad(0.1),
    optax.rmsprop(0.01, eps=1e-4, momentum=0.5),
    optax.adamw(0.02, eps=1e-3, weight_decay=0.2),
    optax.nadam(0.02, eps=1e-3),
    optax.adamax(0.02, eps=1e-3),
    optax.lamb(0.02, eps=1e-3),
]
AROUND = [
    lambda tx: tx,
    lambda tx: tx,
    lambda tx: optax.apply_if_finite(tx, 3),
    lambda tx: optax.MultiSteps(tx, 2),
    lambda tx: optax.chain(tx, optax.keep_params_nonnegative()),
]
METRICS = [
    lambda loss, old, new, grads, ids: loss(old, ids),
    lambda loss, old, new, grads, ids: loss(new, ids[::-1]),
    lambda loss, old, new, grads, ids: jnp.abs(grads).max(),
    lambda loss, old, new, grads, ids: jnp.abs(new - old).sum(),
    lambda loss, old, new, grads, ids: old[1].sum() + new[-1].sum(),
]


def check_random_step(seed):
    pick = random.Random(seed)
    loss, metric = random_term(seed), pick.choice(METRICS)
    tx = pick.choice(AROUND)(optax.chain(pick.choice(BEFORE), pick.choice(RULES)))
    share = pick.choice([1.0, 0.1])

    def step(table, state, average, ids):
        grads = jax.grad(loss)(table, ids)
        updates, state = tx.update(grads, state, table)
        new = optax.apply_updates(table, updates)
        average = average + share * (new - average)
        return new, state, average, metric(loss, table, new, grads, ids)

    table = normal(600, *(pick.choice([2, 3]) for _ in range(pick.randrange(3))), seed=seed)
    inputs = batches(7, (3, 2), height=600)
    start = lambda table: (table, tx.init(table), table)
    with jax.enable_x64():
        exact, _ = jax.device_get(run(jax.jit(step), start(np.float64(table)), inputs))
    rounded, _ = run(jax.jit(step), start(table), inputs)

    # Where float32 puts `jax.jit` itself near the bound, two runs are compared in float64.
    error, moved = np.abs(np.asarray(rounded[0]) - exact[0]).max(), np.abs(exact[0] - table).max()
    is_ill_conditioned = bool(error > 3e-4 * moved)
    with jax.enable_x64(is_ill_conditioned):
        table = np.float64(table) if is_ill_conditioned else table
        assert_same_run(step, start(table), inputs, share=1e-3)


@pytest.mark.filterwarnings("ignore::jaxonehot.DenseGradientWarning")
@pytest.mark.parametrize("seed", range(16))
def test_random_step_is_the_dense_run(seed):
    check_random_step(seed)
