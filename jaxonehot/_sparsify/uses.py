"""Finding how each value of a program is used: by lookups, or whole and by which line.

The analysis walks from the results back to the inputs. For

    (2 * table)[ids].sum() + (weights @ table).sum()

it finds that `2 * table` is only looked up, so that the rewrite can hold it back, and that
`dot_general` needs all of `table`. That is the operation which a user is told about.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxonehot._encoding.tag import tag_p
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import BackwardAnalysis, Findings
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.control_flow import Crossing, Nest, has_bodies
from jaxonehot._jaxpr.primitives import is_known, keeps_rows_apart
from jaxonehot._jaxpr.row_rules import is_map, is_move
from jaxonehot._jaxpr.row_wise import shape_of, size_of
from jaxonehot._jaxpr.sources import Site
from jaxonehot._kernels import pool_p
from jaxonehot._sparsify.lookups import Kind, Lookup, followed, lookup_made_by, suspected_lookups
from jaxonehot._sparsify.origins import Origin, origins_in
from jaxonehot._sparsify.pushdown import is_plain_lookup
from jaxonehot._sparsify.sparsity import WRITES, linear_groups
from jaxonehot._sparsify.thunks import can_wait, is_empty

_WITHOUT_DERIVATIVE = ("stop_gradient", "sign", "floor", "ceil", "round")


class Blame(NamedTuple):
    """An operation through which the loss depends on all of a value."""

    site: Site
    is_certain: bool
    """If not, it is someone's own rule or a product with a one-hot, and may yet be a lookup."""


class Read(NamedTuple):
    """An operation that picks from a value, and how many numbers it gives."""

    site: Site
    size: int


class Use(NamedTuple):
    """All that is done with one value. The default is nothing."""

    lookups: frozenset[Lookup] = frozenset()
    """The lookups that come down to it, whether or not they can be pushed all the way."""
    largest_read: Read | None = None
    is_whole: bool = False
    """Whether something needs all of it."""
    is_swept: bool = False
    """Whether the loss depends on it in another way than by a plain lookup."""
    blame: Blame | None = None
    is_inspected: bool = False
    """Whether a rule asks how it is made, as one does of the one-hot in a product."""
    as_rows: bool = False
    """Whether it is to be kept as a sum of rows, if it is one."""

    @property
    def has_gradient(self) -> bool:
        return self.is_swept or any(lookup.has_gradient for lookup in self.lookups)

    @property
    def is_looked_up(self) -> bool:
        return any(lookup.kind > Kind.SLICE for lookup in self.lookups)

    @property
    def is_only_looked_up(self) -> bool:
        return self.is_looked_up and not self.is_whole

    @property
    def is_certainly_dense(self) -> bool:
        return self.blame is not None and self.blame.is_certain

    def join(self, other: "Use") -> "Use":
        """Of two operations with equal blame, that of `self` is kept."""
        reads = filter(None, (self.largest_read, other.largest_read))
        blames = filter(None, (self.blame, other.blame))
        return Use(
            self.lookups | other.lookups,
            max(reads, key=lambda read: read.size, default=None),
            self.is_whole or other.is_whole,
            self.is_swept or other.is_swept,
            max(blames, key=lambda blame: blame.is_certain, default=None),
            self.is_inspected or other.is_inspected,
            self.as_rows or other.as_rows,
        )

    def with_lookups(self, **changes: bool) -> "Use":
        return self._replace(lookups=frozenset(x._replace(**changes) for x in self.lookups))  # type: ignore[arg-type]


UNUSED = Use()
RESULT = Use(is_whole=True)
LOSS = Use(is_whole=True, is_swept=True)


def uses_in(origins: Findings[Origin], results: Sequence[Use]) -> Findings[Use]:
    """The use of each value of the program that `origins` describes, from those of its results."""
    return _Uses().walk(origins, results)


def is_dead(eqn: Eqn, results: Sequence[Use]) -> bool:
    """Whether `eqn` only leads to results of a call that its caller does not use."""
    return not eqn.effects and all(use == UNUSED for use in results)


