"""Derivatives with names on both axes."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxonehot._components.array import ComponentArray
from jaxonehot._components.matrix import ComponentMatrix

_MODES = {"reverse": jax.jacrev, "forward": jax.jacfwd}


def jacobian(
    fun: Callable[..., Any],
    argnums: int = 0,
    has_aux: bool = False,
    *,
    mode: Literal["reverse", "forward"] = "reverse",
) -> Callable[..., Any]:
    """`jax.jacobian` on the flat vectors, as one matrix with blocks `J["out", "in"]`.

    Args:
        fun: Its argument and its result may each be a `ComponentArray`, any other pytree, or a
            bare array. A bare array has no names: select it with `:`. Batch axes of a
            `ComponentArray` result lead the matrix.
        argnums: The position of the one argument to differentiate by.
        has_aux: Whether `fun` returns `(result, aux)`. The function then returns `(J, aux)`.
        mode: `"forward"` is cheaper where there are fewer inputs than outputs.

    >>> f = lambda p: joh.ComponentArray(y=p.w @ p.x)
    >>> J = joh.jacobian(f)(joh.ComponentArray(w=jnp.ones((3, 2)), x=[1.0, 2.0]))
    >>> J.shape, J["y", "w"].shape, J["y", "x"].shape
    ((3, 8), (3, 3, 2), (3, 2))
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be 'reverse' or 'forward', got {mode!r}.")
    return _derivative(fun, argnums, has_aux, functools.partial(_first_order, _MODES[mode]))


def hessian(fun: Callable[..., Any], argnums: int = 0, has_aux: bool = False) -> Callable[..., Any]:
    """`jax.hessian` of a scalar function of the flat vector, with blocks `H["a", "b"]`.

    The arguments are those of `jacobian`.

    >>> H = joh.hessian(lambda p: p.a * jnp.sum(p.b**2))(joh.ComponentArray(a=3.0, b=[1.0, 2.0]))
    >>> H["a", "b"].tolist(), H["b", "b"].tolist()
    ([2.0, 4.0], [[6.0, 0.0], [0.0, 6.0]])
    """
    return _derivative(fun, argnums, has_aux, _second_order)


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
    transform: Callable[..., Any], fun: Callable[..., Any], point: ComponentArray
) -> tuple[ComponentMatrix, Any]:
    def flat_result(data: jax.Array) -> tuple[jax.Array, Any]:
        result, aux = fun(data)
        result = _as_named(result)
        # Around None the result is only its layout, which leaves the trace as static data.
        return result._checked(), (result._like(None), aux)

    matrix, (rows, aux) = transform(flat_result, has_aux=True)(point._data)
    return ComponentMatrix._wrap(matrix, (rows._layout, point._layout)), aux


def _second_order(fun: Callable[..., Any], point: ComponentArray) -> tuple[ComponentMatrix, Any]:
    def scalar_result(data: jax.Array) -> tuple[jax.Array, Any]:
        result, aux = fun(data)
        if getattr(result, "shape", None) != () and not isinstance(result, float):
            got = getattr(result, "shape", type(result).__name__)
            raise TypeError(f"hessian needs a scalar function, got {got}. Pick or sum its outputs.")
        return result, aux

    matrix, aux = jax.hessian(scalar_result, has_aux=True)(point._data)
    return ComponentMatrix._wrap(matrix, (point._layout, point._layout)), aux


def _as_named(tree: Any) -> ComponentArray:
    return tree if isinstance(tree, ComponentArray) else ComponentArray.from_tree(tree)
