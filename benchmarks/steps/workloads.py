"""What is timed: the tables, the ids and the optimizer, as NumPy data that every contender gets."""

import dataclasses
from typing import NamedTuple

import numpy as np

LEARNING_RATE = 0.01
ZIPF_EXPONENT = 1.05
# The libraries put epsilon in different places, so it is small enough not to matter.
EPSILON = 1e-12


class Batch(NamedTuple):
    """Ids for each table, flat and with start offsets, and the target of their summed rows."""

    ids: list[np.ndarray]
    offsets: np.ndarray
    values: np.ndarray | None
    target: np.ndarray


@dataclasses.dataclass(frozen=True)
class Workload:
    """The loss is half the squared distance from the target to the sum over tables of the bags."""

    title: str
    optimizer: str
    heights: tuple[int, ...] = (1_000_000,)
    width: int = 64
    batch: int = 1024
    bag: int = 32
    zipf: bool = True
    ragged: bool = False
    weighted: bool = False
    dtype: str = "float32"
    form: str = "prebuilt"
    """How the JAX loss gets its bags: as a "prebuilt" `MultiHot`, as arrays from which it builds
    one "inside", or as ids for the "stock" `table[ids].sum(1)`."""

    def for_rehearsal(self) -> "Workload":
        """The same kind of step, on at most three small tables."""
        heights = tuple(min(height, 2000) for height in self.heights[:3])
        return dataclasses.replace(self, heights=heights, batch=min(self.batch, 64))

    def tables(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.random((h, self.width), np.float32) * 0.2 - 0.1 for h in self.heights]

    def batches(self, count: int) -> list[Batch]:
        rng = np.random.default_rng(1)
        size = self.batch * self.bag
        ids = [self._ids(rng, height, (count, size)) for height in self.heights]
        return [
            Batch(
                [table[i] for table in ids],
                self._offsets(rng),
                rng.random(size, np.float32) if self.weighted else None,
                rng.standard_normal((self.batch, self.width), np.float32),
            )
            for i in range(count)
        ]

    def _ids(self, rng: np.random.Generator, height: int, shape: tuple[int, int]) -> np.ndarray:
        if not self.zipf:
            return rng.integers(0, height, shape, np.int32)
        cumulative = np.cumsum(np.arange(1.0, height + 1) ** -ZIPF_EXPONENT)
        ranks = np.searchsorted(cumulative, rng.random(shape) * cumulative[-1])
        # Frequent ids are spread over the table, as hashing would spread them.
        return rng.permutation(height).astype(np.int32)[ranks]

    def _offsets(self, rng: np.random.Generator) -> np.ndarray:
        if not self.ragged:
            return np.arange(self.batch) * self.bag
        # Random cuts give geometric lengths with the same total, some of them empty.
        return np.sort(np.append(rng.integers(0, self.batch * self.bag, self.batch - 1), 0))


_MIXED = tuple(int(height) for height in np.geomspace(10, 1_000_000, 26))

WORKLOADS = {
    "lookups": Workload("4,096 Zipf lookups, Adam", "adam", batch=4096, bag=1),
    "bags-adam": Workload("1,024 bags of 32 Zipf ids, Adam", "adam"),
    "bags": Workload("Zipf bags, Adagrad", "adagrad"),
    "uniform": Workload("Bags of uniform ids, Adagrad", "adagrad", zipf=False),
    "ragged": Workload("Ragged Zipf bags, 32 ids on average, Adagrad", "adagrad", ragged=True),
    "stock": Workload("Zipf bags as `table[ids].sum(1)`, Adagrad", "adagrad", form="stock"),
    "yogi": Workload("Zipf bags, Yogi", "yogi"),
    "rowwise": Workload("Zipf bags, row-wise Adagrad", "rowwise"),
    "clipped": Workload("Zipf bags, Adagrad after clipping by global norm", "clipped"),
    "sample": Workload(
        "One sample of 5 weighted ids into 65,536 x 256, SGD",
        "sgd",
        heights=(65_536,),
        width=256,
        batch=1,
        bag=5,
        zipf=False,
        weighted=True,
        form="inside",
    ),
    "tables": Workload(
        "26 tables of 10 to 1,000,000 rows, 1,024 lookups each, Adagrad", "adagrad", _MIXED, bag=1
    ),
    "width-1": Workload("Zipf bags, Adagrad, width 1", "adagrad", width=1),
    "width-16": Workload("Zipf bags, Adagrad, width 16", "adagrad", width=16),
    "width-40": Workload("Zipf bags, Adagrad, width 40", "adagrad", width=40),
    "width-100": Workload("Zipf bags, Adagrad, width 100", "adagrad", width=100),
    "width-256": Workload("Zipf bags, Adagrad, width 256", "adagrad", width=256),
    "bfloat16": Workload("Zipf bags, Adagrad, bfloat16 table", "adagrad", dtype="bfloat16"),
    "small": Workload(
        "4,096 Zipf lookups into 1,000 rows, Adam", "adam", (1000,), batch=4096, bag=1
    ),
}
