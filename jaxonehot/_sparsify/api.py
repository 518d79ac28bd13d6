"""The public transforms."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._core.frameworks import split
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._kernels import fence
from jaxonehot._rowsparse import is_row_sparse
from jaxonehot._sparsify import kernel_lookups
from jaxonehot._sparsify.differentiate import differentiate
from jaxonehot._sparsify.leaves import Differentiated
from jaxonehot._sparsify.rewrite import normal_form

P = ParamSpec("P")
T = TypeVar("T")

_wraps = functools.partial(functools.wraps, updated=())
"""A model may be the function, and its attributes are not the wrapper's."""


def sparsify(fun: Callable[P, T]) -> Callable[P, T]:
    """`fun`, with one-hot products done as lookups, and only the rows that it looks up computed.

    It covers a `OneHot` or `MultiHot` given to a stock dense layer, `jnp.dot` or `jnp.einsum`, a
    one-hot in most other spellings, and `(A @ B)[ids]`. `grad` does this by itself, so `sparsify`
    is for inference, or for a function that takes `jax.grad`. Like `jax.jit`, it traces `fun`.

    >>> table = jnp.array([1.0, 2.0, 4.0])
    >>> joh.sparsify(jnp.dot)(joh.OneHot([2, 0], 3), table).tolist()
    [4.0, 1.0]
    """

    @_wraps(fun)
    def sparsified(*args: P.args, **kwargs: P.kwargs) -> T:
        call = (fun, args, kwargs)
        program, combine = trace(lambda: split(call).run_on_copy(_call))
        result, changes = combine(kernel_lookups.run(normal_form(program, []), []))
        split(call).write_back(changes)
        return result

    return sparsified


def value_and_grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Any = None,
) -> Callable[P, tuple[Any, Any]]:
    """`jax.value_and_grad`, with a `RowSparse` gradient for each table that is only looked up.

    The arguments are those of `grad`.

    >>> loss = lambda table, ids: table[ids].sum()
    >>> joh.value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 3]))
    (Array(4., dtype=float32), RowSparse(float32[1000, 2], 2 ids))
    """

    @_wraps(fun)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        value, aux, grads = _value_aux_and_gradients(fun, args, kwargs, argnums, has_aux, sparse)
        value, aux, grads = _before_any_write((value, aux, grads))
        return ((value, aux) if has_aux else value), grads

    return wrapped


def grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: Any = None,
) -> Callable[P, Any]:
    """`jax.grad`, with a `RowSparse` gradient for each table that is only looked up.

    `todense(grad(f)(x))` equals `jax.grad(f)(x)`, up to rounding. `fun` is traced, so it must be
    pure, and is put through `sparsify`. In a model that holds more than floats (an Equinox module,
    NNX random streams), the other leaves get None. Changes to NNX arguments are kept.

    Args:
        fun: Returns a real scalar, or with `has_aux` a pair that starts with one.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fun` returns a pair. The result is then `(gradient, aux)`.
        sparse: None and True find the same tables, along any axes and behind any function of each
            row. None gives a `DenseGradientWarning` for each large leaf that is looked up and goes
            dense. True is a guarantee: such a leaf of any size gets an error or that warning, with
            the line at fault. False gives arrays. A pytree of these, a prefix of the gradient,
            chooses leaf by leaf.

    >>> g = joh.grad(lambda table: table[jnp.array([7, 3])].sum())(jnp.ones((1000, 2)))
    >>> g.indices.tolist(), g.rows.tolist()
    ([7, 3], [[1.0, 1.0], [1.0, 1.0]])
    """

    @_wraps(fun)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        _, aux, grads = _value_aux_and_gradients(fun, args, kwargs, argnums, has_aux, sparse)
        aux, grads = _before_any_write((aux, grads))
        return (grads, aux) if has_aux else grads

    return wrapped


def _call(call: tuple[Callable[..., T], Sequence[Any], dict[str, Any]]) -> T:
    fun, args, kwargs = call
    return fun(*args, **kwargs)


def _value_aux_and_gradients(
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    sparse: Any,
) -> tuple[Array, Any, Any]:
    differentiated = Differentiated(fun, args, argnums)
    share = split(differentiated.trees).share

    def loss_of_trees(trees: tuple[Any, ...]) -> tuple[Array, Any]:
        new_args = list(args)
        for position, tree in zip(differentiated.positions, share(trees), strict=True):
            new_args[position] = tree
        result, changes = split((fun, tuple(new_args), kwargs)).run_on_copy(_call)
        value, aux = _value_and_aux(result, has_aux)
        return value, (aux, changes)

    differentiated.refuse_trained_refs(lambda trees: loss_of_trees(trees)[0])
    loss = lambda *values: loss_of_trees(differentiated.with_values(values))
    outcome = differentiate(loss, differentiated.values, differentiated.leaves(sparse))
    for warning in outcome.warnings:
        warnings.warn(warning, stacklevel=3)
    aux, changes = outcome.aux
    split((fun, args, kwargs)).write_back(changes)
    gradients = share(differentiated.gradients(outcome.gradients))
    return outcome.value, aux, differentiated.as_result(gradients)


def _value_and_aux(result: Any, has_aux: bool) -> tuple[Array, Any]:
    if not has_aux:
        return _real_scalar(result), None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True the function must return (loss, aux), got {result!r}.")
    return _real_scalar(result[0]), result[1]


def _real_scalar(value: Any) -> Array:
    if isinstance(value, float) or hasattr(value, "dtype"):
        if jnp.shape(value) == () and jnp.issubdtype(jnp.result_type(value), jnp.floating):
            return jnp.asarray(value)
        got = jax.typeof(value).str_short()
    else:
        got = f"a {type(value).__name__}"
    raise TypeError(
        f"grad needs a function that returns a real scalar, got {got}. "
        "Take a sum or a mean, or pass has_aux=True for a (loss, aux) pair."
    )


def _before_any_write(results: T) -> T:
    """Have everything that reads the tables finish before an optimizer overwrites them."""
    has_table = any(map(is_row_sparse, jax.tree.leaves(results, is_leaf=is_row_sparse)))
    return split(results).share(fence(results)) if has_table else results
