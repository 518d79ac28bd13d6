"""One table's part of an update: its statistics, and the step on its touched rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot import _rows
from jaxonehot._fence import fence
from jaxonehot._optimizers.graph import Node
from jaxonehot._optimizers.ownership import row_order, row_sources
from jaxonehot._rowsparse import Bags, Merged, RowSparse, merge
from jaxonehot._sharding import vary_like

_CHUNK_ELEMENTS = 2**15
"""How much of a table a CPU steps at a time, so that the temporaries stay in its cache."""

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
        self._height, *row = node.aval.shape
        parts = node.value._parts
        count = min(sum(part.ids.size for part in parts), self._height)
        chunk = max(_CHUNK_ELEMENTS // max(math.prod(row), 8), 1)
        self._chunk = chunk if count >= 4 * chunk else 0
        self._merged = merge(parts, self._height, self._chunk)

    def statistic(self, node: Node) -> Array:
        """A reduction over all rows of a function of the gradient, which is zero on most."""
        assert node.eqn is not None and node.compute is not None
        ids, gradient = self._merged
        others = self._height - jnp.sum(ids < self._height, dtype=ids.dtype)
        # One more spare place stands for all the rows that are not touched.
        gradient = jnp.pad(gradient, [(0, 1)] + [(0, 0)] * (gradient.ndim - 1))
        (rows,) = self._rows(node.operands, gradient, {})
        is_real = _rows.expand(jnp.append(ids < self._height, False), rows.ndim)
        if node.eqn.primitive.name == "reduce_sum":
            rest = jnp.where(others > 0, node.compute([rows[-1:]]) * others.astype(float), 0)
            return node.compute([jnp.where(is_real, rows, 0)]) + rest.astype(node.aval.dtype)
        # A repeated row changes none of the other reductions.
        filler = rows[jnp.where(others > 0, len(ids), jnp.argmax(is_real))]
        return node.compute([jnp.where(is_real, rows, filler)])

    def prepare(self) -> Arrays:
        """The new rows, unless they are computed chunk by chunk. `finish` takes them, fenced."""
        return [] if self._chunk else self._new_rows(self._tables(), self._merged)

    def finish(self, prepared: Arrays) -> dict[Node, Any]:
        """The new value of each input that is replaced."""
        if self._chunk:
            at_once = lambda tables: self._step(tables, self._merged)
            new = lax.platform_dependent(self._tables(), cpu=self._step_in_chunks, default=at_once)
        else:
            new = self._write(self._tables(), self._merged.ids, prepared)
        results = {old: old.value for old in self._outputs}
        results.update(zip(self._written, new, strict=False))
        if self._node in self._outputs:
            aval, parts = self._outputs[self._node].aval, [Bags.of(self._merged.ids, new[-1])]
            results[self._node] = RowSparse._of(parts, aval.shape, aval.dtype, distinct=True)
        return results

    def _tables(self) -> Arrays:
        # An update may widen its state, as a float32 gradient does to a bfloat16 moment.
        return [jnp.asarray(n.value, self._outputs[n].aval.dtype) for n in self._written]

    def _rows(self, results: Sequence[Node], gradient: Array, old: Mapping[Node, Array]) -> Arrays:
        """The rows of `results`, from those of the gradient and of the other sources."""
        rows = {**old, self._node: gradient.astype(self._node.aval.dtype)}
        for node in row_order(results):
            if node.on_rows:
                pairs = enumerate(node.operands)
                operands = [rows[x] if i in node.tall else self._whole[x] for i, x in pairs]
                rows[node] = node.on_rows(operands, len(gradient))
        return [rows[node] for node in results]

    def _new_rows(self, tables: Arrays, merged: Merged) -> Arrays:
        """The rows for each of `tables`, and then those of the update if there is one."""
        results = [self._outputs[n] for n in (*self._written, self._node) if n in self._outputs]
        sources = {node: node.value for node in row_sources(results) if node is not self._node}
        sources.update(zip(self._written, tables, strict=True))
        read = lambda node, x: _rows.read_clipped(jnp.asarray(x), merged.ids).astype(
            node.aval.dtype
        )
        old = {node: read(node, x) for node, x in sources.items()}
        return self._rows(results, merged.rows, old)

    @staticmethod
    def _write(tables: Arrays, ids: Array, new: Arrays) -> Arrays:
        written = [_rows.write(table, ids, rows) for table, rows in zip(tables, new, strict=False)]
        return written + new[len(tables) :]

    def _step(self, tables: Arrays, merged: Merged) -> Arrays:
        return self._write(tables, merged.ids, fence(self._new_rows(tables, merged)))

    def _step_in_chunks(self, tables: Arrays) -> Arrays:
        """Skip the spare places that merging leaves at the end, often more than half."""
        size, merged, count = self._chunk, self._merged, len(tables)
        if self._node in self._outputs:
            updates = jnp.zeros(merged.rows.shape, self._outputs[self._node].aval.dtype)
            tables = [*tables, vary_like(updates, (merged, tables))]

        def step_chunk(number: Array, arrays: Arrays) -> Arrays:
            chunk = Merged(*(lax.dynamic_slice_in_dim(x, number * size, size) for x in merged))
            new = self._step(arrays[:count], chunk)
            pairs = zip(arrays[count:], new[count:], strict=True)
            return new[:count] + [
                lax.dynamic_update_slice_in_dim(*p, number * size, 0) for p in pairs
            ]

        return lax.fori_loop(0, -(-jnp.sum(merged.ids < self._height) // size), step_chunk, tables)
