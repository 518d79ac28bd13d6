"""`format_1` holds what `tables` gives, as an Orbax checkpoint and as a pickle."""

import pickle
import struct
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxonehot as joh
from tests.helpers import assert_close, spec
from tests.optimizers.test_checkpoints import round_trip

FORMAT_1 = Path(__file__).parent.resolve() / "format_1"
TABLE = np.float32([[0, 17, 34, 51, 255], [0.3] * 5, [-1, -1, 126.5, 126.5, 16]])
"""Each number lies on a step of its row, at 8 bits and at 4."""


def tables(table=TABLE):
    return {"eight": joh.quantize(table, 8), "four": joh.quantize(table, 4)}


def assert_are_the_tables(stored):
    assert_close(stored, tables(), 0, 0)
    for table in stored.values():
        assert_close(table[np.arange(3)], TABLE, 0, 0)


def test_the_bytes_of_a_row():
    ending = lambda scale, offset: struct.pack("<f", scale)[1:] + struct.pack("<f", offset)
    first_rows = [np.asarray(data[0]).tobytes() for data in jax.tree.leaves(tables())]
    assert first_rows == [
        bytes([0, 17, 34, 51, 255]) + ending(1, 128),
        bytes([0x30, 0xF1, 0x02]) + ending(17, 136),
    ]


def test_round_trips(tmp_path):
    assert_are_the_tables(pickle.loads(pickle.dumps(tables())))
    assert_are_the_tables(round_trip(tmp_path / "tables", tables(), tables(0 * TABLE)))


def test_format_1_opens():
    assert_are_the_tables(pickle.loads((FORMAT_1 / "tables.pickle").read_bytes()))
    with ocp.StandardCheckpointer() as checkpointer:
        target = jax.tree.map(np.asarray, tables(0 * TABLE))
        assert_are_the_tables(checkpointer.restore(FORMAT_1 / "orbax", target))


def test_a_target_needs_no_float_table(tmp_path):
    assert_are_the_tables(round_trip(tmp_path / "t", tables(), jax.eval_shape(tables, spec(3, 5))))


def test_bytes_are_never_restored_as_another_format(tmp_path):
    saved, other = {"t": joh.quantize(TABLE, 8)}, {"t": joh.quantize(np.ones((3, 10)), 4)}
    assert saved["t"].nbytes == other["t"].nbytes
    with pytest.raises(ValueError, match="packed8_5"):
        round_trip(tmp_path / "tables", saved, other)
