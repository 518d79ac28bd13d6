"""How far runs in float32 end from dense Optax's in float64, over how far that table moved.

    python -m benchmarks.accuracy           # Several optimizers, for 2,000 steps.
    python -m benchmarks.accuracy --long    # AdamW, for a million steps.

Nothing is timed. The loss pulls each row that is looked up towards a random target.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxonehot as joh


def optimizers(steps):
    """Each with the scale of its gradients. At 1e-6, the root of Adam's moment is near `eps`."""
    rate = optax.warmup_cosine_decay_schedule(0, 0.01, steps // 20, steps)
    adamw = optax.adamw(rate, weight_decay=0.1)
    l2 = optax.add_decayed_weights(0.01)
    return {
        "AdamW": (adamw, 1.0),
        "AdamW, gradients near `eps`": (adamw, 1e-6),
        "The same, `b1 = b2 = 0.95`": (optax.adamw(rate, 0.95, 0.95, weight_decay=0.1), 1e-6),
        "NAdam, clipped by global norm": (
            optax.chain(optax.clip_by_global_norm(1.0), optax.nadam(rate)),
            1.0,
        ),
        "Nesterov momentum with L2": (optax.chain(l2, optax.sgd(rate, 0.9, nesterov=True)), 1.0),
        "RMSProp": (optax.rmsprop(rate), 1.0),
        "Adagrad": (optax.adagrad(rate), 1.0),
    }


def train(jit, tx, table, batches, scale):
    """The whole run is one scan, in one call."""
    grad = joh.grad if isinstance(tx, joh.LazyTransformation) else jax.grad

    def loss_fn(table, ids, targets):
        return scale * jnp.sum((table[ids] - targets[:, None]) ** 2) / 2

    def step(carry, batch):
        table, state = carry
        updates, state = tx.update(grad(loss_fn)(table, *batch), state, table)
        return (optax.apply_updates(table, updates), state), None

    run = jit(lambda carry, batches: lax.scan(step, carry, batches)[0], donate_argnums=0)
    table = jnp.array(table)
    table, _ = run((table, tx.init(table)), batches)
    return np.asarray(table, np.float64)


def distances(tx, scale, table, rows, places, targets):
    """Of dense, lazy and deferred runs on `rows[places]`. Dense runs need only those `rows`."""
    start = table[rows]
    with jax.enable_x64():
        exact = train(jax.jit, tx, np.float64(start), (places, np.float64(targets)), scale)
    ends = [train(jax.jit, tx, start, (places, targets), scale)]
    for jit, its_tx in (jax.jit, joh.lazy(tx)), (functools.partial(joh.jit, sparse=True), tx):
        ends.append(train(jit, its_tx, table, (rows[places], targets), scale)[rows])
    return [np.linalg.norm(end - exact) / np.linalg.norm(exact - start) for end in ends]


def short_runs(rng, steps=2000, height=200_000):
    """Zipf ids among 5,000 rows, of which about a quarter are never touched."""
    table = rng.normal(size=(height, 4)).astype(np.float32)
    rows = rng.choice(height, 5000, replace=False).astype(np.int32)
    places = (len(rows) ** rng.random((steps, 16))).astype(np.int32) - 1
    targets = rng.normal(size=places.shape).astype(np.float32)
    for name, (tx, scale) in optimizers(steps).items():
        yield name, distances(tx, scale, table, rows, places, targets)


def long_run(rng, steps=1_000_000, height=1_000_000):
    """Row `k` is touched every `2**(k + 1)` steps, so gaps go from 1 step to half the run."""
    table = rng.normal(size=(height, 2)).astype(np.float32)
    rows = rng.choice(height, 21, replace=False).astype(np.int32)
    counts = np.arange(1, steps + 1)
    places = np.log2(counts & -counts).astype(np.int32)[:, None]
    targets = rng.normal(size=places.shape).astype(np.float32)
    tx = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, 1000, steps), weight_decay=1e-3)
    yield "AdamW, a million steps", distances(tx, 1.0, table, rows, places, targets)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--long", action="store_true", help="it takes some minutes")
    runs = long_run if parser.parse_args().long else short_runs
    print("| Optimizer | `jax.jit` | `lazy` | `joh.jit` |")
    print("|---|--:|--:|--:|")
    for name, found in runs(np.random.default_rng(0)):
        print("|", " | ".join([name, *(f"{distance:.1e}" for distance in found)]), "|", flush=True)


if __name__ == "__main__":
    main()
