"""What a value of the backward program consists of, as far as its equations show."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from jaxonehot._jaxpr.compat import Eqn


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
    made_dense_by: Eqn | None = None
    """For a dense value, the operation that took in rows and gave an array, if there was one."""

    @property
    def is_zero(self) -> bool:
        return self.kind is Kind.ZERO

    @property
    def is_sparse(self) -> bool:
        return self.kind is not Kind.DENSE


ZERO = Form(Kind.ZERO)
DENSE = Form(Kind.DENSE)


def form_of_sum(terms: Iterable[Form]) -> Form:
    total = ZERO
    for term in terms:
        total = Form(max(total.kind, term.kind), total.made_dense_by or term.made_dense_by)
    return total
