"""Random bags of each size at which some back end changes its method, and their dense matrices.

All numbers are small integers, so that sums are exact in any order.
"""

from typing import NamedTuple

import numpy as np

from jaxonehot._kernels import Entries, IndexedSlices, cpu, cuda, gpu, native, reference

BACKENDS = {
    "reference": reference.BACKEND,
    "cpu": cpu.BACKEND,
    "gpu": gpu.BACKEND,
    "cuda": cuda.BACKEND,
    "native": native.BACKEND,
}


class Case(NamedTuple):
    height: int
    num_bags: int
    bag_size: int
    row_shape: tuple[int, ...]
    is_ragged: bool = False


CASES = {
    "one short bag": Case(9, 1, 5, (3,)),
    "few ids": Case(1000, 5, 3, (2,)),
    "table smaller than the batch": Case(50, 40, 5, ()),
    "a slot for each row": Case(2000, 40, 5, (2, 2)),
    "by columns": Case(300, 128, 32, (32,)),
    "in chunks": Case(50, 4096, 1, (256,)),
    "ragged": Case(60, 9, 4, (3,), is_ragged=True),
    "ragged, by runs with a remainder": Case(300, 101, 23, (64,), is_ragged=True),
    "no bags": Case(7, 0, 3, (2,)),
    "empty bags": Case(7, 3, 0, (2,)),
    "empty ragged bags": Case(7, 3, 0, (2,), is_ragged=True),
    "no rows": Case(0, 3, 2, (2,)),
    "empty rows": Case(7, 3, 2, (0,), is_ragged=True),
}


def small_numbers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def random_entries(rng, case, weighted):
    """Some ids are the height, which is no row."""
    ids = rng.integers(0, case.height + 1, (case.num_bags, case.bag_size)).astype(np.int32)
    segments = None
    if case.is_ragged:
        ids = ids.ravel()
        segments = np.sort(rng.integers(0, case.num_bags, ids.size)).astype(np.int32)
    return Entries(ids, small_numbers(rng, *ids.shape) if weighted else None, segments)


def random_contribution(rng, case, weighted):
    entries = random_entries(rng, case, weighted)
    rows = small_numbers(rng, case.num_bags, *case.row_shape)
    return IndexedSlices(entries.ids, rows, entries.weights, entries.segments)


def matrix_of(entries, case):
    """The dense matrix of `entries`, with a row for each bag."""
    bags = entries.segments if case.is_ragged else np.arange(case.num_bags)[:, None]
    matrix = np.zeros((case.num_bags, case.height + 1), np.float32)
    np.add.at(matrix, (bags, entries.ids), 1 if entries.weights is None else entries.weights)
    return matrix[:, :-1]


def table_of(part, case):
    """The dense table that `part` stands for."""
    return np.tensordot(matrix_of(part.entries, case), part.rows, (0, 0))


def runs_with_nan(rng, lengths, count, height):
    """Sorted ids in runs of these `lengths`, and rows. The first run and spare places have NaN."""
    ids = np.full(count, height, np.int32)
    ids[: sum(lengths)] = np.repeat(np.arange(len(lengths)), lengths)
    rows = small_numbers(rng, count, 2)
    rows[ids == height] = np.nan
    rows[lengths[0] - 1, 0] = np.nan
    return ids, rows
