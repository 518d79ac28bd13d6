"""Keeping XLA from copying a donated table.

XLA writes into a table in place only if it can see that every read comes first. It freely fuses a
lookup into whatever uses it, the loss say, and then nothing orders that read before the write.
"""

from typing import TypeVar

import jax
from jax import Array

from jaxonehot._core.trees import is_tracer, partition
from jaxonehot._kernels.dispatch import dispatch

T = TypeVar("T")


def fence(tree: T) -> T:
    """`tree`, all of whose arrays are computed before any of them is used."""
    arrays, combine = partition(tree, lambda leaf: is_tracer(leaf) and leaf.size > 0)
    if not arrays:
        return tree
    return combine(_fence(arrays))


@jax.custom_jvp
def _fence(arrays: list[Array]) -> list[Array]:
    return dispatch("fence", arrays)


@_fence.defjvp
def _fence_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[list[Array], list[Array]]:
    # A fence may be a loop, which reverse mode cannot go through. Tangents go around it.
    return _fence(*primals), tangents[0]
