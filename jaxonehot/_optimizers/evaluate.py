"""Running an update's graph, with each table's values cut down to its touched rows."""

from collections.abc import Collection, Sequence
from typing import Any

from jaxonehot._kernels import fence
from jaxonehot._optimizers.graph import Graph, Node
from jaxonehot._optimizers.ownership import Ownership, row_order
from jaxonehot._optimizers.table import Table


def evaluate(
    graph: Graph, owners: Ownership, gradients: Collection[Node], targets: Sequence[Node | None]
) -> list[Any]:
    """The outputs of `graph`.

    Args:
        graph: The update.
        owners: Which nodes belong to which table.
        gradients: The sparse inputs.
        targets: For each output, the input that it replaces, if any. The touched rows of a table
            are written into that input; an output that replaces a gradient becomes a `RowSparse`.
    """
    replaced: dict[Node, dict[Node, Node]] = {gradient: {} for gradient in gradients}
    roots = []
    for output, target in zip(graph.outputs, targets, strict=True):
        owner = owners.table(output) or owners.table(target or output)
        if owner is None:
            roots.append(output)
        elif target is None or target.aval.shape != output.aval.shape:
            owners.refuse(owner, output, "returns rows that replace none of its inputs")
        else:
            replaced[owner][target] = output
            roots += _whole_operands([output])
    whole: dict[Node, Any] = {}
    tables = {owner: Table(owner, outputs, whole) for owner, outputs in replaced.items()}
    for node in _needed(graph, owners, roots):
        if owner := owners.statistic_of(node):
            whole[node] = tables[owner].statistic(node)
        elif node.compute:
            whole[node] = node.compute([whole[operand] for operand in node.operands])
        else:
            whole[node] = node.value
    stepped: dict[Any, Any] = {}
    prepared = fence([table.prepare() for table in tables.values()])
    for table, rows in zip(tables.values(), prepared, strict=True):
        stepped.update(table.finish(rows))
    pairs = zip(graph.outputs, targets, strict=True)
    return [stepped[target] if target in stepped else whole[output] for output, target in pairs]


def _whole_operands(results: Sequence[Node]) -> list[Node]:
    """What the rows of `results` depend on that has no row axis: rates, counts, norms."""
    order = row_order(results)
    return [x for node in order for i, x in enumerate(node.operands) if i not in node.tall]


def _needed(graph: Graph, owners: Ownership, roots: list[Node]) -> list[Node]:
    needed = {*roots, *graph.effects}
    for node in reversed(graph.nodes):
        if node in needed:
            is_statistic = owners.statistic_of(node)
            needed.update(_whole_operands(node.operands) if is_statistic else node.operands)
    return [node for node in graph.nodes if node in needed]
