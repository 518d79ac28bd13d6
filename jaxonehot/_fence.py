"""Keeping XLA from copying a donated table.

XLA writes into a table in place only if it can see that every read comes first. It freely fuses a
lookup into whatever uses it, the loss say, and then nothing orders that read before the write.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like

T = TypeVar("T")


def fence(tree: T) -> T:
    """`tree`, all of whose arrays are computed before any of them is used."""
    leaves, treedef = jax.tree.flatten(tree)
    held: dict[int, Any] = {
        i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer) and x.size
    }
    held = _fence(held) if held else held
    return jax.tree.unflatten(treedef, [held.get(i, leaf) for i, leaf in enumerate(leaves)])


@jax.custom_jvp
def _fence(arrays: dict[int, Array]) -> dict[int, Array]:
    return lax.platform_dependent(arrays, cpu=_empty_loop, default=lax.optimization_barrier)


_fence.defjvp(lambda primals, tangents: (_fence(*primals), tangents[0]))


def _empty_loop(arrays: dict[int, Array]) -> dict[int, Array]:
    """Some CPU compilers drop a barrier before they fuse, but none fuses across a loop.

    The loop never runs, which the barrier hides. Its body changes every array, or XLA would route
    them around it.
    """

    def body(state: Any) -> Any:
        return jnp.logical_not(state[0]), {
            i: vary_like(jnp.zeros_like(x), x) for i, x in state[1].items()
        }

    never = lax.optimization_barrier(jnp.zeros((), bool))
    return lax.while_loop(lambda state: state[0], body, (never, arrays))[1]
