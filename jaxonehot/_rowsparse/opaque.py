"""Pytree leaves that refuse arithmetic.

Optax maps its arithmetic over every leaf of a gradient. On plain integers that would scale or add
the ids, and update the wrong rows without a word. So the ids are stored as PRNG keys. That is the
one public dtype that passes through every transform but allows no arithmetic, and its name shows
in JAX's error.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl

ADVICE = (
    "write tx = jaxonehot.lazy(tx) around the whole optimizer, "
    "jaxonehot.global_norm(grads) for a norm, jaxonehot.pmean(grads, axis_name) across devices, "
    "jax.tree.map(f, grads, is_leaf=lambda g: isinstance(g, jaxonehot.RowSparse)) to map, "
    "or jaxonehot.todense(grads)"
)


def as_keys(ids: Array, height: int) -> Array:
    """`ids`, in which `height` stands for no row, in a dtype that allows no arithmetic."""
    # No id is stored as 0, so that the `zeros_like` of a gradient touches no row.
    stored = jnp.where(ids < height, ids + 1, 0)
    words = lax.bitcast_convert_type(stored, jnp.uint32)
    if ids.dtype.itemsize == 4:
        words = words[..., None]
    count = words.shape[-1]
    impl = key_type(count, f"jaxonehot_ids{32 * count}", f"RowSparse ids: {ADVICE}")
    return jax.random.wrap_key_data(words, impl=impl)


def from_keys(keys: Array, height: int) -> Array:
    """The inverse of `as_keys`."""
    words = jax.random.key_data(keys)
    if words.shape[-1] == 1:
        stored = lax.bitcast_convert_type(words[..., 0], jnp.int32)
    else:
        stored = lax.bitcast_convert_type(words, jnp.int64)
    return jnp.where(stored > 0, stored - 1, height)


@functools.cache
def key_type(words: int, name: str, tag: str) -> Any:
    """A kind of PRNG key that draws nothing. JAX prints `tag` when it refuses arithmetic on one."""
    draws = dict.fromkeys(["seed", "split", "random_bits", "fold_in"], _refuse)
    return define_prng_impl(key_shape=(words,), name=name, tag=tag, **draws)


def _refuse(*_: Any) -> NoReturn:
    """A pickle of such a key names this function."""
    raise TypeError("These are not random keys but leaves of a jaxonehot gradient or update.")
