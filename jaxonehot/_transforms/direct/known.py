"""The constants of a loss, computed on the host and without what a broadcast would repeat.

`jnp.zeros((8, n))` is known as `[[0.0]]`, and `jnp.arange(n)[None]` as one row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import Symbolic, built
from jaxonehot._jaxpr.row_wise import axes_other_than
from jaxonehot._transforms.direct.pending import Pending
from jaxonehot._transforms.forward.constants import read_if_cheap

_LARGEST = 2**27
"""No constant with more elements is computed."""

KEEPING_VALUES = ("convert_element_type", "copy", "name", "pvary", "stop_gradient")

ON_THE_HOST: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(KEEPING_VALUES, lambda x: x),
    **dict.fromkeys(["add", "add_any"], np.add),
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "sign": np.sign},
    **{"max": np.maximum, "min": np.minimum, "sqrt": np.sqrt, "log1p": np.log1p, "tanh": np.tanh},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}


def on_the_host(eqn: Eqn, operands: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The result of an elementwise equation, if all its operands are known."""
    arrays = [operand for operand in operands if operand is not None]
    if eqn.primitive.name not in ON_THE_HOST or len(arrays) < len(operands):
        return None
    dtype = eqn.outvars[0].aval.dtype
    is_complex = any(np.iscomplexobj(array) for array in arrays)
    if is_complex or np.broadcast(*arrays).size > _LARGEST:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(ON_THE_HOST[eqn.primitive.name](*arrays)).astype(dtype)


def fill_of_result(eqn: Eqn, fills: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """What an elementwise equation gives for these numbers. One that is not known is None."""
    name = eqn.primitive.name
    is_zero = [each is not None and not each for each in fills]
    if (name in ("mul", "and") and any(is_zero)) or (name == "div" and is_zero == [True, False]):
        return np.zeros((), eqn.outvars[0].aval.dtype)
    if name == "select_n":
        which, *cases = fills
        if which is not None:
            return cases[int(which)]
        return cases[0] if all(is_zero[1:]) else None
    return on_the_host(eqn, fills)


class Plain(Pending):
    """An array that is no one-hot, held back so that a rule can see how it is made."""

    @functools.cached_property
    def known(self) -> np.ndarray | None:
        name = self.eqn.primitive.name
        if name == "iota":
            axis = self.eqn.params["dimension"]
            if self.aval.shape[axis] > _LARGEST:
                return None
            count = np.arange(self.aval.shape[axis]).astype(self.aval.dtype)
            return np.expand_dims(count, tuple(axes_other_than([axis], self.aval.ndim)))
        if name == "broadcast_in_dim":
            source = known(self.args[0])
            return None if source is None else np.expand_dims(source, _new_axes(self.eqn))
        return on_the_host(self.eqn, list(map(known, self.args)))


def may_be_known(value: Any) -> bool:
    return isinstance(value, Plain) or not (is_tracer(value) or isinstance(value, Symbolic))


def known(value: Any) -> np.ndarray | None:
    """The numbers of `value`, with size 1 along any axis on which a broadcast repeats them."""
    if isinstance(value, Plain):
        return value.known
    if not may_be_known(value):
        return None
    return read_if_cheap(value) if np.ndim(value) else np.asarray(value)


def known_fill(value: Any) -> np.ndarray | None:
    """The one number that `value` is known to be full of."""
    if np.size(value) > 1 and not isinstance(value, Plain):
        return None
    numbers = known(value)
    return numbers.reshape(()) if numbers is not None and numbers.size == 1 else None


def counting(value: Any) -> tuple[int, int] | None:
    """The axis along which `value` is known to count, and its first number. It is all it does."""
    aval = value.aval if isinstance(value, Plain) else value
    if not jnp.issubdtype(getattr(aval, "dtype", bool), jnp.integer):
        return None
    numbers = known(value)
    if numbers is None or numbers.size < 2 or numbers.size not in numbers.shape:
        return None
    if not (np.diff(numbers.ravel().astype(np.int64)) == 1).all():
        return None
    return numbers.shape.index(numbers.size), int(numbers.flat[0])


def unrepeated(value: Any) -> Array:
    """`value`, with size 1 along any axis on which a broadcast repeats it."""
    if not isinstance(value, Plain):
        return jnp.asarray(built(value))
    if value.eqn.primitive.name == "broadcast_in_dim":
        return lax.expand_dims(unrepeated(value.args[0]), _new_axes(value.eqn))
    array = value.build()
    if value.known is None:
        return array
    return array[tuple(slice(size) for size in value.known.shape)]


def _new_axes(broadcast: Eqn) -> tuple[int, ...]:
    old_axes = broadcast.params["broadcast_dimensions"]
    return tuple(axes_other_than(old_axes, broadcast.outvars[0].aval.ndim))
