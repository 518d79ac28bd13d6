"""`jacobian` and `hessian`, with names on both axes.

`jax.jacfwd` and `jax.jacrev` take all directions at once, so they hold each of the function's
arrays once for every direction. For a likelihood of a million examples that is far more than the
Jacobian itself. The versions here take as many directions at a time as fit.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._components.array import ComponentArray
from jaxonehot._components.flat_arrays import pack, unsharded
from jaxonehot._components.layout import Layout
from jaxonehot._components.matrix import ComponentMatrix
from jaxonehot._components.trees import flatten_tree
from jaxonehot._core.ids import static_count
from jaxonehot._jaxpr.analysis import dependent_bytes
from jaxonehot._jaxpr.compat import is_staged

# The arrays that depend on the direction may take this much in one chunk.
_CHUNK_BYTES = 2**28
# This many directions cost a small multiple of the function itself, and are not worth a trace.
_FEW_DIRECTIONS = 16
WithAux = Callable[[Array], tuple[Array, Any]]


Mode = Literal["reverse", "forward"]
Transform = Callable[[WithAux, jax.Array], tuple[jax.Array, Any]]


def jacobian(
    fun: Callable[..., Any],
    argnums: int = 0,
    has_aux: bool = False,
    *,
    mode: Mode = "reverse",
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`jax.jacobian` on the flat vectors, as one matrix with blocks `J["out", "in"]`.

    Args:
        fun: Its argument and its result may each be a `ComponentArray`, any other pytree, or a
            bare array. A bare array has no names: select it with `:`. Batch axes of a
            `ComponentArray` result lead the matrix. A `ComponentMatrix` result gives rows such as
            `"out[0].in"`: each of its row labels, then its column names.
        argnums: The position of the one argument to differentiate by.
        has_aux: Whether `fun` returns `(result, aux)`. The function then returns `(J, aux)`.
        mode: `"forward"` is cheaper where there are fewer inputs than outputs.
        chunk_size: How many rows, or in forward mode columns, to compute at a time. By default
            as many as keep the function's own arrays within about 0.5 GB. To choose that for more
            than 16 columns, forward mode traces the function once more, and outside `jit` calls it
            once before that. A function that cannot be traced, as when it branches on values in
            Python, gets all its columns at once.

    >>> f = lambda p: joh.ComponentArray(y=p.w @ p.x)
    >>> J = joh.jacobian(f)(joh.ComponentArray(w=jnp.ones((3, 2)), x=[1.0, 2.0]))
    >>> J.shape, J["y", "w"].shape, J["y", "x"].shape
    ((3, 8), (3, 3, 2), (3, 2))
    """
    differentiate = functools.partial(_first_order, _transform(mode, chunk_size))
    return _derivative(fun, argnums, has_aux, differentiate)


