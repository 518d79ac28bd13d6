"""An optimizer's update as data: what `reading.py` makes and `evaluation.py` runs.

A `Var` here is a variable of the prelude: one of the update's inputs, a constant, or the result of
one of the prelude's equations.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal, Var

from jaxonehot._jaxpr.compat import Program
from jaxonehot._kernels import RowProgram
from jaxonehot._rowsparse import Layout


class Source(NamedTuple):
    """An array with a row for each id, which a row program reads or writes."""

    var: Var
    axes: tuple[int, ...]
    """The axes along which its rows lie. They lead, if the array is written."""
    dtype: np.dtype
    """The dtype in which the program takes it, and gives it back."""


class Statistic(NamedTuple):
    """A reduction over all the rows of a function of the gradient, such as its squared norm."""

    gradient: Var
    terms: RowProgram
    """Its result is what one row gives to the reduction. It writes no table."""
    sources: Sequence[Source]
    """The tables that `terms` reads, such as a mask of rows."""
    axes: tuple[int, ...]
    """The axes to reduce, once the terms of the rows are stacked along axis 0."""


class TablePlan(NamedTuple):
    """All that an update does to one table and its state."""

    gradient: Var
    program: RowProgram
    sources: Sequence[Source]
    """The tables that the program's `reads` and `writes` count."""
    shared: Sequence[Var]
    """The program's last operands, which are the same for all rows."""
    written_outputs: Sequence[int]
    """The update's output for each of the program's `writes`."""
    update_output: int | None
    """The output that takes the program's result, as a `RowSparse`."""


class Plan(NamedTuple):
    """An update, split into what has rows and what has none. Outputs are known by position."""

    layouts: Mapping[Var, Layout]
    """The layout in which each sparse gradient is stepped. Its index axes lead."""
    prelude: Program
    """The equations that make no rows: counts, rates, statistics and the steps of dense leaves.
    It takes the update's inputs. Its results are whichever variables the caller asks for."""
    statistics: Mapping[Var, Statistic]
    """Each statistic, by its result. Its equation takes its `sources` and its shared operands."""
    tables: Sequence[TablePlan]
    dense_outputs: Mapping[int, Var | Literal]
