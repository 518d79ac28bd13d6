"""What the array methods of an encoding compute: indexing, reductions and conversions.

All but the conversions work on the entries, and never build the dense array.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonehot._core.arrays import namespace_of, wide_dtype
from jaxonehot._core.ids import PAD, host_ids, id_dtype, is_bad, poison
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._encoding.bags import Bags, is_concrete
from jaxonehot._encoding.flat import Flat, as_flat
from jaxonehot._jaxpr.compat import is_staged
from jaxonehot._kernels import memory_limit

# Indexing. In `x[key]` the batch axes pick bags, and the class axis renumbers their ids.


def split_key(key: Any, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], Any]:
    """The index into the batch axes, with no ellipsis, and that into the classes, or else None."""
    items = [_index_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(map(_axes_used, items))
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if dots:
        items[dots[0] : dots[0] + 1] = [slice(None)] * (len(shape) - used)
    classes = None
    if dots or used >= len(shape):
        classes = items.pop()
        if used > len(shape) or _axes_used(classes) != 1 or np.ndim(classes) > 1:
            raise IndexError(
                f"An index into an encoding of shape {shape} must end at the class axis, with one "
                f"class, a slice or a vector of them; got {key!r}. Use x.indices for the ids, or "
                "index x.todense()."
            )
        batch = list(items)
        if dots and used == len(shape) and dots[0] <= len(batch) and any(map(_is_basic, batch)):
            batch.insert(dots[0], None)  # To NumPy even an empty ellipsis keeps indices apart.
        _require_independent(batch, classes)
    if is_concrete(items):
        # JAX would clamp an index that is out of range, where NumPy raises.
        np.broadcast_to(False, shape[:-1])[tuple(items)]
    return tuple(items), None if is_whole(classes) else classes


def is_whole(item: Any) -> bool:
    """Whether an index is `:`."""
    return isinstance(item, slice) and item == slice(None)


def is_one_class(key: Any) -> bool:
    """Whether this index into the classes removes their axis."""
    return not isinstance(key, slice) and not np.ndim(key)


def with_classes_at(bags: Any, num_classes: int, key: Any) -> tuple[Bags, int]:
    """The bags with just the classes at `key`, numbered in its order, and how many those are."""
    chosen = _chosen(key, num_classes)
    xp = namespace_of((bags.ids, chosen))

    def renumber(ids: Any) -> Any:
        find = _places_in_range if isinstance(chosen, range) else _places
        places = xp.where(is_bad(ids, num_classes), len(chosen), find(ids, chosen, xp))
        return places.astype(id_dtype(len(chosen)))

    ids = partitioned(renumber, bags.ids, out_specs=lambda: jax.P(*spec_of(bags.ids)))
    return dataclasses.replace(bags, ids=ids), len(chosen)


def _chosen(key: Any, num_classes: int) -> Any:
    """The classes at `key`, as a range or a vector. Only a lone class may be traced."""
    if isinstance(key, slice):
        return range(num_classes)[key]
    if np.ndim(key) and not is_concrete(key):
        raise TypeError(
            "Several classes are chosen by known ids, and these are traced. Close over them, or "
            "choose the classes outside the transform."
        )
    dtype = np.asarray(key).dtype if is_concrete(key) else key.dtype
    if dtype.kind not in "biu":
        raise IndexError(f"Classes are chosen by integers or a mask, got {key!r}.")
    if not is_concrete(key):
        # As in any JAX array, a traced index that is out of range is clamped.
        key = key.astype(id_dtype(num_classes))
        return jnp.clip(jnp.where(key < 0, key + num_classes, key), 0, num_classes - 1)[None]
    np.broadcast_to(False, num_classes)[key]  # NumPy raises if it is out of range.
    if dtype == np.bool_:
        return np.flatnonzero(key)
    chosen = np.atleast_1d(key).astype(np.int64) % max(num_classes, 1)
    distinct, counts = np.unique(chosen, return_counts=True)
    if distinct.size < chosen.size:
        raise IndexError(
            f"Class {distinct[counts.argmax()]} is chosen more than once. Choose each once, and "
            "join the copies with jaxonehot.concatenate(parts, axis=-1)."
        )
    return chosen if chosen.size else range(0)


def _places_in_range(ids: Any, chosen: range, xp: Any) -> Any:
    places, remainders = divmod(ids - chosen.start, chosen.step)
    return xp.where((remainders == 0) & (places >= 0) & (places < len(chosen)), places, PAD)


def _places(ids: Any, chosen: Any, xp: Any) -> Any:
    """Where each id lies in `chosen`. A search needs no table with an entry for every class."""
    order = chosen.argsort()
    ascending, order = xp.asarray(chosen[order]), xp.asarray(order)
    without_a_loop = {} if xp is np else {"method": "scan_unrolled"}
    nearest = xp.searchsorted(ascending, ids, **without_a_loop).clip(max=len(chosen) - 1)
    return xp.where(ascending[nearest] == ids, order[nearest], PAD)


def _require_independent(batch: list[Any], classes: Any) -> None:
    """Raise where NumPy would pair the classes with the examples, or reorder the axes."""
    if isinstance(classes, slice):
        return
    is_basic = list(map(_is_basic, batch))
    has_array = any(np.ndim(item) or isinstance(item, bool) for item in batch)
    stands_apart = False in is_basic and any(is_basic[is_basic.index(False) :])
    is_list = not is_one_class(classes)
    if (has_array and is_list) or (stands_apart and (has_array or is_list)):
        raise IndexError(
            "NumPy would pair these classes with the examples, or move their axis. To choose each "
            "on its own write x[examples][..., classes]; for NumPy's meaning index x.todense()."
        )


def _is_basic(item: Any) -> bool:
    return item is None or isinstance(item, slice)


def _index_item(item: Any) -> Any:
    if isinstance(item, list | tuple | range) and not len(item):
        return np.zeros(0, np.int32)
    if isinstance(item, list | tuple | range) or hasattr(item, "__array__"):
        return np.asarray(item) if is_concrete(item) else jnp.asarray(item)
    return item


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if getattr(item, "dtype", None) == np.bool_ else 1


# Sums and maxima.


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
    # A row that does not name every class also holds zeros, which may be its maximum.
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


# Conversions to a dense array and to SciPy's.


_ALWAYS_FITS = 2**28
"""Up to this many bytes, the size of the memory is not looked up."""


def to_dense(bags: Bags, num_classes: int, dtype: np.dtype) -> Array:
    """`bags` with every zero stored."""
    shape = (*bags.shape, num_classes)
    needed = math.prod(shape) * dtype.itemsize
    # Under a trace the matrix may never be built, since `sparsify` or XLA can remove it.
    if needed > _ALWAYS_FITS and not is_staged() and needed > (limit := memory_limit(bags.ids)):
        raise MemoryError(
            f"A dense {dtype} array of shape {shape} needs {needed / 1e9:,.1f} GB, and memory "
            f"holds {limit / 1e9:,.1f} GB. Keep it sparse with x @ table, pool or cross_entropy, "
            "call stock layers under jaxonehot.sparsify, or take fewer rows with x[:n]."
        )
    return _build_dense(bags, num_classes, dtype)


@jax.jit(static_argnums=(1, 2))
def _build_dense(bags: Bags, num_classes: int, dtype: np.dtype) -> Array:
    run = lambda bags: bags.poisoned(bags.dense(num_classes).astype(dtype), num_classes)
    return partitioned(run, bags, out_specs=lambda: jax.P(*bags.spec))


def to_scipy(bags: Bags, num_classes: int, dtype: np.dtype) -> Any:
    """See `Encoding.to_scipy`."""
    import scipy.sparse

    shape = (*bags.shape, num_classes)
    if len(shape) > 2:
        raise ValueError(
            f"A CSR array has at most two axes, and this encoding has shape {shape}. "
            f"Call x.reshape(-1, {num_classes}).to_scipy()."
        )
    if not is_concrete(bags):
        raise TypeError("SciPy cannot hold traced values. Call to_scipy outside the transform.")
    flat = as_flat(jax.device_get(bags))
    entries: Any = flat.compacted(np.ravel(flat.selection()))
    ids = host_ids(entries.ids, num_classes, what="to_scipy")
    weights = np.ones(ids.size, dtype) if entries.weights is None else entries.weights
    if jnp.issubdtype(dtype, jnp.floating):
        weights = weights.astype(wide_dtype(dtype))
    places = (entries.rows, ids)[-len(shape) :]
    return scipy.sparse.coo_array((weights, places), shape).tocsr()


# Stock layers make their input dense through `__jax_array__`. That tags the dense matrix with the
# encoding that it came from. The tag costs nothing, and lets `sparsify` and `grad` go back to the
# ids, so that the matrix is never built.


tag_p = Primitive("jaxonehot_tag")
"""The identity on its first operand; the others are the leaves of the encoding.

