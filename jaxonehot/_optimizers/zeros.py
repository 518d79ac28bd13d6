"""Which values of an update are zero in every row that a gradient does not touch.

A norm of the gradient can be taken over the touched rows alone. So can a norm of

    jnp.where(is_trained[:, None], gradient, 0) ** 2

although the mask differs from row to row, since each operation on the way keeps a zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, Var

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.row_rules import REDUCTIONS

Rule = Callable[[list[bool]], bool]
"""From which operands are zero, whether the results are."""

_RULES: dict[str, Rule] = {
    **dict.fromkeys(["add", "add_any", "sub", "max", "min", "concatenate", "pad"], all),
    **dict.fromkeys(["mul", "dot_general"], any),
    "select_n": lambda is_zero: all(is_zero[1:]),
    "dynamic_update_slice": lambda is_zero: is_zero[0] and is_zero[1],
    **dict.fromkeys(["scatter", "scatter-add"], lambda is_zero: is_zero[0] and is_zero[2]),
    **dict.fromkeys(
        [
            *("div", "neg", "abs", "sign", "square", "sqrt", "conj", "real", "imag", "scatter-mul"),
            *("convert_element_type", "copy", "stop_gradient", *compat.PLACEMENTS, *REDUCTIONS),
            *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split"),
        ],
        lambda is_zero: is_zero[0],
    ),
}


def zero_with(gradient: Var, eqns: Sequence[Eqn]) -> set[Var]:
    """The results of `eqns` that are zero wherever `gradient` is. No equation may mix rows.

    Other operands are taken to be finite, and divisors not to be zero.
    """
    zeros = {gradient}

    def is_zero(atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros

    for eqn in eqns:
        name = eqn.primitive.name
        if name == "integer_pow" and eqn.params["y"] > 0:
            name = "square"
        if name in _RULES and _RULES[name](list(map(is_zero, eqn.invars))):
            zeros.update(eqn.outvars)
    return zeros
