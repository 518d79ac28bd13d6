"""Whether a leaf's gradient is a `RowSparse`, and what a user is told when it is not.

Which leaves of the arguments are differentiated, and what was asked for each.
"""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxonehot._components import ComponentArray
from jaxonehot._core.models import split
from jaxonehot._core.trees import partition
from jaxonehot._encoding.quantized import QuantizedTable, no_gradient
from jaxonehot._jaxpr.compat import NEEDS_A_VALUE
from jaxonehot._rowsparse import RowSparse
from jaxonehot._sparsify.sparsity import Sparsity
from jaxonehot._sparsify.sums import common_axes
from jaxonehot._sparsify.uses import Lookup, LookupKind, Use


class DifferentiatedLeaf(NamedTuple):
    """One array that is differentiated."""

    name: str
    """Such as `params['table']`."""
    shape: tuple[int, ...]
    is_in_named_vector: bool
    """A `ComponentArray` holds one array, which cannot be anything else."""
    request: bool | None
    """Its entry of `sparse=`."""
    is_singled_out: bool
    """Whether `sparse=` is a tree, rather than one choice for all leaves."""

    @property
    def is_demanded(self) -> bool:
        """Whether it must get a `RowSparse`, however the loss uses it."""
        return bool(self.request) and self.is_singled_out


class Differentiated:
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


LARGE_LEAF = 2**20
"""From this many elements on, a gradient that costs its table is worth a warning by default."""

SMALL_LEAF = 2**16
"""Below this many, a `RowSparse` that is as large as its table is too small to matter."""

_STAY_SPARSE = (
    "Use only rows that you look up, with table[ids] or x @ table for a OneHot or MultiHot x, and "
    "transform them afterwards (for an L2 term, use the optimizer's weight decay under "
    "jaxonehot.jit, since lazy would decay only the touched rows; for a tied softmax, "
    "jaxonehot.sampled_cross_entropy)."
)


class DenseGradientWarning(UserWarning):
    """A leaf that is looked up gets a dense gradient, so each step costs all of it.

    The message gives the leaf, the line and the way out. With `sparse=True` it is given for any
    leaf, and by default only for one of 2**20 elements or more.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     g = joh.grad(lambda W: W[1:].cumsum()[jnp.arange(2)].sum(), sparse=True)(jnp.ones(5))
    >>> caught[0].category.__name__
    'DenseGradientWarning'
    """


# The type of the gradient. It does not depend on whether `sparse=` is None or True.


def may_be_sparse(leaf: DifferentiatedLeaf, use: Use) -> bool:
    """Whether the loss leaves it open that `leaf` gets a `RowSparse`."""
    if leaf.request is False or not leaf.shape or leaf.is_in_named_vector or use.is_certainly_dense:
        return False
    # Behind an uncertain blame, someone's own rule may be a lookup although its body is none.
    return leaf.is_demanded or use.is_looked_up or use.blame is not None


def is_sparse(leaf: DifferentiatedLeaf, use: Use, gradient: Sparsity | None) -> bool:
    """Whether it gets one, given what the backward program makes of its gradient."""
    if gradient is None or not may_be_sparse(leaf, use):
        return False
    is_frozen_table = not gradient.axes and use.is_only_looked_up
    return gradient.has_lookups or is_frozen_table or leaf.is_demanded


def index_axes(use: Use) -> tuple[int, ...]:
    """The index axes of a table that is frozen, so that its gradient has no rows to show them."""
    all_axes = [tuple(sorted(x.axes)) for x in use.lookups if x.axes and x.kind > LookupKind.SLICE]
    return common_axes(all_axes or [(0,)]) or (0,)


# What the user is told.


def report_dense(leaf: DifferentiatedLeaf, use: Use) -> DenseGradientWarning | None:
    """The warning for a leaf whose gradient is an array, if it deserves one.

    Raises:
        ValueError: If it was asked to be sparse, and a lookup of all of it is not.
    """
    # A fixed choice behind a custom rule, such as the diagonal in a determinant, is no lookup.
    counts = lambda x: (
        x.kind is LookupKind.IDS or (x.kind is LookupKind.FIXED and not x.is_in_custom_rule)
    )
    lookups = [lookup for lookup in use.lookups if lookup.has_gradient and counts(lookup)]
    if leaf.is_demanded or (leaf.request and _must_be_sparse(leaf, use, lookups)):
        raise ValueError(
            f"A sparse gradient was asked for, but that of {leaf.name} {_cause(use)}. "
            f"{_STAY_SPARSE} Or accept a dense gradient, with sparse=None or with False for this "
            "leaf."
        )
    if not lookups:
        return None
    if leaf.is_in_named_vector:
        problem = "is dense, as that of a ComponentArray always is. Keep the table outside it."
    else:
        problem = f"{_cause(use)}. {_STAY_SPARSE}"
    return _warning(leaf, problem, least_if_requested=1)


def report_size(
    leaf: DifferentiatedLeaf, use: Use, gradient: RowSparse
) -> DenseGradientWarning | None:
    """The warning for a `RowSparse` that costs what an array does."""
    # Ids may repeat, so it takes more of them to fill a table than it takes fixed rows.
    has_fixed_rows = any(x.has_gradient and x.kind is not LookupKind.IDS for x in use.lookups)
    count, height = gradient._num_ids, gradient._layout.height
    if (
        not isinstance(count, int)
        or height == 1
        or count <= (0.5 if has_fixed_rows else 0.9) * height
    ):
        return None
    cause = f", most of them for {use.largest_read.site}" if use.largest_read else ""
    problem = f"holds {count:,} ids for its {height:,} rows{cause}. Look fewer up at a time."
    return _warning(leaf, problem, least_if_requested=SMALL_LEAF)


def _must_be_sparse(leaf: DifferentiatedLeaf, use: Use, lookups: list[Lookup]) -> bool:
    """Whether a dense gradient is an error under `sparse=True`, rather than worth a warning."""
    if leaf.is_in_named_vector or 0 in leaf.shape:
        return False
    # The custom rule of a lookup may give an array by itself, and then no rows were lost.
    return any(x.is_direct and (use.is_certainly_dense or not x.is_in_custom_rule) for x in lookups)


def _warning(
    leaf: DifferentiatedLeaf, problem: str, least_if_requested: int
) -> DenseGradientWarning | None:
    least = least_if_requested if leaf.request else LARGE_LEAF
    if leaf.request is False or math.prod(leaf.shape) < least:
        return None
    return DenseGradientWarning(
        f"{leaf.name}, of shape {leaf.shape}, is looked up, but its gradient {problem} Or accept "
        "a dense gradient, with False for this leaf in sparse=."
    )


def _cause(use: Use) -> str:
    culprit = use.blame or use.largest_read
    return f"is made dense by {culprit.site}" if culprit else "is not a table that is looked up"
