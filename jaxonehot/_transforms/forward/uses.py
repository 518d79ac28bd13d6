"""What `lookups.py` finds out about one value of a loss."""

import enum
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
        )

    def of_one_entry(self) -> "Gradient":
        """The gradient of one entry along axis 0. To pick among the entries is to use each."""
        within = [pick for pick in self.picks if 0 not in pick.axes]
        picks = frozenset(Pick(frozenset(axis - 1 for axis in p.axes), False) for p in within)
        return Gradient(picks, self.is_swept or len(within) < len(self.picks))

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


class Reads(NamedTuple):
    """How the program reads a value, whether or not the loss depends on that."""

    row_axes: frozenset[int] = frozenset()
    """The axes along which its rows are looked up."""
    is_transformed: bool = False
    """Whether it is cast, scaled or the like before a lookup."""
    in_full: FullRead | None = None
    """Of the operations that need all of it, the first of those with the most blame."""
    passes_a_call: bool = False
    """Whether one of those transformations has a body, as `softplus` does."""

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

    def join(self, other: "Reads") -> "Reads":
        full_reads = [read for read in (self.in_full, other.in_full) if read]
        return Reads(
            self.row_axes | other.row_axes,
            self.is_transformed or other.is_transformed,
            max(full_reads, key=lambda read: read.blame, default=None),
            self.passes_a_call or other.passes_a_call,
        )


class Use(NamedTuple):
    """All that is done with one value."""

    gradient: Gradient
    reads: Reads

    def join(self, other: "Use") -> "Use":
        return Use(self.gradient.join(other.gradient), self.reads.join(other.reads))

    def seen_from(self, call: Eqn) -> "Use":
        """This use, which is in the body of `call`, with its sites as the caller knows them."""
        spans = frozenset(Span(rows, site.seen_from(call)) for rows, site in self.gradient.spans)
        full_read = self.reads.in_full
        if full_read and full_read.site:
            full_read = FullRead(full_read.blame, full_read.site.seen_from(call))
        return Use(self.gradient._replace(spans=spans), self.reads._replace(in_full=full_read))


UNUSED = Use(Gradient(), Reads())
RETURNED = Reads(in_full=FullRead(Blame.UNLIKELY, None))
