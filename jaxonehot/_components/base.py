"""What named vectors and named matrices share: one array, its attributes and its operators."""

import copy
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxonehot._components.flat_arrays import unsharded
from jaxonehot._components.layout import Layout
from jaxonehot._components.matching import (
    Labels,
    Order,
    foreign_labels,
    is_in_order,
    label_order,
    label_orders,
    require_alike,
    take_in_order,
)
from jaxonehot._core.models import instance_test
from jaxonehot._jaxpr.call_stack import (
    RebuiltNode,
    caller_is_jax_operator,
    caller_moved_axes,
    is_pandas_update,
    pandas_factor,
    pandas_operand,
)

OPERANDS = (int, float, complex, np.ndarray, np.generic, jax.Array)


# A repr shows at most this many rows, and this many values in each.
SHOWN_ROWS = 20
SHOWN_VALUES = 6


class _Misplaced(tuple[Layout, ...]):
    """Layouts whose axes a transform has moved, as `vmap` does with `out_axes=1`.

    It equals the plain tuple, since JAX requires the two to have one tree structure.
    """


def _marked_if_moved(layouts: tuple[Layout, ...], data: Any) -> tuple[Layout, ...]:
    """The layouts, marked if the transform that is rebuilding them around `data` has moved axes."""
    if len(data.shape) <= len(layouts) or _fits_one_way(data.shape, layouts):
        return tuple(layouts)  # The shape alone shows whether the names fit.

    def is_like(node: Any) -> bool:
        return isinstance(node, NamedArray) and node._layouts == layouts

    has_moved = caller_moved_axes(RebuiltNode(data, len(layouts), is_like))
    return _Misplaced(layouts) if has_moved else layouts


def _fits_one_way(shape: tuple[int, ...], layouts: tuple[Layout, ...]) -> bool:
    """Whether the last axes have the sizes of the names, and no other axis could pass for one."""
    sizes = tuple(layout.size for layout in layouts)
    return shape[-len(sizes) :] == sizes and all(n < 2 or shape.count(n) == 1 for n in sizes)


