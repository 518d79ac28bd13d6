"""What a back end must compute."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxonehot._kernels.indexed_slices import Entries, IndexedSlices, Unmerged
from jaxonehot._kernels.packed import Table
from jaxonehot._kernels.row_program import TableUpdate, Total, Updated
from jaxonehot._kernels.scans import Combine, Identity


class Merged(NamedTuple):
    """Distinct `ids` and their summed `rows`. A spare place holds the height, and zeros."""

    ids: Array
    rows: Array


class Pool(Protocol):
    def __call__(self, table: Table, entries: Entries, num_bags: int | None) -> Array: ...


class Unpool(Protocol):
    def __call__(self, rows: Array, entries: Entries, height: int) -> Array: ...


class Merge(Protocol):
    def __call__(
        self, parts: tuple[IndexedSlices, ...], height: int, size: int, packed: bool
    ) -> Merged: ...


class MergeInOrder(Protocol):
    def __call__(self, parts: tuple[IndexedSlices, ...], height: int, size: int) -> Merged: ...


class Scan(Protocol):
    def __call__(self, states: Any, combine: Combine, identity: Identity, reverse: bool) -> Any: ...


Arrays = Callable[..., list[Array]]


class Backend(NamedTuple):
    """The kernels of one platform. A new back end starts from another, and replaces some."""

    pool: Pool
    """Each bag's weighted sum of rows, in `pooled_dtype`. Only ragged bags have a `num_bags`."""

    unpool: Unpool
    """The transpose of `pool`: a table of zeros, with each bag's row added at the bag's ids."""

    merge: Merge
    """The sum of `parts` in `size` places, which is enough. If `packed`, spare places come last."""

    merge_in_order: MergeInOrder
    """`merge`, with the ids in ascending order."""

    merge_together: Callable[[Sequence[Unmerged]], list[Merged]]
    """`merge` for each of several tables, which may share some of the work."""

    read_rows: Callable[[Array, Array], Array]
    """The rows of a table at some ids, with zeros for no id."""

    write_rows: Callable[[Array, Array, Array], Array]
    """A table with new rows at some distinct ids."""

    add_rows: Callable[[Array, Array, Array], Array]
    """A table with rows added at some ids, which may repeat."""

    add_distinct_rows: Callable[[Array, Array, Array], Array]
    """`add_rows`, where only the id that is no row may repeat."""

    add_to_table: Callable[[Array, tuple[IndexedSlices, ...]], Array]
    """A table plus a sparse gradient of its dtype."""

    add_distinct_to_table: Callable[[Array, tuple[IndexedSlices, ...]], Array]
    """`add_to_table`, where only the id that is no row may repeat."""

    update_rows: Callable[[list[TableUpdate]], list[Updated]]
    """For each table: merge its gradient, run its row program on those rows, and write them."""

    total: Callable[..., Total]
    """Like `total_of_merged`. A back end may work from the merged gradient or the unmerged one."""

    scan: Scan
    """For each state along axis 0, all those before it combined. It has no loop."""

    barrier: Callable[[list[Array]], list[Array]]
    """The same arrays, all of which are computed before any is used."""

    quick_if_finite: Arrays
    """`careful(*operands)`. A back end may give `quick(*operands)` if all of that is finite."""

    is_sequential: bool = False
    """Whether the platform runs one step after another, so that loops and colliding scatters are
    cheap there, and sorting is not. The products choose their algorithms by it."""
