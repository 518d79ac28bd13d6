"""A column that was read as another type never becomes the unknown label in silence."""

import datetime
import decimal
import io

import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh

TWINS = [
    (10115, "10115"),
    (10115, " 10115.0"),
    (501, "00501"),
    (-0.5, "-.5"),
    (2**63 + 1, "9223372036854775809"),
    (float(np.float32(0.1)), "0.1"),
    (decimal.Decimal("1.10"), "1.10"),
    (True, "True"),
    (False, "false"),
    (datetime.date(2013, 1, 2), "2013-01-02"),
    (datetime.datetime(2013, 1, 2, 5, tzinfo=datetime.UTC), "2013-01-02 06:00:00+01:00"),
    (datetime.time(9, 30), "09:30:00"),
    ((7, "a"), ("7", "a")),
]

USES = {
    "encode": lambda vocabulary, value: vocabulary.encode(["n/a", value]),
    "default": lambda vocabulary, value: joh.onehot([value], vocabulary.labels, default=None),
    "multihot": lambda vocabulary, value: joh.multihot([[value], []], vocabulary),
    "extend": lambda vocabulary, value: vocabulary.extend([value, "new"]),
    "extended": lambda vocabulary, value: vocabulary.extend(["new"]).encode([value]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("held, given", [*TWINS, *(pair[::-1] for pair in TWINS)], ids=repr)
def test_the_cause_and_the_way_out_are_named(held, given, use):
    vocabulary = joh.Vocabulary([held, *"abcde"], unknown="?")
    with pytest.raises(ValueError, match=r"read as another type.*dtype") as error:
        USES[use](vocabulary, given)
    assert "which is not" in str(error.value)


def test_a_file_with_one_dirty_cell_and_the_advice():
    vocabulary = joh.Vocabulary.fit([10115, 75001], unknown="?")
    column = pd.read_csv(io.StringIO("code\n10115\n75001\nnone"))["code"]
    with pytest.raises(ValueError, match=r"10115, which is not '10115'.*pd\.to_numeric"):
        vocabulary.encode(column)
    assert vocabulary.encode(pd.to_numeric(column, errors="coerce")).tolist() == [0, 1, joh.PAD]


def test_text_that_spells_an_id():
    with pytest.raises(ValueError, match="2, which is not '2'"):
        joh.onehot(["2", "n/a"], 3, default=0)
    assert joh.onehot([2, "3", "n/a"], 3, default=0).indices.tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    "labels, values, ids",
    [
        (["7", "x"], ["007", "7.0", 8, "7"], [2, 2, 2, 0]),
        ([7, "7"], [7, "7", "8"], [0, 1, 2]),
        ([7, 8], ["9", "seven", 7.5], [2, 2, 2]),
        (["new", ("new", "york")], ["york", ("york", "new")], [2, 2]),
        ([("a", 1), ("b", 2)], [("a", 2), "c"], [2, 2]),
    ],
)
def test_other_values_are_still_unknown(labels, values, ids):
    assert joh.Vocabulary(labels, unknown="?").encode(values).tolist() == ids


@pytest.mark.parametrize("unknown, value", [(0, "0"), ("-1", -1)])
def test_a_value_may_spell_the_unknown_label(unknown, value):
    assert joh.Vocabulary(["a"], unknown=unknown).encode(["a", value]).tolist() == [0, 1]


def test_a_category_that_no_row_has_is_not_looked_at():
    column = pd.Categorical(["a", "b"], categories=["a", "b", "7"])
    assert joh.Vocabulary([7, "a"], unknown="?").encode(column).tolist() == [1, 2]


@pytest.mark.parametrize("row", [tuple, frozenset])
def test_whole_rows_and_their_items(row):
    of_rows = joh.Vocabulary.fit([row(["red", "big"]), row(["red"])], unknown="?")
    with pytest.raises(ValueError, match=r"'red'.*holds whole rows.*list\(row\)"):
        joh.multihot([["red"]], of_rows)
    with pytest.raises(ValueError, match=r"holds its items.*multihot"):
        joh.onehot([row(["red", "big"])], joh.Vocabulary(["red"], unknown="?"))
    assert joh.Vocabulary(["red"]).extend([row(["red", "big"])]).labels[1] == row(["red", "big"])