Its parameters are the encoding's `treedef`, and `mapped`: for each `vmap` around it, outermost
first, which leaves have that leading axis.
"""


_watched: contextvars.ContextVar[list[tuple[int, ...]]] = contextvars.ContextVar("watched")


@contextlib.contextmanager
def watch_tags() -> Iterator[list[tuple[int, ...]]]:
    """Collect the shapes of the matrices that are marked meanwhile."""
    token = _watched.set([])
    try:
        yield _watched.get()
    finally:
        _watched.reset(token)


def tag(dense: Array, encoding: Any) -> Array:
    """`dense`, marked as equal to `encoding.todense()`."""
    _watched.get([]).append(dense.shape)
    leaves, treedef = jax.tree.flatten(encoding)
    return tag_p.bind(dense, *leaves, treedef=treedef, mapped=())


def _tag_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    return tag_p.bind(*primals, **params), tangents[0]


def _tag_batch(args: Any, axes: Any, *, treedef: Any, mapped: Any) -> tuple[Array, int | None]:
    if axes[0] is None:
        return args[0], None
    args = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(args, axes, strict=True)]
    here = tuple(axis is not None for axis in axes[1:])
    return tag_p.bind(*args, treedef=treedef, mapped=(here, *mapped)), 0


tag_p.def_impl(lambda dense, *_, **__: dense)
tag_p.def_abstract_eval(lambda dense, *_, **__: dense)
mlir.register_lowering(tag_p, lambda ctx, dense, *_, **__: [dense])
ad.primitive_jvps[tag_p] = _tag_jvp
batching.primitive_batchers[tag_p] = _tag_batch
