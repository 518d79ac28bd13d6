"""The fused update: for each id, one visit adds up its gradient, steps its row and writes it.

XLA sorts the ids. A launch or two then make the partial sums of long runs, and one does the rest.
All tables with rows alike and one rule share those launches.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._kernels.cuda.source import FAN_OUT, KernelWriter, Share, statements
from jaxonehot._kernels.gpu import find_runs
from jaxonehot._kernels.indexed_slices import (
    IndexedSlices,
    first_keys,
    in_groups,
    joinable,
    joined,
    offsets,
)
from jaxonehot._kernels.native.calls import as_words
from jaxonehot._kernels.native.nvrtc import Compiler
from jaxonehot._kernels.native.translation import Code, translate
from jaxonehot._kernels.row_program import TableUpdate, Updated

_LONGEST_SUM = 128
"""Levels of partial sums are added until the last has no more terms than this."""

_MOST_POINTERS = 480
"""The arguments of a kernel must fit in 4 KiB."""

_OTHER_POINTERS = 14
"""At most, those for one table's gradient, its partial sums, its shared values and its results."""


class _SortedGradient(NamedTuple):
    """One table's gradient, with its ids in order. It is `Gradient` of `rows.cu`."""

    part: IndexedSlices
    height: int
    ids: Array
    """Those of the places of the merged gradient."""
    keys: Array
    order: Array | None = None
    """`keys` and `order` are those of all the tables that were sorted together."""
    first: int = 0
    first_key: int = 0
    starts: Array | None = None
    """For each place, where its run starts, plus `first`. None stands for the place itself."""
    sums: tuple[Array, ...] = ()

    @property
    def num_ids(self) -> int:
        return self.part.ids.size

    def in_cuda(self, kernel: KernelWriter, levels: int) -> str:
        """The C++ that makes its `Gradient`, with the fields in the order of `rows.cu`."""
        ids, rows, weights, segments = self.part
        sums = [None, *self.sums, *[None] * levels][: levels + 1]
        fields = [
            self.num_ids,
            kernel.operand(self.keys, "int", self.first),
            kernel.operand(self.order, "int", self.first),
            self.first,
            self.first_key,
            self.height,
            kernel.operand(rows),
            len(rows),
            ids.shape[-1],
            kernel.operand(segments, "int"),
            kernel.operand(weights, "float"),
            f"{{{', '.join(kernel.operand(level, 'float') for level in sums)}}}",
        ]
        return f"{{{', '.join(map(str, fields))}}}"


class _FusedTable(NamedTuple):
    """One table of a fused update, and the instructions of its row program."""

    update: TableUpdate
    code: Code
    gradient: _SortedGradient

    @property
    def width(self) -> int:
        return math.prod(self.gradient.part.rows.shape[1:])

    @property
    def result_row(self) -> Any:
        program = self.update.program
        return program.jaxpr.outvars[-1].aval if program.has_result else None

    def body(self) -> str:
        return "\n".join(statements(self.code, self.width, self.update.tables, self.result_row))


def fused_update(compiler: Compiler, updates: Sequence[TableUpdate]) -> list[Updated]:
    """`update_rows` by CUDA kernels.

    The ids are those of `merged` if that is given, and otherwise ascend. Spare results are 0.
    """
    labels = joinable([update.unmerged for update in updates])
    labels = [label if x.merged is None else None for label, x in zip(labels, updates, strict=True)]
    gradients = in_groups(_in_order, updates, labels)
    codes = filter(None, (translate(update.program) for update in updates))
    tables = [_FusedTable(*each) for each in zip(updates, codes, gradients, strict=True)]

    def run(alike: list[_FusedTable]) -> list[Updated]:
        # An array that is written takes two pointers: one as an operand, and one as a result.
        pointers = 2 * len(alike[0].update.tables) + alike[0].code.num_vectors + _OTHER_POINTERS
        most = _MOST_POINTERS // pointers
        batches = [alike[start : start + most] for start in range(0, len(alike), most)]
        return [updated for batch in batches for updated in _step(compiler, batch)]

    return in_groups(run, tables, [(x.width, len(x.update.tables), x.body()) for x in tables])


