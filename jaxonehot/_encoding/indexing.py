"""Reading `x[key]`: the batch axes pick bags, and the class axis renumbers their ids."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._core.arrays import namespace_of
from jaxonehot._core.ids import PAD, id_dtype, is_bad
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._encoding.bags import Bags, is_concrete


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
    np.broadcast_to(False, num_classes)[key]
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
