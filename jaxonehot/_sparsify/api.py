"""`sparsify`, `grad` and `value_and_grad`.

`differentiate` is the method: rewrite the loss, let JAX differentiate it, and rewrite the backward
program. The rest takes a user's arguments apart for it, and puts its results together.
"""

import contextlib
import functools
import inspect
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxonehot._components import ComponentArray
from jaxonehot._core.models import split
from jaxonehot._core.trees import partition
from jaxonehot._encoding.array_methods import watch_tags
from jaxonehot._encoding.quantized import QuantizedTable, no_gradient
from jaxonehot._jaxpr import tracers
from jaxonehot._jaxpr.compat import NEEDS_A_VALUE, Program
from jaxonehot._jaxpr.interpreter import built, interpret, trace
from jaxonehot._jaxpr.sources import is_raised_by_us
from jaxonehot._kernels import barrier
from jaxonehot._rowsparse import is_row_sparse
from jaxonehot._sparsify import custom_rules, diagnostics, kernel_lookups
from jaxonehot._sparsify.diagnostics import DifferentiatedLeaf
from jaxonehot._sparsify.rewrite import Rewrite, normal_form
from jaxonehot._sparsify.sparsity import of_computed_array, origins_in
from jaxonehot._sparsify.sums import SumOfRows
from jaxonehot._sparsify.use_analysis import uses_in
from jaxonehot._sparsify.uses import LOSS, RESULT, Use

P = ParamSpec("P")
T = TypeVar("T")

_wraps = functools.partial(functools.wraps, updated=())
"""A model may be the function, and its attributes are not the wrapper's."""


def sparsify(fun: Callable[P, T]) -> Callable[P, T]:
    """`fun`, with one-hot products done as lookups, and only the rows that it looks up computed.

    It covers a `OneHot` or `MultiHot` given to a stock dense layer, `jnp.dot` or `jnp.einsum`, and
    `(A @ B)[ids]`. `grad` does this by itself, so `sparsify` is for inference, or for a function
    that takes `jax.grad`. Like `jax.jit`, it traces `fun`.

    It also finds a one-hot that `fun` makes by `jax.nn.one_hot`, `ids[..., None] == iota`,
    `jnp.eye(n)[ids]`, `zeros.at[arange, ids].set(1)` or `jnp.bincount`, and any of these added,
    masked, sliced, flattened, joined to numbers or scanned over. `BCOO` and `BCSR` inputs count
    too. These are built, and give the right values at the dense cost:

    - a smoothed one-hot, one whose classes are flipped, and one that a loop carries;
    - one that goes through `jnp.pad`, `jnp.take`, a convolution, or a custom derivative such as
      that of `relu`;
    - one that `.todense()` or a comparison with unordered labels made;
    - ragged bags that are added or joined, and a maximum over more than 512 one-hots.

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

    `todense(grad(f)(x))` equals `jax.grad(f)(x)`, up to rounding. `fun` is traced even outside
    `jit`, so it must be pure, and is put through `sparsify`. In a model that holds more than floats
    (an Equinox module, NNX random streams), the other leaves get None. Changes to NNX arguments are
    kept, and a shared variable gets its whole gradient. For the `State` that `nnx.grad` gives, take
    `nnx.state(gradient, nnx.Param)`.

    Args:
        fun: Returns a real scalar, or with `has_aux` a pair that starts with one.
        argnums: Which positional arguments to differentiate.
        has_aux: Whether `fun` returns a pair. The result is then `(gradient, aux)`.
        sparse: None and True find the same tables, along any axes and behind any function of each
            row. None gives a `DenseGradientWarning` for each large leaf that is looked up and goes
            dense. True is a guarantee: such a leaf of any size gets an error or that warning, with
            the line at fault. False gives arrays. A pytree of these, a prefix of the gradient,
            chooses leaf by leaf, and there True insists on a `RowSparse`.

    >>> g = joh.grad(lambda table: table[jnp.array([7, 3])].sum())(jnp.ones((1000, 2)))
    >>> g.indices.tolist(), g.rows.tolist()
    ([7, 3], [[1.0, 1.0], [1.0, 1.0]])

    **Index axes.** The axes along which a table is looked up become its gradient's `index_axes`.

    - `stack[features, ids]`, or a table for each feature by `vmap`, `scan` or a loop: `(0, 1)`.
    - `stack[:, ids]`, and `W[:, ids]` as in `eqx.nn.Linear` on one-hots: `(1,)`.
    - `grid[x, y, z]`, `map_coordinates` and `grid.ravel()[ids]`: `(0, 1, 2)`, also if an axis of
      channels follows. Patches of an image by `dynamic_slice`: `(0, 1)`.
    - `W[ids, 1:]`: `(0,)`, since a fixed range within a row is no index.
    - Where lookups differ, a row is the longest that one of them reads. So `W[ids, 0]` alone has
      `(0, 1)`, and beside `W[ids]` it has `(0,)`.

    **Edge cases.**

    - A table whose lookups are all under `stop_gradient` gets a `RowSparse` with no rows.
    - A leaf that is only sliced or unpacked, as in `W[:8]`, gets an array. So does the kernel of a
      classifier that picks each label's score from logits that it also normalises.
    - An empty array of ids leaves no lookup to find, and gives an array of zeros. An empty `OneHot`
      gives a `RowSparse`.
    - These get an array and the warning: a table inside a `ComponentArray`; a table under a
      `custom_vjp` whose rule is not linear; and one whose layers read more than about 32 places for
      each id, as repeated `h[1:] + h[:-1]` does. Padding or rolling a table keeps one id a place.
    - A primitive that the library does not know is taken to look up an operand that has more rows
      than it is given integers, and is reported.
    - A dense one-hot that is made outside the loss gets the warning only if its values are known
      and number at most 2**24. As an argument of `jit` it is data like any other. Pass a `OneHot`.
    - Where the ids outnumber the rows, as a graph's edges do its nodes, a layer before the lookup
      runs once for each row and not for each id.
    - Under `jax.export`, an axis of symbolic size never holds a table's rows.

    **Sparse, but still costly.** These give a `RowSparse`, but need more memory than its rows.

    - Noise of the table's shape that is added before the lookup, and a `cond` that returns the
      table, build an array of that size. Look up first.
    - A one-hot that is also needed whole, as by `argmax` or dropout, is built, with no warning.
      Work on the ids.
    - `vmap` around `grad` of a `cond` whose branch loops over lookups copies the table for each
      example. Use `jnp.where`, or put the `vmap` inside the loss.
    - Before JAX 0.12, a `checkpoint` around a lookup inside a `cond` copies the table. Put the
      `checkpoint` around the `cond`.
    - A lookup inside `scan` keeps the rows of every iteration, about as much as its activations.

    **Differences from `jax.grad`.**

    - Where `jax.grad` gives NaN because of a row that is not read, as from the norm of a row of
      zeros or from a one-hot's zeros times `inf`, those entries may not be computed, and stay zero.
    - Outside `jit`, a function may still branch on array values, and a custom rule may close over a
      value of the loss. The function is then run twice. Stock dense layers build their one-hot
      input, with a warning, and other data of zeros and ones may be taken for a one-hot. If the
      backward rule of a `custom_vjp` branches on values, all gradients are dense.
    - There is no `holomorphic` and no `allow_int`. Integer leaves beside float ones get None, as
      does a Python float in an Equinox module.
    - A `jax.Ref` that only keeps statistics gets None. One that the loss is differentiable in is
      refused, unless the loss branches on values and so cannot be traced to find out.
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
    differentiated = DifferentiatedArguments(fun, args, argnums)
    # An NNX variable that two layers share is one leaf here, and gets its whole gradient.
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


# From a loss and its inputs to the value and the gradients.


Loss = Callable[..., tuple[Array, Any]]
"""From the differentiated arrays, a scalar and anything else."""


class GradientResults(NamedTuple):
    """The caller issues the `warnings`, so that they point to the user's line."""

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


