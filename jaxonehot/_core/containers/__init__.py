"""The one reader for containers in host memory: lists, NumPy, pandas, Arrow and Polars.

`np.asarray` alone would change values. It rounds 64-bit integers to make room for NaN, drops the
zone of a time, turns the 1 beside a string into "1", and can read a null category as another one.

`read` turns a library's column or table into one of a few forms that are made of NumPy arrays and
lose nothing. All other code works on those forms, or on what `to_numpy` makes of them.

    pa.array([1.5, 2.5])            array([1.5, 2.5])
    pa.array(["a", None, "a"])      Coded(codes=[0, -1, 0], values=["a"])
    pa.array([[1, 2], None, [3]])   Lists(lengths=[2, -1, 1], items=array([1, 2, 3]))
    pa.table({"x": [1], "y": [2]})  Table(columns=[array([1]), array([2])], length=1)

No library is imported until one of its objects arrives.
"""

from jaxonehot._core.containers.arrays import (
    UnequalRows,
    first_present,
    flatten,
    is_missing,
    to_numpy,
)
from jaxonehot._core.containers.forms import NULL, Coded, Form, Lists, Table, to_array, to_list
from jaxonehot._core.containers.libraries import (
    column_names,
    is_container,
    is_table,
    needs_reading,
    read,
)

__all__ = [
    "NULL",
    "Coded",
    "Form",
    "Lists",
    "Table",
    "UnequalRows",
    "column_names",
    "first_present",
    "flatten",
    "is_container",
    "is_missing",
    "is_table",
    "needs_reading",
    "read",
    "to_array",
    "to_list",
    "to_numpy",
]
