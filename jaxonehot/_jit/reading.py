"""Running a part of a step that only reads its tables: the loss, its backward pass, a metric."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.trees import compacted
from jaxonehot._jaxpr import tracers
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import ShardMapOperand, built, live_program, trace, variables
from jaxonehot._jaxpr.move_rules import Picks
from jaxonehot._jaxpr.sources import Site
from jaxonehot._kernels import IndexedSlices
from jaxonehot._rowsparse import RowLayout, RowSparse
from jaxonehot._sparsify import kernel_lookups
from jaxonehot._sparsify.rewrite import Rewrite
from jaxonehot._sparsify.sums import SumOfRows
from jaxonehot._sparsify.thunks import Lazy, LookupTable
from jaxonehot._sparsify.uses import RESULT, Use


class SparseGradient(NamedTuple):
    """The shape of a gradient that comes as rows."""

    layout: RowLayout
    num_ids: int


class Survey(NamedTuple):
    """What a trial of the rewrite shows."""

    gradients: dict[Var, SparseGradient]
    whole_reads: dict[Var, Site | None]
    """For each input that is needed whole, the first operation to need it. None returns it."""


class ReadingProgram:
    """A program, of whose results those in `gradients` are to come as a `RowSparse`."""

    def __init__(self, program: Program, gradients: Collection[Var] = ()) -> None:
        self.program = program
        self._as_rows = [bool(variables([atom])) and atom in gradients for atom in program.outvars]
        results = [RESULT._replace(as_rows=flag) for flag in self._as_rows]
        self._rewrite = Rewrite.of(program, results)

    def use_of(self, var: Var) -> Use:
        return self._rewrite.uses.of([var])[0]

    def run(self, args: Sequence[Any]) -> list[Any]:
        """The results. An argument may be lazy."""
        if not self.program.eqns:
            return self._rewrite.run(args)
        program, combine = trace(lambda: self._results(args))
        return combine(kernel_lookups.run(program, []))

    @functools.cached_property
    def survey(self) -> Survey:
        """Run on tables that take their rows from one array, and all of themselves from another."""
        inputs = self.program.invars
        types = [var.aval for var in inputs]
        tables = [var.aval if self.use_of(var).is_looked_up else None for var in inputs]

        def run(wholes: list[Array], for_rows: list[Array | None]) -> list[Any]:
            pairs = zip(for_rows, wholes, strict=True)
            results = self._results([x if rows is None else _Probe(rows, x) for rows, x in pairs])
            for var, result in zip(self.program.outvars, results, strict=True):
                if isinstance(result, RowSparse):
                    gradients[var] = SparseGradient(result._layout, result._num_ids)
            return jax.tree.leaves(compacted(results))

        gradients: dict[Var, SparseGradient] = {}
        program = live_program(run, types, tables)
        first_reads: dict[Any, Site | None] = dict.fromkeys(variables(program.outvars))
        for eqn in reversed(program.eqns):
            first_reads.update(dict.fromkeys(variables(eqn.invars), Site(eqn)))
        pairs = zip(inputs, program.invars, strict=False)
        return Survey(gradients, {var: first_reads[x] for var, x in pairs if x in first_reads})

    def _results(self, args: Sequence[Any]) -> list[Any]:
        pairs = zip(self.program.invars, args, strict=True)
        is_table = lambda var, x: self.use_of(var).is_looked_up and not isinstance(x, Lazy)
        results = self._rewrite.run([LookupTable(x) if is_table(var, x) else x for var, x in pairs])
        return list(map(_finished, results, self._as_rows))


def _finished(result: Any, as_rows: bool) -> Any:
    if as_rows and isinstance(result, SumOfRows) and (gradient := result.as_row_sparse((0,))):
        return gradient if result.terms else gradient + _no_row(gradient)
    return jnp.asarray(built(result))


def _no_row(gradient: RowSparse) -> RowSparse:
    """One id that stands for nothing. Through it, a frozen table's step can wait for its reads."""
    layout = gradient._layout
    ids = jnp.full(1, layout.height, id_dtype(layout.height))
    part = IndexedSlices.of(ids, jnp.zeros((1, *layout.row_shape), gradient.dtype))
    return RowSparse._of([part], layout.shape, gradient.dtype, axes=layout.axes)


class _Probe(Lazy):
    """A table that gives its rows from one array, and all of itself from another."""

    holds_table = True

    def __init__(self, for_rows: Array, whole: Array) -> None:
        self._for_rows = for_rows
        self._whole = whole
        self.aval = jax.typeof(whole)
        self.home = tracers.current_trace()

    def build(self) -> Array:
        return self._whole

    def in_blocks(self, eqn: Eqn, position: int) -> ShardMapOperand:
        arrays = self._for_rows, self._whole
        return ShardMapOperand(
            arrays, eqn.params["in_specs"][position], lambda blocks: _Probe(*blocks)
        )

    def entry(self, at: Callable[[Any, Picks], Array], picks: Picks) -> Array:
        return at(self._for_rows, picks)
