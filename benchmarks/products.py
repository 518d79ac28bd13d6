"""Time the value and gradient of the products, beside JAX's and PyTorch's on the same device."""

import argparse
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxonehot as joh
from benchmarks.timing import Queue, interleave_queues, machine, run, steps_per_wait
from benchmarks.torch_peer import TorchQueue, has_torch, tensor, torch

SHAPES = [((1024, 1024), 0), ((1024, 1024), 1), ((2**20,), 0), ((131072, 8), 1)]
SEGMENTS = [((2**20,), 1024), ((2**20,), 131072), ((16384, 64), 1024)]
SEGMENTS_64 = [((1_000_000,), 1000), ((1_000_000,), 100_000), ((16384, 64), 1024)]
PRODUCTS = "prod", "cumprod", "segment", "segment64"

Rows = dict[str, dict[str, Queue]]


def near_one(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Factors whose products stay in range, so that no peer is slowed by subnormals."""
    return np.exp(np.random.default_rng(0).normal(0, 1e-3, shape)).astype(dtype)


def with_one(factor: float, x: np.ndarray) -> np.ndarray:
    x = x.copy()
    x.flat[x.size // 3] = factor
    return x


@partial(jax.jit, static_argnums=0)
def value_and_pullback(fun: Callable, cotangent: jax.Array, x: jax.Array, *rest: jax.Array):
    value, pullback = jax.vjp(lambda x: fun(x, *rest), x)
    return value, pullback(cotangent)


class InJax:
    def __init__(self, fun: Callable, *arrays: np.ndarray):
        self._fun = fun
        result = jax.eval_shape(fun, *arrays)
        self._args = jax.device_put((near_one(result.shape, result.dtype), *arrays))

    def start(self) -> None:
        self._result = value_and_pullback(self._fun, *self._args)

    def wait(self) -> None:
        jax.block_until_ready(self._result)
        del self._result


class InTorch(TorchQueue):
    def __init__(self, fun: Callable, x: np.ndarray):
        self._fun = fun
        self._leaf = tensor(x).requires_grad_()
        self._cotangent = tensor(near_one(tuple(fun(self._leaf).shape), x.dtype))

    def start(self) -> None:
        torch.autograd.grad(self._fun(self._leaf), self._leaf, self._cotangent)


def scatter_reduce(ids: "torch.Tensor", count: int, x: "torch.Tensor") -> "torch.Tensor":
    return x.new_ones(count, *x.shape[1:]).scatter_reduce(0, ids, x, "prod")


def along_axes(name: str, shapes: list) -> Rows:
    rows = {}
    for shape, axis in shapes:
        x = near_one(shape)
        ours = partial(getattr(joh, name), axis=axis)
        contenders = {"ours": InJax(ours, x), "ours, one zero": InJax(ours, with_one(0, x))}
        if name == "prod":
            contenders["JAX"] = InJax(partial(jnp.prod, axis=axis), x)
        else:
            contenders["ours, one infinity"] = InJax(ours, with_one(np.inf, x))
        if has_torch():
            contenders["PyTorch"] = InTorch(partial(getattr(torch, name), dim=axis), x)
        rows[f"{shape}, axis {axis}"] = contenders
    return rows


def by_segments(segments: list, dtype: DTypeLike) -> Rows:
    rows = {}
    for shape, count in segments:
        x = near_one(shape, dtype)
        ids = np.random.default_rng(1).integers(0, count, shape[0])
        ours = partial(joh.segment_prod, num_segments=count)
        contenders = {"ours": InJax(ours, x, ids.astype(np.int32))}
        if has_torch():
            spread = tensor(ids).reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
            contenders["PyTorch"] = InTorch(partial(scatter_reduce, spread, count), x)
        rows[f"{shape} into {count}"] = contenders
    return rows


def report(title: str, rows: Rows, steps: int) -> None:
    """Time each row, and print it at once."""
    # A scan takes tens of seconds to compile for a GPU, so the rows compile side by side.
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, [contenders["ours"] for contenders in rows.values()]))

    ratios: dict[str, list[float]] = {name: [] for name in next(iter(rows.values()))}
    print(f"\n| {title}, ms | {' | '.join(ratios)} |\n{'|---' * (len(ratios) + 1)}|")
    for label, contenders in rows.items():
        timings = interleave_queues(contenders, steps)
        cells = [f"{timing.median * 1e3:.3g}" for timing in timings.values()]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        for name, timing in timings.items():
            ratios[name].append(timing.median / timings["ours"].median)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in ratios.values()]
    print(f"| Geometric mean, over ours | {' | '.join(means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(PRODUCTS)}")
    parser.add_argument("--rehearse", action="store_true", help="time as on a GPU, at a small size")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PRODUCTS):
        parser.error(f"no product is called {', '.join(unknown)}")

    # On a CPU every call is waited for, so handing it to another thread would only add to its time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    steps = steps_per_wait(args.rehearse)
    print(f"{machine('torch')}. Calls between waits: {steps}.")
    shapes = [((16, 8), 0)] if args.rehearse else SHAPES
    for name in args.names or PRODUCTS:
        is_double = name == "segment64"
        # The setting is global, since the rows compile on other threads.
        jax.config.update("jax_enable_x64", is_double)
        if name.startswith("segment"):
            segments = SEGMENTS_64 if is_double else SEGMENTS
            segments = [((16, 8), 4)] if args.rehearse else segments
            rows = by_segments(segments, np.float64 if is_double else np.float32)
        else:
            rows = along_axes(name, shapes)
        report(name, rows, steps)


if __name__ == "__main__":
    main()
