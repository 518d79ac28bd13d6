"""Whether a leaf's gradient is a `RowSparse`, and what a user is told when it is not.

A dense gradient is right, so it is only reported for a leaf that the loss looks up: by an error
under `sparse=True` if the lookup is direct, and otherwise by a `DenseGradientWarning`.
"""

import math
from typing import NamedTuple

from jaxonehot._rowsparse import RowSparse
from jaxonehot._sparsify.sparsity import Sparsity
from jaxonehot._sparsify.sums import common_axes
from jaxonehot._sparsify.uses import Lookup, LookupKind, Use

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


class DenseGradientWarning(UserWarning):
    """A leaf that is looked up gets a dense gradient, so each step costs all of it.

    The message gives the leaf, the line and the way out. With `sparse=True` it is given for any
    leaf, and by default only for one of 2**20 elements or more. To make it an error, call
    `warnings.simplefilter("error", joh.DenseGradientWarning)`.

    A `RowSparse` that costs what an array does gets it too: one with ids for more than nine tenths
    of the rows, or with fixed slices for more than half. That needs 2**16 elements even with
    `sparse=True`.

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
    # Any blame that is left is uncertain: a custom rule may be a lookup although its body is not.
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
    fullest = 0.5 if has_fixed_rows else 0.9
    if not isinstance(count, int) or height == 1 or count <= fullest * height:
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
    """The warning, unless the leaf is too small for it or was allowed to be dense."""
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
