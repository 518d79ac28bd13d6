"""How a one-hot is held without being built, and the patterns of equations that make one.

An array that is one number nearly everywhere is held as `HotEntries`: the ids and values of its
other entries. With 6 classes, `jnp.concatenate([one_hot(1, 4) + one_hot(3, 4), [0.5, 7.0]])` is

    ids      [1, 3, 4, 5]
    values   [1, 1, 0.5, 7]
    blocks   one, of 2 entries from entry 2, which are the classes from 4 on
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.ids import PAD, id_dtype, is_bad, is_class
from jaxonehot._core.sharding import unsplit
from jaxonehot._encoding.array_methods import tag_p
from jaxonehot._encoding.bags import Padded
from jaxonehot._encoding.base import Encoding
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import all_built, built, conform
from jaxonehot._jaxpr.row_rules import are_static, axes_other_than
from jaxonehot._sparsify.constants import InspectedThunk, counting, known_fill, unrepeated

BAD = PAD - 1
"""The id that stands for any bad one. It stays bad wherever the classes are moved."""

MOST_COMPARED = 512
"""No more ids of a bag than this are compared with each other."""


class DenseBlock(NamedTuple):
    """Entries whose ids are consecutive and fixed. They take a matrix product, and no lookup."""

    first_entry: int
    first_class: int
    size: int


class HotEntries(NamedTuple):
    """An array, as a bag of entries for each index along its axes other than `class_axis`.

    `ids` and `values` have those other axes, or size 1 where they repeat, and then an axis of
    entries.
    """

    ids: Array
    values: Array
    class_axis: int
    background: np.ndarray
    """The number at all other places."""
    is_distinct: bool = True
    """Whether the ids of a bag differ. If not, their values add, and the background is 0."""
    blocks: tuple[DenseBlock, ...] = ()
    is_unit: bool = False
    """Whether each value is known to be 1, so that a lookup needs no weights."""
    ragged: Callable[[Array], Array] | None = None
    """If the array is made from ragged bags, their products with a table. The ids then number those
    bags, and only linear operations that leave the classes alone can be followed."""

    @property
    def width(self) -> int:
        """The number of entries in a bag."""
        return self.ids.shape[-1]

    def spread(self, shape: Sequence[int]) -> "HotEntries":
        """The same, with `ids` and `values` broadcast in full for an array of this `shape`."""
        full = (*shape[: self.class_axis], *shape[self.class_axis + 1 :], self.width)
        ids = jnp.broadcast_to(self.ids, full)
        return self._replace(ids=ids, values=jnp.broadcast_to(self.values, full))

    def shifted(self, offset: Any) -> "HotEntries":
        """The same, with `offset` added to each class."""
        return self._replace(ids=jnp.where(self.ids >= 0, self.ids + offset, self.ids))

    def at(self, ids: Array) -> Array:
        """The array's entries at other `ids`, which broadcast against ours but for their width."""
        matches = ids[..., :, None] == self.ids[..., None, :]
        sums = jnp.where(matches, self.values[..., None, :], 0).sum(-1).astype(self.values.dtype)
        return jnp.where(matches.any(-1), sums, self.background.astype(sums.dtype))

    def with_wrapped_sums(self) -> "HotEntries | None":
        """The same, with the values at each id added up if they are narrow integers.

        Such a sum may wrap around, so it cannot be left to a later product in floats. The result is
        None if a bag has too many ids to compare.
        """
        dtype = self.values.dtype
        if self.is_distinct or not jnp.issubdtype(dtype, jnp.integer) or dtype.itemsize >= 4:
            return self
        if not can_compare(self.ids):
            return None
        ids = without_repeats(self.ids)
        return HotEntries(ids, self.at(ids), self.class_axis, self.background)


