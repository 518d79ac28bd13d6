"""Rebuilding a call, a branch, a loop or a `shard_map` around rewritten bodies.

Symbolic operands go into a body unbuilt wherever it can close over them. Only arrays can come out.
So results are built, except for those that a pass keeps as sums of terms, such as the ids and rows
of a sparse gradient. Those leave as their terms:

- out of a `cond`, each branch gives the terms of all branches, with zeros for those of the others;
- out of a `scan`, an accumulator's terms are stacked, where JAX would add each turn's into it;
- out of a `shard_map`, the terms of all devices are joined.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxonehot._core.trees import partition
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import HigherOrder, OperandKind, as_higher_order, has_bodies
from jaxonehot._jaxpr.interpreter import (
    ShardMapOperand,
    Symbolic,
    all_built,
    built,
    conform,
    interpret,
    trace,
)

Terms = tuple[Any, ...]
"""Each term is a pytree of arrays."""

Run = Callable[[int, Program, list[Any]], list[Any]]
"""Interprets a body by the rules of a pass: from the body's number, the body and its inputs."""


class SumRepresentation(abc.ABC):
    """How a pass represents the results that it keeps as sums. `aval` is a result's type."""

    @abc.abstractmethod
    def terms(self, value: Any) -> Terms | None:
        """The terms of a value, or None if it cannot leave its body as a sum after all."""

    @abc.abstractmethod
    def value(self, terms: Terms, aval: Any) -> Any:
        """The inverse of `terms`."""

    @abc.abstractmethod
    def nothing(self, layout: Terms, aval: Any) -> Terms:
        """Terms that add up to zero. `layout` gives the type of each of their arrays."""

    @abc.abstractmethod
    def of_turns(self, stacked: Terms) -> Terms:
        """The terms of the sum of a loop's turns, from arrays with one more leading axis."""

    @abc.abstractmethod
    def of_stack(self, stacked: Terms, aval: Any) -> Terms:
        """The same, if the values of the turns are stacked and not added."""

    @abc.abstractmethod
    def of_block(self, value: Any, axes: Any) -> Terms:
        """The terms of one device's block of rows, ready to be joined along the mesh `axes`."""

    @abc.abstractmethod
    def on_every_device(self, terms: Terms) -> Terms:
        """The same terms, whole on each device."""


KeptSums = dict[int, SumRepresentation]
"""The results that are kept as sums, by position."""


class BranchResidual(NamedTuple):
    """A result that consists of different arrays in each branch of a `cond`.

    It arrives as a list with the arrays of every branch, which are zeros unless that one was taken.
    """

    arrays: Any


def can_rebuild(eqn: Eqn) -> bool:
    """Whether `eqn` has bodies that may be rewritten. A custom derivative rule would be lost."""
    return has_bodies(eqn) and compat.operation_name(eqn) not in compat.CUSTOM_CALLS


def rebuild(eqn: Eqn, args: list[Any], run: Run, sums: KeptSums | None = None) -> list[Any]:
    """The results of `eqn`. Its bodies are run by `run`."""
    outer = as_higher_order(eqn)
    assert outer is not None
    sums = dict(sums or {})
    try:
        return _REBUILD[compat.operation_name(eqn)](outer, args, run, sums)
    except _NotASum as found:
        # Start again, with that result as an ordinary array.
        del sums[found.position]
    return rebuild(eqn, args, run, sums)


class _NotASum(Exception):
    """A result came out as an array. That shows only when its body is traced, which is too late."""

    def __init__(self, position: int) -> None:
        self.position = position


def _terms(value: Any, position: int, sums: KeptSums) -> Terms:
    terms = sums[position].terms(value)
    if terms is None:
        raise _NotASum(position)
    return terms


def _leaving(results: list[Any], sums: KeptSums) -> list[Any]:
    """The results of a body as pytrees of arrays."""
    return [_terms(x, i, sums) if i in sums else built(x) for i, x in enumerate(results)]


def _arrived(outer: HigherOrder, results: Sequence[Any], sums: KeptSums) -> list[Any]:
    """The inverse of `_leaving`, outside the body."""
    results = list(results)
    for position, representation in sums.items():
        results[position] = representation.value(
            results[position], outer.eqn.outvars[position].aval
        )
    return results


def _call(outer: HigherOrder, args: list[Any], run: Run, sums: KeptSums) -> list[Any]:
    return run(0, outer.bodies[0], args)


def _checkpoint(outer: HigherOrder, args: list[Any], run: Run, sums: KeptSums) -> list[Any]:
    params = compat.parameters(outer.eqn)
    prevent_cse = any(jax.tree.leaves(params.get("prevent_cse", True)))
    is_differentiated = params.get("differentiated", False)
    if not (sums or is_differentiated):
        body = lambda: all_built(_call(outer, args, run, sums))
        return jax.checkpoint(body, policy=params["policy"], prevent_cse=prevent_cse)()

    # In a backward pass, all that is left of a checkpoint is its barrier. That keeps XLA from
    # sharing the recomputation with the forward pass.
    if is_differentiated and prevent_cse:
        # A barrier makes each operand vary over all the mesh axes that any other does. So only
        # the operands that do so already go through it.
        varying = lambda x: jax.typeof(x).manual_axis_type.varying
        axes = frozenset().union(*(varying(x) for x in args if not isinstance(x, Symbolic)))
        passes = lambda x: not isinstance(x, Symbolic) and varying(x) == axes
        arrays, combine = partition(args, passes)
        args = combine(lax.optimization_barrier(arrays))
    return _call(outer, args, run, sums)


