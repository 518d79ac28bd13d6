"""An Adam step on many small components, and how building and tracing grow with their number.

Run as `python -m benchmarks.components`.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxonehot as joh
from benchmarks.timing import interleave, machine

SHAPE = (4, 4)
STEPS_PER_CALL = 20


def arrays(count):
    rng = np.random.default_rng(0)
    return {f"c{i}": rng.normal(size=SHAPE).astype(np.float32) for i in range(count)}


def loss(components):
    return sum(jnp.sum(jnp.tanh(component) ** 2) for component in components)


def trainer(params, read):
    """A function that takes some Adam steps, each a call of its own, and waits for the last."""
    tx = optax.adam(1e-3)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        grads = jax.grad(lambda params: loss(read(params)))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    carry = params, tx.init(params)

    def train():
        nonlocal carry
        for _ in range(STEPS_PER_CALL):
            carry = step(*carry)
        jax.block_until_ready(carry)

    return train


def adam_step(count=200):
    tree = arrays(count)
    size = np.prod(SHAPE)
    flat = np.concatenate([array.ravel() for array in tree.values()])
    contenders = {
        "ComponentArray": trainer(
            joh.ComponentArray(tree), lambda p: [getattr(p, name) for name in tree]
        ),
        "flat vector, lax.split": trainer(
            jnp.array(flat), lambda v: [x.reshape(SHAPE) for x in lax.split(v, [size] * count)]
        ),
        "dict of arrays": trainer(jax.tree.map(jnp.array, tree), dict.values),
    }
    timings = interleave(contenders, rounds=15)
    ours = timings["ComponentArray"].median
    print(f"\nOne Adam step, {count} components of shape {SHAPE}")
    print("| Parameters | µs a step (quartiles) | Against ComponentArray | First call, s |")
    print("|---|---|---|---|")
    for name, t in timings.items():
        median, low, high = (1e6 * s / STEPS_PER_CALL for s in (t.median, t.low, t.high))
        spread = f"{median:.0f} ({low:.0f} to {high:.0f})"
        print(f"| {name} | {spread} | {t.median / ours:.2f} | {t.first:.1f} |")


def best_seconds(call, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def build_and_trace(count):
    tree = arrays(count)
    p = joh.ComponentArray(tree)

    def trace():
        jax.make_jaxpr(jax.grad(lambda p: sum(getattr(p, name).sum() for name in tree)))(p)

    return best_seconds(lambda: joh.ComponentArray(tree), 5), best_seconds(trace, 2)


def growth():
    print(
        "\n| Components | Building, ms | Tracing the gradient of reading all, ms |\n|---|---|---|"
    )
    for count in (1_000, 10_000):
        build, trace = build_and_trace(count)
        print(f"| {count:,} | {build * 1e3:.1f} | {trace * 1e3:.0f} |")


if __name__ == "__main__":
    print(machine("optax"))
    adam_step()
    growth()
