"""Data on the host is encoded there, and a table on the host gives only the rows that are read."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxonehot as joh
from tests.helpers import MB, assert_close

ROWS = [[4, 0], [], [1, joh.PAD, 1], [3]]
VALUES = [[0.5, 2.0], [], [1.0, 7.0, 3.0], [-1.0]]


def sources():
    """Each has the shape (4, 5)."""
    ragged = joh.MultiHot.from_rows(ROWS, 5, VALUES)
    return {
        "one-hot": joh.OneHot([4, joh.PAD, 0, 2], 5),
        "padded": joh.MultiHot([[4, 0], [9, 9], [1, 1], [3, 9]], 5, np.ones((4, 2)), padding=9),
        "ragged": joh.MultiHot.from_offsets([4, 0, 1, 1, 3], [0, 2, 2, 4], 5),
        "weighted": ragged,
        "view": ragged.reshape(2, 2, 5).reshape(4, 5),
    }


def padded(x, width):
    return x.padded(width) if isinstance(x, joh.MultiHot) else x


def join(parts, axis=0):
    return (np if isinstance(parts[0], np.ndarray) else joh).concatenate(parts, axis)


OPERATIONS = {
    "one row": lambda x: x[2],
    "sliced": lambda x: x[::-2],
    "picked": lambda x: x[np.array([[3, 0], [0, 2]])],
    "masked": lambda x: x[np.array([True, False, True, True])],
    "range of classes": lambda x: x[:, :0:-1],
    "list of classes": lambda x: x[:, [4, 1]],
    "reshaped": lambda x: x.reshape(2, 2, 5)[:, 1],
    "padded": lambda x: padded(x, 6),
    "reshaped and padded": lambda x: padded(x.reshape(2, 2, 5), None),
    "joined": lambda x: join([x, x[1:]]),
    "joined to one-hots": lambda x: join([x, like(x, joh.OneHot([1], 5))]),
    "joined by class": lambda x: join([x, like(x, sources()["ragged"]), np.eye(4)], -1),
}

CONVERSIONS = [
    lambda: joh.onehot(["b", None], ["a", "b"]),
    lambda: joh.onehot(np.arange(3), 3),
    lambda: joh.multihot([["b"], None, ["a", "b"]], ["a", "b"]).with_values([1, 2, 3]),
    lambda: joh.hash_features({"a": ["x", "y"], "b": [[1], [2, 3]]}, 9, [("a", "b")], bags=["b"]),
    lambda: joh.MultiHot.from_scipy(scipy.sparse.eye_array(3)),
    lambda: joh.MultiHot.from_scipy(sources()["view"].to_scipy()),
    lambda: joh.OneHot(sources()["view"].indices, 5),
    lambda: list(joh.batches(sources(), batch_size=3, shuffle=True, seed=0)),
]


def like(x, encoding):
    return np.asarray(encoding) if isinstance(x, np.ndarray) else encoding


def is_on_host(tree):
    return all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("source", ["one-hot", "padded", "view"])
def test_the_host_gives_what_the_device_and_the_dense_array_give(source, name):
    operation, x = OPERATIONS[name], sources()[source]
    on_host, on_device = operation(x), operation(jax.device_put(x))
    assert is_on_host(on_host) and isinstance(on_device.indices, jax.Array)
    assert_close(on_host, on_device, 0, 0)
    assert_close(on_host.todense(), np.float32(operation(np.asarray(x))), 0, 0)


def test_no_back_end_starts_and_memory_stays_flat():
    command = [sys.executable, "-m", "tests.encoding.host_pipeline"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_encoding_keeps_no_buffer_of_the_callers():
    ids, values = np.int32([[0, 1]]), np.float32([[1, 2]])
    x = joh.MultiHot(ids, 3, values)
    ids[:], values[:] = 2, 0
    assert x.todense().tolist() == [[1, 2, 0]]


@pytest.mark.parametrize("values", [[[3_000_000_000]], np.array([[-(2**40)]])])
def test_an_integer_weight_never_wraps(values):
    with pytest.raises(OverflowError, match="does not fit in int32"):
        joh.MultiHot([[1]], 4, values)


VOCABULARY = joh.Vocabulary(["a", "b", "c"])


def collate(rows):
    return joh.multihot(rows, VOCABULARY).padded(6), joh.onehot([len(row) for row in rows], 7)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_a_loader_whose_workers_are_forked_after_jax_has_started():
    from torch.utils.data import DataLoader

    table = jnp.array([1.0, 10.0, 100.0]).block_until_ready()
    rows = [list("abcabc"[: number % 7]) for number in range(40)]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    step = jax.jit(lambda x, lengths: (x @ table, lengths.indices))
    sums, lengths = np.hstack(
        [step(*b) for b in DataLoader(rows, 4, collate_fn=collate, **options)]
    )
    assert sums.tolist() == [sum(10 ** "abc".index(label) for label in row) for row in rows]
    assert lengths.tolist() == list(map(len, rows))


@pytest.fixture
def on_disk(tmp_path):
    """A sparse file of 256 GB, which could never be read whole."""
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(2**30, 64))
    table[[3, 2**30 - 1]] = [[1], [10]]
    return table


def test_a_table_on_disk_is_served(on_disk):
    height = len(on_disk)
    bags = joh.MultiHot.from_rows([[3, height - 1, 3], [], [joh.PAD, 3]], height)
    tracemalloc.start()
    results = [
        joh.OneHot([height - 1, joh.PAD, 3], height) @ on_disk,
        jax.device_put(bags) @ on_disk,
        joh.pool(bags.padded(), on_disk, "mean"),
        (on_disk.T @ bags.T).T,
    ]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [result[:, 5].tolist() for result in results] == [
        [10, 0, 1],
        [12, 0, 1],
        [4, 0, 1],
        [12, 0, 1],
    ]
    assert peak < 50 * MB
    assert (joh.MultiHot.from_rows([[]], height) @ on_disk).tolist() == [[0] * 64]


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
@pytest.mark.parametrize("bits", [None, 4])
def test_a_numpy_table_gives_what_a_jax_one_does(mode, bits, rng):
    table = rng.normal(size=(50, 3))
    table = jnp.asarray(table) if bits is None else joh.quantize(table, bits)
    x = joh.MultiHot.from_rows([[49, 2, 49], [], [joh.PAD, 7], [1]], 50).reshape(2, 2, 50)
    spoiled = jax.jit(lambda ids: joh.MultiHot(ids, 50))(np.array([[1, 50], [2, -1], [3, -7]]))
    for each in x, spoiled:
        assert_close(joh.pool(each, jax.device_get(table), mode), joh.pool(each, table, mode))


def test_the_weights_of_a_lookup_on_the_host_have_gradients():
    table, x = np.arange(50.0), joh.MultiHot([[7, 40]], 50)
    gradient = jax.grad(lambda values: (x.with_values(values) @ table).sum())(jnp.ones((1, 2)))
    assert gradient.tolist() == [[7, 40]]
