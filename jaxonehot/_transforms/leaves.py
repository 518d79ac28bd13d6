"""Which leaves of the arguments are differentiated, and which of those get a sparse gradient."""

import inspect
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import ComponentArray
from jaxonehot._core.frameworks import holds_equinox_module
from jaxonehot._core.trees import is_array
from jaxonehot._jaxpr import compat
from jaxonehot._transforms.facts import Fact
from jaxonehot._transforms.uses import Use


class Leaves:
    """The leaves of the arguments at `argnums`."""

    def __init__(
        self, fun: Callable[..., Any], args: Sequence[Any], argnums: int | Sequence[int]
    ) -> None:
        self._fun, self._single = fun, not isinstance(argnums, Sequence)
        self.positions = _positions(
            argnums if isinstance(argnums, Sequence) else [argnums], len(args)
        )
        self.trees = tuple(args[position] for position in self.positions)
        self._all = jax.tree.leaves(self.trees)
        self._treedef: Any = jax.tree.structure(self.trees)
        self._moves = [moves for tree in self.trees for moves in _differentiable(tree)]
        self.values = self._moving(self._all)

    def _moving(self, items: Sequence[Any]) -> list[Any]:
        return [item for item, moves in zip(items, self._moves, strict=True) if moves]

    def with_values(self, values: Sequence[Any], keep_others: bool) -> tuple[Any, ...]:
        """The arguments with `values` for the differentiated leaves; others stay, or are None."""
        given, pairs = iter(values), zip(self._all, self._moves, strict=True)
        return self._treedef.unflatten(
            next(given) if moves else leaf if keep_others else None for leaf, moves in pairs
        )

    def as_result(self, trees: tuple[Any, ...]) -> Any:
        return trees[0] if self._single else trees

    def choose(self, sparse: Any, facts: Sequence[Fact], uses: Sequence[Use]) -> list[bool]:
        """For each differentiated leaf, whether its gradient is to be a `RowSparse`."""
        chosen = []
        columns = self._requests(sparse), self._named_vectors(), self.values, facts, uses
        for number, (request, named, value, fact, use) in enumerate(zip(*columns, strict=True)):
            possible = fact.sparse and np.ndim(value) > 0 and not named
            looked_up = fact.looked_up or use.only_looked_up
            insists = request is True and (sparse is not True or (looked_up and not named))
            if insists and not possible:
                raise ValueError(self._why_dense(number, fact, use))
            chosen.append(possible and request is not False and (looked_up or insists))
        return chosen

    def _requests(self, sparse: Any) -> list[bool | None]:
        def spread(choice: Any, subtree: Any) -> list[bool | None]:
            if choice is not None and not isinstance(choice, bool | np.bool_):
                raise TypeError(
                    f"sparse takes None, True, False or a pytree of them, got {choice!r}."
                )
            return [None if choice is None else bool(choice)] * len(jax.tree.leaves(subtree))

        treedef: Any
        choices, treedef = jax.tree.flatten(sparse, is_leaf=lambda x: x is None)
        try:
            subtrees = treedef.flatten_up_to(self.as_result(self.trees))
        except ValueError as error:
            raise ValueError(
                f"sparse must have the structure of the gradient, or be a prefix of it. {error}"
            ) from None
        return self._moving([x for requests in map(spread, choices, subtrees) for x in requests])

    def _named_vectors(self) -> list[bool]:
        """A `ComponentArray` holds one array, which cannot be anything else."""
        is_named = lambda x: isinstance(x, ComponentArray)
        return self._moving([is_named(x) for x in jax.tree.leaves(self.trees, is_leaf=is_named)])

    def _why_dense(self, number: int, fact: Fact, use: Use) -> str:
        path = self._moving([path for path, _ in jax.tree.leaves_with_path(self.trees)])[number]
        name = _argument_name(self._fun, self.positions[path[0].idx]) + jax.tree_util.keystr(
            path[1:]
        )
        eqn = next(iter(use.whole), None)
        if eqn is None or (eqn.primitive.name in compat.CUSTOM_CALLS and fact.culprit):
            eqn = fact.culprit
        cause = "is not a table that is looked up by rows"
        if eqn is not None:
            cause = f"is made dense by `{eqn.primitive.name}`"
            for frame in compat.callers(eqn)[:1]:
                line = linecache.getline(frame.file_name, frame.line_num).strip()
                cause += f" at {frame.file_name}:{frame.line_num}" + (line and f" (`{line}`)")
        return (
            f"A sparse gradient was asked for, but that of {name} {cause}. Use only rows that you "
            "look up on axis 0 (for an L2 term, use the optimizer's weight decay; for stacked "
            "tables, one table with offset ids). Or accept a dense gradient, with sparse=None or "
            "with False for this leaf."
        )


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    if not all(isinstance(number, int | np.integer) for number in argnums):
        raise TypeError(
            f"argnums takes integers, got {argnums!r}. To train part of an NNX model, "
            "give nnx.Optimizer that filter as wrt=."
        )
    if not all(-count <= number < count for number in argnums):
        raise TypeError(
            f"argnums={argnums} needs more than the {count} positional arguments that were given. "
            "Pass what is differentiated by position."
        )
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice. List each once.")
    return positions


def _differentiable(tree: Any) -> list[bool]:
    """All leaves if `jax.grad` would take the tree, else its float arrays.

    In an Equinox module a Python float is a setting and not a parameter.
    """
    leaves = jax.tree.leaves(tree)
    flags = [is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves]
    numbers = all(
        flag or isinstance(x, float | complex) for x, flag in zip(leaves, flags, strict=True)
    )
    if numbers and not holds_equinox_module(tree):
        return [True] * len(leaves)
    if not any(flags):
        kinds = sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in leaves})
        raise TypeError(
            f"grad needs float or complex arrays to differentiate, got only {', '.join(kinds)}. "
            "Put the parameters first, or name their position with argnums."
        )
    return flags


def _argument_name(fun: Callable[..., Any], position: int) -> str:
    try:
        parameter = list(inspect.signature(fun).parameters.values())[position]
    except (IndexError, TypeError, ValueError):
        return f"args[{position}]"
    return parameter.name if parameter.kind < parameter.VAR_POSITIONAL else f"args[{position}]"