def differentiate(
    loss: Loss, values: list[Any], leaves: list[DifferentiatedLeaf]
) -> GradientResults:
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
    return GradientResults(
        derivative.value, derivative.aux, gradients, list(filter(None, warnings))
    )


def _of_traced_loss(
    loss: Loss, values: list[Any], leaves: list[DifferentiatedLeaf]
) -> _Derivative | None:
    """The derivative of the normal form, or None if the user's code cannot be traced apart.

    Outside `jit`, `jax.grad` lets a function and its custom rules branch on their values. It also
    lets a rule close over a value of the loss, which is lost when a trace of it ends.
    """
    traces = []

    def traced_loss(*values: Array) -> tuple[Array, Any]:
        # A strong reference would look like a leaked tracer to JAX.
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
    """The backward program, or None if a custom rule in it branches on values."""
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


# Which leaves of the arguments are differentiated, and what was asked for each.


class DifferentiatedArguments:
    """The arguments of `fun` at `argnums`, and those of their leaves that get a gradient."""

    def __init__(
        self, fun: Callable[..., Any], args: Sequence[Any], argnums: int | Sequence[int]
    ) -> None:
        self._fun = fun
        self._is_single = not isinstance(argnums, Sequence)
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        self.positions = _positions(numbers, len(args))
        self.trees = tuple(args[position] for position in self.positions)
        self._refuse_quantized_tables()
        self._flags = [flag for tree in self.trees for flag in _differentiable(tree)]
        self.values, self.with_values = partition(self.trees, self._flags)

    def _refuse_quantized_tables(self) -> None:
        """Their bytes would pass for integers, and silently get no gradient."""
        is_quantized = lambda node: isinstance(node, QuantizedTable)
        for path, node in jax.tree.leaves_with_path(self.trees, is_quantized):
            if is_quantized(node):
                raise no_gradient(self._name(path))

    def refuse_trained_refs(self, loss: Callable[[tuple[Any, ...]], Array]) -> None:
        """Raise if `loss` of the arguments is differentiable in a `jax.Ref` among them.

        A ref gets no gradient, and so would never be trained. One that only keeps statistics stays.
        """
        refs, with_refs = partition(self.trees, _is_float_ref)
        if not refs:
            return
        # The loss goes through this identity, whose rule sees whether any derivative reaches it.
        identity = jax.custom_jvp(lambda value: value)

        @functools.partial(identity.defjvp, symbolic_zeros=True)
        def refuse_any_change(values: Any, changes: Any) -> tuple[Array, Any]:
            if isinstance(changes[0], SymbolicZero):
                return values[0], changes[0]
            leaves = jax.tree.leaves_with_path(self.trees)
            names = " or ".join(self._name(path) for path, leaf in leaves if _is_float_ref(leaf))
            raise TypeError(
                f"The loss is differentiable in {names}, but a jax.Ref gets no gradient. Pass "
                "ref[...] to train it, or read it through lax.stop_gradient."
            )

        of_contents = lambda *contents: identity(loss(with_refs(map(jax.new_ref, contents))))
        types = [jax.ShapeDtypeStruct(ref.shape, ref.dtype) for ref in refs]
        # A loss that branches on values cannot be traced, and to run it would repeat its writes.
        with contextlib.suppress(*NEEDS_A_VALUE):
            jax.eval_shape(lambda contents: jax.jvp(of_contents, contents, contents), types)

    def _name(self, path: Any) -> str:
        """Such as `params['table']`."""
        argument = _argument_name(self._fun, self.positions[path[0].idx])
        return argument + jax.tree_util.keystr(path[1:])

    def gradients(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments with `values` for the differentiated leaves, and None for the others."""
        remaining = iter(values)
        leaves = [next(remaining) if flag else None for flag in self._flags]
        return jax.tree.unflatten(jax.tree.structure(self.trees), leaves)

    def as_result(self, trees: tuple[Any, ...]) -> Any:
        """One tree for one `argnums`, and a tuple for several."""
        return trees[0] if self._is_single else trees

    def leaves(self, sparse: Any) -> list[DifferentiatedLeaf]:
        """The description of each of `values`."""
        is_named = lambda x: isinstance(x, ComponentArray)
        named = [is_named(x) for x in jax.tree.leaves(self.trees, is_leaf=is_named)]
        requests = self._requests(sparse)
        is_tree = sparse is not None and not isinstance(sparse, bool)
        arguments = [_argument_name(self._fun, position) for position in self.positions]

        leaves = []
        for number, (path, value) in enumerate(jax.tree.leaves_with_path(self.trees)):
            name = arguments[path[0].idx] + jax.tree_util.keystr(path[1:])
            shape = getattr(value, "shape", ())
            leaves.append(DifferentiatedLeaf(name, shape, named[number], requests[number], is_tree))
        return list(itertools.compress(leaves, self._flags))

    def _requests(self, sparse: Any) -> list[bool | None]:
        """The entry of `sparse` for every leaf."""
        structure: Any
        choices, structure = jax.tree.flatten(sparse, is_leaf=lambda x: x is None)
        try:
            subtrees = structure.flatten_up_to(self.as_result(self.trees))
        except ValueError as error:
            raise ValueError(
                f"sparse must have the structure of the gradient, or be a prefix of it. {error}"
            ) from None

        requests = []
        for choice, subtree in zip(choices, subtrees, strict=True):
            if choice is not None and not isinstance(choice, bool | np.bool_):
                raise TypeError(
                    f"sparse takes None, True, False or a pytree of them, got {choice!r}."
                )
            request = None if choice is None else bool(choice)
            requests += [request] * len(jax.tree.leaves(subtree))
        return requests


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    if not all(isinstance(number, int | np.integer) for number in argnums):
        raise TypeError(
            f"argnums takes integers, got {argnums!r}. To train part of an NNX model, "
            "give nnx.Optimizer that filter as wrt=."
        )
    if not all(-count <= number < count for number in argnums):
        raise TypeError(
            f"argnums={argnums} needs more than the {count} positional arguments that were given. "
            "Pass what is differentiated by position."
        )
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice. List each once.")
    return positions


def _is_float_ref(leaf: Any) -> bool:
    return isinstance(leaf, jax.Ref) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _differentiable(tree: Any) -> list[bool]:
    """For each leaf, whether it gets a gradient."""
    leaves = jax.tree.leaves(tree)
    flags = split(tree).is_parameter
    if leaves and not any(flags):
        kinds = sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in leaves})
        raise TypeError(
            f"grad needs float or complex arrays to differentiate, got only {', '.join(kinds)}. "
            "Put the parameters first, or name their position with argnums."
        )
    return flags


def _argument_name(fun: Callable[..., Any], position: int) -> str:
    try:
        parameter = list(inspect.signature(fun).parameters.values())[position]
    except (IndexError, TypeError, ValueError):
        return f"args[{position}]"
    return parameter.name if parameter.kind < parameter.VAR_POSITIONAL else f"args[{position}]"
