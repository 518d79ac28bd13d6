"""Finding which values of the backward program are sums of rows, from its equations alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxonehot._jaxpr.analysis import Findings, ForwardAnalysis
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import Crossing, Nest
from jaxonehot._transforms.backward.forms import DENSE, ZERO, Form, Kind, form_of_sum
from jaxonehot._transforms.backward.rules import RULES, carriers_of


def forms_in(program: Program, inputs: Sequence[Form] | None = None) -> Findings[Form]:
    """The form of each value of `program`. By default its inputs are dense."""
    if inputs is None:
        inputs = [DENSE] * len(program.invars)
    return _Sparsity().walk(program, inputs)


class _Sparsity(ForwardAnalysis[Form]):
    def of_literal(self, value: Any) -> Form:
        return DENSE if np.any(np.asarray(value)) else ZERO

    def of_constant(self, value: Any) -> Form:
        return DENSE

    def of_results(self, eqn: Eqn, operands: list[Form]) -> list[Form]:
        if eqn.primitive.name == "device_put":
            return operands
        carriers = carriers_of(eqn, operands)
        if carriers is None:
            return [_made_dense(operands, eqn)] * len(eqn.outvars)
        added = Form(RULES[eqn.primitive.name].adds(eqn))
        return [form_of_sum([added, *(operands[position] for position in carriers)])]

    def join(self, one: Form, other: Form) -> Form:
        return form_of_sum([one, other])

    def inward(self, finding: Form, crossing: Crossing, nest: Nest, position: int) -> Form:
        if crossing in (Crossing.INLINE, Crossing.SHARED):
            return finding
        if crossing is Crossing.ACCUMULATED:
            return ZERO  # Each turn of the loop gives only the rows that it adds.
        return DENSE

    def outward(self, finding: Form, crossing: Crossing, nest: Nest, position: int) -> Form:
        if crossing in (Crossing.INLINE, Crossing.SHARED, Crossing.ACCUMULATED):
            return finding
        if crossing is Crossing.SHARDED and _splits_rows_alone(nest.eqn, position):
            return finding
        return _made_dense([finding], nest.eqn)


def _made_dense(operands: list[Form], eqn: Eqn) -> Form:
    if any(operand.kind in (Kind.SLICES, Kind.ROWS) for operand in operands):
        return Form(Kind.DENSE, eqn)
    return Form(Kind.DENSE, form_of_sum(operands).made_dense_by)


def _splits_rows_alone(shard_map: Eqn, position: int) -> bool:
    spec = shard_map.params["out_specs"][position]
    return not any(tuple(spec)[1:]) and not spec.unreduced
