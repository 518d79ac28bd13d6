"""Finding which values of the backward program are sums of rows, from its equations alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxonehot._jaxpr.analysis import Findings, ForwardAnalysis
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import Crossing, Nest
from jaxonehot._jaxpr.sources import Site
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
        rule = RULES[eqn.primitive.name]
        added = rule.adds(eqn)
        if rule.is_opt_in:
            added = added._replace(needs_opt_in_for=Site.of(eqn))
        return [form_of_sum([added, *(operands[position] for position in carriers)])]

    def join(self, one: Form, other: Form) -> Form:
        return form_of_sum([one, other])

    def inward(self, finding: Form, crossing: Crossing, nest: Nest, position: int) -> Form:
        if crossing is Crossing.INLINE:
            return finding.map_sites(Site.carried_into_call)
        if crossing is Crossing.SHARED:
            return finding
        if crossing is Crossing.ACCUMULATED:
            return ZERO  # Each turn of the loop gives only the rows that it adds.
        return DENSE

    def outward(self, finding: Form, crossing: Crossing, nest: Nest, position: int) -> Form:
        if crossing is Crossing.INLINE:
            return finding.map_sites(lambda site: site.seen_from(nest.eqn))
        if crossing in (Crossing.SHARED, Crossing.ACCUMULATED):
            return finding
        if crossing is Crossing.SHARDED and _splits_rows_alone(nest.eqn, position, finding):
            return finding
        return _made_dense([finding], nest.eqn)


def _made_dense(operands: list[Form], eqn: Eqn) -> Form:
    total = form_of_sum(operands)
    # What comes out of a product is another array's gradient, and not that of the picked one.
    includes_rows = total.includes_rows and eqn.primitive.name != "dot_general"
    if any(operand.kind in (Kind.SLICES, Kind.ROWS) for operand in operands):
        return Form(Kind.DENSE, Site.of(eqn), includes_rows)
    return Form(Kind.DENSE, total.made_dense_by, includes_rows)


def _splits_rows_alone(shard_map: Eqn, position: int, form: Form) -> bool:
    spec = shard_map.params["out_specs"][position]
    first_whole_axis = 1 if form.index_axes == (0,) else 0
    return not any(tuple(spec)[first_whole_axis:]) and not spec.unreduced
