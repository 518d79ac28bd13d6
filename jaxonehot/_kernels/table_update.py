"""What the `update_rows` kernel takes and gives, for each table."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxonehot._kernels.contribution import Contribution
from jaxonehot._kernels.joining import Unmerged
from jaxonehot._kernels.row_program import RowProgram

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TableUpdate:
    """A row program, and all that it needs to run on the rows that one gradient touches.

    `plan_update` makes one. `skips_merge`, `places` and `chunk` bind every back end, so that the
    results of all of them have the same shapes.
    """

    program: RowProgram = dataclasses.field(metadata=_STATIC)
    height: int = dataclasses.field(metadata=_STATIC)
    gradient: tuple[Contribution, ...]
    """It is not merged, so that a back end can merge it and run the program in one pass."""
    tables: list[Array]
    """Each array of `height` rows that the program reads or writes: the weights and their state."""
    shared: list[Array]
    """The last operands of the program, which are the same for all rows."""
    merged: tuple[Array, Array] | None
    """What `merge_for_update` gave, if the caller needed that anyway."""

    skips_merge: bool = dataclasses.field(metadata=_STATIC)
    """Whether the copies of an id are stepped one by one."""
    places: int = dataclasses.field(metadata=_STATIC)
    """How many places the merged gradient has."""
    chunk: int = dataclasses.field(metadata=_STATIC)
    """Unless it is 0, `places` is a multiple of it and the spare ones come last."""
    owners: tuple[Any, ...] = dataclasses.field(default=(), metadata=_STATIC)
    """The mesh axes that split the rows of all the `tables`, if that is known. No back end need
    heed it, since `update_rows` then gives it one device's blocks. The `ids` that come back
    may then be empty, unless the program has a result."""

    @property
    def unmerged(self) -> Unmerged:
        return Unmerged(self.gradient, self.height, self.places, self.chunk > 0)

    def with_written(self, written: list[Array]) -> "TableUpdate":
        """The same update, with a new table for each of the program's `writes`."""
        tables = list(self.tables)
        for write, table in zip(self.program.writes, written, strict=True):
            tables[write.table] = table
        return dataclasses.replace(self, tables=tables)


class Updated(NamedTuple):
    """The result of a `TableUpdate`."""

    written: list[Array]
    """The new table for each of the program's `writes`."""
    ids: Array
    """The rows that were stepped. They are distinct, unless the update `skips_merge`."""
    result: Array | None
    """The program's result for each of `ids`, if it has one. A spare row may hold anything."""
