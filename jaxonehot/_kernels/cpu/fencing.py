"""The fence on a CPU."""

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like

State = tuple[Array, list[Array]]


def fence(arrays: list[Array]) -> list[Array]:
    """Some CPU compilers drop a barrier before they fuse, but none fuses across a loop.

    The loop never runs, which a barrier hides from XLA. Its body changes every array, or XLA
    would route them around it.
    """

    def change_everything(state: State) -> State:
        go_on, arrays = state
        return ~go_on, [vary_like(jnp.zeros_like(array), array) for array in arrays]

    never = lax.optimization_barrier(jnp.zeros((), bool))
    _, arrays = lax.while_loop(lambda state: state[0], change_everything, (never, arrays))
    return arrays
