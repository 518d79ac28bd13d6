"""Derivatives with names on both axes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxonehot._components import directions
from jaxonehot._components.array import ComponentArray
from jaxonehot._components.directions import WithAux
from jaxonehot._components.layout import Layout
from jaxonehot._components.matrix import ComponentMatrix
from jaxonehot._components.packing import pack
from jaxonehot._components.stretches import unsharded
from jaxonehot._components.trees import take_apart
from jaxonehot._core.ids import static_count

Mode = Literal["reverse", "forward"]
Transform = Callable[[WithAux, jax.Array], tuple[jax.Array, Any]]

_MODES = {"reverse": directions.reverse, "forward": directions.forward}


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
            as many as keep the function's own arrays within about 0.5 GB.

    >>> f = lambda p: joh.ComponentArray(y=p.w @ p.x)
    >>> J = joh.jacobian(f)(joh.ComponentArray(w=jnp.ones((3, 2)), x=[1.0, 2.0]))
    >>> J.shape, J["y", "w"].shape, J["y", "x"].shape
    ((3, 8), (3, 3, 2), (3, 2))
    """
    order = functools.partial(_first_order, _transform(mode, chunk_size))
    return _derivative(fun, argnums, has_aux, order)


def hessian(
    fun: Callable[..., Any],
    argnums: int = 0,
    has_aux: bool = False,
    *,
    mode: Mode | None = None,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`jax.hessian` of a scalar function of the flat vector, with blocks `H["a", "b"]`.

    By default it is forward mode over reverse. `"forward"` and `"reverse"` use that mode twice,
    for a function that has only one. The other arguments are those of `jacobian`.

    >>> H = joh.hessian(lambda p: p.a * jnp.sum(p.b**2))(joh.ComponentArray(a=3.0, b=[1.0, 2.0]))
    >>> H["a", "b"].tolist(), H["b", "b"].tolist()
    ([2.0, 4.0], [[6.0, 0.0], [0.0, 6.0]])
    """
    outer = _transform("forward" if mode is None else mode, chunk_size)
    inner = _transform("reverse" if mode is None else mode, chunk_size)
    return _derivative(fun, argnums, has_aux, functools.partial(_second_order, outer, inner))


def _transform(mode: str, chunk_size: int | None) -> Transform:
    if mode not in _MODES:
        raise ValueError(f"mode must be 'reverse' or 'forward', got {mode!r}.")
    if chunk_size is not None and not static_count(chunk_size, "chunk_size"):
        raise ValueError("chunk_size must be 1 or more, got 0. Leave it out to have it chosen.")
    return functools.partial(_MODES[mode], chunk_size=chunk_size)


def _derivative(
    fun: Callable[..., Any], argnums: int, has_aux: bool, order: Callable[..., Any]
) -> Callable[..., Any]:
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
        matrix, aux = order(flat_fun, point)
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
    if isinstance(result, ComponentArray):
        return result
    layout, arrays = take_apart(result, lambda path: False, lambda node, path: _unrolled(node))
    return ComponentArray._wrap(pack(arrays), (layout,))


def _unrolled(node: Any) -> Any:
    """A matrix as one vector, with a group for each row. Any other node stays as it is."""
    if not isinstance(node, ComponentMatrix):
        return node
    rows, layout = node._layouts
    if rows.shape:
        names = rows.labels() if rows.is_group or len(rows.shape) > 1 else range(rows.size)
        layout = Layout(members=zip(names, itertools.repeat(layout)))
    for size in reversed(node.shape[:-2]):
        layout = Layout(members=enumerate([layout] * size))
    return ComponentArray._wrap(unsharded(node._checked(), node.ndim).ravel(), (layout,))
