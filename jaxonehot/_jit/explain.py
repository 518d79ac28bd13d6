"""Telling a user what goes by rows, what does not, and which line to change."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxonehot._jaxpr.row_rules import shape_of, size_of
from jaxonehot._jit.program import Traced
from jaxonehot._jit.step import SMALLEST_TABLE, StagedStep, Verdict
from jaxonehot._sparsify import DenseGradientWarning
from jaxonehot._sparsify.diagnostics import LARGE_LEAF


class Line(NamedTuple):
    """What is done with one leaf."""

    leaf: str
    shape: tuple[int, ...]
    by_rows: bool
    ids: int | None
    """How many ids step it in one step."""
    reason: str


class Explanation(Sequence[Line]):
    """A `Line` for each large leaf. It prints as a table."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: Any) -> Any:
        return self._lines[index]

    def __repr__(self) -> str:
        if not self._lines:
            return f"No leaf has {SMALLEST_TABLE:,} entries, so the step runs as under jax.jit."
        cells = [("leaf", "shape", "runs", "ids a step", "why")]
        for leaf, shape, by_rows, ids, reason in self._lines:
            way = "by rows" if by_rows else "whole"
            cells.append((leaf, str(shape), way, "" if ids is None else f"{ids:,}", reason))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def explanation_of(traced: Traced) -> Explanation:
    step = traced.step
    ids = {var: group.num_ids for group in step.groups for var in group.arrays}
    lines = []
    for var, name in zip(step.program.invars, traced.names, strict=True):
        is_requested = var in step.verdicts and step.leaves[var].request
        is_shown = var in ids or is_requested or size_of(var) >= SMALLEST_TABLE
        if is_shown and step.is_read(var):
            by_rows, reason = _way_of(step, var, var in ids)
            lines.append(Line(name, shape_of(var), by_rows, ids.get(var), reason))
    return Explanation(lines)


def _way_of(step: StagedStep, var: Var, is_stepped: bool) -> tuple[bool, str]:
    """Whether an input costs only some of its rows, and why."""
    if var in step.verdicts:
        return False, str(step.verdicts[var])
    if is_stepped or var in step.written_by_rows:
        return True, ""
    if var in step.leaves:
        return False, "it is not looked up"
    if var in step.whole_reads:
        return False, str(Verdict("all of it is read", step.whole_reads[var]))
    return True, "it is only looked up"


def warnings_of(traced: Traced) -> Iterator[tuple[str, Warning]]:
    """For each table that is looked up and costs all of itself, its name and the warning."""
    step = traced.step
    for var in step.looked_up:
        verdict, (name, request) = step.verdicts.get(var), step.leaves[var]
        shape = shape_of(var)
        if verdict and verdict.is_a_loss and math.prod(shape) >= (1 if request else LARGE_LEAF):
            message = (
                f"{name}, of shape {shape}, is looked up, but each step costs all of it: "
                f"{verdict}. The values are right. See step.explain(*args), or accept that "
                "with False for this leaf in sparse=."
            )
            yield name, DenseGradientWarning(message)
