"""Labels of each kind, and each way to hold a column of them."""

import dataclasses
import datetime
import decimal
import io
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

NEW_YORK = zoneinfo.ZoneInfo("America/New_York")
# Clocks went back at 2:00 that night, so 1:30 came twice.
FIRST_HALF_PAST_ONE = datetime.datetime(2021, 11, 7, 1, 30, tzinfo=NEW_YORK)
SECOND_HALF_PAST_ONE = FIRST_HALF_PAST_ONE.replace(fold=1)


@dataclasses.dataclass
class Kind:
    """Distinct labels, and the type that each library has for them."""

    labels: list
    arrow: pa.DataType
    pandas: object = object
    numpy: object = object
    hashes: bool = False


def nanoseconds(zone=None):
    return [pd.Timestamp(1_600_000_000_000_000_000 + n, tz=zone) for n in (1, 0, 2, 1000)]


KINDS = {
    "text": Kind(["b", "", "é", "a\0b", "a\0c", "nan", "1"], pa.string(), "string", str, True),
    "bytes": Kind([b"b", b"\xff", b"a"], pa.binary(), object, bytes, True),
    "booleans": Kind([True, False], pa.bool_(), "boolean", bool, True),
    "int8": Kind([7, -1, 0, -128], pa.int8(), "Int8", np.int8, True),
    "int64": Kind([2**60 + 1, 2**60, -(2**63), 3], pa.int64(), "Int64", np.int64, True),
    "uint64": Kind([2**64 - 1, 2**64 - 2, 0], pa.uint64(), "UInt64", np.uint64, True),
    "floats": Kind([0.1, 2.0, 1e20, -np.inf], pa.float64(), "Float64", float, True),
    "decimals": Kind([decimal.Decimal("2.50"), decimal.Decimal("0.10")], pa.decimal128(5, 2)),
    "days": Kind(
        [datetime.date(2013, 1, day) for day in (10, 2, 9)], pa.date32(), "M8[s]", "M8[D]"
    ),
    "times": Kind(
        [datetime.datetime(2013, 1, 2, hour, 0, 0, hour) for hour in (10, 0, 9)],
        pa.timestamp("us"),
        "M8[us]",
        "M8[ns]",
    ),
    "nanoseconds": Kind(nanoseconds(), pa.timestamp("ns"), "M8[ns]", "M8[ns]"),
    "zoned": Kind(
        [SECOND_HALF_PAST_ONE, FIRST_HALF_PAST_ONE, datetime.datetime(2021, 1, 1, tzinfo=NEW_YORK)],
        pa.timestamp("us", "Asia/Tokyo"),
        pd.DatetimeTZDtype("us", NEW_YORK),
    ),
    "zoned nanoseconds": Kind(
        nanoseconds("UTC"), pa.timestamp("ns", "UTC"), pd.DatetimeTZDtype("ns", "UTC")
    ),
    "durations": Kind(
        [datetime.timedelta(hours=n) for n in (240, 2, 48, 10)],
        pa.duration("us"),
        "m8[s]",
        "m8[ns]",
    ),
    "tuples": Kind(
        [("a", 2**60 + 1), ("a", 2**60), ("b", None), (None, 1)],
        pa.struct([("name", pa.string()), ("number", pa.int64())]),
        hashes=True,
    ),
    "tuples of days": Kind(
        [(datetime.date(2013, 1, day), 1) for day in (2, 1)],
        pa.struct([("day", pa.date32()), ("number", pa.int8())]),
    ),
}


def as_objects(values, kind):
    return np.fromiter(values, object)


def as_masked(values, kind):
    filled = [kind.labels[0] if value is None else value for value in values]
    if kind.numpy is object:
        data = as_objects(filled, kind)
    elif kind.numpy == "M8[ns]":
        data = pd.Series(filled, dtype=kind.numpy).to_numpy()
    else:
        data = np.array(filled, kind.numpy)
    return np.ma.array(data, mask=[value is None for value in values])


