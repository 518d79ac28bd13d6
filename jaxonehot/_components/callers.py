"""What JAX and Optax tell a wrapped array only through the call stack.

Nothing else in the package depends on how they name their private functions. If those are renamed,
the answers become False: values stay the same, and the tests of names and messages fail.
"""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
from jax.api_util import flatten_axes


def caller_is_jax_operator() -> bool:
    """Whether the caller is an operator of `jax.Array`, as in `array * p`.

    Such an operator unwraps anything with a `__jax_array__`, and defers to the reflected operator
    of anything without. Functions such as `jnp.sum` need the method, so it is hidden only here.
    """
    frame = _caller()
    return frame is not None and _module(frame).endswith("numpy.array_methods")


def caller_reads_optax_mask() -> bool:
    """Whether Optax is flattening a pytree in order to read each leaf as one flag."""
    frame = _caller()
    if frame is not None and _module(frame) == jax.tree.map.__globals__["__name__"]:
        frame = frame.f_back
    if frame is None or not _module(frame).startswith("optax."):
        return False
    return frame.f_code.co_name in ("_mask_callable", "label_fn")


def caller_moved_axes(data: Any, rank: int, is_like: Callable[[Any], bool]) -> bool:
    """Whether a transform is rebuilding a pytree around `data`, with a new axis among the last.

    `vmap(out_axes=-1)` and `jax.jacobian` do so. Where the new axis is as long as the one that it
    displaces, the array alone cannot show it.

    Args:
        data: The leaf that is being wrapped.
        rank: How many of its last axes should be the named ones.
        is_like: Whether a node of a pytree is of the kind that is being rebuilt.
    """
    frame = _caller()
    if frame is None or not _module(frame).startswith("jax."):
        return False
    if frame.f_code.co_name == "vmap_f":
        axis = _out_axis(frame.f_locals, data)
        return axis is not None and axis % data.ndim >= data.ndim - rank
    return frame.f_code.co_name == "jacfun" and _is_by_plain_input(frame.f_locals, data, is_like)


def _out_axis(local: Any, data: Any) -> int | None:
    if any(name not in local for name in ("out_flat", "out_tree", "out_axes")):
        return None
    axes = flatten_axes("vmap out_axes", local["out_tree"](), local["out_axes"])
    outputs = zip(local["out_flat"], axes, strict=True)
    return next((axis for output, axis in outputs if output is data and type(axis) is int), None)


def _is_by_plain_input(local: Any, data: Any, is_like: Callable[[Any], bool]) -> bool:
    outputs = jax.tree.leaves(local.get("y"), is_leaf=is_like)
    inputs = jax.tree.leaves(local.get("example_args"), is_leaf=is_like)
    plain = [x for x in inputs if getattr(x, "ndim", 0) and not is_like(x)]
    return any(map(is_like, outputs)) and any(x.shape[-1] == data.shape[-1] for x in plain)


def _caller() -> FrameType | None:
    """The nearest frame outside this package and JAX's pytree functions."""
    frame = inspect.currentframe()
    while frame is not None and _module(frame).startswith((__package__, _TREE_UTIL)):
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


_TREE_UTIL = jax.tree_util.tree_map.__globals__["__name__"]