def joined(hots: Sequence[HotEntries], is_distinct: bool) -> HotEntries:
    """The entries of all `hots`, which are `spread` and have the same background."""
    blocks: list[DenseBlock] = []
    width = 0
    for hot in hots:
        blocks += [block._replace(first_entry=block.first_entry + width) for block in hot.blocks]
        width += hot.width
    ids = jnp.concatenate([hot.ids for hot in hots], -1)
    values = jnp.concatenate([hot.values for hot in hots], -1)
    is_unit = all(hot.is_unit for hot in hots)
    first = hots[0]
    return HotEntries(
        ids, values, first.class_axis, first.background, is_distinct, tuple(blocks), is_unit
    )


def can_compare(ids: Array) -> bool:
    """Whether the ids of a bag are few enough to be compared with each other."""
    return are_static(ids.shape, [-1]) and ids.shape[-1] <= MOST_COMPARED


def without_repeats(ids: Array) -> Array:
    """`ids`, with `PAD` for each that came earlier in its bag."""
    is_earlier = np.tri(ids.shape[-1], k=-1, dtype=bool)
    matches = ids[..., :, None] == ids[..., None, :]
    return jnp.where((matches & jnp.broadcast_to(is_earlier, matches.shape)).any(-1), PAD, ids)


def folded(array: Array, axes: Sequence[int]) -> Array:
    """`array`, with `axes` made part of its last one."""
    kept = array.ndim - len(axes) - 1
    array = jnp.moveaxis(array, axes, range(kept, array.ndim - 1))
    return lax.collapse(array, kept)


# The patterns. Each gives None if its equation does not make a one-hot.


def _compared(eqn: Eqn, args: list[Any]) -> HotEntries | None:
    """`ids[..., None] == jnp.arange(n)`, along any axis. `jnp.eye` is made so too."""
    shape = eqn.outvars[0].aval.shape
    options = []
    for side in (0, 1):
        if count := counting(args[side]):
            axis, first = count
            options.append((shape[axis], axis, first, 1 - side))

    # If both sides count, the classes are taken to be the longer one.
    for size, axis, first, side in sorted(options, reverse=True):
        ids = unsplit(unrepeated(args[side]))
        ids = ids.reshape(ids.shape or (1,) * len(shape))
        # Data that varies along the classes are no ids.
        if ids.shape[axis] != 1:
            continue
        ids = jnp.moveaxis(ids, axis, -1)
        scalar = ids.dtype.type
        is_inside = (ids >= scalar(first)) & (ids <= scalar(first + size - 1))
        dtype = id_dtype(size)
        ids = jnp.where(is_inside, ids.astype(dtype) - np.asarray(first).astype(dtype), PAD)
        at_ids = eqn.primitive.name == "eq"
        return HotEntries(
            ids, jnp.full(ids.shape, at_ids), axis, np.asarray(not at_ids), is_unit=at_ids
        )
    return None


def _for_each_encoding(tag: Eqn, leaves: list[Any], fun: Callable[[Encoding], Any]) -> Any:
    """`fun` of the encoding that `tag` holds, under each `vmap` that has batched the tag."""
    mapped_fun = lambda *leaves: fun(tag.params["treedef"].unflatten(leaves))
    for has_axis in reversed(tag.params["mapped"]):
        mapped_fun = jax.vmap(mapped_fun, tuple(0 if flag else None for flag in has_axis))
    return mapped_fun(*leaves)


def densified(tag: Eqn, leaves: list[Any]) -> list[Array]:
    """The matrix that `tag` marks, from its other operands."""
    dense = _for_each_encoding(tag, all_built(leaves), lambda x: x.todense())
    return [conform(dense, tag.outvars[0].aval)]


