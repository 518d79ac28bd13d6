"""Sums and maxima of a sparse array, computed from its entries."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.ids import PAD, is_bad, poison
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.bags import Bags
from jaxonehot._encoding.flat import Flat, as_flat


@jax.jit(static_argnums=(1, 2))
def total(bags: Bags, num_classes: int, axes: tuple[int, ...]) -> Array:
    """The sum over the non-negative `axes`, in the wide dtype."""
    class_axis = len(bags.shape)
    summed = tuple(axis for axis in axes if axis != class_axis)
    kept = tuple(axis for axis in range(class_axis) if axis not in axes)

    def over_classes(bags: Bags) -> Array:
        sums = bags.arrange(bags.reduce("sum", bags.masked_weights()))
        return bags.poisoned(sums, num_classes).sum(summed)

    def over_batch(bags: Bags) -> Array:
        fun = lambda bags: _class_totals(bags, num_classes)
        for done, axis in reversed(list(enumerate(kept))):
            fun = jax.vmap(fun, in_axes=axis - done)
        return fun(bags)

    specs = lambda: jax.P(*(bags.spec[axis] for axis in kept))
    return partitioned(over_classes if class_axis in axes else over_batch, bags, out_specs=specs)


def _class_totals(bags: Bags, num_classes: int) -> Array:
    # Ones are counted as integers, since a float32 counter stops at 2**24.
    sums = bags.transposed_product(jnp.ones(bags.shape, jnp.int32), num_classes)
    return poison(sums.astype(jnp.float32), (sums < 0).any()) if bags.weights is None else sums


@jax.jit(static_argnums=(1, 2))
def argmax(bags: Bags, num_classes: int, flatten: bool) -> Array:
    """The first greatest class of each bag, or with `flatten` the place in the whole array."""
    dtype = jnp.result_type(int)
    if flatten and math.prod(bags.shape) * num_classes > np.iinfo(dtype).max:
        raise ValueError(
            f"A place in an array of shape {(*bags.shape, num_classes)} does not fit in {dtype}. "
            "For the class of each example, use x.argmax(-1)."
        )

    def run(bags: Bags) -> Array:
        best, place = _maxima(bags, num_classes)
        place = bags.poisoned(place.astype(dtype), num_classes)
        if not flatten:
            return place
        row = best.argmax()
        return poison(row * num_classes + place.ravel()[row], (place < 0).any())

    return partitioned(run, bags, out_specs=lambda: jax.P() if flatten else jax.P(*bags.spec))


def _maxima(bags: Bags, num_classes: int) -> tuple[Array, Array]:
    """The greatest value of each dense row, zeros included, and its first class."""
    if not isinstance(bags, Flat) and bags.weights is None and bags.ids.shape[-1] == 1:
        return bags.masked_weights()[..., 0], jnp.maximum(bags.ids[..., 0], 0)
    flat, distinct, values = _sorted_and_merged(as_flat(bags), num_classes)
    low = -jnp.inf if jnp.issubdtype(values.dtype, jnp.floating) else jnp.iinfo(values.dtype).min
    best = flat.reduce("max", jnp.where(distinct, values, low))
    count = flat.reduce("sum", distinct.astype(jnp.int32))
    best = jnp.where(count < num_classes, jnp.maximum(best, 0), best)
    wins = distinct & ((values == flat.per_entry(best)) | jnp.isnan(values))
    place = flat.reduce("min", jnp.where(wins, flat.ids, num_classes))
    # The first class that is not stored is where a row's sorted ids stop matching their ranks.
    rank = jnp.cumsum(distinct) - 1 - flat.per_entry(jnp.cumsum(count) - count)
    first_zero = flat.reduce("sum", (distinct & (flat.ids == rank)).astype(jnp.int32))
    place = jnp.where(best == 0, jnp.minimum(place, first_zero), place)
    return flat.arrange(best), flat.arrange(place)


def _sorted_and_merged(flat: Flat, num_classes: int) -> tuple[Any, Array, Array]:
    """The entries in order, a mask of the first of each class in a row, and that class's sum."""
    rows, ids, weights = lax.sort((flat.rows, flat.ids, flat.masked_weights()), num_keys=2)
    opens = (jnp.arange(flat.size) == 0) | (rows != jnp.roll(rows, 1)) | (ids != jnp.roll(ids, 1))
    run = jnp.cumsum(opens) - 1
    values = jax.ops.segment_sum(weights, run, flat.size, indices_are_sorted=True)[run]
    distinct = opens & (ids != PAD) & ~is_bad(ids, num_classes)
    return Flat(ids, None, rows, flat.select, flat.num_rows, flat.size), distinct, values
