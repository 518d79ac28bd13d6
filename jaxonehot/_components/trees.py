"""Taking a pytree apart into a layout and its arrays, and putting it back together."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonehot._components.base import NamedVector
from jaxonehot._components.layout import Layout, Name, join
from jaxonehot._components.packing import Labelled, as_numbers, is_array_like, is_numeric


class Container(NamedTuple):
    """One level of a pytree. With `cls`, the level is an `OrderedDict` of that class's items."""

    treedef: Any
    cls: type | None = None

    def fill(self, children: Sequence[Any]) -> Any:
        node = self.treedef.unflatten(children)
        if self.cls is None:
            return node
        if self.cls is dict:
            return dict(node)
        instance: Any = object.__new__(self.cls)
        for name, value in node.items():
            object.__setattr__(instance, name, value)
        return instance


def take_apart(
    tree: Any,
    may_be_array: Callable[[str], bool],
    prepare: Callable[[Any, str], Any] = lambda node, path: node,
) -> tuple[Layout, list[Labelled]]:
    """The layout of `tree`, and its arrays in flat order, each with its path.

    A list of scalars is one array at the paths that `may_be_array` accepts, and elsewhere a group.
    Each node is first replaced by what `prepare` makes of it and its path.
    """
    arrays: list[Labelled] = []
    leaf = functools.cache(Layout)

    def visit(node: Any, path: str) -> Layout:
        node = prepare(node, path)
        if isinstance(node, NamedVector):
            arrays.append((path, node._unbatched(f"Component {path!r}" if path else "The tree")))
            return node._layout
        if is_array_like(node) or (_is_list_of_scalars(node) and may_be_array(path)):
            value = as_numbers(node, path)
            arrays.append((path, value))
            return leaf(np.shape(value))
        members, container = one_level(node, path)
        if _is_flax_box(node, members):
            return Layout(visit(members[0][1], path).shape, container=container)
        children = [(name, visit(child, join(path, name))) for name, child in members]
        return Layout(members=children, container=container)

    return visit(tree, ""), arrays


def put_together(layout: Layout, arrays: Iterator[Any]) -> Any:
    """The tree that `layout` came from, around new arrays."""
    if not layout.is_group:
        return layout.container.fill([next(arrays)]) if layout.container else next(arrays)
    children = [put_together(child, arrays) for child in layout.children]
    if layout.container:
        return layout.container.fill(children)
    return dict(zip(layout.names, children, strict=True))


def one_level(node: Any, path: str = "") -> tuple[list[tuple[Name, Any]], Container | None]:
    """The named children of a node, in the order given, leaving out those that are None."""
    if type(node) is dict and all(type(k) in (str, int) and v is not None for k, v in node.items()):
        return list(node.items()), None
    cls: type | None = None
    is_registered = jax.tree_util.is_tree_node(type(node))
    # JAX would sort the keys of a dict, and does not open the other two.
    if type(node) is dict or (isinstance(node, Mapping) and not is_registered):
        node, cls = OrderedDict(node), dict
    elif dataclasses.is_dataclass(node) and not isinstance(node, type) and not is_registered:
        fields = dataclasses.fields(node)
        node, cls = OrderedDict((f.name, getattr(node, f.name)) for f in fields), type(node)
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=_below(node))
    if children and not children[0][0]:
        raise TypeError(
            f"Component {path!r} is a {type(node).__name__}, not numbers. Leave it out, or replace "
            "it with None. For an Equinox model, pass the first half of `equinox.partition`."
        )
    return [(_name(keys[0]), child) for keys, child in children], Container(treedef, cls)


def _below(node: Any) -> Callable[[Any], bool]:
    return lambda child: child is not node and child is not None


def _name(key: Any) -> Name:
    name = next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key)
    return name if type(name) is int else str(name)


def _is_list_of_scalars(node: Any) -> bool:
    return type(node) in (list, tuple) and all(
        (is_numeric(item) and np.ndim(item) == 0) or _is_list_of_scalars(item) for item in node
    )


def _is_flax_box(node: Any, members: list[tuple[Name, Any]]) -> bool:
    """Whether this is an `nnx.Param` or the like, which is read as its array: no `.value`."""
    return (
        [name for name, _ in members] == ["value"]
        and is_numeric(members[0][1])
        and not isinstance(node, Mapping)
        and any(cls.__module__.startswith("flax.") for cls in type(node).__mro__)
    )
