"""Whether a leaf's gradient is a `RowSparse`, and what a user is told when it is not."""

import math
from typing import Any, NamedTuple

from jaxonehot._jaxpr.sources import Site
from jaxonehot._rowsparse import RowSparse
from jaxonehot._transforms.backward.forms import DENSE, Form, Kind
from jaxonehot._transforms.direct.choosing import Rewritten
from jaxonehot._transforms.forward.uses import Blame, Span, Use
from jaxonehot._transforms.leaves import Leaf

LARGE_LEAF = 2**20
"""From this many elements on, a dense gradient is worth a warning that nobody asked for."""

_STAY_SPARSE = (
    "Use only rows that you look up, with table[ids] or x @ table for a OneHot or MultiHot x, and "
    "transform them afterwards (for an L2 term, use the optimizer's weight decay under "
    "jaxonehot.deferred, since lazy would decay only the touched rows; for a tied softmax, "
    "jaxonehot.sampled_cross_entropy)."
)

_TRY_OPTING_IN = (
    "If that only stacks, slices, transposes or joins tables, treats each row alone, or multiplies "
    "by a one-hot, pass sparse=True, which keeps it sparse."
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


class Decision(NamedTuple):
    is_sparse: bool
    warning: DenseGradientWarning | None = None


def decide_all(leaves: list[Leaf], rewritten: Rewritten, forms: list[Form]) -> list[Decision]:
    """`decide` for each leaf. What was rewritten for one leaf changes the type of no other."""
    decisions = []
    for position, (leaf, form) in enumerate(zip(leaves, forms, strict=True)):
        use = rewritten.uses[position]
        plain = rewritten.plain_uses[position]
        is_changed = use.gradient.picks != plain.gradient.picks
        if position in rewritten.tables:
            # How the user wrote a lookup decides between an error and a warning.
            use = use._replace(gradient=use.gradient._replace(picks=plain.gradient.picks))
        elif is_changed and not plain.reads.are_only_lookups:
            use = plain
            form = DENSE
        if form.is_sparse and form.has_term_across_rows(leaf.shape):
            across = use.reads.in_full.site if use.reads.in_full else form.needs_opt_in_for
            form = Form(Kind.DENSE, across, includes_rows=True)
        decisions.append(decide(leaf, use, form))
    return decisions


def decide(leaf: Leaf, use: Use, form: Form) -> Decision:
    """What `leaf` gets, given how the loss uses it and the `form` of its gradient.

    Raises:
        ValueError: If it was asked to be sparse, and a lookup of all of it is not.
    """
    if leaf.request is False:
        return Decision(is_sparse=False)

    is_demanded = bool(leaf.request) and leaf.is_singled_out
    # A frozen table has no rows to show for its lookups. Behind a call it is left an array.
    is_table = form.kind is Kind.ROWS or use.reads.are_plain_lookups
    could_be_table = bool(leaf.shape) and not leaf.is_in_named_vector
    if could_be_table and form.is_sparse and not use.gradient.unstacked_by:
        if form.needs_opt_in_for and not leaf.request:
            return Decision(False, _advice_to_opt_in(leaf, form) if is_table else None)
        if is_table or is_demanded:
            return Decision(True, _if_it_holds_most_rows(leaf, use))
    elif is_demanded or (leaf.request and _must_be_sparse(leaf, use, form, is_table)):
        raise ValueError(
            f"A sparse gradient was asked for, but that of {leaf.name} {_cause(use, form)}. "
            f"{_STAY_SPARSE} Or accept a dense gradient, with sparse=None or with False for this "
            "leaf."
        )

    is_frozen_table = form.is_zero and use.reads.are_only_lookups
    # A fixed choice behind a custom rule, such as the diagonal in a determinant, is no lookup.
    is_looked_up = any(pick.axes or not pick.is_behind_custom_rule for pick in use.gradient.picks)
    if not (is_looked_up or is_frozen_table):
        return Decision(is_sparse=False)
    if leaf.is_in_named_vector:
        problem = "is dense, as that of a ComponentArray always is. Keep the table outside it."
    elif is_frozen_table:
        problem = "is an array of zeros. For a RowSparse, give True for this leaf in sparse=."
    elif leaf.request:
        problem = f"{_cause(use, form)}. {_STAY_SPARSE}"
    else:
        problem = f"{_cause(use, form)}. {_TRY_OPTING_IN} {_STAY_SPARSE}"
    return Decision(False, _warning(leaf, problem))


def _must_be_sparse(leaf: Leaf, use: Use, form: Form, is_table: bool) -> bool:
    """Whether a dense gradient is an error under `sparse=True`, rather than worth a warning."""
    if leaf.is_in_named_vector or 0 in leaf.shape:
        return False
    direct_picks = [pick for pick in use.gradient.picks if pick.is_direct]
    if not form.includes_rows:
        # No rows were lost on the way: the custom rule of a lookup gives an array by itself.
        direct_picks = [pick for pick in direct_picks if not pick.is_behind_custom_rule]
    return is_table or bool(direct_picks)


def _advice_to_opt_in(leaf: Leaf, form: Form) -> DenseGradientWarning | None:
    site = form.needs_opt_in_for
    return _warning(leaf, f"is made dense by {site}. With sparse=True it is a RowSparse.")


def _if_it_holds_most_rows(leaf: Leaf, use: Use) -> DenseGradientWarning | None:
    """A `RowSparse` costs what a dense gradient does, if fixed ranges cover most of the table."""
    spans = use.gradient.spans
    count = _rows_covered(spans)
    height = leaf.shape[0]
    if height == 1 or 2 * count <= height:
        return None
    problem = f"holds {count:,} of its {height:,} rows at every step, for {_longest(spans).site}."
    if not leaf.request:
        problem += f" {_TRY_OPTING_IN}"
    return _warning(leaf, f"{problem} {_STAY_SPARSE}")


def if_as_large_as_its_table(leaf: Leaf, gradient: Any) -> DenseGradientWarning | None:
    """Once a lookup has been moved, only its size shows that it reads nearly everything."""
    if not isinstance(gradient, RowSparse) or math.prod(leaf.shape) < LARGE_LEAF:
        return None
    count = gradient._num_ids
    height = gradient._layout.height
    if count < 0.9 * height:
        return None
    return _warning(leaf, f"holds {count:,} ids for its {height:,} rows. Look fewer up at a time.")


def _rows_covered(spans: frozenset[Span]) -> int:
    count = 0
    end = 0
    for span in sorted(spans, key=lambda span: span.rows.start):
        count += max(span.rows.stop - max(span.rows.start, end), 0)
        end = max(end, span.rows.stop)
    return count


def _longest(spans: frozenset[Span]) -> Span:
    return max(spans, key=lambda span: (len(span.rows), -span.rows.start))


def _warning(leaf: Leaf, problem: str) -> DenseGradientWarning | None:
    size = math.prod(leaf.shape)
    if not size or not (leaf.request or size >= LARGE_LEAF):
        return None
    return DenseGradientWarning(
        f"{leaf.name}, of shape {leaf.shape}, is looked up, but its gradient {problem} Or accept "
        "a dense gradient, with False for this leaf in sparse=."
    )


def _cause(use: Use, form: Form) -> str:
    site = _culprit(use, form)
    if site is None and use.reads.row_axes - {0}:
        return "is made dense by a lookup under `vmap`, in stacked tables"
    if site is None:
        return "is not a table that is looked up by rows"
    return f"is made dense by {site}"


def _culprit(use: Use, form: Form) -> Site | None:
    """The operation that is most likely to be what made a gradient dense."""
    full_read = use.reads.in_full
    if use.gradient.unstacked_by:
        return use.gradient.unstacked_by
    if form.is_sparse and use.gradient.spans:
        return _longest(use.gradient.spans).site  # The rows are looked up in a slice.
    if full_read and full_read.blame is Blame.LIKELY:
        return full_read.site
    if form.made_dense_by:
        return form.made_dense_by
    return full_read.site if full_read else None
