"""Flax NNX objects as arguments: they share variables, and change as they run."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxonehot._core.frameworks import instance_test
from jaxonehot._core.trees import Combine, partition


def _select(tree: Any, class_name: str) -> tuple[list[Any], Combine]:
    matches = instance_test("flax.nnx", class_name)
    return partition(tree, matches, matches)


def sharing_of(tree: Any) -> Callable[[Any], Any]:
    """A function that gives a copy of `tree` back the shared variables that flattening loses."""
    variables, _ = _select(tree, "Variable")
    first_places: dict[int, int] = {}
    firsts = [first_places.setdefault(id(x), place) for place, x in enumerate(variables)]
    if len(first_places) == len(firsts):
        return lambda copy: copy

    def share(copy: Any) -> Any:
        variables, combine = _select(copy, "Variable")
        return combine([variables[first] for first in firsts])

    return share


def run_on_copy(fun: Callable[[Any], Any], tree: Any) -> tuple[Any, Any]:
    """`fun(tree)` on copies of its NNX objects, and what it changed in them, for `write_back`."""
    nodes, combine = _select(tree, "Pytree")
    if not nodes:
        return fun(tree), None
    nnx = sys.modules["flax.nnx"]
    nodes = nnx.clone(nodes)
    before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(nodes))}
    result = fun(combine(nodes))

    def changed(path: Any, value: Any) -> bool:
        if path not in before:
            return True
        return [id(leaf) for leaf in jax.tree.leaves(value)] != [id(leaf) for leaf in before[path]]

    after = nnx.to_flat_state(nnx.state(nodes))
    return result, nnx.from_flat_state([(path, x) for path, x in after if changed(path, x)])


def write_back(tree: Any, changes: Any) -> None:
    """Bring random streams, batch statistics and the like up to date, as `nnx.grad` does."""
    if changes:
        nodes, _ = _select(tree, "Pytree")
        for number, state in changes.items():
            sys.modules["flax.nnx"].update(nodes[number], state)