def _tagged(eqn: Eqn, args: list[Any]) -> HotEntries:
    """The dense form of a `OneHot` or a `MultiHot`, inside the `vmap`s that it was made in."""
    aval = eqn.outvars[0].aval
    leaves = list(map(jnp.asarray, all_built(args[1:])))
    zero = np.zeros((), aval.dtype)
    for_each = functools.partial(_for_each_encoding, eqn, leaves)

    def entries(x: Encoding) -> tuple[Array, Array | None] | None:
        bags = x._bags()
        if not isinstance(bags, Padded):
            return None
        ids = jnp.where(is_bad(bags.ids, x.num_classes), BAD, bags.ids)
        if bags.weights is None:
            return ids, None
        return ids, jnp.where(is_class(ids, x.num_classes), bags.weights, 0).astype(aval.dtype)

    if found := for_each(entries):
        ids, weights = jax.tree.map(unsplit, found)
        values = jnp.ones(ids.shape, aval.dtype) if weights is None else weights
        return HotEntries(
            ids, values, aval.ndim - 1, zero, ids.shape[-1] == 1, is_unit=weights is None
        )

    def products(table: Array) -> Array:
        return lax.collapse(unsplit(for_each(lambda x: x @ table)), 0, aval.ndim - 1)

    # Ragged bags have no fixed width. Each stands as one id, its own number, into `products`.
    bags = jnp.arange(math.prod(aval.shape[:-1])).reshape(*aval.shape[:-1], 1)
    ones = jnp.ones(bags.shape, aval.dtype)
    return HotEntries(
        bags, ones, aval.ndim - 1, zero, is_distinct=False, is_unit=True, ragged=products
    )


def _scattered(eqn: Eqn, args: list[Any]) -> HotEntries | None:
    """`jnp.zeros((n, classes)).at[jnp.arange(n), ids].set(1)`, or `.add`, and `jnp.bincount`."""
    target, indices, updates = args
    shape = eqn.outvars[0].aval.shape
    index_shape = eqn.invars[1].aval.shape[:-1]
    numbers = eqn.params["dimension_numbers"]
    background = known_fill(target)
    adds = eqn.primitive.name == "scatter-add"
    is_apply = not adds and eqn.params["update_jaxpr"] is not None
    if background is None or background or numbers.update_window_dims or is_apply:
        return None

    # Each axis but that of the classes must be indexed by a count along an axis of the indices.
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    counted_along = dict(zip(*batching, strict=True))
    columns = dict(zip(numbers.scatter_dims_to_operand_dims, _columns(indices), strict=False))
    for axis, column in columns.items():
        count = counting(column)
        if count and count[1] == 0 and index_shape[count[0]] == shape[axis]:
            counted_along[axis] = count[0]
    others = axes_other_than(counted_along, len(shape))
    order = [counted_along[axis] for axis in sorted(counted_along)]
    if len(others) != 1 or len(set(order)) < len(order) or 0 in index_shape:
        return None
    (class_axis,) = others
    if class_axis not in numbers.scatter_dims_to_operand_dims or not are_static(shape, others):
        return None

    def in_bags(per_index: Array) -> Array:
        per_index = jnp.moveaxis(per_index, order, range(len(order)))
        return per_index.reshape(*per_index.shape[: len(order)], -1)

    column = numbers.scatter_dims_to_operand_dims.index(class_axis)
    ids = in_bags(unsplit(jnp.asarray(built(indices)))[..., column]).astype(int)
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        ids = jnp.clip(ids, 0, shape[class_axis] - 1)
    ids = jnp.where(is_class(ids, shape[class_axis]), ids, PAD).astype(id_dtype(shape[class_axis]))
    hot = HotEntries(ids, in_bags(unsplit(jnp.asarray(built(updates)))), class_axis, background)
    if hot.width == 1:
        return hot
    if adds:
        return hot._replace(is_distinct=False)
    if known_fill(updates) is None or not can_compare(hot.ids):
        return None  # JAX does not say which of several values for one place is kept.
    return hot._replace(ids=without_repeats(ids))


def _columns(indices: Any) -> list[Any]:
    """What was joined into the `indices` of a scatter, if that was one column for each axis."""
    if isinstance(indices, InspectedThunk) and indices.eqn.primitive.name == "concatenate":
        is_along_last_axis = indices.eqn.params["dimension"] == indices.aval.ndim - 1
        if is_along_last_axis and all(var.aval.shape[-1] == 1 for var in indices.eqn.invars):
            return indices.args
    return []


PATTERNS: dict[str, Callable[[Eqn, list[Any]], HotEntries | None]] = {
    **dict.fromkeys(["eq", "ne"], _compared),
    **dict.fromkeys(["scatter", "scatter-add"], _scattered),
    tag_p.name: _tagged,
}
