"""Finding which inputs of a loss are looked up, and what else is done with them.

The analysis walks from the loss back to its inputs. For

    (2 * table)[ids].sum() + (weights @ table).sum()

it finds that rows of `table` are picked, through the scaling, and that `dot_general` needs all of
them. That is the operation which a user is told about.
"""

import jax.numpy as jnp

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import BackwardAnalysis, Findings
from jaxonehot._jaxpr.axes import axis_pairs
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import Crossing, Nest, has_bodies
from jaxonehot._jaxpr.sources import Site
from jaxonehot._kernels import pool_p
from jaxonehot._transforms.forward.elementwise import has_elementwise_body, widens_rows
from jaxonehot._transforms.forward.origins import Origin, origins_in
from jaxonehot._transforms.forward.picks import (
    Pick,
    followed,
    picks_made_by,
    reads_only_what_it_picks,
)
from jaxonehot._transforms.forward.uses import (
    RETURNED,
    UNUSED,
    Blame,
    Detour,
    FullRead,
    Gradient,
    Reads,
    Span,
    Use,
)
from jaxonehot._transforms.rearrangements import rearrangement_of
from jaxonehot._transforms.windows import READS, indexed_windows, is_lookup, row_windows

_WITHOUT_DERIVATIVE = ("stop_gradient", "sign", "floor", "ceil", "round")


def uses_of_inputs(
    program: Program, judges_constants: bool = False, num_losses: int = 1
) -> list[Use]:
    """The use of each input of `program`, whose first `num_losses` results are differentiated.

    `judges_constants` is that of `origins_in`.
    """
    is_loss = [position < num_losses for position in range(len(program.outvars))]
    outputs = [Use(Gradient(is_swept=flag), RETURNED) for flag in is_loss]
    return _Uses().walk(origins_in(program, judges_constants), outputs)


class _Uses(BackwardAnalysis[Use, Origin]):
    unused = UNUSED

    def join(self, one: Use, other: Use) -> Use:
        return one.join(other)

    def of_operands(self, eqn: Eqn, results: list[Use], given: Findings[Origin]) -> list[Use]:
        gradients = _gradients(eqn, [result.gradient for result in results], given.of(eqn.invars))
        reads = _reads(eqn, [result.reads for result in results], gradients)
        return list(map(Use, gradients, reads))

    def of_nest(self, nest: Nest, results: list[Use], given: Findings[Origin]) -> list[Use]:
        eqn = nest.eqn
        if any(result.reads.row_axes for result in results) and has_elementwise_body(eqn):
            return self.of_operands(eqn, results, given)
        uses = super().of_nest(nest, results, given)
        if Crossing.CUSTOM in nest.inputs and any(result.gradient.exists for result in results):
            # A custom rule may pass a gradient where its body has none, as in rounding.
            opaque = _gradients(eqn, [result.gradient for result in results], given.of(eqn.invars))
            pairs = zip(uses, opaque, strict=True)
            return [x if x.gradient.exists else x._replace(gradient=guess) for x, guess in pairs]
        if _is_map(nest) and any(_picks_rows(result.gradient) for result in results):
            return list(map(_with_picked_entries, uses, nest.inputs))
        return uses

    def inward(self, finding: Use, crossing: Crossing, nest: Nest, position: int) -> Use:
        if crossing is Crossing.INLINE:
            return finding.map_sites(Site.carried_into_call)
        gradient = finding.gradient
        if crossing is Crossing.STACKED:
            gradient = gradient.of_one_entry()
        return Use(gradient, RETURNED)

    def outward(self, finding: Use, crossing: Crossing, nest: Nest, position: int) -> Use:
        if crossing is Crossing.INLINE:
            return finding.map_sites(lambda site: site.seen_from(nest.eqn))
        gradient = finding.gradient
        if crossing is Crossing.STACKED:
            gradient = gradient.of_stack()
        if crossing is Crossing.CUSTOM:
            gradient = gradient.behind_custom_rule()
        reads = finding.reads
        is_built_to_enter = crossing not in (Crossing.SHARED, Crossing.SHARDED)
        if is_built_to_enter or reads.in_full == RETURNED.in_full:
            reads = Reads.all_by(nest.eqn, gradient)
        return Use(gradient, reads)


def _is_map(nest: Nest) -> bool:
    """Whether each entry of the results comes from the same entry of the stacked operands."""
    return Crossing.STACKED in nest.outputs and not nest.carries


def _picks_rows(gradient: Gradient) -> bool:
    return any(pick.axes == {0} and pick.is_direct for pick in gradient.picks)


def _with_picked_entries(use: Use, crossing: Crossing) -> Use:
    """The use of an operand of `lax.map`, some of whose results are picked."""
    if crossing is not Crossing.STACKED or not use.gradient.exists:
        return use
    picked = Gradient(frozenset([Pick(frozenset([0]), is_direct=False)]))
    return use._replace(gradient=use.gradient.join(picked))


