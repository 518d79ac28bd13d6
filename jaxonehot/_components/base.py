"""What named vectors and named matrices share: one array, its attributes and its operators."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxonehot._components.callers import caller_is_jax_operator, caller_moved_axes
from jaxonehot._components.layout import Layout, require_alike

OPERANDS = (int, float, complex, np.ndarray, np.generic, jax.Array)
# Each call of a jitted function flattens and rebuilds, so those two skip a subclass's hooks.
_attribute = object.__getattribute__


class _Misplaced(tuple[Layout, ...]):
    """Layouts whose axes a transform has moved. It equals the plain tuple, as JAX requires."""


def _is_ambiguous(shape: tuple[int, ...], rank: int) -> bool:
    return any(n not in (0, 1) and shape.count(n) > 1 for n in shape[-rank:])


def _is_like(layouts: tuple[Layout, ...], node: Any) -> bool:
    return isinstance(node, Named) and node._layouts == layouts


def _binary(op: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Named", other: Any) -> Any:
        if type(other) in (list, tuple, dict):  # Python's own answer to `==` would be False.
            raise TypeError(
                f"A {type(self).__name__} does not combine with a {type(other).__name__}. "
                "Convert it first, with `jnp.asarray` or `p.with_data`."
            )
        if not isinstance(other, (*OPERANDS, type(self))):
            return NotImplemented
        mine, theirs = self._checked(), self._operand(other)
        return self._like(op(theirs, mine) if reflected else op(mine, theirs))

    return method


def _both_ways(op: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _binary(op), _binary(op, reflected=True)


def _unary(op: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: self._like(op(self._checked()))


class Named:
    """A pytree of one array, with a layout for each of its last axes."""

    _data: Any
    _layouts: tuple[Layout, ...]
    _by_rank: ClassVar[dict[int, type["Named"]]] = {}

    # Above NumPy's, so that `numpy_array * p` defers to `p`.
    __array_priority__ = 2000

    def __init_subclass__(cls, rank: int | None = None) -> None:
        if rank is not None:
            cls._by_rank[rank] = cls

    @classmethod
    def _wrap(cls, data: Any, layouts: tuple[Layout, ...]) -> Self:
        self = object.__new__(cls)
        state = _attribute(self, "__dict__")
        state["_data"], state["_layouts"] = data, layouts
        return self

    def _like(self, data: Any) -> Self:
        return self._wrap(data, tuple(self._layouts))

    def _flatten(self) -> tuple[tuple[Any], tuple[Layout, ...]]:
        state = _attribute(self, "__dict__")
        return (state["_data"],), state["_layouts"]

    @classmethod
    def _unflatten(cls, layouts: tuple[Layout, ...], children: Any) -> Self:
        (data,) = children
        shape = None if isinstance(data, Named) else getattr(data, "shape", None)
        if type(shape) is tuple:
            if len(shape) <= len(layouts) or not _is_ambiguous(shape, len(layouts)):
                layouts = tuple(layouts)  # The shape alone shows whether the names fit.
            elif caller_moved_axes(data, len(layouts), functools.partial(_is_like, layouts)):
                layouts = _Misplaced(layouts)
        return cls._wrap(data, layouts)

    def _checked(self) -> Any:
        """The array, once it is sure that the names lie along its last axes."""
        data, sizes = self._data, tuple(layout.size for layout in self._layouts)
        if isinstance(data, Named):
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
        if isinstance(other, Named):
            for mine, theirs in zip(self._layouts, other._layouts, strict=True):
                require_alike(mine, theirs)
            return other._checked()
        for layout, size in zip(self._layouts[::-1], np.shape(other)[::-1], strict=False):
            if size not in (1, layout.size):
                raise ValueError(
                    f"An array of shape {np.shape(other)} does not line up with the names: it has "
                    f"{size} elements along an axis where they have {layout.size}."
                )
        return other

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

    def all(self, *args: Any, **kwargs: Any) -> jax.Array:
        """`data.all(...)`, a plain array."""
        return self._data.all(*args, **kwargs)

    def any(self, *args: Any, **kwargs: Any) -> jax.Array:
        """`data.any(...)`, a plain array."""
        return self._data.any(*args, **kwargs)

    @property
    def __jax_array__(self) -> Callable[[], jax.Array] | None:
        return None if caller_is_jax_operator() else lambda: jnp.asarray(self._data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._data, dtype=dtype, copy=copy)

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


class NamedVector(Named):
    """The part of `ComponentArray` that its helpers need to know."""

    @property
    def _layout(self) -> Layout:
        return self._layouts[0]

    def _unbatched(self, subject: str) -> Any:
        data = self._checked()
        if data.ndim > 1:
            raise ValueError(
                f"{subject} has batch axes {data.shape[:-1]}. Map over them with `jax.vmap`."
            )
        return data
