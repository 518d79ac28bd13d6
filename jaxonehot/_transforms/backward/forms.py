"""What a value of the backward program consists of, as far as its equations show."""

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxonehot._jaxpr.sources import Site


class Kind(enum.IntEnum):
    """A sum has the greatest kind of its terms."""

    ZERO = 0
    SLICES = 1
    """Zero outside some fixed ranges of rows."""
    ROWS = 2
    """Zero outside some rows, of which some were looked up."""
    DENSE = 3


class Form(NamedTuple):
    """The kind of one value."""

    kind: Kind
    made_dense_by: Site | None = None
    """For a dense value, the operation that took in rows and gave an array, if there was one."""
    includes_rows: bool = False
    """Whether looked-up rows went into it, as they do into a dense sum of a lookup and more."""
    needs_opt_in_for: Site | None = None
    """For a sparse value, an operation on its way whose rule is opt-in, if there was one."""
    axes_of_terms: frozenset[tuple[int, ...]] = frozenset()
    """For a sparse value, the index axes of each of its terms."""

    @property
    def index_axes(self) -> tuple[int, ...]:
        """The index axes that all its terms can be given."""
        return tuple(sorted({axis for axes in self.axes_of_terms for axis in axes})) or (0,)

    def has_term_across_rows(self, shape: tuple[int, ...]) -> bool:
        """Whether a term spans the longest index axis, as `W[:, columns]` does beside `W[ids]`."""
        if len(self.axes_of_terms) < 2:
            return False
        longest = max(self.index_axes, key=shape.__getitem__)
        return any(longest not in axes for axes in self.axes_of_terms)

    @property
    def is_zero(self) -> bool:
        return self.kind is Kind.ZERO

    @property
    def is_sparse(self) -> bool:
        return self.kind is not Kind.DENSE

    def map_sites(self, fun: Callable[[Site], Site]) -> "Form":
        return self._replace(
            made_dense_by=self.made_dense_by and fun(self.made_dense_by),
            needs_opt_in_for=self.needs_opt_in_for and fun(self.needs_opt_in_for),
        )


ZERO = Form(Kind.ZERO)
DENSE = Form(Kind.DENSE)


def form_of_sum(terms: Iterable[Form]) -> Form:
    total = ZERO
    for term in terms:
        total = Form(
            max(total.kind, term.kind),
            total.made_dense_by or term.made_dense_by,
            total.includes_rows or term.includes_rows,
            total.needs_opt_in_for or term.needs_opt_in_for,
            total.axes_of_terms | term.axes_of_terms,
        )
    return total
