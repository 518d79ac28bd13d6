"""Time value and gradient: `python -m benchmarks.products [prod] [cumprod] [segment]`."""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxonehot as joh
from benchmarks.timing import interleave, machine

SHAPES = [((1024, 1024), 0), ((1024, 1024), 1), ((2**20,), 0), ((131072, 8), 1)]
SEGMENTS = [((2**20,), 1024), ((2**20,), 131072), ((16384, 64), 1024)]


def near_one(shape: tuple[int, ...]) -> np.ndarray:
    """Factors whose products stay in range, so that no peer is slowed by subnormals."""
    return np.exp(np.random.default_rng(0).normal(0, 1e-3, shape)).astype(np.float32)


def with_one(factor: float, x: np.ndarray) -> np.ndarray:
    x = x.copy()
    x.flat[x.size // 3] = factor
    return x


def in_jax(fun: Callable, *arrays: np.ndarray) -> Callable[[], object]:
    @jax.jit
    def both(cotangent, x, *rest):
        value, pullback = jax.vjp(lambda x: fun(x, *rest), x)
        return value, pullback(cotangent)

    args = jax.device_put((near_one(jax.eval_shape(fun, *arrays).shape), *arrays))
    return lambda: jax.block_until_ready(both(*args))


def in_torch(fun: Callable, x: np.ndarray) -> Callable[[], object]:
    leaf = torch.tensor(x, requires_grad=True)
    cotangent = torch.tensor(near_one(tuple(fun(leaf).shape)))
    return lambda: torch.autograd.grad(fun(leaf), leaf, cotangent)


def scatter_reduce(ids: torch.Tensor, count: int, x: torch.Tensor) -> torch.Tensor:
    return torch.ones(count, *x.shape[1:]).scatter_reduce(0, ids, x, "prod")


def along_axes(name: str) -> dict[str, dict]:
    rows = {}
    for shape, axis in SHAPES:
        x, ours = near_one(shape), partial(getattr(joh, name), axis=axis)
        contenders = {"ours": in_jax(ours, x), "ours, one zero": in_jax(ours, with_one(0, x))}
        if name == "prod":
            contenders["JAX"] = in_jax(partial(jnp.prod, axis=axis), x)
        else:
            contenders["ours, one infinity"] = in_jax(ours, with_one(np.inf, x))
        contenders["PyTorch"] = in_torch(partial(getattr(torch, name), dim=axis), x)
        rows[f"{shape}, axis {axis}"] = interleave(contenders)
    return rows


def by_segments() -> dict[str, dict]:
    rows = {}
    for shape, count in SEGMENTS:
        x, ids = near_one(shape), np.random.default_rng(1).integers(0, count, shape[0])
        spread = torch.tensor(ids).reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
        ours = in_jax(partial(joh.segment_prod, num_segments=count), x, ids.astype(np.int32))
        peer = in_torch(partial(scatter_reduce, spread, count), x)
        rows[f"{shape} into {count}"] = interleave({"ours": ours, "PyTorch": peer})
    return rows


def report(title: str, rows: dict[str, dict]) -> None:
    names = list(next(iter(rows.values())))
    print(f"\n| {title}, ms | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for label, row in rows.items():
        print(f"| {label} | {' | '.join(f'{row[name].median * 1e3:.2f}' for name in names)} |")
    ratios = (
        statistics.geometric_mean(row[name].median / row["ours"].median for row in rows.values())
        for name in names
    )
    print(f"| Geometric mean, over ours | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")


def main() -> None:
    # Every call is waited for, so handing it to another thread would only add to its time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    print(machine("torch"))
    for name in sys.argv[1:] or ["prod", "cumprod", "segment"]:
        report(name, by_segments() if name == "segment" else along_axes(name))


if __name__ == "__main__":
    main()
