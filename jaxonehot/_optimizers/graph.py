"""An optimizer's dense update as a flat graph, with each step's relation to the row axis."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import interpret

Apply = Callable[[list[Any], int], Any]
"""Computes a step on some of the rows: from its operands, and the number of rows."""


@dataclasses.dataclass(eq=False)
class Node:
    """One value. An input or a constant has a `value`, and all others have `compute`."""

    aval: Any
    operands: Sequence["Node"] = ()
    compute: Callable[[list[Any]], Any] | None = None
    value: Any = None
    eqn: Eqn | None = None
    origin: Eqn | None = None
    """The equation in the optimizer's own code, of which `eqn` may be a part."""
    on_rows: Apply | None = None
    """Set if each row of the result depends only on the same row of the operands in `tall`."""
    tall: Collection[int] = ()


class Graph:
    """The `nodes` of a program in order, with calls on tables of the given heights spelled out."""

    def __init__(self, program: Program, values: Sequence[Any], heights: Collection[int]) -> None:
        self.nodes: list[Node] = []
        self.effects: list[Node] = []
        self._heights = {(height,) for height in heights}
        pairs = zip(program.invars, values, strict=True)
        self.inputs = [self._add(Node(var.aval, value=value)) for var, value in pairs]
        self.outputs = self._enter(program, self.inputs, None)

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _node(self, value: Any) -> Node:
        return value if isinstance(value, Node) else self._add(Node(jax.typeof(value), value=value))

    def _enter(self, program: Program, args: Sequence[Node], origin: Eqn | None) -> list[Node]:
        step = lambda eqn, args: self._step(eqn, list(map(self._node, args)), origin)
        return list(map(self._node, interpret(program, args, step)))

    def _step(self, eqn: Eqn, args: list[Node], origin: Eqn | None) -> list[Node]:
        name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
        is_tall = any(getattr(atom.aval, "shape", ())[:1] in self._heights for atom in atoms)
        if is_tall and name in (*compat.CALLS, *compat.CUSTOM_CALLS):
            return self._enter(compat.bodies(eqn)[0], args, origin or eqn)
        if is_tall and name == "cond" and not eqn.effects:
            return self._select(eqn, args, origin)
        node = self._add(Node(None, args, lambda xs: _bind(eqn, xs), eqn=eqn, origin=origin or eqn))
        if eqn.effects:
            self.effects.append(node)
        if eqn.primitive.multiple_results:
            return [
                self._add(
                    dataclasses.replace(
                        node, aval=v.aval, operands=[node], compute=partial(_result, i)
                    )
                )
                for i, v in enumerate(eqn.outvars)
            ]
        node.aval = eqn.outvars[0].aval
        if is_tall and node.aval.ndim and name in _ROW_WISE:
            node.tall, node.on_rows = _ROW_WISE[name](eqn) or ((), None)
        return [node]

    def _select(self, eqn: Eqn, args: list[Node], origin: Eqn | None) -> list[Node]:
        """A `cond` as a choice between the results of all its branches, which is elementwise."""
        branches = [self._enter(body, args[1:], origin) for body in compat.bodies(eqn)]
        choose = lambda xs, *_: lax.select_n(*vary_like(xs, xs))
        results = []
        for var, cases in zip(eqn.outvars, zip(*branches, strict=True), strict=True):
            node = self._add(Node(var.aval, [args[0], *cases], choose, None, eqn, origin or eqn))
            if var.aval.ndim:
                node.tall, node.on_rows = range(1, len(cases) + 1), choose
            results.append(node)
        return results


def _result(position: int, operands: list[Any]) -> Any:
    return operands[0][position]


def _bind(eqn: Eqn, operands: list[Any], **changed: Any) -> Any:
    with eqn.ctx.manager:
        results = compat.bind(eqn, operands, **changed)
    return results if eqn.primitive.multiple_results else results[0]


RowWise = tuple[Collection[int], Apply] | None


def _as_it_is(eqn: Eqn, holds: bool = True) -> RowWise:
    height = eqn.outvars[0].aval.shape[:1]
    tall = [i for i, var in enumerate(eqn.invars) if var.aval.shape[:1] == height]
    return (tall, lambda xs, _: _bind(eqn, xs)) if holds else None


def _resized(eqn: Eqn, key: str, tall: Collection[int], holds: bool = True) -> RowWise:
    """For a primitive whose parameter `key` starts with the number of rows."""
    resized = lambda xs, count: _bind(eqn, xs, **{key: (count, *eqn.params[key][1:])})
    return (tall, resized) if holds else None


def _keeps_height(eqn: Eqn) -> bool:
    return eqn.invars[0].aval.shape[:1] == eqn.outvars[0].aval.shape[:1]


def _broadcast(eqn: Eqn) -> RowWise:
    keeps_rows = tuple(eqn.params["broadcast_dimensions"])[:1] == (0,) and _keeps_height(eqn)
    return _resized(eqn, "shape", [0] if keeps_rows else [])


def _dot(eqn: Eqn) -> RowWise:
    (left, _), batched = eqn.params["dimension_numbers"]
    if not batched[0]:
        return ([0], lambda xs, _: _bind(eqn, xs)) if 0 not in left else None
    return _as_it_is(eqn, batched[0][0] == batched[1][0] == 0)


def _off_rows(key: str) -> Callable[[Eqn], RowWise]:
    return lambda eqn: _as_it_is(eqn, 0 not in jax.tree.leaves([eqn.params[key]]))


REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")

_ROW_WISE: dict[str, Callable[[Eqn], RowWise]] = {
    **dict.fromkeys([*compat.ELEMENTWISE, "pvary"], _as_it_is),
    **dict.fromkeys([*REDUCTIONS, "reduce_prod", "argmax", "argmin"], _off_rows("axes")),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin"], _off_rows("axis")),
    **dict.fromkeys(["squeeze", "rev"], _off_rows("dimensions")),
    "concatenate": _off_rows("dimension"),
    "transpose": lambda eqn: _as_it_is(eqn, eqn.params["permutation"][0] == 0),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "slice": lambda eqn: _resized(eqn, "limit_indices", [0], _keeps_height(eqn)),
    "reshape": lambda eqn: _resized(
        eqn, "new_sizes", [0], _keeps_height(eqn) and eqn.params["dimensions"] is None
    ),
}
