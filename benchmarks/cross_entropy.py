"""`cross_entropy` with its gradient, beside Optax. Run `python -m benchmarks.cross_entropy`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh
from benchmarks.timing import interleave, machine

BATCH, CLASSES = 512, 32_768


def compare(logits, ids, smoothing):
    """Time the mean loss and its gradient. Optax's dense target is made beforehand, untimed."""
    dense = optax.smooth_labels(jax.nn.one_hot(ids, CLASSES), smoothing)
    ours = functools.partial(joh.cross_entropy, label_smoothing=smoothing, reduction="mean")
    losses = {
        "jaxonehot": (ours, jax.device_put(joh.OneHot(ids, CLASSES))),
        "Optax, dense target": (lambda z, t: optax.softmax_cross_entropy(z, t).mean(), dense),
    }
    if not smoothing:
        by_id = lambda z, t: optax.softmax_cross_entropy_with_integer_labels(z, t).mean()
        losses["Optax, integer labels"] = (by_id, ids)

    def timed(loss, target):
        step = jax.jit(jax.value_and_grad(loss))
        return lambda: jax.block_until_ready(step(logits, target))

    contenders = {name: timed(*pair) for name, pair in losses.items()}
    (loss, gradient), (expected_loss, expected), *_ = (call() for call in contenders.values())
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-11)
    return interleave(contenders)


def main():
    rng = np.random.default_rng(0)
    logits = jnp.asarray(rng.standard_normal((BATCH, CLASSES), np.float32))
    ids = jnp.asarray(rng.integers(0, CLASSES, BATCH))
    print(f"Mean loss and gradient, {BATCH} x {CLASSES:,} float32. {machine('optax')}\n")
    print("| Smoothing | Loss | ms, median (quartiles) | Over ours |\n|---|---|---|---|")
    for smoothing in (0.0, 0.1):
        timings = compare(logits, ids, smoothing)
        for name, timing in timings.items():
            ratio = timing.median / timings["jaxonehot"].median
            print(f"| {smoothing} | {name} | {timing} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
