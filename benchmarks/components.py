"""An Adam step on many small components, and how other costs grow with their number."""

import argparse
import functools
import timeit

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
    by_component = {
        "ComponentArray": trainer(
            joh.ComponentArray(tree), lambda p: [getattr(p, name) for name in tree]
        ),
        "flat vector, lax.split": trainer(
            jnp.array(flat), lambda v: [x.reshape(SHAPE) for x in lax.split(v, [size] * count)]
        ),
        "dict of arrays": trainer(jax.tree.map(jnp.array, tree), dict.values),
    }
    # So little work leaves the cost of the call itself, which is where names could show.
    whole = {
        "ComponentArray": trainer(joh.ComponentArray(tree), lambda p: [p.data]),
        "flat vector": trainer(jnp.array(flat), lambda v: [v]),
    }
    print(f"\nOne Adam step, {count} components of shape {SHAPE}")
    print("| The loss reads | Parameters | µs a step (quartiles) | Against ours | First call, s |")
    print("|---|---|---|---|---|")
    for reads, contenders, rounds in [("Each part", by_component, 30), ("The whole", whole, 300)]:
        timings = interleave(contenders, rounds)
        ours = timings["ComponentArray"].median
        for name, t in timings.items():
            median, low, high = (1e6 * s / STEPS_PER_CALL for s in (t.median, t.low, t.high))
            spread = f"{median:.1f} ({low:.1f} to {high:.1f})"
            print(f"| {reads} | {name} | {spread} | {t.median / ours:.2f} | {t.first:.1f} |")


def best_seconds(call, repeats):
    """As `timeit` measures: with the garbage collector paused."""
    return min(timeit.repeat(call, number=1, repeat=repeats))


def build_and_trace(count):
    """Seconds to build a vector, to trace a gradient through it, and to do so through a dict."""
    tree = arrays(count)
    p = joh.ComponentArray(tree)

    def trace(params):
        jax.make_jaxpr(jax.grad(lambda params: sum(params[name].sum() for name in tree)))(params)

    calls = lambda: joh.ComponentArray(tree), lambda: trace(p), lambda: trace(tree)
    return [best_seconds(call, repeats) for call, repeats in zip(calls, (5, 2, 2), strict=True)]


def growth():
    print("\n| Components | Building, ms | Tracing a gradient, ms | The same for a dict, ms |")
    print("|---|---|---|---|")
    for count in (1_000, 10_000):
        cells = " | ".join(f"{seconds * 1e3:,.0f}" for seconds in build_and_trace(count))
        print(f"| {count:,} | {cells} |")


def choose(count):
    """Seconds of the first choice of this many names out of twice as many, compiling included."""
    p = joh.ComponentArray(arrays(2 * count))
    names = np.random.default_rng(0).permutation(p.keys())[:count].tolist()
    calls = lambda: p[names].block_until_ready(), lambda: p.mask(*names).block_until_ready()
    return [best_seconds(call, 1) for call in calls]


def choosing():
    print("\n| Names chosen | p[names], ms | p.mask(*names), ms |\n|---|---|---|")
    for count in (1_000, 4_000, 16_000):
        cells = " | ".join(f"{seconds * 1e3:,.0f}" for seconds in choose(count))
        print(f"| {count:,} | {cells} |")


PARTS = {"adam": adam_step, "growth": growth, "choosing": choosing}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.components", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(PARTS)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}")
    print(machine("optax"))
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
