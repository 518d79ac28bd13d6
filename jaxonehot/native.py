"""The native core: whether it runs, and its two settings.

The core is an optional part of jaxonehot, written in C++, that makes steps on a CPU faster. It is
used wherever it is built and can serve, so nothing here need be called.
"""

import errno
import os
import warnings
from typing import Any

import jax

from jaxonehot._kernels.native import library

__all__ = ["describe", "is_active", "set_enabled", "use_huge_pages"]

_HUGE_PAGE = 2**21
_ATTEMPTS = 5


def is_active() -> bool:
    """Whether programs that are compiled for a CPU from now on can use the native core.

    Even then, these go through XLA's own operations, on a CPU and on a GPU:

    - A derivative of a step, or a `vmap` over tables or steps. The kernels have no rules for those.
    - Arrays that are split over a mesh, outside `shard_map`, since XLA could not split the call.
    - A program from `jax.export`, which must run without jaxonehot.
    - An optimizer's step outside `jit`, which copies its tables anyway.
    - float64 or complex tables, and 64-bit ids. The kernels compute in 32 bits.
    - Rows of more than 65,536 elements on a CPU, or 1,024 on a GPU, where one warp holds a row.
    - A rule that uses more than arithmetic, comparisons, roots, powers, `exp`, `log`, `tanh`,
      reductions of a whole row and entries of a shared vector. Its gradient is still merged.

    On a CPU, so do some lookups that are written as `table[ids]`:

    - One outside `jaxonehot.grad` and `jaxonehot.jit`, one of part of a row, and one within the
      loss's own `while_loop`, `shard_map` or custom derivative.
    - One whose table and rows each have fewer than 262,144 elements, since they stay in the cache.
    - One of at most 64 ids in float32, which XLA fuses with the operations around it. The same
      holds for such a step of SGD.

    Through XLA, a step on a GPU stores the merged gradient and the new rows: up to four rows for
    each id under Adam. To bound that memory, tables with like rows share a merge only up to 64 MiB,
    and larger ones take turns. One whose touched rows may pass 128 MiB is stepped in 16 chunks.
    """
    return library.loaded() is not None


def describe() -> str:
    """The back end for CPUs in a few words, such as "native (AVX2)" or "XLA (no core is built)"."""
    if core := library.loaded():
        return f"native ({core.instruction_set})"
    if library.path_if_built() is None:
        return "XLA (no core is built)"
    if not library.is_wanted():
        return "XLA (the core is turned off)"
    return "XLA (the core cannot be loaded)"


def set_enabled(enabled: bool) -> None:
    """Turn the core off or on, and with it the CUDA kernels for GPUs.

    `JAXONEHOT_NATIVE=0` in the environment starts with both off. This call clears JAX's caches, so
    that each jitted function is compiled again. The values `avx2` and `portable` of that variable
    limit the core's instruction set. If the core cannot be loaded, or the trial of a CUDA kernel
    fails, steps go through XLA with one warning.
    """
    library.switch(enabled)
    jax.clear_caches()


def use_huge_pages(tree: Any) -> bool:
    """Move the large CPU arrays of `tree` into huge pages, in which a CPU finds rows sooner.

    The core does so itself for a table of 8 MB or more, at the fourth step that writes it, unless
    the system has huge pages set to `never`. That step takes as long as a copy of the table. So
    this function is for tables that are only read, as in serving, or to move one at once.

    Call it outside `jit`. No value changes, and donation keeps the arrays where they are. It needs
    the core and Linux 6.1. It warns and gives False if an array stays as it was.

    A write splits a huge page while a forked child, such as a data loader's worker, shares it. So
    call this after the workers have started. The core repeats its own request at steps 8, 16, 32
    and so on.
    """
    core = library.loaded()
    if core is None:
        return _refused(f"the back end is {describe()}")
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"use_huge_pages needs arrays, got {leaf}. Call it outside jax.jit.")
        if not isinstance(leaf, jax.Array) or leaf.nbytes < _HUGE_PAGE:
            continue
        for shard in leaf.block_until_ready().addressable_shards:
            if shard.device.platform != "cpu":
                continue
            if error := _move(core, shard.data):
                return _refused(f"the system says {os.strerror(error)!r}")
    return True


def _move(core: library.Library, array: jax.Array) -> int:
    """Gives 0, or the system's number for the error. Linux passes over a page that is busy."""
    for _ in range(_ATTEMPTS):
        error = core.use_huge_pages(array.unsafe_buffer_pointer(), array.nbytes)
        if error != errno.EAGAIN:
            break
    return error


def _refused(reason: str) -> bool:
    warnings.warn(f"Some arrays stay in small pages, since {reason}.", stacklevel=3)
    return False