def _gradients(eqn: Eqn, results: list[Gradient], origins: list[Origin]) -> list[Gradient]:
    """How the loss depends on each operand of `eqn`."""
    name = eqn.primitive.name
    if name in compat.ONE_TO_ONE:
        return results
    gradients = [Gradient()] * len(eqn.invars)
    if name in _WITHOUT_DERIVATIVE or not any(result.exists for result in results):
        return gradients

    new_picks = picks_made_by(eqn, origins)
    for position, var in enumerate(eqn.invars):
        if not jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact):
            continue
        gradient = Gradient()
        for number, result in enumerate(results):
            gradient = gradient.join(_followed(result, eqn, position, number))
        if position in new_picks:
            is_swept = gradient.is_swept and not reads_only_what_it_picks(eqn)
            picks = gradient.picks | {new_picks[position]}
            gradient = gradient._replace(picks=picks, is_swept=is_swept)
        if position == 0 and _looks_up_within_a_row(eqn, results[0]):
            gradient = gradient._replace(has_long_rows=True)
        if position == 0:
            gradient = gradient.join(_rows_read_anyway(eqn, results[0], origins))
        gradients[position] = gradient
    return gradients


def _followed(gradient: Gradient, eqn: Eqn, operand: int, result: int) -> Gradient:
    """The gradient of a result of `eqn`, taken back to an operand."""
    if not gradient.picks and not gradient.spans:
        return gradient
    picks = [followed(p, eqn, operand, result, gradient.goes_beyond(p)) for p in gradient.picks]
    kept = frozenset(pick for pick in picks if pick is not None)
    is_swept = gradient.is_swept or None in picks

    same_height = eqn.invars[operand].aval.shape[:1] == eqn.outvars[result].aval.shape[:1]
    if same_height and (0, 0) in axis_pairs(eqn, operand, result):
        return gradient._replace(picks=kept, is_swept=is_swept)
    return Gradient(kept, is_swept)


def _looks_up_within_a_row(eqn: Eqn, result: Gradient) -> bool:
    """As `weights[feature][ids]` does, whose row of axis 0 is a whole table."""
    if eqn.primitive.name not in READS or result.is_swept:
        return False
    shape = eqn.invars[0].aval.shape
    picked = {axis for pick in result.picks for axis in pick.axes}
    sources = [source for source, target in axis_pairs(eqn, 0) if target in picked]
    return any(shape[source] > shape[0] for source in sources)


def _rows_read_anyway(eqn: Eqn, result: Gradient, origins: list[Origin]) -> Gradient:
    """What a read of rows takes from its table that does not follow the size of the batch."""
    windows = row_windows(eqn) if eqn.primitive.name in READS else None
    if windows and windows.row_axis == 0:
        shape = windows.shape
        rows_are_tables = len(shape) > 2 and shape[1] > shape[0]
        if rows_are_tables and any(pick.is_direct for pick in result.picks):
            return Gradient(unstacked_by=Site.of(eqn), has_long_rows=True)
        first = eqn.params.get("start_indices", [0])[0]
        if eqn.primitive.name == "slice" or windows.sizes[0] > 1:
            return _span(eqn, range(first, first + windows.sizes[0]))
    elif eqn.primitive is not pool_p or eqn.params["mapped"]:
        return Gradient()

    # `table[jnp.arange(1, len(table))]` reads nearly every row. A shorter count is let pass,
    # since it is how a position embedding is read.
    height = eqn.invars[0].aval.shape[0]
    ids_shape = eqn.invars[1].aval.shape
    counted = [ids_shape[axis] for axis in origins[1].counting_axes]
    for count in counted:
        if 0.9 * height <= count <= height:
            return _span(eqn, range(count))
    return Gradient()


def _span(eqn: Eqn, rows: range) -> Gradient:
    return Gradient(spans=frozenset([Span(rows, Site.of(eqn))]))


def _reads(eqn: Eqn, results: list[Reads], gradients: list[Gradient]) -> list[Reads]:
    """How each operand of `eqn` is read."""
    name = eqn.primitive.name
    if name in (*compat.PLACEMENTS, "device_put"):
        return results

    reads = [Reads.all_by(eqn, gradient) for gradient in gradients]
    if eqn.primitive is pool_p:
        reads[0] = Reads(frozenset([eqn.params["mapped"]]))
    elif name in READS and (windows := row_windows(eqn)):
        reads[0] = Reads(frozenset([windows.row_axis] if is_lookup(eqn, windows) else []))
    elif name == "gather" and indexed_windows(eqn):
        # It is a lookup along other axes, so any other use of the table is more to blame.
        reads[0] = Reads(in_full=FullRead(Blame.UNLIKELY, Site.of(eqn)))
    elif (rearrangement := rearrangement_of(eqn)) and results[0].row_axes == {0}:
        detour = Detour.OPT_IN if rearrangement.is_opt_in else Detour.RESHAPE
        reads[0] = results[0]._replace(detours=results[0].detours | detour)
    elif name in compat.ELEMENTWISE or name == "broadcast_in_dim" or has_bodies(eqn):
        (result,) = results
        # If no rows of the result are looked up, this is the first operation to need everything.
        if result.row_axes or result.in_full is None:
            for position in range(len(reads)):
                reads[position] = _before(eqn, position, result) or reads[position]
    return reads


def _before(eqn: Eqn, operand: int, result: Reads) -> Reads | None:
    """The reads of an elementwise operation's operand, or None if it is repeated for each row."""
    sources = {target: source for source, target in axis_pairs(eqn, operand)}
    if not result.row_axes <= sources.keys():
        return None
    row_axes = frozenset(sources[axis] for axis in result.row_axes)
    detours = result.detours | Detour.ELEMENTWISE
    if has_bodies(eqn):
        detours |= Detour.CALL
    if widens_rows(eqn) or eqn.primitive.name == "broadcast_in_dim":
        detours |= Detour.WIDENING
    return Reads(row_axes, detours, result.in_full)
