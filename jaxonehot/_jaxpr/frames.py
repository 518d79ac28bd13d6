"""What other libraries tell a wrapped array only through the call stack.

In `array * p`, JAX asks `p` for `__jax_array__`, exactly as it does in `jnp.sum(p)`. The product
should keep the names and the sum should not, and only the caller's frame tells the two apart.

Results depend on these answers, and a library may rename its private functions at any release. So
the first time that a library calls, a probe checks that it is still recognised, and warns if not.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import jax
import numpy as np

# These modules only pass a request on, so they are never the caller.
_GO_BETWEENS = (
    jax.tree_util.tree_map.__globals__["__name__"],
    jax.tree.map.__globals__["__name__"],
)


def caller() -> FrameType | None:
    """The nearest frame outside this package and JAX's pytree functions."""
    frame = inspect.currentframe()
    while frame is not None:
        module = module_of(frame)
        if module not in _GO_BETWEENS and not module.startswith("jaxonehot."):
            break
        frame = frame.f_back
    return frame


def stacklevel_of_caller() -> int:
    """For `warnings.warn`, the level of `caller()`, however many of our own calls lie between."""
    outside = caller()
    frame = inspect.currentframe()
    level = 0
    while frame is not None and frame is not outside:
        frame = frame.f_back
        level += 1
    return level


def module_of(frame: FrameType | None) -> str:
    """The name of the module whose code runs in `frame`."""
    if frame is None:
        return ""
    return frame.f_globals.get("__name__", "")


def package_of(frame: FrameType | None) -> str:
    """The name of the top-level package whose code runs in `frame`."""
    return module_of(frame).partition(".")[0]


def calling_package(depth: int) -> str:
    """The package `depth` calls above the function that asks."""
    return package_of(sys._getframe(depth + 1))


@functools.cache
def self_check(probe: Callable[..., bool], *args: str, consequence: str) -> None:
    """Run `probe(*args)` once, and warn of the `consequence` unless it returns True."""
    # JAX keeps its trace, mesh and settings for each thread, so a new one is free of the caller's.
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(probe, *args)
    if outcome.exception() is None and outcome.result():
        return
    warnings.warn(
        f"jaxonehot does not know the insides of a library as it is installed, so {consequence} "
        "Upgrade jaxonehot, or go back to an earlier release of that library.",
        RuntimeWarning,
        stacklevel=2,
    )


def caller_is_jax_operator() -> bool:
    """Whether the caller is an operator of `jax.Array`, as in `array * p`.

    Such an operator unwraps anything with a `__jax_array__`, and defers to the reflected operator
    of anything without. Functions such as `jnp.sum` need the method, so it is hidden only here.
    """
    frame = caller()
    if _is_jax_operator(frame):
        return True
    if package_of(frame) == "jax":
        consequence = "JAX's `array * p` drops the names. Write `p * array`."
        self_check(_sees_jax_operators, consequence=consequence)
    return False


def pandas_operand() -> Any:
    """The Series or DataFrame whose operator is the caller, as in `series * p`, or else None."""
    return _pandas_operand(_checked_for_pandas(caller()))


def pandas_factor() -> Any:
    """The Series or DataFrame whose product is the caller, as in `table @ p`, or else None."""
    return _pandas_factor(_checked_for_pandas(caller()))


def is_pandas_update() -> bool:
    """Whether that operator works in place, as in `series *= p`, and so cannot defer to `p`."""
    frame = caller()
    outer = frame and frame.f_back
    return outer is not None and outer.f_code.co_name == "_inplace_method"


def _is_jax_operator(frame: FrameType | None) -> bool:
    return module_of(frame).endswith("numpy.array_methods")


def _pandas_operand(frame: FrameType | None) -> Any:
    if frame is None or package_of(frame) != "pandas":
        return None
    return frame.f_locals.get("self")


def _pandas_factor(frame: FrameType | None) -> Any:
    if frame is None or frame.f_code.co_name != "dot":
        return None
    return _pandas_operand(frame)


def _checked_for_pandas(frame: FrameType | None) -> FrameType | None:
    if package_of(frame) == "pandas":
        consequence = "pandas' `series * p` and `table @ p` go by position, not by label."
        self_check(_sees_pandas_operators, consequence=consequence)
    return frame


class _Operand:
    """Takes a product over only if it recognises the operator that asks."""

    was_deferred_to = False

    @property
    def __jax_array__(self) -> Callable[[], float] | None:
        return None if _is_jax_operator(caller()) else float

    @property
    def __pandas_priority__(self) -> int | None:
        return None if _pandas_operand(caller()) is None else sys.maxsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array([_pandas_factor(caller()) is not None])

    def __rmul__(self, other: Any) -> Any:
        self.was_deferred_to = True
        return other


def _sees_jax_operators() -> bool:
    operand = _Operand()
    jax.eval_shape(lambda x: x * operand, 1.0)
    return operand.was_deferred_to


def _sees_pandas_operators() -> bool:
    series = sys.modules["pandas"].Series([1.0])
    return series * _Operand() is series and bool(series @ _Operand())
