"""One table's part of an update: its statistics, and the step on its touched rows."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot import _kernels
from jaxonehot._core.arrays import expand
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels import FEW_IDS, Contribution, Merged, all_ids, all_rows, fence, merge
from jaxonehot._optimizers.graph import Node
from jaxonehot._optimizers.ownership import row_order, row_sources
from jaxonehot._rowsparse import RowSparse

Arrays = list[Array]


class Table:
    """The steps of an update that belong to the sparse input `node`.

    Args:
        node: The gradient's input.
        outputs: For each input that is replaced, the output that replaces it. The one that
            replaces the gradient is the update.
        whole: The values of nodes without a row axis, filled in before they are needed.
    """

    def __init__(self, node: Node, outputs: Mapping[Node, Node], whole: Mapping[Node, Any]) -> None:
        self._node, self._outputs, self._whole = node, outputs, whole
        self._written = [old for old, new in outputs.items() if old not in (node, new)]
        self._added = _increments({old: outputs[old] for old in self._written}, outputs.get(node))
        produced = [old for old in (*self._written, node) if old in outputs]
        self._results = [self._added.get(old, outputs[old]) for old in produced]
        """The rows for each table that is written, and then those of the update if there is one."""
        self._sources = [source for source in row_sources(self._results) if source is not node]
        self._height, *row = node.aval.shape
        self._parts = node.value._parts
        count = sum(part.ids.size for part in self._parts)
        chunk = max(_kernels.CHUNK_ELEMENTS // max(math.prod(row), 8), 1)
        is_large = min(count, self._height) >= 4 * chunk
        # Outside `jit` a loop would be compiled anew at each call.
        is_traced = isinstance(self._parts[0].rows, jax.core.Tracer)
        self._chunk = chunk if is_large and is_traced and not _kernels.is_widened(node.aval) else 0
        only_adds = len(self._added) == len(self._written) and not self._sources
        # For a few ids, merging would be most of the step, and a linear rule does not need it.
        self._skips_merge = count <= FEW_IDS and only_adds and _is_linear(self._results)

    @functools.cached_property
    def _merged(self) -> Merged:
        return merge(self._parts, self._height, self._chunk)

    @functools.cached_property
    def _entries(self) -> Merged:
        if self._skips_merge and not self._chunk:
            return Merged(all_ids(self._parts), all_rows(self._parts))
        return self._merged

    def statistic(self, node: Node) -> Array:
        """A reduction over all rows of a function of the gradient, which is zero on most."""
        assert node.eqn is not None and node.compute is not None
        ids, gradient = self._merged
        others = self._height - jnp.sum(ids < self._height, dtype=ids.dtype)
        # One more spare place stands for all the rows that are not touched.
        gradient = jnp.pad(gradient, [(0, 1)] + [(0, 0)] * (gradient.ndim - 1))
        (rows,) = self._rows(node.operands, gradient, {})
        is_real = expand(jnp.append(ids < self._height, False), rows.ndim)
        if node.eqn.primitive.name == "reduce_sum":
            rest = jnp.where(others > 0, node.compute([rows[-1:]]) * others.astype(float), 0)
            return node.compute([jnp.where(is_real, rows, 0)]) + rest.astype(node.aval.dtype)
        # A repeated row changes none of the other reductions.
        filler = rows[jnp.where(others > 0, len(ids), jnp.argmax(is_real))]
        return node.compute([jnp.where(is_real, rows, filler)])

    def prepare(self) -> Arrays:
        """New rows that are read from tables, to be fenced along with those of other tables."""
        return self._new_rows(self._tables(), self._entries) if self._is_prepared else []

    def finish(self, prepared: Arrays) -> dict[Node, Any]:
        """The new value of each input that is replaced, from what `prepare` gave."""
        entries = self._entries
        at_once = functools.partial(self._step, entries=entries)
        if self._is_prepared:
            new = self._write(self._tables(), entries.ids, prepared)
        elif self._chunk:
            new = lax.platform_dependent(self._tables(), cpu=self._step_in_chunks, default=at_once)
        else:
            new = at_once(self._tables())
        results = {old: old.value for old in self._outputs}
        results.update(zip(self._written, new, strict=False))
        if self._node in self._outputs:
            # The update keeps the gradient's dtype, or adding it would widen a 16-bit table.
            aval, parts = self._node.aval, [Contribution.of(entries.ids, new[-1])]
            distinct = not self._skips_merge
            results[self._node] = RowSparse._of(parts, aval.shape, aval.dtype, distinct)
        return results

    @property
    def _is_prepared(self) -> bool:
        return bool(self._sources) and not self._chunk

    def _tables(self) -> Arrays:
        # An update may widen its state, as a float32 gradient does to a bfloat16 moment.
        return [jnp.asarray(node.value, self._outputs[node].aval.dtype) for node in self._written]

    def _rows(self, results: Sequence[Node], gradient: Array, old: Mapping[Node, Array]) -> Arrays:
        """The rows of `results`, from those of the gradient and of the other sources."""
        rows = {**old, self._node: gradient.astype(self._node.aval.dtype)}
        for node in row_order(results):
            if node.on_rows:
                pairs = enumerate(node.operands)
                operands = [rows[x] if i in node.tall else self._whole[x] for i, x in pairs]
                rows[node] = node.on_rows(operands, len(gradient))
        return [rows[node] for node in results]

    def _new_rows(self, tables: Arrays, entries: Merged) -> Arrays:
        current = dict(zip(self._written, tables, strict=True))

        def read(node: Node) -> Array:
            table = jnp.asarray(current.get(node, node.value))
            return _kernels.read_rows_clipped(table, entries.ids).astype(node.aval.dtype)

        return self._rows(self._results, entries.rows, {node: read(node) for node in self._sources})

    def _write(self, tables: Arrays, ids: Array, new: Arrays) -> Arrays:
        written = [
            (_kernels.add_rows if node in self._added else _kernels.write_rows)(table, ids, rows)
            for node, table, rows in zip(self._written, tables, new, strict=False)
        ]
        return written + new[len(tables) :]

    def _step(self, tables: Arrays, entries: Merged) -> Arrays:
        new = self._new_rows(tables, entries)
        return self._write(tables, entries.ids, fence(new) if self._sources else new)

    def _step_in_chunks(self, tables: Arrays) -> Arrays:
        """Skip the spare places that merging leaves at the end, often more than half."""
        size, (ids, rows), count = self._chunk, self._merged, len(tables)

        def step_chunk(number: Array, state: tuple[Arrays, Array]) -> tuple[Arrays, Array]:
            (tables, rows), start = state, number * size
            chunk = Merged(*(lax.dynamic_slice_in_dim(x, start, size) for x in (ids, rows)))
            new = self._write(tables, chunk.ids, fence(self._new_rows(tables, chunk)))
            for update in new[count:]:  # It takes the gradient's place, which spares a buffer.
                rows = lax.dynamic_update_slice_in_dim(rows, update.astype(rows.dtype), start, 0)
            return new[:count], rows

        chunks = -(-jnp.sum(ids < self._height) // size)
        tables, rows = lax.fori_loop(0, chunks, step_chunk, (tables, vary_like(rows, tables)))
        update = self._outputs.get(self._node)
        return [*tables, rows.astype(update.aval.dtype)] if update else tables


def _name(node: Node) -> str:
    return node.eqn.primitive.name if node.eqn else ""


def _is_wide(node: Node) -> bool:
    return node.aval.dtype == wide_dtype(node.aval.dtype)


def _increments(outputs: Mapping[Node, Node], update: Node | None) -> dict[Node, Node]:
    """The inputs that are only added to, with what is added. A scatter-add spares their gather."""
    added = {}
    for old, new in outputs.items():
        if _name(new) == "add" and len(new.tall) == 2 and old in new.operands and _is_wide(old):
            other = new.operands[1 - list(new.operands).index(old)]
            if other.aval.shape == old.aval.shape:
                added[old] = other
    results = [added.get(old, new) for old, new in outputs.items()] + ([update] if update else [])
    read = row_sources(results)
    return {old: other for old, other in added.items() if old not in read}


def _is_linear(results: Sequence[Node]) -> bool:
    """Whether `results` are the gradient times factors that are the same for all rows."""
    order = row_order(results)
    scales = (len(n.tall) == 1 and _name(n) in ("mul", "neg") for n in order if n.on_rows)
    return all(scales) and all(map(_is_wide, order))
