"""Changed copies of a named vector: `p.at[name].set(value)`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import indexing
from jaxonehot._components.base import NamedVector
from jaxonehot._components.layout import Layout
from jaxonehot._components.packing import is_array_like, is_numeric, pack
from jaxonehot._components.stretches import needs_jit, positions, sharded_like, unsharded
from jaxonehot._components.trees import in_order_of, take_apart


class At:
    """What `p.at` returns."""

    def __init__(self, p: NamedVector) -> None:
        self._p = p

    def __getitem__(self, key: Any) -> "Selection":
        return Selection(self._p, key)


class Selection:
    """What `p.at[key]` returns. Each method but `get` gives a changed copy of `p`."""

    def __init__(self, p: NamedVector, key: Any) -> None:
        key = indexing.item_number(p, key)
        self._p, self._key = p, key
        self._target: Layout | None = None
        layout = p._layout
        if layout.numbered and isinstance(key, slice):
            key = list(layout.names[key])
            _, entries = layout.subset(key)
            self._target = Layout(members=enumerate(entry.layout for entry in entries))
            self._index: tuple[Any, ...] = (..., positions(entries))
        elif indexing.is_name(layout, key):
            entry = layout.entry(key)
            self._target, self._index = entry.layout, (..., slice(entry.start, entry.stop))
        elif indexing.is_names(key):
            self._target, entries = layout.subset(key)
            self._index = (..., positions(entries))
        else:
            self._index = indexing.positional(p, key)

    def get(self) -> Any:
        """`p[key]`."""
        return indexing.get(self._p, self._key)

    def set(self, value: Any) -> Any:
        """Replace the selection. A group also takes a tree, which is matched by name."""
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
        p, data = self._p, jnp.asarray(self._p._checked())
        if self._target is not None:
            value = self._flat(value, self._target, data)
        elif isinstance(self._key, NamedVector) or isinstance(value, NamedVector):
            value = p._operand(value)
        write: Callable[..., jax.Array] = functools.partial(self._write, method)
        if needs_jit(data):
            write = jax.jit(write)
        return p._like(sharded_like(_cast(write(data, _cast(value, data.dtype)), data.dtype), data))

    def _write(self, method: str, data: jax.Array, value: jax.Array) -> jax.Array:
        if isinstance(self._key, NamedVector):
            return jnp.where(self._index[-1], _OPERATIONS[method](data, value), data)
        data = unsharded(data)
        if self._target is None:
            return getattr(data.at[self._index], method)(value)
        changed = _cast(_OPERATIONS[method](data[self._index], value), data.dtype)
        return data.at[self._index].set(changed, unique_indices=True)

    def _flat(self, value: Any, target: Layout, data: jax.Array) -> jax.Array:
        """`value`, broadcast to the selected component's shape and then flattened."""
        value = _cast(by_name(target, value) if is_tree(value, target) else value, data.dtype)
        shape = data.shape[:-1] + target.shape
        sizes = zip(value.shape[::-1], shape[::-1], strict=False)
        if value.ndim > len(shape) or any(got not in (1, want) for got, want in sizes):
            raise ValueError(
                f"{self._key!r} has shape {shape}, and a value of shape {value.shape} does not "
                "broadcast to it. A ComponentArray's shapes are fixed: build a new one."
            )
        value = jnp.broadcast_to(unsharded(value, value.ndim), shape)
        return value.reshape(*data.shape[:-1], target.size)


def is_tree(value: Any, layout: Layout) -> bool:
    """Whether `value` is to be matched to `layout` by name, and not read as an array."""
    if type(value) in (list, tuple):
        return layout.numbered and not all(is_numeric(x) and np.ndim(x) == 0 for x in value)
    return isinstance(value, NamedVector) or not (
        is_array_like(value) or hasattr(value, "__jax_array__")
    )


def by_name(layout: Layout, tree: Any) -> jax.Array:
    """The flat data of a tree or a named vector, in the order that `layout` gives its names."""
    if isinstance(tree, NamedVector):
        source, data = tree._layout, jnp.asarray(tree._checked())
    else:
        groups = {entry.path for entry in layout.entries() if entry.layout.is_group}
        source, arrays = take_apart(tree, lambda path: path != "" and path not in groups)
        data = pack(arrays)
    if source.signature == layout.signature:
        return data
    order = positions(list(in_order_of(layout, source)))
    return sharded_like(unsharded(data)[..., order], data)


def _cast(value: Any, dtype: np.dtype) -> jax.Array:
    """`value` in the vector's dtype, unless that would drop a fraction or an imaginary part."""
    given = jnp.asarray(value).dtype
    ranks = [
        sum(jnp.issubdtype(d, kind) for kind in (jnp.number, jnp.inexact, jnp.complexfloating))
        for d in (given, dtype)
    ]
    if ranks[0] > ranks[1]:
        raise TypeError(
            f"Cannot write {given} values into a ComponentArray of {dtype}. "
            f"Convert it first, with `p.astype('{given}')`."
        )
    return jnp.asarray(value, dtype)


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
