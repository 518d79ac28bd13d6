"""Finding the rows of some tables that a function reads.

The ids of a gradient would not do, since a function also reads rows that it takes no gradient of.
So this follows the function forwards. For

    (2 * users)[user_ids] @ items.T

`2 * users` is a *view* of `users`: its row `i` needs only the table's row `i`. The lookup in it
reads the rows at `user_ids`. Any other use of a view, as that of `items`, reads its table whole.

`_Views` finds the views and the whole tables. `_Walk` then runs as much of the function as
leads to the ids. To name too many rows is harmless, so it takes every branch of a `cond`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import PAD
from jaxonehot._core.sharding import vary_over
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import Findings, ForwardAnalysis
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import Crossing, Nest, nest_of
from jaxonehot._jaxpr.interpreter import interpret, plain_step, trace
from jaxonehot._jaxpr.primitives import row_wise
from jaxonehot._jaxpr.row_wise import shape_of
from jaxonehot._jaxpr.sources import Site
from jaxonehot._jaxpr.windows import READS, indices_of, windows_of
from jaxonehot._kernels import native_p, pool_p

Ids = dict[int, list[Array]]
"""For each table, by its position among the inputs, arrays of ids. `PAD` stands for no row."""


class View(NamedTuple):
    table: int
    axis: int


class _Finding(NamedTuple):
    """What a value is made of."""

    views: frozenset[View] = frozenset()
    looked_up: frozenset[int] = frozenset()
    """The tables whose looked-up rows it depends on."""

    @property
    def tables(self) -> frozenset[int]:
        """All the tables that it depends on."""
        return self.looked_up | {view.table for view in self.views}


class _Lookup(NamedTuple):
    tables: frozenset[int]
    ids_depend_on: frozenset[int]


class Reads:
    """How a program, whose inputs are tables, reads them."""

    def __init__(self, program: Program) -> None:
        analysis = _Views()
        inputs = [_Finding(frozenset([View(table, 0)])) for table in range(len(program.invars))]
        self._findings = analysis.walk(program, inputs)
        for result in self._findings.results:
            analysis.reads_whole(result.views)
        self.whole = frozenset(analysis.whole)
        self._lookups = analysis.lookups

    @property
    def looked_up(self) -> frozenset[int]:
        """The tables that rows are picked from, whether or not they are also used whole."""
        return frozenset().union(*(lookup.tables for lookup in self._lookups.values()))

    def chained_lookup(self) -> tuple[Site, int, int] | None:
        """A lookup whose ids come from a table's rows, with the table of each, if there is one."""
        for eqn, lookup in self._lookups.items():
            tables = lookup.tables - self.whole
            sources = lookup.ids_depend_on - self.whole
            if tables and sources:
                return Site(eqn), min(tables), min(sources)
        return None

    def ids(self, tables: Sequence[Array]) -> Ids:
        """The rows that are read of the tables that are not read whole."""
        walk = _Walk(self.whole)
        program, combine = trace(lambda *tables: walk.run(self._findings, tables)[1], *tables)
        return combine(interpret(program, tables))


def side_effect(program: Program) -> Site | None:
    """An operation that must not run once for the ids and again for the loss, if there is one."""
    for eqn in program.eqns:
        name = eqn.primitive.name
        if name in ("io_callback", "swap", "addupdate"):
            return Site(eqn)
        if not eqn.effects:
            continue
        bodies = [compat.while_body(eqn)[0]] if name == "while" else compat.bodies(eqn)
        if site := next(filter(None, map(side_effect, bodies)), None):
            return site
    return None


def _row_axis(eqn: Eqn) -> int | None:
    """The axis of its first operand along which `eqn` looks rows up, if it does."""
    if eqn.primitive is pool_p:
        return eqn.params["mapped"]
    windows = windows_of(eqn) if eqn.primitive.name in READS else None
    if windows is None or 0 in windows.shape:
        return None
    batching_axes = tuple(windows.numbers.operand_batching_dims)
    axis = len(batching_axes)
    is_picked = axis in windows.cut_axes and axis in windows.numbers.start_index_map
    return axis if is_picked and batching_axes == tuple(range(axis)) else None


