"""The public transforms.

From a loss and its inputs to the value and the gradients: rewrite, differentiate, rewrite.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._core.models import split
from jaxonehot._encoding.array_methods import watch_tags
from jaxonehot._jaxpr import tracers
from jaxonehot._jaxpr.compat import NEEDS_A_VALUE, Program
from jaxonehot._jaxpr.interpreter import built, interpret, trace
from jaxonehot._jaxpr.sources import is_raised_by_us
from jaxonehot._kernels import barrier
from jaxonehot._rowsparse import is_row_sparse
from jaxonehot._sparsify import custom_rules, diagnostics, kernel_lookups
from jaxonehot._sparsify.diagnostics import Differentiated, DifferentiatedLeaf
from jaxonehot._sparsify.rewrite import Rewrite, normal_form
from jaxonehot._sparsify.sparsity import of_computed_array, origins_in
from jaxonehot._sparsify.sums import SumOfRows
from jaxonehot._sparsify.use_analysis import uses_in
from jaxonehot._sparsify.uses import LOSS, RESULT, Use

Loss = Callable[..., tuple[Array, Any]]
"""From the differentiated arrays, a scalar and anything else."""


class Outcome(NamedTuple):
    value: Array
    aux: Any
    gradients: list[Any]
    warnings: list[Warning]


class _Derivative(NamedTuple):
    """The results of `jax.vjp`, and how the loss uses each input."""

    value: Array
    pullback: Callable[[Array], Any]
    aux: Any
    uses: list[Use]
    backward: Program | None
    """The program of `pullback`, unless a custom rule in it needs values."""


def differentiate(loss: Loss, values: list[Any], leaves: list[DifferentiatedLeaf]) -> Outcome:
    """The gradient of `loss` for each of `values`, which `leaves` describe."""
    warnings: list[Warning | None] = []
    with watch_tags() as dense_shapes:
        derivative = _of_traced_loss(loss, values, leaves)
        if derivative is None:
            derivative = _of_untraced_loss(loss, values)
            warnings += map(_warning_of_one_hot, dense_shapes[:1])

    gradients: list[Any] = []
    for leaf, use, result in zip(
        leaves, derivative.uses, _backward(derivative, leaves), strict=True
    ):
        gradient = None
        if isinstance(result, SumOfRows):
            gradient = result.as_row_sparse(diagnostics.index_axes(use))
        if gradient is None:
            warnings.append(diagnostics.report_dense(leaf, use))
            gradients.append(jnp.asarray(built(result)))
        else:
            warnings.append(diagnostics.report_size(leaf, use, gradient))
            gradients.append(gradient)
    return Outcome(derivative.value, derivative.aux, gradients, list(filter(None, warnings)))


def _of_traced_loss(
    loss: Loss, values: list[Any], leaves: list[DifferentiatedLeaf]
) -> _Derivative | None:
    """The derivative of the normal form, or None if the user's code cannot be traced apart.

    Outside `jit`, `jax.grad` lets a function and its custom rules branch on their values. It also
    lets a rule close over a value of the loss, which is lost when a trace of it ends.
    """
    traces = []

    def traced_loss(*values: Array) -> tuple[Array, Any]:
        traces.append(weakref.ref(tracers.current_trace()))
        return loss(*values)

    try:
        program, combine = trace(traced_loss, *values)
    except (TypeError, IndexError):
        # Only the user's function has run. A traced shape or slice bound raises one of these plain
        # errors, and a real fault recurs when the function is run on its values.
        return None
    if custom_rules.close_over(program, traces[0]()):
        return None

    rewrite = Rewrite.of(program, [LOSS] + [RESULT] * (len(program.outvars) - 1))
    uses = rewrite.uses.of(program.invars)
    program = rewrite.normal_form(values, list(map(diagnostics.may_be_sparse, leaves, uses)))
    rewritten = lambda *values: combine(kernel_lookups.run(program, values))
    with _unless_it_needs_values():
        value, pullback, aux = custom_rules.vjp(rewritten, *values, has_aux=True)
        return _Derivative(value, pullback, aux, uses, _program_of(pullback, value))
    return None


def _of_untraced_loss(loss: Loss, values: list[Any]) -> _Derivative:
    """Run the loss on its values. Its derivative is a program all the same, and shows its uses."""
    value, linear, aux = jax.linearize(loss, *values, has_aux=True)
    program, _ = trace(lambda *tangents: jnp.asarray(linear(*tangents)), *values)
    uses = uses_in(origins_in(program, of_computed_array), [LOSS]).of(program.invars)
    pullback = jax.linear_transpose(linear, *values)
    return _Derivative(value, pullback, aux, uses, _program_of(pullback, value))


def _program_of(pullback: Callable[[Array], Any], value: Array) -> Program | None:
    with _unless_it_needs_values():
        return trace(lambda one: list(map(jnp.asarray, pullback(one))), value)[0]
    return None


@contextlib.contextmanager
def _unless_it_needs_values() -> Iterator[None]:
    """Leave the block if the user's code asks a tracer for its value. Ours never may."""
    try:
        yield
    except NEEDS_A_VALUE as error:
        if is_raised_by_us(error):
            raise


def _warning_of_one_hot(shape: tuple[int, ...]) -> Warning:
    return UserWarning(
        f"A dense one-hot matrix of shape {shape} was built, because this function branches on "
        "array values and so cannot be traced. Write x @ table, or use lax.cond."
    )


def _backward(derivative: _Derivative, leaves: list[DifferentiatedLeaf]) -> list[Any]:
    """The gradients. Each that is to be sparse is a `SumOfRows`, unless a rule was missing."""
    one = jnp.ones_like(derivative.value)
    if derivative.backward is None:
        return list(derivative.pullback(one))
    if not any(map(diagnostics.may_be_sparse, leaves, derivative.uses)):
        return interpret(derivative.backward, [one])

    origins = origins_in(derivative.backward)
    sparsities = [origin.sparsity for origin in origins.results]
    wanted = list(map(diagnostics.is_sparse, leaves, derivative.uses, sparsities))
    uses = uses_in(origins, [RESULT._replace(as_rows=flag) for flag in wanted], is_normal=True)
    results = zip(Rewrite(origins, uses).run([one]), wanted, strict=True)
    return [result if flag else built(result) for result, flag in results]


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
    return split(results).share(barrier(results)) if has_table else results
