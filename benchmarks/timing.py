"""Interleaved timing, so that a drift in the machine's speed reaches every contender alike."""

import contextlib
import functools
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Protocol

import jax


class Queue(Protocol):
    """Work that a device does in the background, in the order that it was started."""

    def start(self) -> None: ...

    def wait(self) -> None: ...


@dataclass(frozen=True)
class Timing:
    """Seconds a call: the median and quartiles of all timed calls, and the first call's."""

    median: float
    low: float
    high: float
    first: float

    def __str__(self) -> str:
        return f"{_ms(self.median)} ({_ms(self.low)} to {_ms(self.high)})"

    def per(self, steps: int) -> "Timing":
        """The time of one step, if each call made this many."""
        return Timing(self.median / steps, self.low / steps, self.high / steps, self.first)


@contextlib.contextmanager
def _cores_given_back() -> Iterator[set[int]]:
    """The cores that this thread may use, now and afterwards. Only Linux names any."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    try:
        yield cores
    finally:
        if cores:
            os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def loading_openmp() -> Iterator[None]:
    """Give each worker of an OpenMP library that is loaded inside a core of its own.

    Left alone, Linux may put two of them on one core, where each spins while the other waits. That
    makes a peer several times slower than it can be. JAX's threads are to stay free.
    """
    os.environ.setdefault("OMP_PROC_BIND", "true")
    with _cores_given_back():
        yield


@contextlib.contextmanager
def on_the_first_core() -> Iterator[None]:
    """Keep this thread on the core that OpenMP's workers leave to it."""
    with _cores_given_back() as cores:
        if cores:
            os.sched_setaffinity(0, [min(cores)])
        yield


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, calls: int = 5
) -> dict[str, Timing]:
    """Time the contenders in turns of `calls` calls. Each must wait for its own result.

    A turn opens with a pause, in which the previous contender's threads stop spinning, and then
    with an untimed call.
    """
    first = {name: _seconds(call) for name, call in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(0.02)
            call()
            samples[name] += [_seconds(call) for _ in range(calls)]
    quartiles = {name: statistics.quantiles(times, n=4) for name, times in samples.items()}
    return {
        name: Timing(mid, low, high, first[name]) for name, (low, mid, high) in quartiles.items()
    }


def steps_per_wait(is_rehearsal: bool) -> int:
    """A GPU's step can be shorter than the wait for it, so one wait is shared among many."""
    if is_rehearsal:
        return 2
    return 1 if jax.default_backend() == "cpu" else 32


def run(queue: Queue, steps: int = 1) -> None:
    for _ in range(steps):
        queue.start()
    queue.wait()


def interleave_queues(
    queues: Mapping[str, Queue], steps: int, rounds: int = 7, calls: int = 5
) -> dict[str, Timing]:
    """The time of one step, from calls that start this many steps and then wait once."""
    contenders = {name: functools.partial(run, queue, steps) for name, queue in queues.items()}
    timings = interleave(contenders, rounds, calls)
    return {name: timing.per(steps) for name, timing in timings.items()}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def machine(*packages: str) -> str:
    """One line on the hardware, and on the versions of JAX and of those `packages` it has."""
    device = jax.devices()[0]
    cpu, cpuinfo = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        models = [line for line in cpuinfo.read_text().splitlines() if "model name" in line]
        cpu = models[0].partition(":")[2].strip() if models else cpu
    accelerator = "no GPU" if device.platform == "cpu" else device.device_kind
    installed = filter(_version, ("jax", *packages))
    versions = ", ".join(f"{name} {_version(name)}" for name in installed)
    return f"{cpu}, {os.cpu_count()} cores, {accelerator}; {versions}"
