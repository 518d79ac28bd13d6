"""Which values of an update are rows of which table, and whether it can be done on some rows alone.

The guarantee is that a touched row gets exactly its dense step. So each step on a table's values
must treat every row alone, or be a statistic of the gradient, whose other rows are known: zero.
"""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from jaxonehot._jaxpr import compat
from jaxonehot._optimizers.graph import REDUCTIONS, Graph, Node

_USED_BY = {
    "add_noise": "noisy_sgd",
    "clip_by_block_rms": "adafactor",
    "scale_by_factored_rms": "adafactor",
    "scale_by_param_block_rms": "adafactor",
    "scale_by_lbfgs": "lbfgs",
    "scale_by_zoom_linesearch": "lbfgs",
    "scale_by_sm3": "sm3",
    "scale_by_trust_ratio": "lamb, lars and fromage",
}
"""A chain does not record its name, so these say which optimizers hold each of Optax's parts."""


class Ownership:
    """Groups the nodes of `graph` that share a row axis with a sparse gradient.

    Args:
        graph: The update.
        names: Each sparse gradient's input, and what to call it in an error.
        links: Pairs of nodes that share a row axis if their heights agree, such as a piece of
            state before and after.
    """

    def __init__(
        self, graph: Graph, names: Mapping[Node, str], links: Sequence[tuple[Node, Node]]
    ) -> None:
        self._names, self._parent = names, {node: node for node in graph.nodes}
        self._free: set[Node] = set()
        """Constants, broadcasts and inputs that are only read: any table may take rows of them."""
        linked = {*names, *(node for link in links if link[0] is not link[1] for node in link)}
        changing = linked.intersection(graph.inputs)
        for node in graph.nodes:
            bound = [node.operands[i] for i in node.tall if node.operands[i] not in self._free]
            if (node.on_rows and not bound) or not (node.compute or node in changing):
                self._free.add(node)
            for operand in bound:
                self._join(node, operand)
        for first, second in links:
            if second not in self._free and first.aval.shape[:1] == second.aval.shape[:1]:
                self._join(first, second)
        self._tables: dict[Node, Node] = {}
        for gradient in names:
            if self._tables.setdefault(self._root(gradient), gradient) is not gradient:
                self.refuse(gradient, None, "combines its rows with those of another table")
        for node in graph.nodes:
            self._check(node)

    def _root(self, node: Node) -> Node:
        while self._parent[node] is not node:
            self._parent[node] = self._parent[self._parent[node]]
            node = self._parent[node]
        return node

    def _join(self, first: Node, second: Node) -> None:
        self._parent[self._root(first)] = self._root(second)

    def table(self, node: Node) -> Node | None:
        """The sparse gradient that `node` shares its rows with, if any."""
        return self._tables.get(self._root(node))

    def statistic_of(self, node: Node) -> Node | None:
        """The table over whose rows `node` is a reduction, if any."""
        reduces = node.eqn is not None and node.eqn.primitive.name in REDUCTIONS
        return self.table(node.operands[0]) if reduces and not node.on_rows else None

    def _check(self, node: Node) -> None:
        if table := self.statistic_of(node):
            if row_sources([node.operands[0]]) != [table]:
                self.refuse(
                    table, node, "takes a statistic of the whole table, its state or its update"
                )
            return
        for position, operand in enumerate(node.operands):
            if (table := self.table(operand)) and position not in node.tall:
                self.refuse(table, node, "mixes different rows")
        if (table := self.table(node)) and node.compute and not node.on_rows:
            self.refuse(table, node, "computes something the size of the whole table")

    def refuse(self, table: Node, node: Node | None, reason: str) -> NoReturn:
        operation = f" (`{node.eqn.primitive.name}`)" if node and node.eqn else ""
        raise ValueError(
            f"lazy cannot run {_culprit(node)} on the touched rows of {self._names[table]} alone: "
            f"it {reason}{operation}. Give the table a rule that treats each row alone, with "
            "optax.partition, and put any clipping by norm first in the chain. Or ask grad for a "
            "dense gradient, with sparse=False."
        )


def row_order(results: Sequence[Node]) -> list[Node]:
    """The nodes whose rows those of `results` are computed from, each after its operands."""
    order: dict[Node, None] = {}
    stack = list(results)
    while stack:
        node = stack[-1]
        waiting = [node.operands[i] for i in node.tall if node.operands[i] not in order]
        if waiting:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)


def row_sources(results: Sequence[Node]) -> list[Node]:
    """The inputs and constants that the rows of `results` are computed from."""
    return [node for node in row_order(results) if not node.on_rows]


def _culprit(node: Node | None) -> str:
    frames = compat.callers(node.origin) if node and node.origin else []
    names = [frame.function_name for frame in frames]
    updates = [name for name in names if "<locals>" in name and "update" in name]
    name = next(iter(updates or names), "this optimizer")
    name = name.split(".<locals>")[0]
    return f"{name} (a part of {_USED_BY[name]})" if name in _USED_BY else name
