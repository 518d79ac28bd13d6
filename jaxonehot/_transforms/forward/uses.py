"""What `lookups.py` finds out about one value of a loss."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.sources import Site
from jaxonehot._transforms.forward.picks import Pick


class Span(NamedTuple):
    """A range of rows that is read whatever the batch holds."""

    rows: range
    site: Site


class Gradient(NamedTuple):
    """How the loss depends on a value. The default is not at all."""

    picks: frozenset[Pick] = frozenset()
    is_swept: bool = False
    """Whether it also depends on the value without picking from it."""
    spans: frozenset[Span] = frozenset()
    unstacked_by: Site | None = None
    """In `stack[feature][ids]`, the operation that takes a whole table for a row."""
    has_long_rows: bool = False
    """Whether one row is taken and then looked up, along an axis longer than that of the rows."""

    @property
    def exists(self) -> bool:
        return self.is_swept or bool(self.picks)

    def goes_beyond(self, pick: Pick) -> bool:
        """Whether the loss also takes every entry along some axis on which `pick` chooses."""
        return self.is_swept or any(pick.axes - other.axes for other in self.picks)

    def join(self, other: "Gradient") -> "Gradient":
        return Gradient(
            self.picks | other.picks,
            self.is_swept or other.is_swept,
            self.spans | other.spans,
            self.unstacked_by or other.unstacked_by,
            self.has_long_rows or other.has_long_rows,
        )

    def of_one_entry(self) -> "Gradient":
        """The gradient of one entry along axis 0. To pick among the entries is to use each."""
        within = [pick for pick in self.picks if 0 not in pick.axes]
        picks = frozenset(Pick(frozenset(axis - 1 for axis in p.axes), False) for p in within)
        return Gradient(picks, self.is_swept or len(within) < len(self.picks))

    def behind_custom_rule(self) -> "Gradient":
        """The same, if a custom rule gives the derivative of the operations that pick."""
        picks = frozenset(pick._replace(is_behind_custom_rule=True) for pick in self.picks)
        return self._replace(picks=picks)

    def of_stack(self) -> "Gradient":
        """The gradient of a stack of such values."""
        picks = (p._replace(axes=frozenset(axis + 1 for axis in p.axes)) for p in self.picks)
        return Gradient(frozenset(picks), self.is_swept)


class Blame(enum.IntEnum):
    """How likely an operation that needs all of a value is to make its gradient dense."""

    UNLIKELY = 0
    """No gradient goes through it."""
    POSSIBLE = 1
    """It is someone's own rule, which may be a lookup after all."""
    LIKELY = 2


class FullRead(NamedTuple):
    """An operation that needs all of a value."""

    blame: Blame
    site: Site | None
    """None stands for being a result of the program."""


class Detour(enum.Flag):
    """What is done to a table before its rows are looked up."""

    NONE = 0
    ELEMENTWISE = enum.auto()
    """It is cast, scaled or the like."""
    CALL = enum.auto()
    """One such function has a body, as `softplus` does."""
    WIDENING = enum.auto()
    """One such function repeats the entries of some table, as `table * scales[:, None]` does."""
    RESHAPE = enum.auto()
    """Each row is rearranged at no cost."""
    OPT_IN = enum.auto()
    """Each row is rearranged by an operation whose rule is opt-in."""


class Reads(NamedTuple):
    """How the program reads a value, whether or not the loss depends on that."""

    row_axes: frozenset[int] = frozenset()
    """The axes along which its rows are looked up."""
    detours: Detour = Detour.NONE
    in_full: FullRead | None = None
    """Of the operations that need all of it, the first of those with the most blame."""

    @classmethod
    def all_by(cls, eqn: Eqn, gradient: Gradient) -> "Reads":
        if not gradient.exists:
            blame = Blame.UNLIKELY
        elif eqn.primitive.name in compat.CUSTOM_CALLS:
            blame = Blame.POSSIBLE
        else:
            blame = Blame.LIKELY
        return cls(in_full=FullRead(blame, Site.of(eqn)))

    @property
    def are_only_lookups(self) -> bool:
        return self.row_axes == {0} and self.in_full is None

    @property
    def are_plain_lookups(self) -> bool:
        """Whether only elementwise primitives, and no calls, stand before the lookups."""
        return self.are_only_lookups and self.detours in Detour.ELEMENTWISE | Detour.WIDENING

    def should_postpone(self, has_opted_in: bool) -> bool:
        """Whether the detours are to be run on the rows that are read, and not on the table."""
        if not self.are_only_lookups or self.detours in Detour.RESHAPE:
            return False
        if Detour.OPT_IN in self.detours:
            return has_opted_in
        return not self.is_kept_dense

    @property
    def is_kept_dense(self) -> bool:
        """These two detours together give an array under `sparse=None`, which programs rely on."""
        return (Detour.WIDENING | Detour.RESHAPE) in self.detours

    def join(self, other: "Reads") -> "Reads":
        full_reads = [read for read in (self.in_full, other.in_full) if read]
        return Reads(
            self.row_axes | other.row_axes,
            self.detours | other.detours,
            max(full_reads, key=lambda read: read.blame, default=None),
        )


class Use(NamedTuple):
    """All that is done with one value."""

    gradient: Gradient
    reads: Reads

    def join(self, other: "Use") -> "Use":
        return Use(self.gradient.join(other.gradient), self.reads.join(other.reads))

    def map_sites(self, fun: Callable[[Site], Site]) -> "Use":
        spans = frozenset(Span(rows, fun(site)) for rows, site in self.gradient.spans)
        full_read = self.reads.in_full
        if full_read and full_read.site:
            full_read = FullRead(full_read.blame, fun(full_read.site))
        return Use(self.gradient._replace(spans=spans), self.reads._replace(in_full=full_read))


UNUSED = Use(Gradient(), Reads())
RETURNED = Reads(in_full=FullRead(Blame.UNLIKELY, None))