class _Views(ForwardAnalysis[_Finding]):
    def __init__(self) -> None:
        self.whole: set[int] = set()
        self.lookups: dict[Eqn, _Lookup] = {}

    def reads_whole(self, views: frozenset[View] | set[View]) -> None:
        self.whole.update(view.table for view in views)

    def of_literal(self, value: Any) -> _Finding:
        return _Finding()

    def of_constant(self, value: Any) -> _Finding:
        return _Finding()

    def join(self, one: _Finding, other: _Finding) -> _Finding:
        return _Finding(one.views | other.views, one.looked_up | other.looked_up)

    def of_results(self, eqn: Eqn, operands: list[_Finding]) -> list[_Finding]:
        if eqn.primitive.name in compat.ONE_TO_ONE:
            return operands
        if eqn.primitive is native_p:
            return operands[: eqn.params["count"]]  # It reads the rows that XLA's kernel read.
        looked_up = frozenset().union(*(operand.looked_up for operand in operands))
        views = set()
        for position, operand in enumerate(operands):
            for view in operand.views:
                if position == 0 and view.axis == _row_axis(eqn):
                    self._note_lookup(eqn, view, operands)
                    looked_up |= {view.table}
                elif (axis := _axis_after(eqn, position, view.axis)) is not None:
                    views.add(View(view.table, axis))
                else:
                    self.whole.add(view.table)
        return [_Finding(frozenset(views), looked_up)] * len(eqn.outvars)

    def _note_lookup(self, eqn: Eqn, view: View, operands: list[_Finding]) -> None:
        # A bag's weights follow its ids among the operands, and may well be looked up.
        indices = operands[1:2] if eqn.primitive is pool_p else operands[1:]
        known = self.lookups.get(eqn, _Lookup(frozenset(), frozenset()))
        sources = known.ids_depend_on.union(*(index.tables for index in indices))
        self.lookups[eqn] = _Lookup(known.tables | {view.table}, sources)

    def _of_nest(self, nest: Nest, operands: list[_Finding], findings: Any) -> list[_Finding]:
        if Crossing.SHARDED in nest.inputs:
            splits = _splits(nest, operands)
            self.whole.update(table for table, ways in splits.items() if len(ways) > 1)
        # The results of a `cond` also depend on what chose the branch.
        choosers = operands[: nest.first_input]
        chosen_by = _Finding(looked_up=frozenset().union(*(x.looked_up for x in choosers)))
        return [self.join(x, chosen_by) for x in super()._of_nest(nest, operands, findings)]

    def inward(self, finding: _Finding, crossing: Crossing, nest: Nest, position: int) -> _Finding:
        if crossing is not Crossing.STACKED:
            return finding
        self.reads_whole({view for view in finding.views if view.axis == 0})
        views = [View(table, axis - 1) for table, axis in finding.views if axis > 0]
        return finding._replace(views=frozenset(views))

    def outward(self, finding: _Finding, crossing: Crossing, nest: Nest, position: int) -> _Finding:
        if crossing is Crossing.SHARDED:
            self.reads_whole(finding.views)
            return finding._replace(views=frozenset())
        if crossing is Crossing.STACKED:
            views = [View(table, axis + 1) for table, axis in finding.views]
            return finding._replace(views=frozenset(views))
        return finding


def _axis_after(eqn: Eqn, position: int, axis: int) -> int | None:
    """The axis of the results whose entry `i` needs only entry `i` along an operand's `axis`."""
    if not eqn.outvars:
        return None
    height = shape_of(eqn.invars[position])[axis]
    for result_axis, size in enumerate(shape_of(eqn.outvars[0])):
        rule = row_wise(eqn, result_axis) if size == height else None
        if rule is not None and rule.operand_axes[position] == axis:
            return result_axis
    return None


def _splits(nest: Nest, operands: Sequence[_Finding]) -> dict[int, set[tuple[Any, ...]]]:
    """For each table, the mesh axes over which a `shard_map` splits the rows of each view of it."""
    splits: dict[int, set[tuple[Any, ...]]] = {}
    for operand, spec in zip(operands, nest.eqn.params["in_specs"], strict=True):
        for table, axis in operand.views:
            axes = tuple(jax.tree.leaves(tuple(spec)[axis : axis + 1]))
            splits.setdefault(table, set()).add(axes)
    return splits