def _binary(op: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    """The method for an elementwise operator, which checks the names and keeps them."""

    def method(self: "NamedArray", other: Any) -> Any:
        if type(other) in (list, tuple, dict):  # Python's own answer to `==` would be False.
            raise TypeError(
                f"A {type(self).__name__} does not combine with a {type(other).__name__}. "
                "Convert it first, with `jnp.asarray` or `p.with_data`."
            )
        in_order = (lambda x, y: op(y, x)) if reflected else op
        if not isinstance(other, (*OPERANDS, type(self))):
            return self._with_foreign(other, foreign_labels(other), in_order)
        result = self._like(in_order(self._checked(), self._operand(other)))
        return _remember_mask(result, in_order, self, other)

    return method


def _both_ways(op: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _binary(op), _binary(op, reflected=True)


def _unary(op: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: _remember_mask(self._like(op(self._checked())), op, self)


def _summary(name: str) -> Callable[..., Any]:
    """The method `mean`, `std` or `var`."""

    def method(self: "NamedArray", axis: Any = None, **options: Any) -> Any:
        if "out" in options:  # `np.mean(p)` calls the method so, and gives a plain array.
            return getattr(np, name)(np.asarray(self), axis, **options)
        data, where = self._checked(), options.get("where")
        if isinstance(where, NamedArray):
            for mine, theirs in zip(self._layouts[::-1], where._layouts[::-1], strict=False):
                require_alike(mine, theirs)
        result = getattr(jnp, name)(data, axis, **options)
        axes = range(data.ndim) if axis is None else normalize_axis_tuple(axis, data.ndim)
        spares_names = max(axes, default=-1) < data.ndim - len(self._layouts)
        return self._like(result) if spares_names else result

    method.__doc__ = f"`jnp.{name}` of `data`. Over batch axes alone, it keeps the names."
    return method


def _remember_mask(result: "NamedArray", op: Callable[..., Any], *operands: Any) -> "NamedArray":
    """`result`, which remembers its values if it is a traced mask made of known ones."""
    if result._is_traced_mask():
        flags = [known_mask(operand) for operand in operands]
        if all(value is not None for value in flags):
            vars(result)["_known_mask"] = op(*flags)
    return result


def known_mask(mask: Any) -> np.ndarray | None:
    """The values of a boolean array or mask, unless only the compiled program will know them.

    Under `jit` even `~mask` is traced, yet `p[~mask]` needs its values. So a mask that comes from
    `p.mask` carries a copy of them, which the operators keep up to date.
    """
    if isinstance(mask, NamedArray):
        mask = vars(mask).get("_known_mask", mask._data)
    if isinstance(mask, jax.core.Tracer) or not getattr(mask, "is_fully_addressable", True):
        return None
    is_boolean = isinstance(mask, bool) or getattr(mask, "dtype", None) == np.bool_
    return np.asarray(jax.device_get(mask)) if is_boolean else None


class NamedArray:
    """A pytree of one array, with a layout for each of its last axes."""

    __slots__ = ("__dict__", "__weakref__", "_flattened")
    # The class with one named axis and the class with two, for the files that they import.
    _by_rank: ClassVar[dict[int, type["NamedArray"]]] = {}

    # Above NumPy's, so that `numpy_array * p` defers to `p`.
    __array_priority__ = 2000

    def __init_subclass__(cls, rank: int | None = None) -> None:
        if rank is not None:
            cls._by_rank[rank] = cls

    @classmethod
    def _wrap(cls, data: Any, layouts: tuple[Layout, ...]) -> Self:
        self = object.__new__(cls)
        set_flattened(self, ((data,), layouts))
        return self

    def _like(self, data: Any) -> Self:
        """These names on other data. A `_Misplaced` mark is for the old data, and is dropped."""
        return self._wrap(data, tuple(self._layouts))

    @classmethod
    def _unflatten(cls, layouts: tuple[Layout, ...], children: Any) -> Self:
        # JAX may pass any object as the leaf, so nothing is checked until the names are used.
        (data,) = children
        shape = None if issubclass(type(data), NamedArray) else getattr(data, "shape", None)
        if type(shape) is tuple and (len(shape) > len(layouts) or type(layouts) is _Misplaced):
            layouts = _marked_if_moved(layouts, data)
        self = object.__new__(cls)
        set_flattened(self, ((data,), layouts))
        return self

    @property
    def _data(self) -> Any:
        return get_flattened(self)[0][0]

    @property
    def _layouts(self) -> tuple[Layout, ...]:
        return get_flattened(self)[1]

    def _checked(self) -> Any:
        """The array, once it is sure that the names lie along its last axes."""
        data, sizes = self._data, tuple(layout.size for layout in self._layouts)
        if isinstance(data, NamedArray):
            raise TypeError(
                "This is one ComponentArray inside another, as `jax.jacobian` and `jax.hessian` "
                "return. Use `joh.jacobian` or `joh.hessian`, or `.data.data` for the bare matrix."
            )
        if not isinstance(data, np.ndarray | jax.Array):
            raise TypeError(f"This {type(self).__name__} holds {data!r}, not an array.")
        if data.shape[-len(sizes) :] != sizes or isinstance(self._layouts, _Misplaced):
            raise ValueError(
                f"The names need the last axes to be their own, of shape {sizes}, but a transform "
                f"has changed or moved them: the data has shape {data.shape}. Keep batch axes in "
                "front (`out_axes=0`), use `joh.jacobian` for derivatives, or read `.data`."
            )
        return data

    def _operand(self, other: Any) -> Any:
        """The array of another operand, once it is sure to line up with the names."""
        if isinstance(other, NamedArray):
            for mine, theirs in zip(self._layouts, other._layouts, strict=True):
                require_alike(mine, theirs)
            return other._checked()
        if not isinstance(other, OPERANDS):
            other = in_order_of(self._layouts, other)
        for layout, size in zip(self._layouts[::-1], np.shape(other)[::-1], strict=False):
            if size not in (1, layout.size):
                raise ValueError(
                    f"An array of shape {np.shape(other)} does not line up with the names: it has "
                    f"{size} elements along an axis where they have {layout.size}."
                )
        return other

    def _with_foreign(
        self, other: Any, axes: Sequence[Labels], op: Callable[[Any, Any], Any]
    ) -> Any:
        """`op(data, other)` for another library's array, whose labels are `axes`.

        The data is put in the order of those labels, and the result is that library's. If the
        orders agree, `NotImplemented` lets the library's own reflected operator do the work.
        """
        orders = label_orders(self._layouts, axes)
        if is_in_order(orders) and not self._is_misread_by(other):
            return NotImplemented
        return op(self._in_their_order(orders), other)

    def _is_misread_by(self, other: Any) -> bool:
        """The operators of pandas would take a matrix of ours for a list of its rows."""
        kinds = (instance_test("pandas", name) for name in ("Series", "DataFrame"))
        return len(self._layouts) == 2 and any(is_kind(other) for is_kind in kinds)

    def _in_their_order(self, orders: Sequence[Order]) -> np.ndarray:
        inverses = [None if order is None else np.argsort(order) for order in orders]
        return take_in_order(np.asarray(self._checked()), inverses)

    def _is_traced_mask(self) -> bool:
        return isinstance(self._data, jax.core.Tracer) and self._data.dtype == np.bool_

    @property
    def data(self) -> jax.Array:
        """The plain array."""
        return self._data

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `data`: any batch axes, then the named ones."""
        return self._data.shape

    @property
    def ndim(self) -> int:
        """The number of axes of `data`."""
        return self._data.ndim

    @property
    def size(self) -> int:
        """The number of elements of `data`."""
        return self._data.size

    @property
    def dtype(self) -> np.dtype:
        """The dtype that all components share."""
        return self._data.dtype

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """The sharding of `data`."""
        return self._data.sharding

    def devices(self) -> set[Any]:
        """The devices that hold `data`."""
        return self._data.devices()

    def block_until_ready(self) -> Self:
        """Wait until `data` has been computed."""
        return jax.block_until_ready(self)

    def astype(self, dtype: DTypeLike) -> Self:
        """The same names on `data.astype(dtype)`."""
        return self._like(self._checked().astype(dtype))

    def sum(self, *args: Any, **kwargs: Any) -> jax.Array:
        """`data.sum(...)`, a plain array."""
        return self._data.sum(*args, **kwargs)

    mean = _summary("mean")
    std = _summary("std")
    var = _summary("var")

    def all(self, *args: Any, **kwargs: Any) -> jax.Array:
        """`data.all(...)`, a plain array."""
        return self._data.all(*args, **kwargs)

    def any(self, *args: Any, **kwargs: Any) -> jax.Array:
        """`data.any(...)`, a plain array."""
        return self._data.any(*args, **kwargs)

    @property
    def __jax_array__(self) -> Callable[[], jax.Array] | None:
        """Gives `jnp` functions the data, but makes `array * p` defer to `p`."""
        if caller_is_jax_operator():
            return None
        return lambda: jnp.asarray(self._data)

    @property
    def __pandas_priority__(self) -> int | None:
        """Makes `series * p` defer to `p`, where pandas would pair the wrong labels."""
        operand = pandas_operand()
        orders = label_orders(self._layouts, foreign_labels(operand))
        if is_in_order(orders) and not self._is_misread_by(operand):
            return None
        if is_pandas_update():
            raise ValueError(
                "pandas updates in place by position, which suits neither a matrix nor labels in "
                "another order than the names. Write `s = s + p` for `s += p`, and so on."
            )
        return sys.maxsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data = self._data
        table = pandas_factor()
        if table is not None and self.ndim == len(self._layouts):
            # In `table @ p`, pandas sums over the table's last axis and our first named one.
            orders = [label_order(self._layouts[0], table.axes[-1]), None][: len(self._layouts)]
            if not is_in_order(orders):
                data = self._in_their_order(orders)
        return np.asarray(data, dtype=dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._data)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"A {type(self).__name__} is immutable. For a changed copy of a ComponentArray use "
            f"`p.at[{name!r}].set(value)` or `p.with_data(data)`."
        )

    def __copy__(self) -> Self:
        return self._wrap(self._data, self._layouts)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._wrap(copy.deepcopy(self._data, memo), self._layouts)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__ = _binary(operator.eq)
    __ne__ = _binary(operator.ne)
    __hash__ = None  # type: ignore[assignment]
    __neg__ = _unary(operator.neg)
    __pos__ = _unary(operator.pos)
    __abs__ = _unary(operator.abs)
    __invert__ = _unary(operator.invert)


# Each call of a jitted function flattens and rebuilds every vector, which can be a quarter of a
# small step. So the one slot holds `((data,), layouts)`, and flattening runs no Python at all.
get_flattened = vars(NamedArray)["_flattened"].__get__
set_flattened = vars(NamedArray)["_flattened"].__set__


def axis_labels(value: Any) -> Sequence[Labels]:
    """The labels along the last axes of any array, ours included."""
    if isinstance(value, NamedArray):
        return [layout.labels() if layout.is_group else () for layout in value._layouts]
    return foreign_labels(value)


def reordered(value: Any, orders: Sequence[Order]) -> Any:
    """The plain values of a labelled array, with its last axes each read in an order."""
    plain = value._checked() if isinstance(value, NamedArray) else np.asarray(value)
    if is_in_order(orders):
        return plain
    return take_in_order(unsharded(plain, len(orders)), orders)


def in_order_of(layouts: Sequence[Layout], value: Any) -> Any:
    """`value`, lined up with the names if it carries their labels, or is a list of such arrays."""
    if isinstance(value, OPERANDS):
        return value
    if type(value) in (list, tuple):
        return type(value)(in_order_of(layouts, item) for item in value)
    orders = label_orders(layouts, axis_labels(value))
    if isinstance(value, NamedArray) or not is_in_order(orders):
        return reordered(value, orders)
    return value


class NamedVector(NamedArray):
    """The base of `ComponentArray`, by which the files that it imports can recognise one."""

    @property
    def _layout(self) -> Layout:
        return self._layouts[0]

    def _unbatched(self, subject: str) -> Any:
        """The array, once it is sure to have no batch axes."""
        data = self._checked()
        if data.ndim > 1:
            raise ValueError(
                f"{subject} has batch axes {data.shape[:-1]}. Map over them with `jax.vmap`."
            )
        return data


def describe_leaf(data: Any) -> str:
    """The dtype and shape of a leaf, or the leaf itself if it is a placeholder."""
    if not isinstance(data, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
        return repr(data)
    text = f"{data.dtype}[{','.join(map(str, data.shape))}]"
    return f"traced {text}" if isinstance(data, jax.core.Tracer) else text


def is_readable(named: NamedArray) -> bool:
    """Whether a repr can show the values. It must not raise, whatever the leaf is."""
    data = named._data
    if isinstance(data, jax.core.Tracer) or not isinstance(data, np.ndarray | jax.Array):
        return False
    if isinstance(data, jax.Array) and (data.is_deleted() or not data.is_fully_addressable):
        return False
    sizes = tuple(layout.size for layout in named._layouts)
    fits = data.shape[-len(sizes) :] == sizes and type(named._layouts) is tuple
    return fits and (jax.dtypes.issubdtype(data.dtype, np.number) or data.dtype == np.bool_)