def waits(eqn: Eqn, results: Sequence[Use]) -> bool:
    """Whether `eqn` is held back, for the lookups in its results to be pushed through it."""
    if any(use.is_whole for use in results) or not any(use.is_looked_up for use in results):
        return False
    if not can_wait(eqn) or is_empty(eqn) or is_move(eqn) or eqn.primitive is pool_p:
        return False
    if eqn.primitive.name in ("gather", "dynamic_slice"):
        return _is_first_index(eqn, results[0])
    return has_bodies(eqn) or not any(
        _mixes(eqn, x, n) for n, use in enumerate(results) for x in use.lookups
    )


def _is_first_index(read: Eqn, result: Use) -> bool:
    """Whether a lookup is followed by one within its rows, as in `stack[feature][ids]`.

    To reorder the columns of a batch of rows is not to index them.
    """
    index_axes = (
        read.params["dimension_numbers"].offset_dims if read.primitive.name == "gather" else None
    )
    by_ids = [lookup for lookup in result.lookups if lookup.kind is Kind.IDS]
    if index_axes is None:
        return bool(by_ids)
    is_one_window = len(index_axes) == len(shape_of(read.outvars[0]))
    takes_less = result.largest_read and result.largest_read.size < size_of(read.outvars[0])
    return bool(is_one_window or takes_less) and any(x.axes & set(index_axes) for x in by_ids)


def _mixes(eqn: Eqn, lookup: Lookup, result: int) -> bool:
    """Whether `eqn` mixes so much of what a lookup chooses from that it might as well run whole."""
    shape = shape_of(eqn.outvars[result])
    sizes = {axis: shape[axis] for axis in lookup.axes if isinstance(shape[axis], int)}
    mixed = [size for axis, size in sizes.items() if not keeps_rows_apart(eqn, axis)]
    return bool(mixed) and (
        len(mixed) == len(sizes)
        or max(mixed) > max(set(sizes.values()) - set(mixed), default=max(mixed))
    )


def _is_float(var: object) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)  # type: ignore[attr-defined]


def _joined(uses: Iterable[Use]) -> Use:
    total = UNUSED
    for use in uses:
        total = use if total is UNUSED else total.join(use)
    return total


class _Uses(BackwardAnalysis[Use, Origin]):
    unused = UNUSED

    def join(self, one: Use, other: Use) -> Use:
        return one.join(other)

    def of_operands(self, eqn: Eqn, results: list[Use], given: Findings[Origin]) -> list[Use]:
        if is_dead(eqn, results):
            return [UNUSED] * len(eqn.invars)
        if eqn.primitive.name in compat.ONE_TO_ONE:
            return [use._replace(is_whole=use.is_whole or is_move(eqn)) for use in results]
        equation = _Equation(eqn, results, given)
        return list(map(equation.use_of, range(len(eqn.invars))))

    def of_nest(
        self,
        nest: Nest,
        results: list[Use],
        given: Findings[Origin],
        inside: dict[int, Findings[Use]],
    ) -> list[Use]:
        eqn = nest.eqn
        uses = super().of_nest(nest, results, given, inside)
        if Crossing.INLINE in nest.outputs:
            return uses
        result = _joined(results)
        blame = Blame(Site(eqn, given.enclosing), is_certain=False)
        for position, crossing in enumerate(nest.inputs, nest.first_input):
            use = uses[position]
            if (
                crossing is Crossing.CUSTOM
                and result.has_gradient
                and _is_float(eqn.invars[position])
            ):
                # The rule decides, and may pass a gradient where the body has none, as in rounding.
                use = use.with_lookups(has_gradient=True)
                is_beyond = use.is_looked_up and use.blame and eqn not in use.blame.site.enclosing
                use = use._replace(is_swept=use.is_swept or not use.lookups)
                uses[position] = use if is_beyond else use._replace(blame=blame)
            elif crossing is Crossing.CARRIED and use.lookups and use.has_gradient:
                uses[position] = use._replace(blame=use.blame or blame)
            elif is_map(eqn) and crossing is Crossing.STACKED and not use.is_looked_up:
                # The body of a map is a function of one row, which a lookup can be pushed through.
                if any(0 in lookup.axes for lookup in result.lookups):
                    uses[position] = _Equation(eqn, results, given).use_of(position)
        return uses

    def inward(self, finding: Use, crossing: Crossing, nest: Nest, position: int) -> Use:
        if crossing is Crossing.INLINE:
            return finding
        # A custom call or a checkpoint may be held back as a whole. Any other body builds its results.
        name = compat.operation_name(nest.eqn)
        is_whole = finding.is_whole or name not in (*compat.CUSTOM_CALLS, *compat.CHECKPOINTS)
        finding = finding._replace(is_whole=is_whole, is_inspected=False)
        if crossing is not Crossing.STACKED:
            return finding
        within = [lookup for lookup in finding.lookups if 0 not in lookup.axes]
        lookups = (
            x._replace(axes=frozenset(a - 1 for a in x.axes), is_direct=False) for x in within
        )
        is_swept = finding.is_swept or any(
            x.has_gradient for x in finding.lookups.difference(within)
        )
        return finding._replace(lookups=frozenset(lookups), is_swept=is_swept)

    def outward(self, finding: Use, crossing: Crossing, nest: Nest, position: int) -> Use:
        if crossing is Crossing.STACKED:
            lookups = (
                lookup._replace(
                    axes=frozenset([0, *(axis + 1 for axis in lookup.axes)]), is_plain=False
                )
                for lookup in finding.lookups
                if lookup.kind is Kind.IDS
            )
            is_sliced = any(x.has_gradient and x.kind is not Kind.IDS for x in finding.lookups)
            return finding._replace(
                lookups=frozenset(lookups), is_swept=finding.is_swept or is_sliced
            )
        if crossing in (Crossing.CARRIED, Crossing.ACCUMULATED):
            return finding._replace(is_whole=True, is_inspected=False)
        if crossing is Crossing.CUSTOM:
            return finding._replace(is_inspected=False, as_rows=False)
        return finding