class _Walk(NamedTuple):
    """Runs a program, and notes the ids of its lookups."""

    whole: frozenset[int]

    def run(self, findings: Findings[_Finding], args: Sequence[Any]) -> tuple[list[Any], Ids]:
        ids: Ids = {}

        def step(eqn: Eqn, operands: list[Any]) -> list[Any]:
            if not eqn.outvars:
                return []  # It only has an effect, such as a print, which is not to happen twice.
            nest = nest_of(eqn)
            if nest and (eqn.effects or self._tables_in(findings.of(eqn.invars))):
                results, found = self._through(nest, findings, operands)
            else:
                results = plain_step(eqn, operands)
                found = self._of_lookup(eqn, findings, operands)
            for table, arrays in found.items():
                ids.setdefault(table, []).extend(arrays)
            return results

        return interpret(findings.program, args, step), ids

    def _tables_in(self, findings: Sequence[_Finding]) -> set[int]:
        return {view.table for finding in findings for view in finding.views} - self.whole

    def _of_lookup(self, eqn: Eqn, findings: Findings[_Finding], operands: list[Any]) -> Ids:
        axis = _row_axis(eqn)
        if axis is None:
            return {}
        (source,) = findings.of(eqn.invars[:1])
        tables = {view.table for view in source.views if view.axis == axis} - self.whole
        if not tables:
            return {}
        if eqn.primitive is pool_p:
            ids = jnp.where(operands[1] < shape_of(eqn.invars[0])[axis], operands[1], PAD)
        else:
            windows = windows_of(eqn)
            assert windows is not None
            # An index out of bounds is clipped, and then may be read although it has no gradient.
            first = windows.starts(indices_of(eqn, operands))[0][axis][..., None]
            ids = first + lax.broadcast_to_rank(jnp.arange(windows.sizes[axis]), first.ndim)
        return {table: [ids] for table in sorted(tables)}

    def _through(
        self, nest: Nest, findings: Findings[_Finding], operands: list[Any]
    ) -> tuple[list[Any], Ids]:
        eqn = nest.eqn
        bodies = findings.inside[eqn]
        if eqn.primitive.name == "cond":
            return self._through_cond(eqn, list(bodies.values()), operands)
        if eqn.primitive.name == "scan":
            return self._through_scan(eqn, bodies[0], operands)
        if eqn.primitive.name == "shard_map":
            splits = _splits(nest, findings.of(eqn.invars))
            return self._through_shard_map(eqn, bodies[0], operands, splits)
        return self.run(bodies[0], operands)

    def _through_cond(
        self, eqn: Eqn, branches: list[Findings[_Finding]], operands: list[Any]
    ) -> tuple[list[Any], Ids]:
        index, *args = operands
        ids: Ids = {}
        for branch in branches:
            for table, arrays in self.run(branch, args)[1].items():
                ids.setdefault(table, []).extend(arrays)
        results_of = lambda branch: lambda: self.run(branch, args)[0]
        return compat.switch_like(eqn, index, list(map(results_of, branches))), ids

    def _through_scan(
        self, eqn: Eqn, body: Findings[_Finding], operands: list[Any]
    ) -> tuple[list[Any], Ids]:
        num_consts, num_carries = compat.scan_counts(eqn)
        consts = operands[:num_consts]
        carries = operands[num_consts : num_consts + num_carries]

        def turn(carries: list[Any], xs: list[Any]) -> tuple[list[Any], tuple[list[Any], Ids]]:
            results, ids = self.run(body, [*consts, *carries, *xs])
            return results[:num_carries], (results[num_carries:], ids)

        xs = operands[num_consts + num_carries :]
        carries, (ys, ids) = compat.scan_like(eqn, turn, carries, xs)
        return [*carries, *ys], ids

    def _through_shard_map(
        self,
        eqn: Eqn,
        body: Findings[_Finding],
        operands: list[Any],
        splits: dict[int, set[tuple[Any, ...]]],
    ) -> tuple[list[Any], Ids]:
        manual = eqn.params["newly_manual_axes"]
        axes = tuple(name for name in eqn.params["mesh"].axis_names if name in manual)
        heights = {
            table: shape_of(var)[axis]
            for var, finding in zip(body.program.invars, body.of(body.program.invars), strict=True)
            for table, axis in finding.views
        }

        def in_whole_table(table: int, ids: Array) -> Array:
            (split_over,) = splits[table]
            if split_over:
                ids = jnp.where(ids == PAD, PAD, ids + lax.axis_index(split_over) * heights[table])
            return (vary_over(ids, frozenset(axes)) if eqn.params["check_vma"] else ids)[None]

        def on_device(*blocks: Array) -> list[Any]:
            results, ids = self.run(body, blocks)
            return [*results, {t: [in_whole_table(t, x) for x in ids[t]] for t in ids}]

        out_specs = [*eqn.params["out_specs"], jax.P(axes)]
        *results, ids = compat.shard_map_like(eqn, on_device, operands, out_specs)
        return results, ids
