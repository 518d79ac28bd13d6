"""Timing the contenders on one workload, and checking that they did the same work."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.steps.contenders import Fbgemm, Jax, PyTorch
from benchmarks.steps.workloads import WORKLOADS, Workload
from benchmarks.timing import Timing, interleave

STEP, UPDATE, DENSE, PYTORCH, FBGEMM = "step", "update", "dense Optax", "PyTorch", "FBGEMM"
ROUNDS, CALLS = 6, 5
STEPS = 2 + ROUNDS * (CALLS + 1)
"""How many calls a contender gets, and so how many different batches there are."""

SCAN_LENGTH = 1000


@dataclasses.dataclass(frozen=True)
class Result:
    timings: dict[str, Timing]
    disagreement: float
    """The largest distance of a contender's weights from ours, over how far ours moved."""

    def ratio(self, peer: str, ours: str = STEP) -> float:
        return self.timings[peer].median / self.timings[ours].median


def compare(
    work: Workload, names: tuple[str, ...] = (STEP, UPDATE, DENSE, PYTORCH, FBGEMM)
) -> Result:
    batches = work.batches(STEPS)
    build: dict[str, Callable[[], Any]] = {
        STEP: lambda: Jax(work, batches, "step"),
        UPDATE: lambda: Jax(work, batches, "update"),
        DENSE: lambda: Jax(work, batches, "dense"),
        PYTORCH: lambda: PyTorch(work, batches),
        FBGEMM: lambda: Fbgemm(work, batches),
    }
    contenders = {n: build[n]() for n in names if n != FBGEMM or Fbgemm.supports(work)}
    first = {name: _seconds(contender) for name, contender in contenders.items()}
    after_one = _disagreement(work, contenders)
    timings = interleave(contenders, ROUNDS, CALLS)
    # Dense Adam goes on moving rows that later batches do not touch, so only its first step agrees.
    alike = {n: c for n, c in contenders.items() if (n, work.optimizer) != (DENSE, "adam")}
    timings = {name: dataclasses.replace(t, first=first[name]) for name, t in timings.items()}
    return Result(timings, max(after_one, _disagreement(work, alike)))


def in_scan(work: Workload) -> Result:
    """Ours as one `lax.scan` over many samples, and PyTorch as a Python loop over the same."""
    batches = work.batches(SCAN_LENGTH)
    pytorch = PyTorch(work, batches)
    ours = {name: Jax(work, batches, name, in_scan=True) for name in (STEP, UPDATE)}
    timings = interleave({**ours, PYTORCH: lambda: [pytorch() for _ in batches]}, ROUNDS, 2)
    each = lambda t: Timing(*(x / SCAN_LENGTH for x in (t.median, t.low, t.high)), t.first)
    disagreement = _disagreement(work, {**ours, PYTORCH: pytorch})
    return Result({name: each(timing) for name, timing in timings.items()}, disagreement)


def growth(name: str) -> float:
    """How many times longer our step takes on a table with ten times the rows."""
    small = WORKLOADS[name]
    large = dataclasses.replace(small, heights=(10 * small.heights[0],))
    pair = {str(work.heights): Jax(work, work.batches(STEPS), "step") for work in (small, large)}
    before, after = interleave(pair, ROUNDS, CALLS).values()
    return after.median / before.median


def crossover(heights: tuple[int, ...]) -> dict[int, float]:
    """For each height of table, dense Optax's time over ours, on the lookups workload."""
    works = {h: dataclasses.replace(WORKLOADS["lookups"], heights=(h,)) for h in heights}
    return {height: compare(work, (STEP, DENSE)).ratio(DENSE) for height, work in works.items()}


def _seconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _disagreement(work: Workload, contenders: dict[str, Any]) -> float:
    def distance(a: list[np.ndarray], b: list[np.ndarray]) -> float:
        return float(np.sqrt(sum(np.square(x - y).sum() for x, y in zip(a, b, strict=True))))

    ours = contenders[STEP].tables()
    moved = distance(ours, work.tables())
    others = {name: c for name, c in contenders.items() if name != STEP}
    gaps = {name: distance(ours, c.tables()) / moved for name, c in others.items()}
    # bfloat16 has three digits, and the libraries round at different points.
    if not all(gap < (0.01 if work.dtype == "float32" else 0.25) for gap in gaps.values()):
        raise AssertionError(f"The contenders disagree on {work.title!r}: {gaps}")
    return max(gaps.values(), default=0.0)
