"""Running an update's graph, with each table's values cut down to its touched rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot import _rows
from jaxonehot._optimizers.graph import Graph, Node
from jaxonehot._optimizers.ownership import Ownership, row_order, row_sources
from jaxonehot._rowsparse import Bags, Merged, RowSparse, merge
from jaxonehot._sharding import vary_like

_CHUNK_ELEMENTS = 2**15
"""How much of a table a CPU steps at a time, so that the temporaries stay in its cache."""


def evaluate(
    graph: Graph,
    owners: Ownership,
    gradients: Mapping[Node, RowSparse],
    targets: Sequence[Node | None],
) -> list[Any]:
    """The outputs of `graph`.

    Args:
        graph: The update.
        owners: Which nodes belong to which table.
        gradients: The value of each sparse input.
        targets: For each output, the input that it replaces, if any. The touched rows of a table
            are written into that input; an output that replaces a gradient becomes a `RowSparse`.
    """
    whole: dict[Node, Any] = {}
    tables = {node: _Table(node, gradient, whole) for node, gradient in gradients.items()}
    whole_outputs = []
    for output, target in zip(graph.outputs, targets, strict=True):
        table = owners.table(target or output)
        if table is None:
            whole_outputs.append(output)
        elif target is None or target.aval.shape != output.aval.shape:
            owners.refuse(table, output, "returns rows that replace none of its inputs")
        else:
            tables[table].outputs[target] = output
    operands = [
        node for table in tables.values() for node in _whole_operands(table.outputs.values())
    ]
    for node in _needed(graph, owners, whole_outputs + operands):
        if owners.is_statistic(node):
            whole[node] = tables[owners.table(node.operands[0])].statistic(node)
        else:
            whole[node] = (
                node.compute([whole[x] for x in node.operands]) if node.compute else node.value
            )
    stepped = {target: x for table in tables.values() for target, x in table.step().items()}
    pairs = zip(graph.outputs, targets, strict=True)
    return [stepped[target] if target in stepped else whole[output] for output, target in pairs]


def _whole_operands(results: Any) -> list[Node]:
    """What the rows of `results` depend on that has no row axis: rates, counts, norms."""
    order = row_order(list(results))
    return [x for node in order for i, x in enumerate(node.operands) if i not in node.tall]


def _needed(graph: Graph, owners: Ownership, roots: list[Node]) -> list[Node]:
    needed = {*roots, *graph.effects}
    for node in reversed(graph.nodes):
        if node in needed:
            is_statistic = owners.is_statistic(node)
            needed.update(_whole_operands(node.operands) if is_statistic else node.operands)
    return [node for node in graph.nodes if node in needed]


class _Table:
    """One table's part of the update."""

    def __init__(self, node: Node, gradient: RowSparse, whole: Mapping[Node, Any]) -> None:
        self.outputs: dict[Node, Node] = {}
        """For each input that is replaced, the output that replaces it."""
        self._node, self._whole, self._height = node, whole, gradient.shape[0]
        parts = gradient._parts
        count = min(sum(part.ids.size for part in parts), self._height)
        chunk = max(_CHUNK_ELEMENTS // max(math.prod(gradient.shape[1:]), 8), 1)
        self._chunk = chunk if count >= 4 * chunk else None
        self._merged = merge(parts, self._height, self._chunk)

    def _rows(
        self, results: Sequence[Node], gradient: Array, old: Mapping[Node, Array]
    ) -> list[Array]:
        """The rows of `results`, from those of the gradient and of the other sources."""
        rows = {**old, self._node: gradient.astype(self._node.aval.dtype)}
        for node in row_order(results):
            if node.on_rows:
                pairs = enumerate(node.operands)
                operands = [rows[x] if i in node.tall else self._whole[x] for i, x in pairs]
                rows[node] = node.on_rows(operands, len(gradient))
        return [rows[node] for node in results]

    def statistic(self, node: Node) -> Array:
        """A reduction over all rows of a function of the gradient, which is zero on most."""
        assert node.eqn is not None and node.compute is not None
        ids, gradient = self._merged
        is_real = ids < self._height
        others = self._height - is_real.sum(dtype=ids.dtype)
        zero_row = vary_like(jnp.zeros((1, *gradient.shape[1:])), gradient)
        (at_zero,) = self._rows(node.operands, zero_row, {})
        (rows,) = self._rows(node.operands, gradient, {}) if len(ids) else (at_zero[:0],)
        is_real = _rows.expand(is_real, rows.ndim)
        if node.eqn.primitive.name == "reduce_sum":
            rest = jnp.where(others > 0, node.compute([at_zero]) * others.astype(float), 0)
            return node.compute([jnp.where(is_real, rows, 0)]) + rest.astype(node.aval.dtype)
        # A repeated row changes none of the other reductions.
        filler = jnp.where(others > 0, at_zero, rows[jnp.argmax(is_real)] if len(ids) else at_zero)
        return node.compute([jnp.concatenate([jnp.where(is_real, rows, filler), filler])])

    def step(self) -> dict[Node, Any]:
        """The new value of each input in `outputs`."""
        written = [
            old for old, new in self.outputs.items() if old is not self._node and old is not new
        ]
        tables = [jnp.asarray(node.value) for node in written]
        step = lambda tables: self._step_rows(written, tables, self._merged)
        if not len(self._merged.ids):
            update = self._merged.rows
        elif self._chunk:
            in_chunks = lambda tables: self._step_in_chunks(written, tables)
            tables, update = lax.platform_dependent(tables, cpu=in_chunks, default=step)
        else:
            tables, update = step(tables)
        results = {old: old.value for old in self.outputs} | dict(zip(written, tables, strict=True))
        if self._node in self.outputs:
            aval, parts = self.outputs[self._node].aval, [Bags.of(self._merged.ids, update)]
            results[self._node] = RowSparse._of(parts, aval.shape, aval.dtype, distinct=True)
        return results

    def _step_rows(
        self, written: list[Node], tables: list[Array], merged: Merged
    ) -> tuple[list[Array], Array | None]:
        current = dict(zip(written, tables, strict=True))
        results = [self.outputs[node] for node in (*written, self._node) if node in self.outputs]
        old = {
            node: _rows.read_clipped(
                current[node] if node in current else jnp.asarray(node.value), merged.ids
            )
            for node in row_sources(results)
            if node is not self._node
        }
        # Without the barrier XLA reads old rows after a scatter, and copies the table to do so.
        new = lax.optimization_barrier(self._rows(results, merged.rows, old))
        tables = [
            _rows.write(table, merged.ids, rows) for table, rows in zip(tables, new, strict=False)
        ]
        return tables, new[-1] if self._node in self.outputs else None

    def _step_in_chunks(
        self, written: list[Node], tables: list[Array]
    ) -> tuple[list[Array], Array | None]:
        """Skip the spare places that merging leaves at the end, often more than half."""
        assert self._chunk is not None
        size, merged, updates = self._chunk, self._merged, None
        if self._node in self.outputs:
            dtype = self.outputs[self._node].aval.dtype
            updates = vary_like(jnp.zeros(merged.rows.shape, dtype), (merged, tables))

        def step_chunk(number: Array, state: Any) -> Any:
            tables, updates = state
            chunk = Merged(*(lax.dynamic_slice_in_dim(x, number * size, size) for x in merged))
            tables, update = self._step_rows(written, tables, chunk)
            if update is not None:
                updates = lax.dynamic_update_slice_in_dim(updates, update, number * size, 0)
            return tables, updates

        chunks = -(-jnp.sum(merged.ids < self._height) // size)
        return lax.fori_loop(0, chunks, step_chunk, (tables, updates))
