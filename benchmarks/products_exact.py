"""Score products against exact fractions: `python -m benchmarks.products_exact`."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

import jaxonehot as joh

LENGTH = 12
ZEROS = (0, 1, 2, 5)


def cases(dtype: type, zeros: int, count: int, seed: int = 0) -> np.ndarray:
    """Shuffled rows of factors from the whole normal range of `dtype`, `zeros` of them 0.

    The other factors come in pairs of opposite exponents, and one or two that are free, so that
    many true results fit the dtype and many do not.
    """
    rng, info = np.random.default_rng([seed, zeros]), jnp.finfo(dtype)
    pairs = (LENGTH - zeros - 1) // 2
    paired = rng.integers(info.minexp, 1 - info.minexp, (count, pairs))
    free = rng.integers(info.minexp, info.maxexp, (count, LENGTH - 2 * pairs))
    exponents = np.concatenate([paired, -paired, free], axis=1)
    signs = rng.choice([-1, 1], exponents.shape)
    rows = np.ldexp(signs * rng.uniform(1, 1.99, exponents.shape), exponents)
    rows[:, LENGTH - zeros :] = 0
    return rng.permuted(rows, axis=1).astype(dtype)


def exact(row: np.ndarray) -> Iterator[Fraction]:
    """The product of `row`, then its derivative for each factor."""
    factors = [Fraction(float(factor)) for factor in row]
    yield math.prod(factors, start=Fraction(1))
    for i in range(len(factors)):
        yield math.prod(factors[:i] + factors[i + 1 :], start=Fraction(1))


def is_right(got: float, truth: Fraction, dtype: type) -> bool:
    """Whether `got` is `truth` to rounding. Below the normal range, 0 is right too."""
    info, got = jnp.finfo(dtype), float(got)
    tolerance = Fraction(float(info.eps)) * (1 if info.bits == 16 else LENGTH)
    if math.isnan(got):
        return False
    if math.isinf(got):
        return (truth if got > 0 else -truth) * (1 + tolerance) > Fraction(float(info.max))
    tiny = Fraction(float(info.tiny))
    return abs(Fraction(got) - truth) <= (tiny if 0 < abs(truth) < tiny else tolerance * abs(truth))


def score(rows: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> tuple[int, int]:
    """How many rows have the right value, and how many a wholly right gradient."""
    marks = np.array(
        [
            [is_right(*pair, rows.dtype) for pair in zip([value, *grad], exact(row), strict=True)]
            for row, value, grad in zip(rows, values, gradients, strict=True)
        ]
    )
    return int(marks[:, 0].sum()), int(marks[:, 1:].all(axis=1).sum())


def with_jax(prod: Callable) -> Callable:
    compiled = jax.jit(jax.vmap(jax.value_and_grad(prod)))
    return lambda rows: jax.device_get(compiled(rows))


def with_torch(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import torch

    x = torch.tensor(rows, requires_grad=True)
    values = torch.stack([row.prod() for row in x])
    return values.detach().numpy(), torch.autograd.grad(values.sum(), x)[0].numpy()


def main() -> None:
    contenders = with_jax(joh.prod), with_jax(jnp.prod), with_torch
    print("| Zeros | `joh.prod` | `jnp.prod` | `torch.prod` |\n|---|---|---|---|")
    for zeros in ZEROS:
        rows = cases(np.float32, zeros, 500)
        cells = ("{} / {}".format(*score(rows, *run(rows))) for run in contenders)
        print(f"| {zeros} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
