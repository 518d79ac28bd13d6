"""A program that encodes 20,000 ragged batches, and must not start JAX's back end to do so."""

import gc
import pickle
import sys

import jax
import numpy as np

import jaxonehot as joh
from tests.encoding.test_host import CONVERSIONS, OPERATIONS, sources


def memory():
    """Python's live objects, and on Linux the process's memory maps."""
    gc.collect()
    maps = 0
    if sys.platform == "linux":
        with open("/proc/self/maps") as lines:
            maps = len(list(lines))
    return np.array([sys.getallocatedblocks(), maps])


def encode_batches(count, rng, vocabulary):
    for _ in range(count):
        rows = [["a", "b", "?"] * length for length in rng.integers(0, 40, 4).tolist()]
        x = joh.multihot(rows, vocabulary)
        pickle.dumps((x.padded(128), joh.concatenate([x[2:], x[:2]])))


def main():
    for x in [*sources().values(), *(convert() for convert in CONVERSIONS)]:
        repr(pickle.loads(pickle.dumps(x)))
    for x in sources().values():
        for operation in OPERATIONS.values():
            repr(pickle.loads(pickle.dumps(operation(x))))

    rng, vocabulary = np.random.default_rng(0), joh.Vocabulary(["a", "b"], unknown="other")
    encode_batches(500, rng, vocabulary)
    before = memory()
    encode_batches(20_000, rng, vocabulary)
    growth = memory() - before
    assert (growth < [2000, 20]).all(), growth

    jax.config.update("jax_num_cpu_devices", 3)  # It raises once a back end has started.


if __name__ == "__main__":
    main()
