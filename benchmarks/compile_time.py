"""Time to trace and compile a training step, beside the dense step's."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jaxonehot as joh
from benchmarks.timing import machine

HEIGHTS = [int(height) for height in np.geomspace(10, 1_000_000, 26)]


class Recommender(linen.Module):
    """26 tables of width 64, the dot product of each pair of their rows, and an MLP."""

    @linen.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        rows = jnp.stack([linen.Embed(n, 64)(ids[:, i]) for i, n in enumerate(HEIGHTS)], 1)
        x = jnp.einsum("bid,bjd->bij", rows, rows).reshape(len(ids), -1)
        for width in (256, 128):
            x = linen.relu(linen.Dense(width)(x))
        return optax.sigmoid_binary_cross_entropy(linen.Dense(1)(x)[:, 0], ids[:, 0] % 2).mean()


class Transformer(linen.Module):
    """Four layers of width 128 over 50,000 tokens, classifying each sequence."""

    @linen.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = linen.Embed(50_000, 128)(ids) + linen.Embed(512, 128)(jnp.arange(ids.shape[1]))
        for _ in range(4):
            x += linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x))
            x += linen.Dense(128)(linen.gelu(linen.Dense(512)(linen.LayerNorm()(x))))
        logits = linen.Dense(10)(x.mean(1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 0] % 10).mean()


def seconds(
    model: linen.Module, shape: tuple[int, int], grad: Callable[..., Any], tx: Any
) -> float:
    ids = jax.ShapeDtypeStruct(shape, jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), ids)
    state = jax.eval_shape(tx.init, params)

    def step(params: Any, state: Any, ids: jax.Array) -> Any:
        loss, grads = grad(model.apply)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(step, donate_argnums=(0, 1)).lower(params, state, ids).compile()
    return time.perf_counter() - start


def main(rounds: int = 3) -> None:
    adam = optax.adam(1e-3)
    ways = (joh.value_and_grad, joh.lazy(adam)), (jax.value_and_grad, adam)
    print("| Model | Ours, s | Dense, s | Ratio |\n|---|---|---|---|")
    for model, shape in (Recommender(), (1024, 26)), (Transformer(), (32, 128)):
        runs = [[seconds(model, shape, *way) for way in ways] for _ in range(rounds)]
        ours, dense = map(statistics.median, zip(*runs, strict=True))
        print(f"| {type(model).__name__} | {ours:.2f} | {dense:.2f} | {ours / dense:.2f} |")
    print(f"\n{machine('optax', 'flax')}")


if __name__ == "__main__":
    main()
