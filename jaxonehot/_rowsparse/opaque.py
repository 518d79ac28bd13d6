"""The pytree leaves of a `RowSparse`, in a form that code which maps over leaves cannot corrupt.

Optax maps its arithmetic over every leaf of a gradient. On plain integers that would scale or add
the ids, and update the wrong rows without a word. So the ids are stored as PRNG keys. That is the
one public dtype that passes through every transform but allows no arithmetic, and its name shows
in JAX's error.

Mixed-precision code scales only the float leaves. That would scale a bag's row and its weights, and
so their product twice. So the weights are stored beside a unit that is scaled along with them.

`shard_map` can join the leaves of several gradients end to end. The ids of each may be distinct
while those of the whole are not. So a claim that ids are distinct also says how many they were.
"""

import functools
import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._kernels import Contribution
from jaxonehot._rowsparse.advice import ADVICE


class Hidden(NamedTuple):
    """A `Contribution` as it is stored. Its weights are `weights / unit`."""

    ids: Array
    rows: Array
    weights: Array | None
    unit: Array | None
    segments: Array | None
    claim: Array | None = None
    """If `n` ids were distinct when they were stored, an empty array of shape `(0, n)`."""


def hide(part: Contribution, height: int, batch_shape: tuple[int, ...] = ()) -> Hidden:
    """`part` for storing. All its arrays start with the axes of `batch_shape`."""
    ids = _as_keys(part.ids, height)
    if part.weights is None:
        return Hidden(ids, part.rows, None, None, part.segments)
    weights = part.weights.astype(wide_dtype(part.weights.dtype))
    unit_shape = batch_shape + (1,) * (weights.ndim - len(batch_shape))
    return Hidden(ids, part.rows, weights, jnp.ones(unit_shape, weights.dtype), part.segments)


def reveal(part: Hidden, height: int) -> Contribution:
    """The inverse of `hide`."""
    weights = part.weights
    if weights is not None and part.unit is not None:
        # After scaling by zero the weights are zero too, and any divisor will do.
        weights = weights / jnp.where(part.unit == 0, 1, part.unit)
    return Contribution(_from_keys(part.ids, height), part.rows, weights, part.segments)


def claimed_distinct(part: Hidden, batch_shape: tuple[int, ...] = ()) -> Hidden:
    """`part`, with the claim that its ids differ."""
    count = math.prod(part.ids.shape[len(batch_shape) :])
    return part._replace(claim=jnp.zeros((*batch_shape, 0, count), bool))


def is_distinct(part: Hidden) -> bool:
    """Whether `part` holds just the ids that were claimed to differ."""
    if part.claim is None:
        return False
    *batch_shape, _, count = part.claim.shape
    return math.prod(part.ids.shape[len(batch_shape) :]) == count


def _as_keys(ids: Array, height: int) -> Array:
    # No id is stored as 0, so that the `zeros_like` of a gradient touches no row.
    stored = jnp.where(ids < height, ids + 1, 0)
    words = lax.bitcast_convert_type(stored, jnp.uint32)
    if ids.dtype.itemsize == 4:
        words = words[..., None]
    count = words.shape[-1]
    impl = key_type(count, f"jaxonehot_ids{32 * count}", f"RowSparse ids: {ADVICE}")
    return jax.random.wrap_key_data(words, impl=impl)


def _from_keys(keys: Array, height: int) -> Array:
    words = jax.random.key_data(keys)
    if words.shape[-1] == 1:
        stored = lax.bitcast_convert_type(words[..., 0], jnp.int32)
    else:
        stored = lax.bitcast_convert_type(words, jnp.int64)
    return jnp.where(stored > 0, stored - 1, height)


@functools.cache
def key_type(words: int, name: str, tag: str) -> Any:
    """A kind of PRNG key that draws nothing. JAX prints `tag` when it refuses arithmetic on one."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(f"These are not random keys but {tag}.")

    draws = dict.fromkeys(["seed", "split", "random_bits", "fold_in"], refuse)
    return define_prng_impl(key_shape=(words,), name=name, tag=tag, **draws)
