"""`p[key]` and `p.at[key]`, where the key is a name, a list of names, a mask or a position."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components.base import NamedVector, axis_labels, in_order_of, known_mask, reordered
from jaxonehot._components.flat_arrays import (
    MANY_ARRAYS,
    can_share_split,
    flat_positions,
    is_array_like,
    is_numeric,
    needs_jit,
    pack,
    require_range,
    sharded_like,
    shared_split,
    take_slice,
    take_slices,
    unsharded,
)
from jaxonehot._components.layout import Component, Layout, Name, get_component, select_components
from jaxonehot._components.matching import (
    foreign_labels,
    has_our_label,
    has_text,
    label_order,
    require_alike,
)
from jaxonehot._components.trees import flatten_tree, labelled_values_for, lined_up
from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.tracers import in_trace_of

# A split makes a tracer for each member, so a wider group is split only at its second read.
# Otherwise a loop of `p = p.at[name].set(f(p[name]))` would take quadratic time to trace.
_WIDE_GROUP = 32


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda old, new: new,
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": jnp.divide,
    "power": jnp.power,
    "min": jnp.minimum,
    "max": jnp.maximum,
}


def get_item(p: NamedVector, key: Any) -> Any:
    """`p[key]`. The keys are listed under `ComponentArray.__getitem__`."""
    key = _plain_key(p, key)
    if is_name(p._layout, key):
        return read_component(p, key)
    selected = several_components(p._layout, key)
    if selected is not None:
        names = p._layout.names[key] if isinstance(key, slice) else key
        return _remember_part_of_mask(p, _read_subset(p, selected, names), selected)
    if isinstance(key, NamedVector):
        return _read_through_mask(p, key)
    key = _positional_index(p, key)
    if _spares_last_axis(key, p._data.ndim):
        return p._like(p._checked()[key])
    return unsharded(p._data)[key]


def read_component(p: NamedVector, name: Name) -> Any:
    """What a path or a label stands for: an array in its own shape, or a named vector."""
    route = p._layout.find_route(name) if isinstance(name, str) else p._layout.route(name)
    if route is None:
        value = _read_implied(p, name)
    else:
        value = p
        for position in route:
            value = _read_child(value, position)
    if isinstance(value, NamedVector) and value._is_traced_mask():
        return _remember_part_of_mask(p, value, get_component(p._layout, name))
    return value


def several_components(layout: Layout, key: Any) -> Component | None:
    """What a list of names or a slice of items stands for. None for any other key."""
    if is_names(key):
        return select_components(layout, key)
    if layout.numbered and isinstance(key, slice):
        items, slices = select_components(layout, layout.names[key])
        return Component(Layout(members=enumerate(items.children)), slices)
    return None


def _read_child(p: NamedVector, position: int) -> Any:
    """A top-level component: an array in its own shape, or a named vector."""
    piece, layout = _flat_child(p, position), p._layout.children[position]
    return piece if layout.is_group else piece.reshape(piece.shape[:-1] + layout.shape)


def leaf_arrays(p: NamedVector) -> Iterator[Any]:
    """All the arrays, in flat order."""
    data, layout = p._checked(), p._layout
    if not layout.is_group:
        yield unsharded(data).reshape(data.shape[:-1] + layout.shape)
    for position, member in enumerate(layout.children):
        value = _read_child(p, position)
        yield from leaf_arrays(value) if member.is_group else (value,)


def is_name(layout: Layout, key: Any) -> bool:
    """Whether `key` is a path, or the number of an item where the components are numbered."""
    return isinstance(key, str) or (layout.numbered and isinstance(key, int | np.integer))


def _plain_key(p: NamedVector, key: Any) -> Any:
    """`key`, with a labelled mask as a `ComponentArray`, and a column of names as a list."""
    if isinstance(key, str | NamedVector):
        return key
    axes = foreign_labels(key)
    if axes and np.asarray(key).dtype == np.bool_ and has_our_label(p._layout, axes[-1]):
        return p._like(np.asarray(in_order_of(p._layouts, key)))
    if isinstance(key, tuple) and key:
        # In `batch[rows, mask]` the last index is the one that meets the names.
        return (*key[:-1], along_names(p._layout, key[-1]))
    return _item_number(p, along_names(p._layout, key))


def along_names(layout: Layout, key: Any) -> Any:
    """A column of names as a list, and any mask with labels as an array that lines up."""
    if isinstance(key, NamedVector) and key._data.dtype == np.bool_:
        require_alike(layout, key._layout)
        flags = known_mask(key)
        return key._checked() if flags is None else flags
    if not is_array_like(key) or isinstance(key, jax.Array | int | range):
        return key
    values = np.asarray(key)
    if values.ndim == 1 and values.dtype.kind in "OUT" and is_names(values.tolist()):
        return values.tolist()
    if values.dtype == np.bool_ and foreign_labels(key):
        return np.asarray(in_order_of((layout,), key))
    return key


def _item_number(p: NamedVector, key: Any) -> Any:
    """`key`, made an `int` if it is an array that stands for an item of a numbered group.

    Raises for an array that could mean either items or positions.
    """
    layout = p._layout
    if not layout.numbered or is_names(key) or not isinstance(key, list | np.ndarray | jax.Array):
        return key
    index = jnp.asarray(key) if isinstance(key, list) else key
    if not jnp.issubdtype(index.dtype, jnp.integer):
        return key
    if not index.ndim and not isinstance(index, jax.core.Tracer):
        return int(index)
    if p._data.ndim > 1:
        is_clear = index.ndim > 0  # It picks from the batch.
    else:
        is_clear = not any(item.shape for item in layout.children)  # Items are positions.
    if not is_clear:
        raise TypeError(
            f"An item of a list is chosen by one known integer, got {key!r}. For several items "
            "use a slice. For a traced number stack them first, as in `jnp.stack(list(p))[i]`. "
            "For flat positions index `.data`, and for a batch element write `p[i, ...]`."
        )
    return key


def is_names(key: Any) -> bool:
    """Whether `key` is a list of names."""
    return isinstance(key, list) and all(isinstance(name, str) for name in key)


def _positional_index(p: NamedVector, key: Any) -> tuple[Any, ...]:
    """`key` as an index of `p.data`. Raises for a position that JAX would silently clamp."""
    if isinstance(key, NamedVector):
        mask = p._operand(key)
        if mask.dtype != np.bool_:
            raise TypeError(f"A ComponentArray used as an index must be boolean, got {mask.dtype}.")
        return (..., mask)
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, str) for item in jax.tree.leaves(items)):
        raise TypeError(
            f"Cannot index with {key!r}. Write `p['a.b']` for a path, `p[['a', 'b']]` for a "
            "subset, and `p[0]['a']` for a component of one batch element."
        )
    items = tuple(np.asarray(item) if isinstance(item, list) else item for item in items)
    if all(map(_is_static, items)):
        # NumPy checks the bounds, on a view that takes no memory.
        np.broadcast_to(False, p._data.shape)[items]
    return items


def _read_through_mask(p: NamedVector, mask: NamedVector) -> Any:
    _, flags = _positional_index(p, mask)
    known = known_mask(mask)
    try:
        return unsharded(p._checked())[..., flags if known is None else known]
    except (jax.errors.NonConcreteBooleanIndexError, jax.errors.TracerArrayConversionError):
        raise TypeError(
            "This mask is traced, so the number of elements that it picks is unknown. Compute it "
            "outside `jit` and close over it, or keep the shape with `jnp.where(mask, p, 0)`."
        ) from None


def _is_static(item: Any) -> bool:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return not any(isinstance(part, jax.Array) for part in parts)


def _spares_last_axis(key: tuple[Any, ...], ndim: int) -> bool:
    """Whether indexing leaves the named axis whole, and still the last."""
    indices = [item for item in key if item is not None and item is not ...]
    used = sum(i.ndim if getattr(i, "dtype", None) == np.bool_ else 1 for i in indices)
    if used < ndim and not any(item is ... for item in key[:-1]):
        return True
    return isinstance(key[-1], slice) and key[-1] == slice(None)


def _flat_child(p: NamedVector, position: int) -> Any:
    """The flat slice of a top-level component.

    The reads of a traced vector share one split, which is kept on `p`. The gradient of reading n
    components is then one concatenation, and not the sum of n padded vectors.
    """
    data, layout, cache = p._checked(), p._layout, vars(p)
    if can_share_split(data):
        is_worth_splitting = len(layout.names) <= _WIDE_GROUP or "_was_read" in cache
        if is_worth_splitting and "_pieces" not in cache:
            pieces = zip(shared_split(data, layout.offsets), layout.children, strict=True)
            cache["_pieces"] = [_named_if_group(p, piece, member) for piece, member in pieces]
        if "_pieces" in cache:
            return cache["_pieces"][position]
        cache["_was_read"] = True
    piece = take_slice(data, *layout.offsets[position : position + 2])
    return _named_if_group(p, piece, layout.children[position])


def _named_if_group(p: NamedVector, piece: Any, layout: Layout) -> Any:
    return p._wrap(piece, (layout,)) if layout.is_group else piece


def _read_implied(p: NamedVector, name: Name) -> Any:
    """One element, or a group that dotted names imply. The reads of a traced vector share it."""
    layout, slices = get_component(p._layout, name)
    data = p._checked()
    if not layout.is_group:
        return take_slices(data, slices).reshape(data.shape[:-1] + layout.shape)
    if not can_share_split(data):
        return p._wrap(take_slices(data, slices), (layout,))
    groups = vars(p).setdefault("_groups", {})
    if name not in groups:
        with in_trace_of(data):
            groups[name] = p._wrap(take_slices(data, slices), (layout,))
    return groups[name]


def _read_subset(p: NamedVector, selected: Component, names: Sequence[Name]) -> NamedVector:
    """A named subset. A few whole components come from the shared split, and others by slicing."""
    routes = [p._layout.find_route(str(name)) for name in names]
    if not 0 < len(routes) <= MANY_ARRAYS or None in routes:
        return p._wrap(take_slices(p._checked(), selected.slices), (selected.layout,))
    pieces = []
    for route in filter(None, routes):
        piece: Any = p
        for position in route:
            piece = _flat_child(piece, position)
        pieces.append(piece._data if isinstance(piece, NamedVector) else piece)
    return p._wrap(jnp.concatenate(pieces, axis=-1), (selected.layout,))


def _remember_part_of_mask(p: NamedVector, part: NamedVector, selected: Component) -> NamedVector:
    """`part`, which remembers its values if it is a traced part of a known mask."""
    flags = known_mask(p) if part._is_traced_mask() else None
    if flags is not None:
        vars(part)["_known_mask"] = flags[..., flat_positions(selected.slices)]
    return part


class AtIndexer:
    """What `p.at` returns."""

    def __init__(self, p: NamedVector) -> None:
        self._p = p

    def __getitem__(self, key: Any) -> "AtSelection":
        return AtSelection(self._p, key)


class AtSelection:
    """What `p.at[key]` returns. Each method but `get` gives a changed copy of `p`.

    Attributes:
        _target: The layout of the selected components. None if the key is a mask or a position.
        _index: The selection as an index of `p.data`.
    """

    def __init__(self, p: NamedVector, key: Any) -> None:
        self._p = p
        self._key = key = _plain_key(p, key)
        self._target: Layout | None = None
        if is_name(p._layout, key):
            selected: Component | None = get_component(p._layout, key)
        else:
            selected = several_components(p._layout, key)
        if selected is None:
            self._index = _positional_index(p, key)
            return
        self._target, slices = selected
        if len(slices) == 1:
            self._index = (..., slice(slices[0].start, slices[0].stop))
        else:
            self._index = (..., flat_positions(slices))

    def get(self) -> Any:
        """`p[key]`."""
        return get_item(self._p, self._key)

    def set(self, value: Any) -> Any:
        """Replace the selection. A tree, or an array with our labels, is matched by name."""
        return self._update("set", value)

    def add(self, value: Any) -> Any:
        """Add to the selection."""
        return self._update("add", value)

    def subtract(self, value: Any) -> Any:
        """Subtract from the selection."""
        return self._update("subtract", value)

    def multiply(self, value: Any) -> Any:
        """Multiply the selection."""
        return self._update("multiply", value)

    def divide(self, value: Any) -> Any:
        """Divide the selection."""
        return self._update("divide", value)

    def power(self, value: Any) -> Any:
        """Raise the selection to a power."""
        return self._update("power", value)

    def min(self, value: Any) -> Any:
        """Take the minimum of the selection and `value`."""
        return self._update("min", value)

    def max(self, value: Any) -> Any:
        """Take the maximum of the selection and `value`."""
        return self._update("max", value)

    def apply(self, f: Callable[[Any], Any]) -> Any:
        """Replace the selection with `f` of it. With a mask, `f` gets the whole flat vector."""
        return self.set(f(self._p._data if isinstance(self._key, NamedVector) else self.get()))

    def _update(self, method: str, value: Any) -> Any:
        p = self._p
        data = jnp.asarray(p._checked())
        if self._target is None and isinstance(value, Mapping):
            source, arrays = flatten_tree(value, may_be_array=lambda path: True)
            value = p._wrap(pack(arrays), (source,))
        is_whole = isinstance(value, NamedVector) and value._layout.size == p._layout.size
        given = self._lined_up(value)
        value = self._cast(given, _working_dtype(method, given, data.dtype))
        write: Callable[..., jax.Array]
        if self._target is not None:  # The key is a name, or several.
            value = self._broadcast_flat(value, self._target, data.shape[:-1])
            write = functools.partial(self._write_once_each, self._index, method)
        elif not isinstance(self._key, NamedVector):  # The key is positions, which may repeat.
            write = functools.partial(_write_at, self._index, method)
        elif not is_whole and _is_one_per_chosen(value.shape, self._key, data.shape):
            write = functools.partial(self._write_once_each, (..., known_mask(self._key)), method)
        else:  # The key is a mask, and there is a value for every element.
            value = p._operand(value)
            write = functools.partial(_write_where, self._index[-1], method)
        if needs_jit(data):
            write = jax.jit(write)
        result = p._like(sharded_like(self._cast(write(data, value), data.dtype), data))
        if method == "set" and result._is_traced_mask():
            self._remember_mask(result, given)
        return result

    def _write_once_each(
        self, index: tuple[Any, ...], method: str, data: jax.Array, value: jax.Array
    ) -> jax.Array:
        """Where no position repeats, every method is a read and a `set`, and so has a gradient."""
        data = unsharded(data)
        changed = _OPERATIONS[method](data[index].astype(value.dtype), value)
        return data.at[index].set(self._cast(changed, data.dtype), unique_indices=True)

    def _remember_mask(self, mask: NamedVector, value: Any) -> None:
        """Keep a mask known when a component of it is switched on or off."""
        flags = known_mask(self._p)
        if flags is not None and self._target is not None and isinstance(value, bool):
            flags = flags.copy()
            flags[self._index] = value
            vars(mask)["_known_mask"] = flags

    def _lined_up(self, value: Any) -> Any:
        """`value` as numbers in the order of the selection, if it has names or labels."""
        layout = self._p._layout
        if is_numeric(value):
            return value
        axes = foreign_labels(value)
        if self._target is None:
            if isinstance(value, NamedVector) and value._layout.size == layout.size:
                return lined_up(layout, value)
            if type(value) in (list, tuple):
                return [self._lined_up(item) for item in value]
            axes = axis_labels(value)
        elif not axes:
            return lined_up(self._target, value)
        if not axes or not has_text(axes[-1]):
            return value
        return self._by_labels(value, list(axes[-1]))

    def _by_labels(self, value: Any, labels: list[Any]) -> Any:
        """A labelled array, whose labels may be those of the whole vector or of the selection."""
        layout = self._p._layout
        if isinstance(self._key, NamedVector) and len(labels) == layout.size:
            return reordered(value, [label_order(layout, labels)])
        chosen = self._positions()
        if chosen is None and has_our_label(layout, labels):
            raise TypeError(
                "This index is traced, so labels cannot be matched to it. Give a value for the "
                "whole vector with a mask, or a plain array to go by position."
            )
        values = None
        if chosen is not None:
            values = labelled_values_for(layout, chosen, self._target, value)
        if values is None and isinstance(value, NamedVector):
            require_alike(layout, value._layout)
        return value if values is None else values

    def _positions(self) -> np.ndarray | None:
        """The flat positions along the last axis of the selection. None if they are traced."""
        index = self._index
        if isinstance(self._key, NamedVector) and known_mask(self._key) is not None:
            index = (..., known_mask(self._key))
        if any(is_tracer(item) for item in index):
            return None
        # Indexing the positions themselves shows which are chosen, for any kind of index.
        everything = np.broadcast_to(np.arange(self._p._layout.size), self._p._data.shape)
        chosen = np.atleast_1d(everything[index])
        return chosen[(0,) * (chosen.ndim - 1)] if chosen.size else np.arange(0)

    def _broadcast_flat(
        self, value: jax.Array, target: Layout, batch: tuple[int, ...]
    ) -> jax.Array:
        """`value`, broadcast to the selected component's shape and then flattened."""
        shape = batch + target.shape
        if value.ndim > len(shape) or not _broadcasts_to(value.shape, shape):
            raise ValueError(
                f"{self._key!r} has shape {shape}, and a value of shape {value.shape} does not "
                "broadcast to it. A ComponentArray's shapes are fixed: build a new one."
            )
        value = jnp.broadcast_to(unsharded(value, value.ndim), shape)
        return value.reshape(*batch, target.size)

    def _cast(self, value: Any, dtype: np.dtype) -> jax.Array:
        """`value` in `dtype`, unless that would drop a fraction or wrap a known integer round."""
        given = jnp.asarray(value)
        if given.size and _kind_rank(given.dtype) > _kind_rank(dtype):
            raise TypeError(
                f"Cannot write {given.dtype} values into a ComponentArray of "
                f"{self._p._data.dtype}. Convert it first, with `p.astype('{given.dtype}')`."
            )
        if jnp.issubdtype(dtype, jnp.integer):
            require_range(value, dtype, "The update")
        return jnp.asarray(value, dtype)