class _Equation:
    """An equation without bodies, and what it makes of each operand."""

    def __init__(self, eqn: Eqn, results: list[Use], given: Findings[Origin]) -> None:
        self.eqn = eqn
        self.results = results
        self.result = _joined(results)
        self.site = Site(eqn, given.enclosing)
        self.origins = given.of(eqn.invars)
        self.made = given.of(eqn.outvars)
        self.waits = waits(eqn, results)
        self.has_gradient = (
            self.result.has_gradient and eqn.primitive.name not in _WITHOUT_DERIVATIVE
        )
        self.lookup = lookup_made_by(eqn, self.origins)

        # Where nothing is differentiated, a product with a sum of rows reads only those rows too.
        zeros = [origin.class_axes for origin in self.origins]
        if not self.result.has_gradient:
            zeros = [
                x.class_axes | (x.sparsity.axes if x.sparsity else set()) for x in self.origins
            ]
        self.suspects = suspected_lookups(eqn, zeros) | self._lookups_inside()

    def use_of(self, position: int) -> Use:
        has_gradient = self.has_gradient and _is_float(self.eqn.invars[position])
        if position == 0 and self.lookup and not self._is_view():
            is_plain = is_plain_lookup(self.eqn) or self.eqn.primitive.name == "slice"
            lookup = self.lookup._replace(is_plain=is_plain and not self.waits)
            use = self._looked_up(lookup, has_gradient)
        elif position in self.suspects:
            use = self._followed(position, has_gradient)
            blame = Blame(self.site, is_certain=False) if has_gradient else None
            use = self._looked_up(self.suspects[position], has_gradient).join(
                use._replace(is_whole=False, is_swept=has_gradient, blame=blame)
            )
        else:
            use = self._followed(position, has_gradient)
        if self._inspects(position):
            use = use._replace(is_inspected=True)
        if self._takes_rows(position):
            use = use._replace(as_rows=True)
        return use

    def _is_view(self) -> bool:
        """Whether it is a slice that is looked up in, rather than a lookup itself."""
        if self.eqn.primitive.name != "slice":
            return False
        is_most = 2 * size_of(self.eqn.outvars[0]) > size_of(self.eqn.invars[0])
        by_ids = any(lookup.kind is Kind.IDS for lookup in self.result.lookups)
        return by_ids and (is_most or not self.result.is_certainly_dense)

    def _looked_up(self, lookup: Lookup, has_gradient: bool) -> Use:
        is_custom = lambda eqn: compat.operation_name(eqn) in compat.CUSTOM_CALLS
        is_in_custom_rule = any(map(is_custom, self.site.enclosing))
        lookup = lookup._replace(has_gradient=has_gradient, is_in_custom_rule=is_in_custom_rule)
        size = max(map(size_of, self.eqn.outvars), default=0)
        return Use(frozenset([lookup]), Read(self.site, size))

    def _followed(self, position: int, has_gradient: bool) -> Use:
        """The lookups in the results, taken back to an operand."""
        eqn = self.eqn
        lookups = set()
        is_lost = is_mixed = False
        for number, result in enumerate(self.results):
            for lookup in result.lookups:
                counts = has_gradient and lookup.has_gradient
                if not (counts or self.waits):
                    continue
                is_swept = result.is_swept or any(
                    lookup.axes - x.axes for x in result.lookups if x.has_gradient
                )
                if found := followed(lookup, eqn, position, number, counts and is_swept):
                    is_moved = self.waits and eqn.primitive.name not in compat.PLACEMENTS
                    lookups.add(
                        found._replace(
                            has_gradient=counts, is_plain=found.is_plain and not is_moved
                        )
                    )
                    is_mixed |= counts and _mixes(eqn, lookup, number)
                else:
                    is_lost = True

        blame = None
        own = Blame(self.site, is_certain=is_known(eqn) or eqn.primitive is pool_p)
        if has_gradient and any(lookup.has_gradient for lookup in lookups):
            # The line that kept a lookup from coming through is more to blame than those before it.
            blames = [self.result.blame, own if is_lost or is_mixed else None]
            blame = max(filter(None, blames), key=lambda blame: blame.is_certain, default=None)
        elif has_gradient:
            blame = own
        is_swept = has_gradient and (self.result.is_swept or is_lost)
        read = self.result.largest_read if lookups else None
        return Use(frozenset(lookups), read, is_lost or not self.waits, is_swept, blame)

    def _lookups_inside(self) -> dict[int, Lookup]:
        """The lookups in the programs of a solver or a `while`, matched to operands by their type."""
        if not self.has_gradient or is_known(self.eqn) or has_bodies(self.eqn):
            return {}
        found = {}
        for program in compat.inner_programs(self.eqn):
            origins = origins_in(program, enclosing=(self.eqn, *self.site.enclosing))
            uses = uses_in(origins, [LOSS] * len(program.outvars)).of(program.invars)
            for var, use in zip(program.invars, uses, strict=True):
                # A permutation, as by the pivots of a factorisation, is no lookup.
                takes_less = use.largest_read and use.largest_read.size < size_of(var) and not use.is_certainly_dense
                for lookup in use.lookups:
                    if takes_less and lookup.has_gradient and lookup.kind is Kind.IDS:
                        found[shape_of(var)] = lookup._replace(is_direct=False)
        shapes = enumerate(map(shape_of, self.eqn.invars))
        return {position: found[shape] for position, shape in shapes if shape in found}

    def _inspects(self, position: int) -> bool:
        name = self.eqn.primitive.name
        origin = self.origins[position]
        if (origin.class_axes or origin.is_fixed) and self.suspects.keys() - {position}:
            return True
        if self._is_kept_as_rows():
            is_one_hot = name == "dot_general" and bool(self.origins[position].class_axes)
            return is_one_hot or (name in WRITES and position == WRITES[name][1])
        if not self.result.is_inspected or self.eqn.primitive is tag_p:
            return False
        is_followed = any(made.class_axes or made.is_fixed for made in self.made)
        is_mask = not _is_float(self.eqn.invars[position]) or bool(self.origins[position].class_axes)
        return is_followed or is_mask or name in ("broadcast_in_dim", "concatenate", "mul")

    def _is_kept_as_rows(self) -> bool:
        return any(
            use.as_rows and made.sparsity for use, made in zip(self.results, self.made, strict=True)
        )

    def _takes_rows(self, position: int) -> bool:
        sparsity = self.origins[position].sparsity
        if sparsity is None or not self.result.as_rows or not shape_of(self.eqn.invars[position]):
            return False
        name = self.eqn.primitive.name
        if name in WRITES and position == WRITES[name][1]:
            # What is picked from a batch of rows, or sliced from one row, leaves them rows.
            return name != "scatter-add" and sparsity.has_lookups
        return any(position in group for group in linear_groups(self.eqn))
