"""Training steps whose ids collide, against the same steps in NumPy and float64.

A GPU sums the copies of an id with atomic additions, in no fixed order, and sorts many ids with
another algorithm than few. So the cases pile up copies, on both sides of that size. Gradients are
small integers, which add exactly in any order, so a lost or repeated copy cannot hide in rounding.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh

ROWS = 100_000
BAG = 8
STEPS = 3
RATE = 2.0**-6
FEW = 512
# Above 22,000 ids, an H100 sorts with CUB.
MANY = 32_768

PATTERNS = {
    "one id": lambda rng, count: np.full(count, ROWS - 1),
    "two ids in turn": lambda rng, count: np.arange(count) % 2 * (ROWS - 1),
    "power law": lambda rng, count: rng.zipf(1.2, count) % ROWS,
    "each id twice": lambda rng, count: rng.permutation(count) // 2,
}


def sgd(rows, gradient, state, step):
    return rows - RATE * gradient, state


def adagrad(rows, gradient, state, step):
    squares = state[0] + gradient**2
    return rows - RATE * gradient / np.sqrt(squares + 0.1 + 1e-7), [squares, state[1]]


def rowwise_adagrad(rows, gradient, state, step):
    squares = state[0] + (gradient**2).mean(1, keepdims=True)
    return rows - RATE * gradient / (np.sqrt(squares) + 1e-8), [squares, state[1]]


def adam(rows, gradient, state, step):
    mean = 0.9 * state[0] + 0.1 * gradient
    squares = 0.999 * state[1] + 0.001 * gradient**2
    direction = mean / (1 - 0.9**step) / (np.sqrt(squares / (1 - 0.999**step)) + 1e-8)
    return rows - RATE * direction, [mean, squares]


OPTIMIZERS = {
    sgd: joh.lazy(optax.sgd(RATE)),
    adagrad: joh.lazy(optax.adagrad(RATE)),
    rowwise_adagrad: joh.rowwise_adagrad(RATE),
    adam: joh.lazy(optax.adam(RATE)),
}


def train_in_numpy(rule, table, batches):
    """A batch is flat ids and the gradient of each. Only the rows that it names are stepped."""
    table = table.astype(np.float64)
    state = np.zeros((2, *table.shape))
    for step, (ids, gradients) in enumerate(batches, start=1):
        touched, places = np.unique(ids[ids != joh.PAD], return_inverse=True)
        merged = np.zeros((len(touched), table.shape[1]))
        np.add.at(merged, places, gradients[ids != joh.PAD])
        table[touched], state[:, touched] = rule(table[touched], merged, state[:, touched], step)
    return table


def lookups(rng, ids):
    """What the loss is given, and the bag and the weight of each id."""
    return ids, np.arange(len(ids)), np.ones(len(ids))


def padded_bags(rng, ids):
    ids[rng.random(len(ids)) < 0.1] = joh.PAD
    return joh.MultiHot(ids.reshape(-1, BAG), ROWS), np.arange(len(ids)) // BAG, np.ones(len(ids))


def ragged_weighted_bags(rng, ids):
    starts = np.sort(np.append(rng.integers(0, len(ids), len(ids) // BAG - 1), 0))
    weights = rng.integers(1, 3, len(ids)).astype(np.float32)
    bag_of_id = np.searchsorted(starts, np.arange(len(ids)), side="right") - 1
    return joh.MultiHot.from_offsets(ids, starts, ROWS, weights), bag_of_id, weights


def loss(table, x, cotangent):
    rows = x @ table if isinstance(x, joh.MultiHot) else table[x]
    return (rows * cotangent).sum()


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def step(rule, is_fused, table, state, x, cotangent):
    tx = OPTIMIZERS[rule]
    gradient = joh.grad(loss, sparse=True)(table, x, cotangent)
    if is_fused:
        return tx.step(gradient, state, table)
    updates, state = tx.update(gradient, state, table)
    return optax.apply_updates(table, updates), state


def train_both(rng, rule, form, pattern, count, *, is_fused=True, width=4, dtype=np.float32):
    """Our table and the oracle's after a few steps."""
    start = (rng.integers(-8, 9, (ROWS, width), np.int8) / 8).astype(dtype)
    table = jnp.array(start)
    state = OPTIMIZERS[rule].init(table)
    batches = []
    for _ in range(STEPS):
        ids = pattern(rng, count).astype(np.int32)
        x, bag_of_id, weights = form(rng, ids)
        cotangent = rng.integers(-1, 3, (len(x), width)).astype(np.float32)
        table, state = step(rule, is_fused, table, state, x, cotangent)
        batches.append((ids, cotangent[bag_of_id] * weights[:, None]))
    return np.asarray(table, np.float64), train_in_numpy(rule, start, batches)


@pytest.mark.parametrize("count", [FEW, MANY])
@pytest.mark.parametrize("form", [lookups, padded_bags, ragged_weighted_bags])
def test_sgd_counts_every_copy_exactly_once(rng, form, count):
    for name, pattern in PATTERNS.items():
        ours, expected = train_both(rng, sgd, form, pattern, count)
        np.testing.assert_array_equal(ours, expected, err_msg=name)


@pytest.mark.parametrize("is_fused", [True, False], ids=["step", "update"])
@pytest.mark.parametrize(
    ("rule", "form", "count"),
    [
        (adam, lookups, FEW),
        (adam, padded_bags, MANY),
        (adagrad, ragged_weighted_bags, MANY),
        (rowwise_adagrad, lookups, MANY),
    ],
)
def test_a_rule_with_state_sees_each_row_once(rng, rule, form, count, is_fused):
    for name, pattern in PATTERNS.items():
        ours, expected = train_both(rng, rule, form, pattern, count, is_fused=is_fused)
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3 * RATE, err_msg=name)


@pytest.mark.parametrize("width", [1, 33])
def test_rows_of_any_width(rng, width):
    pattern = PATTERNS["power law"]
    ours, expected = train_both(rng, adam, padded_bags, pattern, MANY, width=width)
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3 * RATE)


def test_neighbouring_bfloat16_rows_do_not_overwrite_each_other(rng):
    """Two bfloat16 numbers share the word that a GPU writes, and with an odd width so do rows."""
    pattern = PATTERNS["each id twice"]
    ours, expected = train_both(rng, sgd, lookups, pattern, MANY, width=3, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(ours, expected)
