"""Ids in a dtype that refuses arithmetic.

Optax maps its arithmetic over every leaf of a gradient. On plain integers that would scale or add
the ids, and update the wrong rows without a word. A PRNG key is the one public dtype that passes
through every transform but allows no arithmetic, and its name shows in JAX's error.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl

ADVICE = "RowSparse ids: put the whole optimizer inside jaxonehot.lazy, or call jaxonehot.todense"


def hide(ids: Array, height: int) -> Array:
    """Nothing is stored as 0, so that the `zeros_like` of a gradient touches no row."""
    words = ids.dtype.itemsize // 4
    bits = lax.bitcast_convert_type(jnp.where(ids < height, ids + 1, 0), jnp.uint32)
    return jax.random.wrap_key_data(bits[..., None] if words == 1 else bits, impl=_impl(words))


def reveal(hidden: Array, height: int) -> Array:
    """The inverse of `hide`."""
    bits = jax.random.key_data(hidden)
    if bits.shape[-1] == 1:
        stored = lax.bitcast_convert_type(bits[..., 0], jnp.int32)
    else:
        stored = lax.bitcast_convert_type(bits, jnp.int64)
    return jnp.where(stored > 0, stored - 1, height)


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(f"These are not random keys but {ADVICE}.")


@functools.cache
def _impl(words: int) -> Any:
    return define_prng_impl(
        key_shape=(words,),
        seed=_refuse,
        split=_refuse,
        random_bits=_refuse,
        fold_in=_refuse,
        name=f"jaxonehot_ids{32 * words}",
        tag=ADVICE,
    )
