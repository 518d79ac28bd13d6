"""How the entries of an encoding are stored, and their two products with a dense array.

The products follow the rules for ids, and run on any mesh. Their results are in the `wide_dtype`,
so that a caller who adds or scales them further rounds only once.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot import _kernels
from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import PAD, is_bad, is_class, past_the_end, poison
from jaxonehot._core.sharding import joined_spec, partitioned, spec_of
from jaxonehot._kernels import Entries
from jaxonehot._kernels.packed import PackedTable, Table

Reduction = Literal["sum", "min", "max"]


class Bags(abc.ABC):
    """Canonical `ids` and their `weights` (None for ones), grouped into bags.

    Code that works on either form computes a value for each entry, `reduce`s these to one for each
    stored bag, and ends with `arrange`. This gives the total weight of each example:

        bags.arrange(bags.reduce("sum", bags.masked_weights()))
    """

    ids: Any
    weights: Any

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The batch shape."""

    @property
    @abc.abstractmethod
    def spec(self) -> tuple[Any, ...]:
        """The Explicit mesh axes of each batch axis."""

    @abc.abstractmethod
    def reduce(self, how: Reduction, entries: Array) -> Array:
        """One value for each stored bag; the identity of `how` for an empty one."""

    @abc.abstractmethod
    def per_entry(self, stored: Array) -> Array:
        """Give each entry the value of its bag."""

    @abc.abstractmethod
    def arrange(self, stored: Array) -> Array:
        """Lay the values of the stored bags out in the batch shape."""

    @abc.abstractmethod
    def product(self, table: Table) -> Array:
        """`x @ table`, in the wide dtype."""

    @abc.abstractmethod
    def transposed_product(self, y: Array, num_classes: int) -> Array:
        """`x.T @ y`, in the wide dtype."""

    @abc.abstractmethod
    def dense(self, num_classes: int) -> Array:
        """The dense array, in the wide dtype and without the NaNs of bad ids."""

    @abc.abstractmethod
    def rearranged(self, fun: Callable[[Any], Any]) -> "Bags":
        """Reorder the bags. `fun` reshapes or transposes the leading axes of an array."""

    @abc.abstractmethod
    def indexed(self, key: tuple[Any, ...]) -> "Bags":
        """The bags at `key`, an index into the batch axes that has no ellipsis."""

    def merged(self) -> Self:
        """The same bags, with a stack of batches joined into one, as the other methods need."""
        return self

    def count(self, where: Array) -> Array:
        """How many entries of each bag `where` marks."""
        return self.arrange(self.reduce("sum", where.astype(jnp.int32)))

    def poisoned(self, values: Array, num_classes: int) -> Array:
        """`values`, with NaN for each bag that holds a bad id."""
        return poison(values, self.count(is_bad(self.ids, num_classes)) > 0)

    def masked_weights(self) -> Array:
        """The weight of each entry in the wide dtype, and 0 for padding."""
        if self.weights is None:
            return (self.ids != PAD).astype(jnp.float32)
        dtype = wide_dtype(self.weights.dtype)
        return jnp.where(self.ids != PAD, self.weights, 0).astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded(Bags):
    """Bags of equal width: `ids` and `weights` have shape `(..., K)`."""

    ids: Any
    weights: Any

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.ids.shape:
            raise ValueError(
                "The ids of this MultiHot have lost their last axis, which holds each bag. "
                "vmap and scan can run over its batch axes only."
            )
        return self.ids.shape[:-1]

    @property
    def spec(self) -> tuple[Any, ...]:
        return spec_of(self.ids)[:-1]

    def reduce(self, how: Reduction, entries: Array) -> Array:
        axis = self.ids.ndim - 1
        if how == "sum":
            return entries.sum(axis, dtype=entries.dtype)
        low, high = extremes(entries.dtype)
        if how == "max":
            return entries.max(axis, initial=low)
        return entries.min(axis, initial=high)

    def per_entry(self, stored: Array) -> Array:
        return jnp.expand_dims(stored, self.ids.ndim - 1)

    def arrange(self, stored: Array) -> Array:
        return stored

    def product(self, table: Table) -> Array:
        return sum_bags(table, Entries(self.ids, self.weights))

    def transposed_product(self, y: Array, num_classes: int) -> Array:
        return add_to_classes(y, Entries(self.ids, self.weights), num_classes)

    def dense(self, num_classes: int) -> Array:
        weights = self.masked_weights()
        if self.ids.shape[-1] == 1:
            # A comparison fuses into whatever reads it, where a scatter would be stored.
            classes = jnp.arange(num_classes, dtype=self.ids.dtype)
            return jnp.where(self.ids == lax.broadcast_to_rank(classes, self.ids.ndim), weights, 0)
        batch = jnp.indices(self.ids.shape, sparse=True)[:-1]
        zeros = jnp.zeros((*self.shape, num_classes), weights.dtype)
        return zeros.at[(*batch, past_the_end(self.ids, num_classes))].add(weights, mode="drop")

    def rearranged(self, fun: Callable[[Any], Any]) -> "Padded":
        return jax.tree.map(fun, self)

    def indexed(self, key: tuple[Any, ...]) -> "Padded":
        return self.rearranged(lambda array: index(array, key))


