"""Changed copies of a named vector: `p.at[name].set(value)`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import indexing, labelled, paths
from jaxonehot._components.base import NamedVector, axis_labels, known_flags, reordered
from jaxonehot._components.layout import Layout
from jaxonehot._components.matching import require_alike
from jaxonehot._components.packing import is_numeric, pack
from jaxonehot._components.ranges import require_range
from jaxonehot._components.stretches import needs_jit, positions, sharded_like, unsharded
from jaxonehot._components.trees import take_apart
from jaxonehot._components.values import for_part, lined_up
from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.trees import is_tracer


class At:
    """What `p.at` returns."""

    def __init__(self, p: NamedVector) -> None:
        self._p = p

    def __getitem__(self, key: Any) -> "Selection":
        return Selection(self._p, key)


class Selection:
    """What `p.at[key]` returns. Each method but `get` gives a changed copy of `p`."""

    def __init__(self, p: NamedVector, key: Any) -> None:
        self._p = p
        self._key = key = indexing.plain_key(p, key)
        self._target: Layout | None = None
        if indexing.is_name(p._layout, key):
            selected: paths.Component | None = paths.locate(p._layout, key)
        else:
            selected = indexing.several(p._layout, key)
        if selected is None:
            self._index = indexing.positional(p, key)
            return
        self._target, stretches = selected
        if len(stretches) == 1:
            self._index = (..., slice(stretches[0].start, stretches[0].stop))
        else:
            self._index = (..., positions(stretches))

    def get(self) -> Any:
        """`p[key]`."""
        return indexing.get(self._p, self._key)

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
            source, arrays = take_apart(value, may_be_array=lambda path: True)
            value = p._wrap(pack(arrays), (source,))
        is_whole = isinstance(value, NamedVector) and value._layout.size == p._layout.size
        given = self._lined_up(value)
        value = self._cast(given, _working_dtype(method, given, data.dtype))
        write: Callable[..., jax.Array]
        if self._target is not None:
            value = self._flat(value, self._target, data.shape[:-1])
            write = functools.partial(self._write_once_each, self._index, method)
        elif not isinstance(self._key, NamedVector):
            write = functools.partial(_write_at, self._index, method)
        elif not is_whole and _is_for_the_chosen(value.shape, self._key, data.shape):
            write = functools.partial(self._write_once_each, (..., known_flags(self._key)), method)
        else:
            value = p._operand(value)
            write = functools.partial(_write_where, self._index[-1], method)
        if needs_jit(data):
            write = jax.jit(write)
        result = p._like(sharded_like(self._cast(write(data, value), data.dtype), data))
        if method == "set" and result._is_traced_mask():
            self._remember_flags(result, given)
        return result

    def _write_once_each(
        self, index: tuple[Any, ...], method: str, data: jax.Array, value: jax.Array
    ) -> jax.Array:
        """Where no position repeats, every method is a read and a `set`, and so has a gradient."""
        data = unsharded(data)
        changed = _OPERATIONS[method](data[index].astype(value.dtype), value)
        return data.at[index].set(self._cast(changed, data.dtype), unique_indices=True)

    def _remember_flags(self, mask: NamedVector, value: Any) -> None:
        """Keep a mask known when a component of it is switched on or off."""
        flags = known_flags(self._p)
        if flags is not None and self._target is not None and isinstance(value, bool):
            flags = flags.copy()
            flags[self._index] = value
            vars(mask)["_flags"] = flags

    def _lined_up(self, value: Any) -> Any:
        """`value` as numbers in the order of the selection, if it has names or labels."""
        layout = self._p._layout
        if is_numeric(value):
            return value
        axes = labelled.axis_labels(value)
        if self._target is None:
            if isinstance(value, NamedVector) and value._layout.size == layout.size:
                return lined_up(layout, value)
            if type(value) in (list, tuple):
                return [self._lined_up(item) for item in value]
            axes = axis_labels(value)
        elif not axes:
            return lined_up(self._target, value)
        if not axes or not labelled.has_text(axes[-1]):
            return value
        return self._by_labels(value, list(axes[-1]))

    def _by_labels(self, value: Any, labels: list[Any]) -> Any:
        layout = self._p._layout
        if isinstance(self._key, NamedVector) and len(labels) == layout.size:
            return reordered(value, [labelled.order(layout, labels)])
        chosen = self._positions()
        if chosen is None and labelled.has_ours(layout, labels):
            raise TypeError(
                "This index is traced, so labels cannot be matched to it. Give a value for the "
                "whole vector with a mask, or a plain array to go by position."
            )
        values = None
        if chosen is not None:
            values = for_part(layout, chosen, self._target, value)
        if values is None and isinstance(value, NamedVector):
            require_alike(layout, value._layout)
        return value if values is None else values

    def _positions(self) -> np.ndarray | None:
        """The flat positions along the last axis of the selection. None if they are traced."""
        index = self._index
        if isinstance(self._key, NamedVector) and known_flags(self._key) is not None:
            index = (..., known_flags(self._key))
        if any(is_tracer(item) for item in index):
            return None
        everything = np.broadcast_to(np.arange(self._p._layout.size), self._p._data.shape)
        chosen = np.atleast_1d(everything[index])
        return chosen[(0,) * (chosen.ndim - 1)] if chosen.size else np.arange(0)

    def _flat(self, value: jax.Array, target: Layout, batch: tuple[int, ...]) -> jax.Array:
        """`value`, broadcast to the selected component's shape and then flattened."""
        shape = batch + target.shape
        if value.ndim > len(shape) or not _stretches_to(value.shape, shape):
            raise ValueError(
                f"{self._key!r} has shape {shape}, and a value of shape {value.shape} does not "
                "broadcast to it. A ComponentArray's shapes are fixed: build a new one."
            )
        value = jnp.broadcast_to(unsharded(value, value.ndim), shape)
        return value.reshape(*batch, target.size)

    def _cast(self, value: Any, dtype: np.dtype) -> jax.Array:
        """`value` in `dtype`, unless that would drop a fraction or wrap a known integer round."""
        given = jnp.asarray(value)
        if given.size and _generality(given.dtype) > _generality(dtype):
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


