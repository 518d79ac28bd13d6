"""The function that `catch_up` is given, traced once for all that is asked about it."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import KeyPath

from jaxonehot._core.frameworks import split
from jaxonehot._jaxpr.compat import Program
from jaxonehot._jaxpr.frames import stacklevel_of_caller
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._optimizers.deferred.reads import Reads, side_effect
from jaxonehot._optimizers.trees import Tree, arrays_by_path, leaf_name, replaced
from jaxonehot._sparsify.rewrite import normal_form


class Call(NamedTuple):
    """A function of the parameters, and its other arguments."""

    fun: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def tables_at(params: Tree, paths: Sequence[KeyPath]) -> list[Any]:
    arrays = arrays_by_path(params)
    return [arrays[path] for path in paths]


class Function:
    """A call, as a function of the leaves at `paths`. Its methods take their latest values."""

    def __init__(self, call: Call, params: Tree, paths: Sequence[KeyPath]) -> None:
        self._call = call
        self._params = params
        self._paths = paths

    @functools.cached_property
    def _program(self) -> Program | None:
        """None if it cannot be traced."""

        def run(arguments: tuple[Tree, Call]) -> Any:
            params, (fun, args, kwargs) = arguments
            return fun(params, *args, **kwargs)

        def on_tables(*tables: Array) -> Any:
            # Random streams and batch statistics advance on a copy, so the loss finds them as is.
            params = replaced(self._params, dict(zip(self._paths, tables, strict=True)))
            return split((params, self._call)).run_on_copy(run)

        try:
            return trace(on_tables, *tables_at(self._params, self._paths))[0]
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return None

    def _reads(self, program: Program, params: Tree, paths: Sequence[KeyPath]) -> Reads:
        """The leaves that are not at `paths` become constants."""
        inputs = dict(zip(self._paths, program.invars, strict=True))
        others = [path for path in self._paths if path not in paths]
        program = program._replace(
            constvars=[*program.constvars, *(inputs[path] for path in others)],
            consts=[*program.consts, *tables_at(params, others)],
            invars=[inputs[path] for path in paths],
        )
        return Reads(normal_form(program, tables_at(params, paths)))

    def looked_up(self, params: Tree, paths: Sequence[KeyPath]) -> list[KeyPath]:
        """Those of `paths` whose leaves it may pick rows from."""
        if self._program is None:
            return list(paths)
        tables = self._reads(self._program, params, paths).looked_up
        return [paths[table] for table in sorted(tables)]

    def reads(self, params: Tree, paths: Sequence[KeyPath]) -> Reads | None:
        """How it reads the leaves at `paths`, or None if that cannot be found."""
        if self._program is None:
            warnings.warn(
                "catch_up brought every row to the present, because this function branches on "
                "array values and so cannot be traced. Use lax.cond or jnp.where.",
                stacklevel=stacklevel_of_caller(),
            )
            return None
        if site := side_effect(self._program):
            raise ValueError(
                f"catch_up runs part of the function before you do, and so would repeat {site}. "
                "Give it a function that makes the same lookups and has no side effect."
            )
        reads = self._reads(self._program, params, paths)
        if chained := reads.chained_lookup():
            site, table, source = chained
            raise ValueError(
                f"catch_up cannot tell which rows of {leaf_name(paths[table])} are read by {site}: "
                f"its ids depend on rows of {leaf_name(paths[source])}, which may owe steps too. "
                "Compute those ids in a function of their own, catch up for it and call it, and "
                "pass them in. Or catch up every row, with catch_up(params, state)."
            )
        return reads
