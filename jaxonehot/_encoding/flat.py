"""The flat form of ragged bags, whose memory follows the nonzeros."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import batching
from numpy.lib.array_utils import normalize_axis_index

from jaxonehot import _kernels
from jaxonehot._core.arrays import is_on_host, namespace_of, wide_dtype
from jaxonehot._core.ids import PAD, is_bad, past_the_end, poison
from jaxonehot._core.sharding import joined_spec, partitioned, spec_of, vary_like
from jaxonehot._encoding.bags import (
    Bags,
    Padded,
    Reduction,
    add_to_classes,
    for_kernels,
    index,
    is_concrete,
    product_dtype,
    row_spec,
)
from jaxonehot._kernels import Entries, add_rows, read_rows
from jaxonehot._kernels.packed import Table

_SEGMENT = {"sum": jax.ops.segment_sum, "min": jax.ops.segment_min, "max": jax.ops.segment_max}
_LEAVES = ("ids", "weights", "rows", "select")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Flat(Bags):
    """`size` entries in `num_rows` rows. `rows` holds the row of each entry, and never goes down.

    `select` is None, or an array of row numbers. The bags are then those rows, in its shape:

        ids=[0, 2, 1], rows=[0, 0, 2], select=None      [[0, 2], [], [1]]
        ids=[0, 2, 1], rows=[0, 0, 2], select=[2, 0]    [[1], [0, 2]]

    That is how a traced index, a reshape and `vmap` leave the entries where they are: a product is
    computed once for all rows, and then indexed.

    All leaves may share leading axes, as they do in a stack of batches. `merged` removes them.
    """

    ids: Any
    weights: Any
    rows: Any
    select: Any
    num_rows: int
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        if self.ids.shape[-1:] != (self.size,):
            raise ValueError(
                f"The {self.size} entries of a ragged MultiHot were cut to shape {self.ids.shape}. "
                "They are stored flat, so scan, lax.map, shard_map and tree.map cannot split them "
                "into rows. Pass x.padded() instead, or use x[i], jax.vmap or jaxonehot.batches."
            )
        return (*self.ids.shape[:-1], self.num_rows) if self.select is None else self.select.shape

    @property
    def spec(self) -> tuple[Any, ...]:
        return (None,) * len(self.shape) if self.select is None else spec_of(self.select)

    def merged(self) -> "Flat":
        shape, stack = self.shape, self.ids.shape[:-1]
        if not stack:
            return self
        count = math.prod(stack)
        first = np.arange(count, dtype=np.int32).reshape(stack) * np.int32(self.num_rows)
        select = self.selection() + first.reshape(stack + (1,) * (len(shape) - len(stack)))
        entries = self.ids, self.weights, self.rows + first[..., None]
        ids, weights, rows = jax.tree.map(lambda array: array.ravel(), entries)
        return Flat(ids, weights, rows, select, count * self.num_rows, count * self.size)

    def selection(self) -> Any:
        """The row number of each bag."""
        return np.arange(self.num_rows, dtype=np.int32) if self.select is None else self.select

    def selected_ids(self) -> Any:
        """`ids`, with `PAD` for the entries of rows that are not selected."""
        if self.select is None:
            return self.ids
        if is_on_host((self.ids, self.rows, self.select)):
            return np.where(np.isin(self.rows, self.select), self.ids, PAD)
        return self._ids_of_marked_rows(_mark, self.select)

    def _ids_of_marked_rows(self, mark: Callable[[Array, Array], Array], select: Array) -> Array:
        """`selected_ids` on the device. `mark` sets the rows at `select` in a vector of zeros."""

        def run(ids: Array, rows: Array, select: Array) -> Array:
            marked = mark(jnp.zeros(self.num_rows, jnp.int32), select)
            return jnp.where(read_rows(marked, rows) > 0, ids, PAD)

        return partitioned(run, self.ids, self.rows, select, out_specs=jax.P)

    def reduce(self, how: Reduction, entries: Array) -> Array:
        if how == "sum":
            _kernels.warn_if_slow_to_collide(entries)
        return _SEGMENT[how](entries, self.rows, self.num_rows, indices_are_sorted=True)

    def per_entry(self, stored: Array) -> Array:
        return read_rows(stored, self.rows)

    def arrange(self, stored: Array) -> Array:
        return stored if self.select is None else read_rows(stored, self.select)

    def product(self, table: Table) -> Array:
        return _product(self, table)

    def transposed_product(self, y: Array, num_classes: int) -> Array:
        return _transposed_product(self, y, num_classes)

    def dense(self, num_classes: int) -> Array:
        weights, ids = self.masked_weights(), past_the_end(self.ids, num_classes)
        zeros = jnp.zeros((math.prod(self.shape), num_classes), weights.dtype)
        if self.select is None:
            return zeros.at[self.rows, ids].add(weights, mode="drop")
        # Each selected row is built once, at the first place that names it.
        places = jnp.arange(len(zeros), dtype=jnp.int32)
        first = jax.ops.segment_min(places, self.select.ravel(), self.num_rows)
        dense = zeros.at[self.per_entry(first), ids].add(weights, mode="drop")
        return read_rows(dense, self.arrange(first))

    def rearranged(self, fun: Callable[[Any], Any]) -> "Flat":
        select = fun(self.selection())
        if self.select is None and select.shape == self.shape:
            return self
        return dataclasses.replace(self, select=namespace_of(self).asarray(select))

    def indexed(self, key: tuple[Any, ...]) -> Bags:
        select = self._rows_at(key)
        if is_concrete((self.ids, self.rows, select)):
            return jax.tree.map(namespace_of(self).asarray, self.compacted(np.asarray(select)))
        # Entries of other rows become padding, so that a gradient does not count them as touched.
        select = jnp.asarray(select)
        return dataclasses.replace(
            self, ids=self._ids_of_marked_rows(_mark_for_all, select), select=select
        )

    def _rows_at(self, key: tuple[Any, ...]) -> Any:
        if self.select is None and len(key) == 1 and is_concrete(key):
            # Indexing `selection()` would first list every row, however few are wanted.
            if isinstance(key[0], slice):
                return np.arange(*key[0].indices(self.num_rows))
            if np.issubdtype(np.asarray(key[0]).dtype, np.signedinteger):
                return np.asarray(key[0], np.int64) % max(self.num_rows, 1)
        select = self.selection()
        return index(np.asarray(select) if is_concrete(select) else select, key)

    def compacted(self, select: np.ndarray, size: int | None = None) -> Bags:
        """A host copy of the rows at `select`, without padding or else padded to `size` entries.

        Only the weights may be traced.
        """
        ids, rows = np.asarray(self.ids), np.asarray(self.rows)
        wanted = select.ravel().astype(rows.dtype)
        starts = np.searchsorted(rows, wanted)
        lengths = np.searchsorted(rows, wanted, side="right") - starts
        new_rows = np.repeat(np.arange(wanted.size, dtype=np.int32), lengths)
        # Each new entry lies as far into its row as the old one that it copies.
        places = np.arange(new_rows.size) + (starts - (np.cumsum(lengths) - lengths))[new_rows]
        kept = ids[places] != PAD
        places, new_rows = places[kept], new_rows[kept]
        spare = (0, 0 if size is None else size - places.size)
        ids, weights = np.pad(ids[places], spare, constant_values=PAD), self.weights
        if weights is not None:
            xp = np if is_concrete(weights) else jnp
            weights = xp.pad(index(xp.asarray(weights), (places,)), spare)
        if not select.ndim:
            return Padded(ids, weights)
        new_rows = np.pad(new_rows, spare, constant_values=wanted.size - 1)
        layout = np.arange(wanted.size, dtype=np.int32).reshape(select.shape)
        new_select = layout if select.ndim > 1 else None
        return Flat(ids, weights, new_rows, new_select, wanted.size, ids.size)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[int, int]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, (self.num_rows, self.size)

    @classmethod
    def tree_unflatten(cls, sizes: tuple[int, int], leaves: Any) -> Any:
        # `eqx.filter_vmap` gives each leaf an axis, but `jax.vmap` wants one for the whole node.
        axes = [leaf for leaf in leaves if leaf is not None]
        if axes and all(type(axis) is int and axis == 0 for axis in axes):
            return 0
        return cls(*leaves, *sizes)  # type: ignore[call-arg]


def as_flat(bags: Bags) -> Flat:
    """`bags` in the flat form."""
    if isinstance(bags, Flat):
        return bags
    count, width = math.prod(bags.shape), bags.ids.shape[-1]
    rows = np.repeat(np.arange(count, dtype=np.int32), width)
    ids, weights = jax.tree.map(lambda array: array.ravel(), (bags.ids, bags.weights))
    flat = Flat(ids, weights, rows, None, count, count * width)
    return flat.rearranged(lambda select: select.reshape(bags.shape))


def _mark(zeros: Array, select: Array) -> Array:
    return zeros.at[select.ravel()].set(1, mode="drop")


_mark_for_all = jax.custom_batching.custom_vmap(_mark)


@_mark_for_all.def_vmap
def _mark_once(_: int, __: Any, zeros: Array, select: Array) -> tuple[Array, bool]:
    # One mask for the whole batch keeps the entries unmapped, and so their product too.
    return _mark_for_all(jnp.zeros(zeros.shape[-1], zeros.dtype), select), False


def _holds_a_bad_id(flat: Flat, num_classes: int) -> Array:
    """Whether each row holds a bad id.

    On a CPU, counting them in each row takes as long as pooling, so it is skipped if there is none.
    """

    def if_none_is_bad(marks: Array, rows: Array) -> list[Array]:
        counts = poison(jnp.zeros(flat.num_rows, jnp.float32), marks.any())
        return [vary_like(counts, rows)]

    def otherwise(marks: Array, rows: Array) -> list[Array]:
        counts = dataclasses.replace(flat, rows=rows).reduce("sum", marks.astype(jnp.int32))
        return [counts.astype(jnp.float32)]

    marks = is_bad(flat.ids, num_classes)
    (counts,) = _kernels.quick_if_finite(if_none_is_bad, otherwise, marks, flat.rows)
    return counts > 0


@jax.jit
def _product(flat: Flat, table: Table) -> Array:
    def run(flat: Flat, table: Table) -> Array:
        entries = for_kernels(Entries(flat.ids, flat.weights, flat.rows), table, len(table))
        sums = _kernels.pool(table, entries, flat.num_rows)
        return poison(flat.arrange(sums), flat.arrange(_holds_a_bad_id(flat, len(table))))

    specs = lambda: joined_spec(flat.spec, row_spec(table))
    return partitioned(run, flat, table, out_specs=specs)


@jax.jit(static_argnums=2)
def _transposed_product(flat: Flat, y: Array, num_classes: int) -> Array:
    batch = len(flat.shape)

    def run(flat: Flat, y: Array) -> Array:
        y = y.astype(wide_dtype(product_dtype(y, flat.weights)))
        if flat.select is not None:
            y = add_rows(jnp.zeros((flat.num_rows, *y.shape[batch:]), y.dtype), flat.select, y)
        entries = Entries(flat.selected_ids(), flat.weights, flat.rows)
        return add_to_classes(y, entries, num_classes)

    return partitioned(run, flat, y, out_specs=lambda: jax.P(None, *spec_of(y)[batch:]))


# `vmap` over ragged bags maps only `select`, so that all examples share one copy of the entries.


def _enter_vmap(enter: Callable[..., Any], _: Any, flat: Flat, axis: int | None) -> Flat:
    if axis is None:
        return flat
    axis = normalize_axis_index(axis, len(flat.shape), "vmap maps batch axes only")
    if axis < flat.ids.ndim - 1:
        return jax.tree.map(lambda leaf: enter(leaf, axis), flat)
    flat = flat.merged()
    return dataclasses.replace(flat, select=enter(_traced_selection(flat), axis))


def _traced_selection(flat: Flat) -> Array:
    """`flat.selection()` as a JAX array.

    Unlike a constant, a range shows XLA's partitioner that each device reads its own bags.
    """
    if flat.select is None:
        return jnp.arange(flat.num_rows, dtype=jnp.int32)
    return jnp.asarray(flat.select)


def _leave_vmap(leave: Callable[..., Any], size: int, flat: Flat, axis: int | None) -> Flat:
    if axis is None or flat.ids is None:  # `nnx.vmap` returns its arguments, emptied.
        return jax.tree.map(lambda leaf: leave(size, leaf, None), flat)
    flat = flat.merged()
    try:
        entries = _leave_vmap(leave, size, dataclasses.replace(flat, select=None), None)
    except Exception:
        # The entries are mapped. JAX has no public way to ask, nor a public name for this error.
        stack = jax.tree.map(lambda leaf: leave(size, leaf, 0), flat)
        if axis == 0:
            return stack
        stack = stack.merged()
        return dataclasses.replace(stack, select=jnp.moveaxis(stack.select, 0, axis))
    return dataclasses.replace(entries, select=leave(size, jnp.asarray(flat.selection()), axis))


batching.register_vmappable(Flat, int, int, _enter_vmap, _leave_vmap, None)