def _is_for_the_chosen(shape: tuple[int, ...], mask: NamedVector, whole: tuple[int, ...]) -> bool:
    """Whether a value is like `p[mask]`, with an entry for each chosen element."""
    is_like_the_whole = shape[-1:] in ((), (1,), whole[-1:])
    if is_like_the_whole and (mask._data.ndim == 1 or all(size == 1 for size in shape)):
        return False
    flags = known_flags(mask)
    if flags is None:
        if is_like_the_whole:
            return False
        raise TypeError(
            f"This mask is traced, so a value of shape {shape} cannot be matched to the elements "
            f"that it picks. Give one of shape {whole}, or make the mask with `p.mask`."
        )
    # A mask with batch axes picks from all of the batch at once.
    count = int(flags.sum())
    if not is_like_the_whole and shape[-1] != count:
        raise ValueError(
            f"The mask picks {count} of {whole[-1]} elements, and a value of shape {shape} has an "
            "entry for neither. Give one value, one for each chosen element, or one for each."
        )
    if not is_like_the_whole:
        return True
    if shape != (*whole[: -flags.ndim], count):
        return False
    if not _stretches_to(shape, whole):
        return True
    warnings.warn(
        f"A value of shape {shape} is read as one for each name, though the mask also picks just "
        "as many elements. For that meaning index with `mask.data`; to keep this one without "
        "the warning, broadcast the value to the vector's shape.",
        stacklevel=4,
    )
    return False


def _stretches_to(shape: tuple[int, ...], goal: tuple[int, ...]) -> bool:
    return all(got in (1, want) for got, want in zip(shape[::-1], goal[::-1], strict=False))


def _generality(dtype: np.dtype) -> int:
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
    if _generality(given.dtype) == _generality(dtype):
        return max(wide_dtype(dtype), given.dtype, key=lambda dtype: dtype.itemsize)
    return wide_dtype(dtype)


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