def _write_at(index: tuple[Any, ...], method: str, data: jax.Array, value: jax.Array) -> jax.Array:
    return getattr(unsharded(data).astype(value.dtype).at[index], method)(value)


def _write_where(flags: jax.Array, method: str, data: jax.Array, value: jax.Array) -> jax.Array:
    data = data.astype(value.dtype)
    return jnp.where(flags, _OPERATIONS[method](data, value), data)


def _is_one_per_chosen(shape: tuple[int, ...], mask: NamedVector, whole: tuple[int, ...]) -> bool:
    """Whether a value of this shape is like `p[mask]`, and not like `p`, whose shape is `whole`."""
    if shape[-1:] not in ((), (1,), whole[-1:]):  # It cannot be like `p`.
        flags = known_mask(mask)
        if flags is None:
            raise TypeError(
                f"This mask is traced, so a value of shape {shape} cannot be matched to the "
                f"elements that it picks. Give one of shape {whole}, or make the mask with "
                "`p.mask`."
            )
        if shape[-1] != flags.sum():
            raise ValueError(
                f"The mask picks {flags.sum()} of {whole[-1]} elements, and a value of shape "
                f"{shape} has an entry for neither. Give one value, one for each chosen element, "
                "or one for each."
            )
        return True
    if mask._data.ndim == 1 or all(size == 1 for size in shape):
        return False
    # A mask with batch axes picks from all of the batch at once, and so may happen to pick just as
    # many elements as there are names.
    flags = known_mask(mask)
    if flags is None or shape != (*whole[: -flags.ndim], flags.sum()):
        return False
    if not _broadcasts_to(shape, whole):
        return True
    warnings.warn(
        f"A value of shape {shape} is read as one for each name, though the mask also picks just "
        "as many elements. For that meaning index with `mask.data`; to keep this one without "
        "the warning, broadcast the value to the vector's shape.",
        stacklevel=4,
    )
    return False


def _broadcasts_to(shape: tuple[int, ...], goal: tuple[int, ...]) -> bool:
    return all(got in (1, want) for got, want in zip(shape[::-1], goal[::-1], strict=False))


def _kind_rank(dtype: np.dtype) -> int:
    """0 for booleans, 1 for integers, 2 for floats and 3 for complex numbers."""
    kinds = (jnp.number, jnp.inexact, jnp.complexfloating)
    return sum(jnp.issubdtype(dtype, kind) for kind in kinds)


def _working_dtype(method: str, value: Any, dtype: np.dtype) -> np.dtype:
    """The dtype in which to combine `value` with a vector's, so that only the result is rounded."""
    if method == "set" or dtype == np.bool_:
        return dtype
    if jnp.issubdtype(dtype, jnp.integer):
        return max(dtype, np.dtype(np.int32), key=lambda dtype: dtype.itemsize)
    given = jnp.asarray(value)
    if given.weak_type or given.dtype in (dtype, np.bool_):
        return dtype
    if _kind_rank(given.dtype) == _kind_rank(dtype):
        return max(wide_dtype(dtype), given.dtype, key=lambda dtype: dtype.itemsize)
    return wide_dtype(dtype)