def _in_order(updates: list[TableUpdate]) -> list[_SortedGradient]:
    """Gradients that are `joinable`, or that are all merged and so need no sort."""
    if updates[0].merged is not None:
        merged = [(IndexedSlices.of(*x.merged), x.height, x.merged[0]) for x in updates if x.merged]
        return [_SortedGradient(part, height, ids, keys=ids) for part, height, ids in merged]
    unmerged = [update.unmerged for update in updates]
    runs = find_runs(unmerged)
    firsts = offsets(each.num_ids for each in unmerged)
    first_places = offsets(each.size for each in unmerged)
    gradients = []
    for number, (each, first_key) in enumerate(zip(unmerged, first_keys(unmerged), strict=True)):
        places = slice(*first_places[number : number + 2])
        ordered = runs.keys, runs.order, firsts[number], first_key, runs.starts[places]
        part = joined(each.parts)
        gradients.append(_SortedGradient(part, each.height, runs.ids[places], *ordered))
    return gradients


def _with_sums(compiler: Compiler, tables: list[_FusedTable]) -> list[_FusedTable]:
    """The tables, with as many levels of partial sums as each needs."""
    tables = list(tables)
    level = 0
    while long := [n for n, x in enumerate(tables) if _needs_a_level_above(x.gradient, level)]:
        width = tables[0].width
        span = FAN_OUT ** (level + 1)
        kernel = KernelWriter("jaxonehot_sums", width, level)
        shares = []
        for gradient in (tables[number].gradient for number in long):
            count = gradient.num_ids // span
            sums = kernel.result((count, width), jnp.float32)
            variables = {"Gradient gradient": gradient.in_cuda(kernel, level), "void* sums": sums}
            shares.append(Share(count, variables))
        launch = kernel.finished(shares, f"gradient.StoreSumOfBlock(sums, index, {span});")
        for number, of_table in zip(long, compiler.launch(launch), strict=True):
            gradient = tables[number].gradient
            gradient = gradient._replace(sums=(*gradient.sums, of_table))
            tables[number] = tables[number]._replace(gradient=gradient)
        level += 1
    return tables


def _needs_a_level_above(gradient: _SortedGradient, level: int) -> bool:
    return gradient.order is not None and gradient.num_ids // FAN_OUT**level > _LONGEST_SUM


def _step(compiler: Compiler, tables: list[_FusedTable]) -> list[Updated]:
    """The launches for tables that have the same `body`."""
    tables = _with_sums(compiler, tables)
    levels = max(len(table.gradient.sums) for table in tables)
    kernel = KernelWriter("jaxonehot_update", tables[0].width, levels)
    shares = [_share(kernel, table, levels) for table in tables]
    results = iter(compiler.launch(kernel.finished(shares, tables[0].body())))
    return [
        Updated(
            [next(results) for _ in table.update.program.writes],
            table.gradient.ids,
            next(results) if table.update.program.has_result else None,
        )
        for table in tables
    ]


def _share(kernel: KernelWriter, table: _FusedTable, levels: int) -> Share:
    """The variables through which `kernel` reaches this table's arrays."""
    update, code, gradient = table
    written = {
        each.table: kernel.changed(update.tables[each.table]) for each in update.program.writes
    }
    variables = {"Gradient gradient": gradient.in_cuda(kernel, levels)}
    for number, array in enumerate(update.tables):
        variables[f"void* table{number}"] = written.get(number) or kernel.operand(array)

    values = list(map(as_words, interpret(code.prelude, update.shared)))
    for number, vector in enumerate(values[: code.num_vectors]):
        variables[f"Word* vector{number}"] = kernel.operand(vector)
    pairs = list(zip(code.prelude.outvars, values, strict=True))[code.num_vectors :]
    words = [x.view(jnp.int32).ravel() for atom, x in pairs if not isinstance(atom, Literal)]
    variables["Word* shared"] = kernel.operand(jnp.concatenate(words) if words else None)

    if (row := table.result_row) is None:
        return Share(gradient.num_ids, variables)
    variables["int* starts"] = kernel.operand(gradient.starts, "int")
    variables["void* results"] = kernel.result((len(gradient.ids), *row.shape), row.dtype)
    return Share(len(gradient.ids), variables)
