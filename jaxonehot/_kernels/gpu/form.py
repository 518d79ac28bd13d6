"""The choices in the GPU back end that only a clock can make. `benchmarks/forms.py` races them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxonehot._kernels import scanning
from jaxonehot._kernels.backend import Pool, Scan
from jaxonehot._kernels.contribution import Contribution
from jaxonehot._kernels.gpu import pooling
from jaxonehot._kernels.gpu.sorting import Runs
from jaxonehot._kernels.gpu.summing import Read, sums_by_blocks


class Form(NamedTuple):
    """Sizes count the elements of one row for each id."""

    pool: Pool = pooling.pool

    scan: Scan = functools.partial(scanning.by_blocks, 8)

    sums: Callable[[Runs, Sequence[Contribution]], Read] = sums_by_blocks
    """How the rows of equal ids are added up."""

    most_joined: int = 2**24
    """Tables share a merge up to this size in all. It saves kernels, and copies their gradients."""

    takes_turns: bool = True
    """Whether tables that share no merge wait for one another, which saves memory."""

    most_at_once: int = 2**25
    """A larger update goes in chunks. That saves memory, and takes a loop."""

    num_chunks: int = 16

    stops_early: bool = True
    """Whether that loop leaves out the spare places. The host must then wait for each turn."""