def extremes(dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest value of `dtype`."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype), np.array(jnp.iinfo(dtype).max, dtype)
    return np.array(-np.inf, dtype), np.array(np.inf, dtype)


def is_concrete(tree: Any) -> bool:
    """Whether every value in `tree` is known now."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def index(array: Any, key: tuple[Any, ...]) -> Any:
    """`array[key]`, also on an Explicit mesh and for a NumPy array with a traced key."""
    if isinstance(array, np.ndarray) and is_concrete(key):
        return np.asarray(array[key])
    traced = {i: k for i, k in enumerate(key) if isinstance(k, jax.core.Tracer)}

    def take(array: Array, traced: dict[int, Array]) -> Array:
        return array[tuple(traced.get(i, k) for i, k in enumerate(key))]

    array = jnp.asarray(array)
    return partitioned(take, array, traced, out_specs=lambda: _indexed_spec(array, key))


def _indexed_spec(array: Array, key: tuple[Any, ...]) -> jax.P:
    """How `array[key]` is split: like a lone index array, or along the leading axes taken whole."""
    if len(key) == 1 and isinstance(key[0], jax.Array):
        return jax.P(*spec_of(key[0]))
    kept = 0
    while kept < len(key) and isinstance(key[kept], slice) and key[kept] == slice(None):
        kept += 1
    # Index arrays that stand apart move their axes to the front.
    may_move = len(key) - kept > 1 and any(getattr(k, "ndim", 0) for k in key)
    return jax.P() if may_move else jax.P(*spec_of(array)[:kept])


# The products. Their `Entries` hold canonical ids.


def product_dtype(dense: Table, weights: Table | None, adds: bool = True) -> np.dtype:
    """The dtype of a product. Without weights it is the dense operand's.

    Booleans are counted. Small integers are widened if the product `adds` them, or they would wrap.
    """
    factors = [x.dtype if isinstance(x, PackedTable) else x for x in (dense, weights)]
    dtype = jnp.result_type(*jax.tree.leaves(factors))
    if dtype == jnp.bool_:
        return jnp.result_type(int)
    if adds and jnp.issubdtype(dtype, jnp.integer):
        return wide_dtype(dtype)
    return dtype


def row_spec(table: Table) -> tuple[Any, ...]:
    """The Explicit mesh axes that split each row of `table`."""
    if isinstance(table, PackedTable):
        return (None,) * len(table.row_shape)
    return spec_of(table)[1:]


def narrowed(product: Array, dtype: np.dtype) -> Array:
    """A wide `product` in `dtype`. The integer that marks a bad id stays such a mark."""
    if product.dtype == dtype or not jnp.issubdtype(dtype, jnp.integer):
        return product.astype(dtype)
    return poison(product.astype(dtype), product == np.iinfo(product.dtype).min)


@jax.jit
def sum_bags(table: Table, entries: Entries) -> Array:
    """Each padded bag's weighted sum of rows. A bag that holds a bad id gives NaN."""

    def run(table: Table, entries: Entries) -> Array:
        sums = _kernels.pool(table, for_kernels(entries, table, len(table)))
        return poison(sums, is_bad(entries.ids, len(table)).any(-1))

    specs = lambda: joined_spec(spec_of(entries.ids)[:-1], row_spec(table))
    return partitioned(run, table, entries, out_specs=specs)


@jax.jit(static_argnums=2)
def add_to_classes(rows: Array, entries: Entries, num_classes: int) -> Array:
    """The transpose of pooling: add each bag's row to the classes that the bag names.

    A bad id belongs to no class, so it makes the whole result NaN.
    """

    def run(rows: Array, entries: Entries) -> Array:
        rows = rows.astype(wide_dtype(product_dtype(rows, entries.weights)))
        # After a bad id no row is added, and the NaN is added to the zeros. Choosing between it and
        # the sums would put a second table of zeros into the transpose, which XLA may then store.
        is_spoiled = is_bad(entries.ids, num_classes).any()
        entries = entries._replace(ids=jnp.where(is_spoiled, PAD, entries.ids))
        sums = _kernels.unpool(rows, for_kernels(entries, rows, num_classes), num_classes)
        return sums + poison(jnp.zeros((), sums.dtype), is_spoiled)

    batch_axes = entries.ids.ndim - 1 if entries.segments is None else 1
    specs = lambda: jax.P(None, *spec_of(rows)[batch_axes:])
    return partitioned(run, rows, entries, out_specs=specs)


def for_kernels(entries: Entries, dense: Table, num_classes: int) -> Entries:
    """`entries` as the kernels take them, for a product with `dense`.

    Padding and bad ids become `num_classes`, which the kernels skip, and get a weight of zero.
    """
    weights = entries.weights
    if weights is not None:
        dtype = wide_dtype(product_dtype(dense, weights))
        weights = jnp.where(is_class(entries.ids, num_classes), weights, 0).astype(dtype)
    return Entries(past_the_end(entries.ids, num_classes), weights, entries.segments)
