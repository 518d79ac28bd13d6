"""Reading a named vector: by name, by list of names, and by position."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components.base import NamedVector
from jaxonehot._components.layout import Layout, Name
from jaxonehot._components.stretches import can_share_split, shared_split, stretch, unsharded

# A split costs a tracer for each member. Were the first read of a wide group to pay for one, a
# loop of `p = p.at[name].set(f(p[name]))` would take quadratic time to trace.
_WIDE = 32


def get(p: NamedVector, key: Any) -> Any:
    """`p[key]`."""
    layout, key = p._layout, item_number(p, key)
    if is_name(layout, key):
        for position in layout.route(key):
            p = child(p, position)
        return p
    if is_names(key):
        return _joined(p, layout.subset(key)[0], key)
    if layout.numbered and isinstance(key, slice):
        items = Layout(members=enumerate(layout.children[key]))
        return _joined(p, items, list(layout.names[key]))
    if isinstance(key, NamedVector):
        return _chosen(p, key)
    key = positional(p, key)
    if _spares_last_axis(key, p._data.ndim):
        return p._like(p._checked()[key])
    return unsharded(p._data)[key]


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


def item_number(p: NamedVector, key: Any) -> Any:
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
    try:
        return unsharded(p._checked())[..., vars(mask).get("_flags", flags)]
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


def _joined(p: NamedVector, layout: Layout, names: list[Name]) -> NamedVector:
    pieces = []
    for name in names:
        group = p
        *route, last = p._layout.route(name)
        for position in route:
            group = _piece(group, position)
        piece = _piece(group, last)
        pieces.append(piece._data if isinstance(piece, NamedVector) else piece)
    data = jnp.concatenate(pieces, axis=-1) if pieces else stretch(p._checked(), 0, 0)
    return p._wrap(data, (layout,))
