"""Operations that rearrange each row of a table by itself, and so can wait for a lookup.

`jnp.flip(table, 1)[ids]` equals `jnp.flip(table[ids], 1)`. `forward/lookups.py` sees through such
an operation, `forward/postponing.py` runs it on the rows that are read, and `backward/rules.py`
runs its transpose on the rows of a gradient. One entry in `REARRANGEMENTS` serves all three,
provided that the transpose is listed too.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array, lax

from jaxonehot._jaxpr.compat import Eqn


class Rearrangement(NamedTuple):
    """A linear primitive of one operand, which may leave the rows where they are."""

    keeps_rows: Callable[[Eqn], bool]
    """Whether each row of this equation's result comes from the same row of its operand."""

    on_rows: Callable[[Eqn, Array], Array]
    """The operation on any number of rows, which are along axis 0."""

    is_opt_in: bool = True
    """Whether it keeps a gradient sparse only under `sparse=True`, as every new entry must."""


def rearrangement_of(eqn: Eqn) -> Rearrangement | None:
    """How `eqn` rearranges each row, if that is all that it does."""
    rearrangement = REARRANGEMENTS.get(eqn.primitive.name)
    return rearrangement if rearrangement and rearrangement.keeps_rows(eqn) else None


def _reshape_keeps_rows(eqn: Eqn) -> bool:
    also_transposes = eqn.params["dimensions"] is not None
    keeps_height = eqn.invars[0].aval.shape[:1] == eqn.outvars[0].aval.shape[:1]
    return keeps_height and not also_transposes


def _reshape(eqn: Eqn, rows: Array) -> Array:
    return rows.reshape(len(rows), *eqn.outvars[0].aval.shape[1:])


def _flip_keeps_rows(eqn: Eqn) -> bool:
    return 0 not in eqn.params["dimensions"]


def _flip(eqn: Eqn, rows: Array) -> Array:
    return lax.rev(rows, eqn.params["dimensions"])


REARRANGEMENTS: dict[str, Rearrangement] = {
    "reshape": Rearrangement(_reshape_keeps_rows, _reshape, is_opt_in=False),
    "rev": Rearrangement(_flip_keeps_rows, _flip),
}
