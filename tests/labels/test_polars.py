"""Polars is left as it was, and its columns mean the same once it has handed them to Arrow."""

import datetime
import decimal

import pandas as pd
import pyarrow as pa
import pytest

import jaxonehot as joh

pl = pytest.importorskip("polars")

DAYS = datetime.datetime(2000, 1, 1), datetime.datetime(2000, 1, 2)
COLUMNS = [
    (pl.Categorical, "x", "y"),
    (pl.Enum(["y", "x", "z"]), "x", "y"),
    (pl.String, "x", "y" * 20),
    (pl.Binary, b"x", b"y" * 20),
    (pl.Boolean, True, False),
    (pl.UInt64, 1, 2**63 + 1),
    (pl.Decimal(10, 2), decimal.Decimal("1.5"), decimal.Decimal("2.5")),
    (pl.Date, *(day.date() for day in DAYS)),
    (pl.Datetime("ns", "Europe/Oslo"), *DAYS),
    (pl.Time, datetime.time(1), datetime.time(2)),
    (pl.Duration, datetime.timedelta(1), datetime.timedelta(2)),
]


@pytest.mark.parametrize("dtype, first, second", COLUMNS, ids=lambda value: str(value)[:12])
def test_columns_as_arrow_gets_them(dtype, first, second):
    frame = pl.DataFrame([pl.Series("plain", [first, None, second, first], dtype)])
    frame = frame.with_columns(lists=pl.concat_list("plain", "plain"), records=pl.struct("plain"))
    in_chunks = pa.table(pl.concat([frame, frame], rechunk=False)).slice(4)
    for table in in_chunks, frame.to_arrow(), pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype):
        labels = joh.Vocabulary.fit(frame["plain"])
        assert labels.encode(table["plain"]).tolist() == [0, joh.PAD, 1, 0]
        assert joh.multihot(table["lists"], labels).indices.tolist() == [0, 0, -1, -1, 1, 1, 0, 0]
        records = joh.Vocabulary.fit(frame["records"])
        assert (records.encode(table["records"]) == records.encode(frame["records"])).all()


def test_reading_strings_adds_no_categories():
    alive = pl.Series(["kept"], dtype=pl.Categorical)
    strings = pl.Series(["never", "seen", None, "before"])
    joh.hash_features(strings, 10)
    assert joh.Vocabulary.fit(strings.implode()).labels == ("before", "never", "seen")
    assert not set(alive.dtype.categories.to_series()) & {"never", "seen", "before"}
