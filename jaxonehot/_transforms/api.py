"""The public transforms."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._encoding.tag import watch_tags
from jaxonehot._jaxpr.compat import Program
from jaxonehot._jaxpr.interpreter import all_built, interpret, trace
from jaxonehot._kernels import fence
from jaxonehot._rowsparse import is_row_sparse
from jaxonehot._transforms import cotangents, eager, nnx_state, onehots, tables
from jaxonehot._transforms.facts import Fact, Facts
from jaxonehot._transforms.leaves import Leaves
from jaxonehot._transforms.rows import Sparse
from jaxonehot._transforms.uses import Use, input_uses

P = ParamSpec("P")
T = TypeVar("T")

_wraps = functools.partial(functools.wraps, updated=())
"""A model may be the function, and its attributes are not the wrapper's."""


def sparsify(fun: Callable[P, T]) -> Callable[P, T]:
    """`fun`, with each product of a one-hot matrix and a table done as a lookup.

    It covers a `OneHot` or `MultiHot` given to a stock dense layer, `jnp.dot` or `jnp.einsum`, and
    `jax.nn.one_hot(ids, n) @ table`. Any other use of the matrix builds it. `grad` does this by
    itself, so `sparsify` is for inference. Like `jax.jit`, it traces `fun`.

    >>> table = jnp.array([1.0, 2.0, 4.0])
    >>> joh.sparsify(jnp.dot)(joh.OneHot([2, 0], 3), table).tolist()
    [4.0, 1.0]
    """

    @_wraps(fun)
    def sparsified(*args: P.args, **kwargs: P.kwargs) -> T:
        call = fun, args, kwargs
        program, restore = trace(lambda: nnx_state.run_on_copy(_call, call))
        result, changes = restore(all_built(onehots.rewrite(program, [])))
        nnx_state.write_back(call, changes)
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
        value, aux, grads = _differentiate(fun, args, kwargs, argnums, has_aux, sparse)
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
        sparse: None gives a `RowSparse` wherever that is possible. True also raises if a leaf that
            is looked up would get a dense gradient, and says why. False gives arrays. A pytree
            of these, a prefix of the gradient, chooses leaf by leaf.

    >>> g = joh.grad(lambda table: table[jnp.array([7, 3])].sum())(jnp.ones((1000, 2)))
    >>> g.indices.tolist(), g.rows.tolist()
    ([7, 3], [[1.0, 1.0], [1.0, 1.0]])
    """

    @_wraps(fun)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Any:
        _, aux, grads = _differentiate(fun, args, kwargs, argnums, has_aux, sparse)
        aux, grads = _before_any_write((aux, grads))
        return (grads, aux) if has_aux else grads

    return wrapped


def _call(call: Any) -> Any:
    fun, args, kwargs = call
    return fun(*args, **kwargs)


def _differentiate(
    fun: Callable[..., Any], args: Any, kwargs: Any, argnums: Any, has_aux: bool, sparse: Any
) -> tuple[Array, Any, Any]:
    leaves = Leaves(fun, args, argnums)
    share = nnx_state.sharing_of(leaves.trees)

    def loss(*values: Array) -> tuple[Array, Any]:
        given = dict(zip(leaves.positions, share(leaves.with_values(values, True)), strict=True))
        call = fun, tuple(given.get(i, arg) for i, arg in enumerate(args)), kwargs
        result, changes = nnx_state.run_on_copy(_call, call)
        value, aux = _value_and_aux(result, has_aux)
        return value, (aux, changes)

    value, pullback, (aux, changes), uses = _forward(loss, leaves.values)
    grads = _backward(
        pullback, jnp.ones_like(value), lambda facts: leaves.choose(sparse, facts, uses)
    )
    nnx_state.write_back((fun, args, kwargs), changes)
    return value, aux, leaves.as_result(share(leaves.with_values(grads, False)))


def _value_and_aux(result: Any, has_aux: bool) -> tuple[Array, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True the function must return (loss, aux), got {result!r}.")
    value, aux = result if has_aux else (result, None)
    is_number = isinstance(value, float) or hasattr(value, "dtype")
    if not (
        is_number
        and jnp.shape(value) == ()
        and jnp.issubdtype(jnp.result_type(value), jnp.floating)
    ):
        got = jax.typeof(value).str_short() if is_number else f"a {type(value).__name__}"
        raise TypeError(
            f"grad needs a function that returns a real scalar, got {got}. "
            "Take a sum or a mean, or pass has_aux=True for a (loss, aux) pair."
        )
    return jnp.asarray(value), aux


def _forward(loss: Callable[..., Any], values: list[Any]) -> tuple[Array, Any, Any, list[Use]]:
    """The results of `jax.vjp`, and how `loss` uses each of `values`."""
    try:
        with watch_tags() as shapes:
            forward, uses = _with_cheap_lookups(loss, values)
        return *jax.vjp(forward, *values, has_aux=True), uses
    except (TypeError, IndexError):
        # Outside `jit`, `jax.grad` lets a function branch on its values. A real fault recurs.
        untraced = functools.partial(_untraced, loss, shapes)
    return *jax.vjp(untraced, *values, has_aux=True), [Use()] * len(values)


def _backward(pullback: Any, one: Array, choose: Callable[[list[Fact]], list[bool]]) -> list[Any]:
    try:
        program, restore = trace(lambda one: [jnp.asarray(g) for g in pullback(one)], one)
    except jax.errors.JAXTypeError:
        # So may a custom rule. What it returns is dense, which is an error if `choose` insists.
        grads = list(pullback(one))
        choose([Fact()] * len(grads))
        return grads
    grads = restore(cotangents.replay(program, [one], choose(Facts(program).results)))
    return [g.finished() if isinstance(g, Sparse) else g for g in grads]


def _with_cheap_lookups(
    loss: Callable[..., Any], values: list[Any]
) -> tuple[Callable[..., Any], list[Use]]:
    """`loss` after the two forward passes, and how it uses each of `values`."""
    program, restore = trace(loss, *values)
    if onehots.has_one_hots(program):
        program = _without_one_hots(program, values)
    uses = input_uses(program)
    deferred = [use.only_looked_up and use.transformed for use in uses]

    def forward(*values: Array) -> Any:
        if not any(deferred):
            return restore(interpret(program, values, eager.forward_step))
        marked = [tables.Table(x) if flag else x for x, flag in zip(values, deferred, strict=True)]
        return restore(all_built(tables.rewrite(program, marked)))

    return forward, uses


def _without_one_hots(program: Program, values: list[Any]) -> Program:
    arrays = lambda *values: list(map(jnp.asarray, all_built(onehots.rewrite(program, values))))
    return trace(arrays, *values)[0]


def _untraced(loss: Callable[..., Any], seen: list[tuple[int, ...]], *values: Array) -> Any:
    with watch_tags() as found:
        result = loss(*values)
    if shapes := seen + found:
        warnings.warn(
            f"A dense one-hot matrix of shape {shapes[0]} was built, because this function "
            "branches on array values and so cannot be traced. Write x @ table, or use lax.cond.",
            stacklevel=2,
        )
    return result


def _before_any_write(results: T) -> T:
    """Have everything that reads the tables finish before an optimizer overwrites them."""
    has_table = any(map(is_row_sparse, jax.tree.leaves(results, is_leaf=is_row_sparse)))
    return fence(results) if has_table else results