def _cond(outer: HigherOrder, args: list[Any], run: Run, sums: KeptSums) -> list[Any]:
    index, *inputs = args

    # All branches must return the same types, so each is traced first to learn its terms.
    traced = []
    layouts = []
    for number, body in enumerate(outer.bodies):
        program, combine = trace(lambda n=number, b=body: _leaving(run(n, b, inputs), sums))
        traced.append((program, combine))
        layouts.append(combine([var.aval for var in program.outvars]))

    def branch(taken: int) -> list[Any]:
        program, combine = traced[taken]
        results = combine(interpret(program, []))
        for position, representation in sums.items():
            aval = outer.eqn.outvars[position].aval
            terms: Terms = ()
            for number, layout in enumerate(layouts):
                if number == taken:
                    terms += results[position]
                else:
                    terms += representation.nothing(layout[position], aval)
            results[position] = terms
        for position, result in enumerate(results):
            if isinstance(result, BranchResidual):
                results[position] = [
                    result.arrays if number == taken else jax.tree.map(_zeros, x[position].arrays)
                    for number, x in enumerate(layouts)
                ]
        return results

    branches = [lambda number=number: branch(number) for number in range(len(traced))]
    return _arrived(outer, compat.switch_like(outer.eqn, built(index), branches), sums)


def _zeros(aval: Any) -> Any:
    return conform(jnp.zeros(aval.shape, aval.dtype), aval)


def _scan(outer: HigherOrder, args: list[Any], run: Run, sums: KeptSums) -> list[Any]:
    eqn = outer.eqn
    # An accumulator that is kept as a sum stays out of the carry. Each turn starts it from zero,
    # and returns its own terms to be stacked.
    carried = {output: input_ for input_, output in outer.carries if output not in sums}
    summed = {output: input_ for input_, output in outer.carries if output in sums}

    # A value that can give its own entries is indexed by the turn's number, and so stays unbuilt.
    xs = {}
    slicers = {}
    for position, x in enumerate(args):
        if outer.inputs[position] is not OperandKind.STACKED:
            continue
        if isinstance(x, Symbolic) and x.slicer:
            slicers[position] = x.slicer
            xs[position] = jnp.arange(eqn.params["length"])
        else:
            xs[position] = built(x)

    def turn(carry: dict[int, Any], entries: dict[int, Any]) -> tuple[Any, Any]:
        inputs = list(args)
        for position, entry in entries.items():
            inputs[position] = slicers[position](entry) if position in slicers else entry
        for output, position in carried.items():
            inputs[position] = carry[output]
        for output, position in summed.items():
            inputs[position] = sums[output].value((), eqn.outvars[output].aval)
        outputs = dict(enumerate(_leaving(run(0, outer.bodies[0], inputs), sums)))
        return {output: outputs.pop(output) for output in carried}, outputs

    start = {output: built(args[position]) for output, position in carried.items()}
    carry, stacked = compat.scan_like(eqn, turn, start, xs)
    results = carry | stacked
    for output, position in summed.items():
        turns = sums[output].of_turns(stacked[output])
        results[output] = _terms(args[position], output, sums) + turns
    for output in sums.keys() - summed.keys():
        results[output] = sums[output].of_stack(stacked[output], eqn.outvars[output].aval)
    return _arrived(outer, [results[output] for output in range(len(eqn.outvars))], sums)


def blocks_of(eqn: Eqn, args: Sequence[Any]) -> ShardMapOperand:
    """How all the operands of a `shard_map` enter it."""
    each = [
        x.in_blocks(eqn, position) if isinstance(x, Symbolic) else ShardMapOperand(x, spec)
        for position, (x, spec) in enumerate(zip(args, eqn.params["in_specs"], strict=True))
    ]

    def inside(blocks: Sequence[Any]) -> list[Any]:
        return [x.inside(block) for x, block in zip(each, blocks, strict=True)]

    return ShardMapOperand([x.arrays for x in each], [x.specs for x in each], inside)


def _shard_map(outer: HigherOrder, args: list[Any], run: Run, sums: KeptSums) -> list[Any]:
    out_specs = list(outer.eqn.params["out_specs"])
    row_axes = {position: next(iter(out_specs[position]), None) for position in sums}
    for position, axes in row_axes.items():
        # The terms of a sum are joined along the mesh axes that split its rows.
        out_specs[position] = jax.P(axes) if axes else jax.P()

    operands = blocks_of(outer.eqn, args)

    def body(*blocks: Any) -> list[Any]:
        results = run(0, outer.bodies[0], operands.inside(blocks))
        outputs = _leaving(results, sums)
        for position, axes in row_axes.items():
            if axes:
                outputs[position] = sums[position].of_block(results[position], axes)
        return outputs

    results = list(
        compat.shard_map_like(outer.eqn, body, operands.arrays, out_specs, operands.specs)
    )
    for position, representation in sums.items():
        results[position] = representation.on_every_device(results[position])
    return _arrived(outer, results, sums)


_REBUILD: dict[str, Callable[[HigherOrder, list[Any], Run, KeptSums], list[Any]]] = {
    **dict.fromkeys(compat.CALLS, _call),
    **dict.fromkeys(compat.CHECKPOINTS, _checkpoint),
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
}