def hessian(
    fun: Callable[..., Any],
    argnums: int = 0,
    has_aux: bool = False,
    *,
    mode: Mode | None = None,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`jax.hessian` of a scalar function of the flat vector, with blocks `H["a", "b"]`.

    By default it is forward mode over reverse. `mode="forward"` uses forward mode twice, as
    Diffrax's `ForwardMode` needs. `mode="reverse"` is for a function whose gradient has no forward
    mode. The other arguments are those of `jacobian`.

    >>> H = joh.hessian(lambda p: p.a * jnp.sum(p.b**2))(joh.ComponentArray(a=3.0, b=[1.0, 2.0]))
    >>> H["a", "b"].tolist(), H["b", "b"].tolist()
    ([2.0, 4.0], [[6.0, 0.0], [0.0, 6.0]])
    """
    outer = _transform("forward" if mode is None else mode, chunk_size)
    inner = _transform("reverse" if mode is None else mode, chunk_size)
    return _derivative(fun, argnums, has_aux, functools.partial(_second_order, outer, inner))


def _transform(mode: str, chunk_size: int | None) -> Transform:
    """The Jacobian of a function of a flat vector, in this mode."""
    modes = {"reverse": _reverse_mode, "forward": _forward_mode}
    if mode not in modes:
        raise ValueError(f"mode must be 'reverse' or 'forward', got {mode!r}.")
    if chunk_size is not None and not static_count(chunk_size, "chunk_size"):
        raise ValueError("chunk_size must be 1 or more, got 0. Leave it out to have it chosen.")
    return functools.partial(modes[mode], chunk_size=chunk_size)


def _derivative(
    fun: Callable[..., Any], argnums: int, has_aux: bool, differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """The function that users call, which gives `differentiate` a function of the flat vector."""
    if not isinstance(argnums, int):
        raise TypeError(
            f"argnums must be one integer, got {argnums!r}. To differentiate by several "
            "arguments, put them in one ComponentArray."
        )

    @functools.wraps(fun)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        if not -len(args) <= argnums < len(args):
            raise TypeError(f"argnums is {argnums}, but {len(args)} positional arguments came.")
        is_named = isinstance(args[argnums], ComponentArray)
        point = _as_named(args[argnums])

        def flat_fun(data: jax.Array) -> tuple[Any, Any]:
            arguments, moved = list(args), point._like(data)
            arguments[argnums] = moved if is_named else moved.to_tree()
            result = fun(*arguments, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"With has_aux the function must return a pair, got {result!r}.")
            return result if has_aux else (result, None)

        point._unbatched("The argument")
        matrix, aux = differentiate(flat_fun, point)
        return (matrix, aux) if has_aux else matrix

    return derivative


def _first_order(
    transform: Transform, fun: Callable[..., Any], point: ComponentArray
) -> tuple[ComponentMatrix, Any]:
    def flat_result(data: jax.Array) -> tuple[jax.Array, Any]:
        result, aux = fun(data)
        result = _as_rows(result)
        # Around None the result is only its layout, which leaves the trace as static data.
        return result._checked(), (result._like(None), aux)

    matrix, (rows, aux) = transform(flat_result, point._data)
    return ComponentMatrix._wrap(matrix, (rows._layout, point._layout)), aux


def _second_order(
    outer: Transform, inner: Transform, fun: Callable[..., Any], point: ComponentArray
) -> tuple[ComponentMatrix, Any]:
    def scalar_result(data: jax.Array) -> tuple[jax.Array, Any]:
        result, aux = fun(data)
        if getattr(result, "shape", None) != () and not isinstance(result, float):
            got = getattr(result, "shape", type(result).__name__)
            raise TypeError(f"hessian needs a scalar function, got {got}. Pick or sum its outputs.")
        return jnp.asarray(result), aux

    matrix, aux = outer(functools.partial(inner, scalar_result), point._data)
    return ComponentMatrix._wrap(matrix, (point._layout, point._layout)), aux


def _as_named(tree: Any) -> ComponentArray:
    return tree if isinstance(tree, ComponentArray) else ComponentArray.from_tree(tree)


def _as_rows(result: Any) -> ComponentArray:
    """A function's result as one vector, whose names are those of the Jacobian's rows."""
    if isinstance(result, ComponentArray):
        return result
    layout, arrays = flatten_tree(result, lambda path: False, lambda node, path: _unrolled(node))
    return ComponentArray._wrap(pack(arrays), (layout,))


def _unrolled(node: Any) -> Any:
    """A matrix as one vector, with a group for each row. Any other node stays as it is."""
    if not isinstance(node, ComponentMatrix):
        return node
    rows, layout = node._layouts
    if rows.shape:
        names = rows.labels() if rows.is_group or len(rows.shape) > 1 else range(rows.size)
        layout = Layout(members=zip(names, itertools.repeat(layout)))
    for size in reversed(node.shape[:-2]):  # Each batch axis becomes a list around the rows.
        layout = Layout(members=enumerate([layout] * size))
    return ComponentArray._wrap(unsharded(node._checked(), node.ndim).ravel(), (layout,))


def _forward_mode(fun: WithAux, x: Array, chunk_size: int | None) -> tuple[Array, Any]:
    """`jax.jacfwd(fun, has_aux=True)(x)`."""
    _require_dtype(x.dtype, np.floating, "Forward mode needs a real floating-point argument")

    def column(position: Array) -> Array:
        return jax.jvp(fun, (x,), (_unit(x, position),), has_aux=True)[1]

    if chunk_size is None and x.size > _FEW_DIRECTIONS and not is_staged():
        fun(x)  # What the function caches on its first call must be values, and not tracers.
    chunk_size = chunk_size or _chunk_size_that_fits(column, x.size)
    if chunk_size >= x.size:
        return jax.jacfwd(fun, has_aux=True)(x)
    return jnp.moveaxis(_in_chunks(column, x.size, chunk_size), 0, -1), fun(x)[1]


def _reverse_mode(fun: WithAux, x: Array, chunk_size: int | None) -> tuple[Array, Any]:
    """`jax.jacrev(fun, has_aux=True)(x)`."""
    _require_dtype(x.dtype, np.inexact, "Reverse mode needs a floating-point argument")
    y, pullback, aux = jax.vjp(fun, x, has_aux=True)
    _require_dtype(y.dtype, np.floating, "Reverse mode needs a real floating-point result")

    def row(position: Array) -> Array:
        return pullback(_unit(y, position))[0]

    rows = _in_chunks(row, y.size, chunk_size or _chunk_size_that_fits(row, y.size))
    return rows.reshape(y.shape + x.shape), aux


def _unit(like: Array, position: Array) -> Array:
    """A 1 at this flat position, among zeros that lie on the devices of `like`."""
    return jnp.where(jnp.arange(like.size).reshape(like.shape) == position, 1, jnp.zeros_like(like))


def _chunk_size_that_fits(derivative: Callable[[Array], Array], count: int) -> int:
    """How many of the `count` directions to take at a time."""
    if count <= _FEW_DIRECTIONS:
        return count
    try:
        jaxpr = jax.make_jaxpr(derivative)(0)
    except Exception:
        # The function needs its values, as to branch in Python, and so can run in no loop. If it
        # has a true fault, the call that follows raises that again.
        return count
    return max(1, _CHUNK_BYTES // max(1, dependent_bytes(jaxpr)))


def _in_chunks(derivative: Callable[[Array], Array], count: int, chunk_size: int) -> Array:
    if chunk_size >= count:
        return jax.vmap(derivative)(jnp.arange(count))
    # Without the checkpoint, a gradient of the matrix would keep the arrays of every chunk.
    return lax.map(jax.checkpoint(derivative), jnp.arange(count), batch_size=chunk_size)


def _require_dtype(dtype: np.dtype, kind: type, needs: str) -> None:
    if not jnp.issubdtype(dtype, kind):
        raise TypeError(
            f"{needs}, got {dtype}. Convert integers with `.astype(float)`, and split complex "
            "numbers into their real and imaginary parts."
        )
