"""Some versions of XLA's GPU compiler add floats by a compare-and-swap loop.

Threads whose ids collide then retry one another, which can make a scatter hundreds of times slower.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import jaxlib.version

from jaxonehot._kernels.packed import Table

_FIXED_IN = (0, 11, 2)


def has_slow_atomics() -> bool:
    """Only the machine code shows this, so it goes by the version. A test compares the two."""
    return jaxlib.version.__version_info__ < _FIXED_IN


def warn_if_slow_to_collide(rows: Table) -> None:
    """Warn before `rows` are added by a scatter whose ids may repeat."""
    is_at_risk = jnp.issubdtype(rows.dtype, jnp.inexact) and jax.default_backend() == "gpu"
    if is_at_risk and has_slow_atomics():
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"On a GPU jaxlib {jaxlib.version.__version__} adds floats very slowly where ids repeat, "
        "as they do in a dense gradient or in x.T @ y. Upgrade JAX and its CUDA "
        f"plugin to {'.'.join(map(str, _FIXED_IN))} or later.",
        stacklevel=4,
    )