def as_pandas(values, kind):
    index = np.arange(len(values))[::-1]
    if isinstance(kind.pandas, pd.DatetimeTZDtype):
        return pd.Series(as_arrow(values, kind).to_pandas().array, index).astype(kind.pandas)
    return pd.Series(values, index, kind.pandas)


def as_arrow(values, kind):
    return pa.array(values, kind.arrow)


def as_chunks(values, kind):
    """Slices of a longer array, one of them empty."""
    longer = as_arrow([kind.labels[0], *values], kind)
    return pa.chunked_array([longer[1:4], longer[:0], longer[4:]])


def as_dictionaries(values, kind):
    """Each chunk has its own dictionary, and the last one lists the null."""
    if pa.types.is_struct(kind.arrow):
        labels = [None, *kind.labels]
        indices = pa.array(map(labels.index, values), pa.uint8())
        return pa.DictionaryArray.from_arrays(indices, as_arrow(labels, kind))
    head = as_arrow(values[:5], kind).dictionary_encode()
    tail = as_arrow(values[5:], kind).dictionary_encode(null_encoding="encode")
    return pa.chunked_array([head, tail])


def through_parquet(values, kind):
    file = io.BytesIO()
    pq.write_table(pa.table({"x": as_arrow(values, kind)}), file, row_group_size=7)
    return pq.read_table(file, read_dictionary=["x"])["x"]


def as_polars(values, kind):
    return pytest.importorskip("polars").from_arrow(as_chunks(values, kind), rechunk=False)


def as_polars_categorical(values, kind):
    column = as_polars(values, kind)
    if kind.arrow != pa.string():
        return column
    return column.cast(pytest.importorskip("polars").Enum(["unused", *sorted(kind.labels)]))


CONTAINERS = {
    "list": lambda values, kind: list(values),
    "objects": as_objects,
    "masked": as_masked,
    "NumPy scalars": lambda values, kind: list(as_masked(values, kind)),
    "pandas": as_pandas,
    "pandas objects": lambda values, kind: pd.Series(values, dtype=object),
    "pandas scalars": lambda values, kind: list(as_pandas(values, kind)),
    "pandas array": lambda values, kind: as_pandas(values, kind).array,
    "pandas categorical": lambda values, kind: as_pandas(values, kind).astype("category"),
    "pandas on Arrow": lambda *both: pd.Series(pd.arrays.ArrowExtensionArray(as_chunks(*both))),
    "Arrow": as_arrow,
    "Arrow chunks": as_chunks,
    "Arrow dictionaries": as_dictionaries,
    "Parquet": through_parquet,
    "Polars": as_polars,
    "Polars categorical": as_polars_categorical,
}

TABLES = {
    "pandas": lambda columns: pd.DataFrame({k: as_pandas(*v) for k, v in columns.items()}),
    "Arrow": lambda columns: pa.table({k: as_dictionaries(*v) for k, v in columns.items()}),
    "pandas on Arrow": lambda columns: pd.DataFrame(
        {k: CONTAINERS["pandas on Arrow"](*v) for k, v in columns.items()}
    ),
    "record batch": lambda columns: pa.record_batch({k: as_arrow(*v) for k, v in columns.items()}),
    "Polars": lambda columns: pytest.importorskip("polars").DataFrame(
        {k: as_polars(*v) for k, v in columns.items()}
    ),
}

LISTS = {
    "list": lambda rows, kind: rows,
    "pandas": lambda rows, kind: pd.Series(rows, dtype=object),
    "pandas on Arrow": lambda rows, kind: pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(rows, pa.list_(kind.arrow)))
    ),
    "Arrow": lambda rows, kind: pa.array([kind.labels, *rows], pa.large_list(kind.arrow))[1:],
    "Arrow rows": lambda rows, kind: [
        None if row is None else as_dictionaries(row, kind) for row in rows
    ],
    "Polars": lambda rows, kind: pytest.importorskip("polars").from_arrow(
        pa.array(rows, pa.list_(kind.arrow))
    ),
    "Polars rows": lambda rows, kind: [
        None if row is None else as_polars(row, kind) for row in rows
    ],
}
