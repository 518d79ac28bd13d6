"""The training step in plain C, compiled for this CPU. `start` takes the next batch."""

import ctypes
import functools
import itertools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.steps.workloads import EPSILON, LEARNING_RATE, Batch, Workload
from benchmarks.timing import loading_openmp, on_the_first_core

FLAGS = "-O3", "-march=native", "-ffast-math", "-fopenmp", "-fPIC"


@functools.cache
def _compiled_step() -> Any:
    """The function of `limit.c`, or None if there is no C compiler with OpenMP."""
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        # Linking with -ffast-math would change how the whole process treats tiny floats.
        compile_it = ["cc", *FLAGS, "-c", str(source), "-o", "limit.o"]
        link_it = ["cc", "-shared", "-fopenmp", "limit.o", "-lm", "-o", "limit.so"]
        try:
            for command in (compile_it, link_it):
                subprocess.run(command, cwd=folder, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"Plain C is left out: {error}")
            return None
        with loading_openmp():
            return ctypes.CDLL(str(Path(folder, "limit.so"))).step


class PlainC:
    """It runs Adagrad in float32 on the workload's ids, whatever the workload's optimizer."""

    @staticmethod
    def supports(work: Workload) -> bool:
        fits = len(work.heights) == 1 and work.bag > 1 and not work.weighted
        return fits and jax.default_backend() == "cpu" and _compiled_step() is not None

    def __init__(self, work: Workload, batches: list[Batch]):
        self._work = work
        self._table = _aligned(work.tables()[0])
        self._squares = _aligned(np.zeros_like(self._table))
        self._errors = _aligned(batches[0].target)
        self._data = itertools.cycle([self._inputs(batch) for batch in batches])

    @staticmethod
    def _inputs(batch: Batch) -> tuple[np.ndarray, ...]:
        (ids,) = batch.ids
        return ids, np.append(batch.offsets, len(ids)).astype(np.int32), batch.target

    def start(self) -> None:
        arrays = self._table, self._squares, *next(self._data), self._errors
        with on_the_first_core():
            _compiled_step()(
                *(ctypes.c_void_p(array.ctypes.data) for array in arrays),
                self._work.batch,
                self._work.width,
                ctypes.c_float(LEARNING_RATE),
                ctypes.c_float(EPSILON**2),
            )

    def wait(self) -> None:
        """The step is over when `start` returns."""

    def tables(self) -> list[np.ndarray]:
        return [self._table.copy()]


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line. NumPy asks for huge pages for a large one."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
