"""From a pytree to a layout and one flat vector, and back.

`flatten_tree` takes a tree's own names and order. `lined_up` instead puts its numbers in the order
of a layout that exists already.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components.base import NamedArray, NamedVector, axis_labels, in_order_of, reordered
from jaxonehot._components.flat_arrays import (
    PathAndArray,
    as_numbers,
    flat_positions,
    is_array_like,
    is_numeric,
    pack,
    sharded_like,
    take_slices,
)
from jaxonehot._components.layout import Layout, Name, find_component, join_path, labels_at
from jaxonehot._components.matching import foreign_labels, has_text, label_order_of_part, slices_in


class Container(NamedTuple):
    """One level of a pytree. With `cls`, the level is an `OrderedDict` of that class's items."""

    treedef: Any
    cls: type | None = None

    def fill(self, children: Sequence[Any]) -> Any:
        """The container around new children."""
        node = self.treedef.unflatten(children)
        if self.cls is None:
            return node
        if self.cls is dict:
            return dict(node)
        # A dataclass is rebuilt without its `__init__`, which might check or change the values.
        instance: Any = object.__new__(self.cls)
        for name, value in node.items():
            object.__setattr__(instance, name, value)
        return instance


def flatten_tree(
    tree: Any,
    may_be_array: Callable[[str], bool],
    prepare: Callable[[Any, str], Any] = lambda node, path: node,
) -> tuple[Layout, list[PathAndArray]]:
    """The layout of `tree`, and its arrays in flat order, each with its path.

    A list of scalars is one array at the paths that `may_be_array` accepts, and elsewhere a group.
    Each node is first replaced by what `prepare` makes of it and its path.
    """
    arrays: list[PathAndArray] = []
    leaf = functools.cache(Layout)  # Arrays of one shape share a layout, which saves time.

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
        children = [(name, visit(child, join_path(path, name))) for name, child in members]
        return Layout(members=children, container=container)

    return visit(tree, ""), arrays


def unflatten_tree(layout: Layout, arrays: Iterator[Any]) -> Any:
    """The tree that `layout` came from, around new arrays."""
    if not layout.is_group:
        return layout.container.fill([next(arrays)]) if layout.container else next(arrays)
    children = [unflatten_tree(child, arrays) for child in layout.children]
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
    is_child = lambda child: child is not node and child is not None
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=is_child)
    if children and not children[0][0]:  # An empty key path means that JAX sees only a leaf.
        raise TypeError(
            f"Component {path!r} is a {type(node).__name__}, not numbers. Leave it out, or replace "
            "it with None. For an Equinox model, pass the first half of `equinox.partition`."
        )
    return [(_name(keys[0]), child) for keys, child in children], Container(treedef, cls)


def _name(key: Any) -> Name:
    """The name in one of JAX's keys: a `DictKey`, a `GetAttrKey` or a `SequenceKey`."""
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


def lined_up(layout: Layout, value: Any) -> Any:
    """The numbers of a tree, a named vector or any array, in the order of `layout`."""
    if _is_tree(value, layout):
        return _by_name(layout, value)
    return in_order_of((layout,), value)


def labelled_values_for(layout: Layout, chosen: np.ndarray, part: Layout | None, value: Any) -> Any:
    """The numbers of a labelled array, for some positions. None if it is to go by position.

    Args:
        layout: The whole vector's.
        chosen: The flat positions that are to be written.
        part: The layout of the component or subset at those positions, if they are one. The
            result then has its shape.
        value: Its labels may be those of the whole vector, or those of the part alone.
    """
    labels = list(axis_labels(value)[-1])
    accepted = [labels_at(layout, chosen)]
    if part is not None:
        accepted.append(part.labels())
    # An array's elements have no names to mistake, so other components' names are foreign to it.
    scope = layout if part is None or part.is_group else part
    order = label_order_of_part(scope, labels, *accepted)
    if order is None and labels not in accepted:
        return None
    values = reordered(value, [order])
    return values if part is None else values.reshape(values.shape[:-1] + part.shape)


def _is_tree(value: Any, layout: Layout) -> bool:
    """Whether `value` is to be matched to `layout` by name, and not read as an array."""
    if type(value) in (list, tuple):
        return layout.numbered and not all(is_numeric(x) and np.ndim(x) == 0 for x in value)
    return isinstance(value, NamedVector) or not (
        is_array_like(value) or hasattr(value, "__jax_array__")
    )


def _by_name(layout: Layout, tree: Any) -> jax.Array:
    if isinstance(tree, NamedVector):
        source = tree._layout
        data = jnp.asarray(tree._checked())
    else:
        may_be_array = functools.partial(_may_be_array, layout)
        source, arrays = flatten_tree(
            tree, may_be_array, functools.partial(_series_as_component, layout)
        )
        data = pack(arrays)
    if source.signature == layout.signature:
        return data
    return sharded_like(jnp.asarray(take_slices(data, slices_in(source, layout))), data)


def _may_be_array(layout: Layout, path: str) -> bool:
    """Whether a list of scalars at `path` is one array. It is not where `layout` has a group."""
    found = find_component(layout, path)
    return path != "" and not (found and found.layout.is_group)


def _series_as_component(layout: Layout, node: Any, path: str) -> Any:
    """A Series within a tree, as the component at `path`."""
    if is_numeric(node) or len(foreign_labels(node)) != 1:
        return node
    (labels,) = foreign_labels(node)
    found = find_component(layout, path)
    if found is None or not has_text(labels):
        return node
    values = labelled_values_for(layout, flat_positions(found.slices), found.layout, node)
    if values is None:
        return node
    if not found.layout.is_group:
        return values
    return NamedArray._by_rank[1]._wrap(values, (found.layout,))
