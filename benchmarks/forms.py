"""Race the forms of the GPU back end that only a clock can choose between.

Each rival differs from the form in use by one choice. A rival that gives the same program on some
workload is left out there. To adopt a winner, change the defaults of `gpu.Form`.
"""

import argparse
import dataclasses
import functools
import gc
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxonehot as joh
from benchmarks import published
from benchmarks.steps.contenders import Jax
from benchmarks.steps.workloads import WORKLOADS, Workload
from benchmarks.timing import interleave, machine, run, steps_per_wait
from jaxonehot._kernels import dispatch, gpu

IN_USE = "in use"
LARGE_BAGS = dataclasses.replace(WORKLOADS["bags-adam"], width=128, batch=65_536)


class Cumprod:
    """`cumprod` and its gradient along axis 0, as a queue like those of the steps."""

    def __init__(self, shape: tuple[int, ...]):
        factors = np.random.default_rng(0).uniform(0.99, 1.01, shape)
        self._factors = jax.device_put(factors.astype(np.float32))
        self.step = jax.jit(jax.value_and_grad(lambda x: joh.cumprod(x, 0).sum()))

    def arguments(self) -> tuple[Any, ...]:
        return (self._factors,)

    def start(self) -> None:
        self._result = self.step(*self.arguments())

    def wait(self) -> None:
        jax.block_until_ready(self._result)


def of_workload(work: Workload, is_rehearsal: bool) -> Jax:
    if is_rehearsal:
        work = work.for_rehearsal()
    return Jax(work, work.batches(4), "step")


def of_published(task: str, is_rehearsal: bool) -> published.Jax:
    return published.Jax(published.workload(is_rehearsal), task, is_dense=False)


def of_cumprod(shape: tuple[int, ...], is_rehearsal: bool) -> Cumprod:
    return Cumprod((20, 2) if is_rehearsal else shape)


RACES: dict[str, Callable[[bool], Any]] = {
    "bags-adam": functools.partial(of_workload, WORKLOADS["bags-adam"]),
    "published-adam": functools.partial(of_published, "adam"),
    "published-sgd": functools.partial(of_published, "sgd"),
    "large-bags": functools.partial(of_workload, LARGE_BAGS),
    "lookups": functools.partial(of_workload, WORKLOADS["lookups"]),
    "ragged": functools.partial(of_workload, WORKLOADS["ragged"]),
    "tables": functools.partial(of_workload, WORKLOADS["tables"]),
    "cumprod": functools.partial(of_cumprod, (1024, 1024)),
}


def compile_forms(queue: Any) -> dict[str, Any]:
    """The queue's step in the form in use, and in each rival that changes it."""
    programs = {}
    seen = set()
    for name, form in {IN_USE: gpu.Form(), **gpu.RIVALS}.items():
        # A rehearsal runs the GPU's kernels on the CPU, so every platform gets them.
        everywhere = dict.fromkeys(dispatch.BACKENDS, gpu.backend_of(form))
        with mock.patch.dict(dispatch.BACKENDS, everywhere):
            jax.clear_caches()
            lowered = queue.step.lower(*queue.arguments())
        if (text := lowered.as_text()) not in seen:
            seen.add(text)
            programs[name] = lowered.compile()
    return programs


def race(title: str, queue: Any, steps: int) -> None:
    """The forms take turns on one set of tables, since a card could not hold a set for each."""
    programs = compile_forms(queue)

    def run_form(program: Any) -> None:
        queue.step = program
        run(queue, steps)

    turns = {name: functools.partial(run_form, program) for name, program in programs.items()}
    timings = interleave(turns, rounds=3, calls=2)
    for name, timing in timings.items():
        speed = timings[IN_USE].median / timing.median
        megabytes = programs[name].memory_analysis().temp_size_in_bytes / 1e6
        cells = title, name, str(timing.per(steps)), f"{speed:.2f}", f"{megabytes:.0f}"
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forms", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(RACES)}")
    parser.add_argument("--rehearse", action="store_true", help="run at a small size")
    args = parser.parse_args()
    if unknown := set(args.names) - set(RACES):
        parser.error(f"no race is called {', '.join(unknown)}; choose from {', '.join(RACES)}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() == "cpu" and not args.rehearse:
        parser.error("these races are for a GPU of 80 GB; on a CPU, pass --rehearse")
    steps = steps_per_wait(args.rehearse)
    print(f"{machine('optax')}. Steps between waits: {steps}.")
    if args.rehearse:
        print("A rehearsal, whose times choose nothing.")
    print("\n| Workload | Form | ms a step | Times as fast as the form in use | Temporaries, MB |")
    print("|---|---|---|--:|--:|")
    for name in args.names or RACES:
        race(name, RACES[name](args.rehearse), steps)
        gc.collect()


if __name__ == "__main__":
    main()
