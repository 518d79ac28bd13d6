"""Which values of an update are zero in every row that a gradient does not touch.

A norm of the gradient can be taken over the touched rows alone. So can a norm of

    jnp.where(is_trained[:, None], gradient, 0) ** 2

although the mask differs from row to row, since each operation on the way keeps a zero.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import Literal, Var

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.constants import fill_of_result, read_if_cheap
from jaxonehot._jaxpr.primitives import REDUCTIONS
from jaxonehot._sparsify.constants import known_fill

Fill = np.ndarray | None
"""The one number that a value holds in all those rows, if that is known."""

_REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split")

_KEEPING_ZEROS: dict[str, Callable[[list[bool]], bool]] = {
    **dict.fromkeys(["concatenate", "pad", "square", "conj", "real", "imag", *REDUCTIONS], all),
    "dot_general": any,
    "scatter-mul": lambda is_zero: is_zero[0],
    "dynamic_update_slice": lambda is_zero: is_zero[0] and is_zero[1],
    **dict.fromkeys(["scatter", "scatter-add"], lambda is_zero: is_zero[0] and is_zero[2]),
}
"""From which operands are zero, whether the results are."""


def zero_with(gradient: Any, program: Program) -> set[Var]:
    """The values of `program` that are zero wherever `gradient` is. No equation may mix rows.

    Values that are not known are taken to be finite, and divisors among them not to be zero.
    """
    fills: dict[Any, Fill] = {gradient: np.zeros((), gradient.aval.dtype)}
    for var, constant in zip(program.constvars, program.consts, strict=True):
        numbers = read_if_cheap(constant)
        if numbers is not None and not numbers.any():
            fills[var] = np.zeros((), numbers.dtype)

    def fill_of(atom: Any) -> Fill:
        return known_fill(atom.val) if isinstance(atom, Literal) else fills.get(atom)

    for eqn in program.eqns:
        fills.update(dict.fromkeys(eqn.outvars, _fill_after(eqn, list(map(fill_of, eqn.invars)))))
    return {var for var, fill in fills.items() if _is_zero(fill)}


def _is_zero(fill: Fill) -> bool:
    return fill is not None and not fill


def _fill_after(eqn: Eqn, operands: list[Fill]) -> Fill:
    name = eqn.primitive.name
    if name in (*_REARRANGING, *compat.PLACEMENTS):
        return operands[0]
    if name == "integer_pow" and eqn.params["y"] > 0:
        name = "square"
    if name not in _KEEPING_ZEROS:
        return fill_of_result(eqn, operands)
    is_zero = _KEEPING_ZEROS[name](list(map(_is_zero, operands)))
    return np.zeros((), eqn.outvars[0].aval.dtype) if is_zero else None
