"""Reading a named vector: by name, by list of names, by mask and by position."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import labelled, paths
from jaxonehot._components.base import NamedVector, in_order_of, known_flags
from jaxonehot._components.layout import Layout, Name
from jaxonehot._components.matching import require_alike
from jaxonehot._components.packing import MANY_ARRAYS, is_array_like
from jaxonehot._components.stretches import (
    can_share_split,
    joined,
    positions,
    shared_split,
    stretch,
    unsharded,
)
from jaxonehot._jaxpr.tracers import in_trace_of

# A split costs a tracer for each member. Were the first read of a wide group to pay for one, a
# loop of `p = p.at[name].set(f(p[name]))` would take quadratic time to trace.
_WIDE = 32


def get(p: NamedVector, key: Any) -> Any:
    """`p[key]`."""
    key = plain_key(p, key)
    if is_name(p._layout, key):
        return component(p, key)
    selected = several(p._layout, key)
    if selected is not None:
        names = p._layout.names[key] if isinstance(key, slice) else key
        return _with_flags(p, _subset(p, selected, names), selected)
    if isinstance(key, NamedVector):
        return _chosen(p, key)
    key = positional(p, key)
    if _spares_last_axis(key, p._data.ndim):
        return p._like(p._checked()[key])
    return unsharded(p._data)[key]


def component(p: NamedVector, name: Name) -> Any:
    """What a path or a label stands for: an array in its own shape, or a named vector."""
    route = p._layout.find(name) if isinstance(name, str) else p._layout.route(name)
    if route is None:
        value = _implied(p, name)
    else:
        value = p
        for position in route:
            value = child(value, position)
    if isinstance(value, NamedVector) and value._is_traced_mask():
        return _with_flags(p, value, paths.locate(p._layout, name))
    return value


def several(layout: Layout, key: Any) -> paths.Component | None:
    """What a list of names or a slice of items stands for. None for any other key."""
    if is_names(key):
        return paths.subset(layout, key)
    if layout.numbered and isinstance(key, slice):
        items, stretches = paths.subset(layout, layout.names[key])
        return paths.Component(Layout(members=enumerate(items.children)), stretches)
    return None


def child(p: NamedVector, position: int) -> Any:
    """A top-level component: an array in its own shape, or a named vector."""
    piece, layout = _piece(p, position), p._layout.children[position]
    return piece if layout.is_group else piece.reshape(piece.shape[:-1] + layout.shape)


def arrays(p: NamedVector) -> Iterator[Any]:
    """All the arrays, in flat order."""
    data, layout = p._checked(), p._layout
    if not layout.is_group:
        yield unsharded(data).reshape(data.shape[:-1] + layout.shape)
    for position, member in enumerate(layout.children):
        value = child(p, position)
        yield from arrays(value) if member.is_group else (value,)


def is_name(layout: Layout, key: Any) -> bool:
    """Whether `key` is a path, or the number of an item where the components are numbered."""
    return isinstance(key, str) or (layout.numbered and isinstance(key, int | np.integer))


def plain_key(p: NamedVector, key: Any) -> Any:
    """`key`, with a labelled mask as a `ComponentArray`, and a column of names as a list."""
    if isinstance(key, str | NamedVector):
        return key
    axes = labelled.axis_labels(key)
    if axes and np.asarray(key).dtype == np.bool_ and labelled.has_ours(p._layout, axes[-1]):
        return p._like(np.asarray(in_order_of(p._layouts, key)))
    if isinstance(key, tuple) and key:
        # In `batch[rows, mask]` the last index is the one that meets the names.
        return (*key[:-1], along_names(p._layout, key[-1]))
    return _item_number(p, along_names(p._layout, key))


def along_names(layout: Layout, key: Any) -> Any:
    """A column of names as a list, and any mask with labels as an array that lines up."""
    if isinstance(key, NamedVector) and key._data.dtype == np.bool_:
        require_alike(layout, key._layout)
        flags = known_flags(key)
        return key._checked() if flags is None else flags
    if not is_array_like(key) or isinstance(key, jax.Array | int | range):
        return key
    values = np.asarray(key)
    if values.ndim == 1 and values.dtype.kind in "OUT" and is_names(values.tolist()):
        return values.tolist()
    if values.dtype == np.bool_ and labelled.axis_labels(key):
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


def positional(p: NamedVector, key: Any) -> tuple[Any, ...]:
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
        np.broadcast_to(False, p._data.shape)[items]
    return items


def _chosen(p: NamedVector, mask: NamedVector) -> Any:
    _, flags = positional(p, mask)
    known = known_flags(mask)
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


def _piece(p: NamedVector, position: int) -> Any:
    """The flat stretch of a top-level component. The reads of a traced vector share one split."""
    data, layout, state = p._checked(), p._layout, vars(p)
    if can_share_split(data):
        if "_pieces" not in state and (len(layout.names) <= _WIDE or "_read" in state):
            pieces = zip(shared_split(data, layout.offsets), layout.children, strict=True)
            state["_pieces"] = [_named(p, piece, member) for piece, member in pieces]
        if "_pieces" in state:
            return state["_pieces"][position]
        state["_read"] = True
    piece = stretch(data, *layout.offsets[position : position + 2])
    return _named(p, piece, layout.children[position])


def _named(p: NamedVector, piece: Any, layout: Layout) -> Any:
    return p._wrap(piece, (layout,)) if layout.is_group else piece


def _implied(p: NamedVector, name: Name) -> Any:
    """One element, or a group that dotted names imply. The reads of a traced vector share it."""
    layout, stretches = paths.locate(p._layout, name)
    data = p._checked()
    if not layout.is_group:
        return joined(data, stretches).reshape(data.shape[:-1] + layout.shape)
    if not can_share_split(data):
        return p._wrap(joined(data, stretches), (layout,))
    groups = vars(p).setdefault("_groups", {})
    if name not in groups:
        with in_trace_of(data):
            groups[name] = p._wrap(joined(data, stretches), (layout,))
    return groups[name]


def _subset(p: NamedVector, selected: paths.Component, names: Sequence[Name]) -> NamedVector:
    routes = [p._layout.find(str(name)) for name in names]
    if not 0 < len(routes) <= MANY_ARRAYS or None in routes:
        return p._wrap(joined(p._checked(), selected.stretches), (selected.layout,))
    pieces = []
    for route in filter(None, routes):
        piece: Any = p
        for position in route:
            piece = _piece(piece, position)
        pieces.append(piece._data if isinstance(piece, NamedVector) else piece)
    return p._wrap(jnp.concatenate(pieces, axis=-1), (selected.layout,))


def _with_flags(p: NamedVector, part: NamedVector, selected: paths.Component) -> NamedVector:
    """`part`, which remembers its values if it is a traced part of a known mask."""
    flags = known_flags(p) if part._is_traced_mask() else None
    if flags is not None:
        vars(part)["_flags"] = flags[..., positions(selected.stretches)]
    return part
