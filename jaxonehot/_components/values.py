"""New values for a named vector: matched by name where they have names, and else left in order."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import labelled, paths
from jaxonehot._components.base import Named, NamedVector, axis_labels, in_order_of, reordered
from jaxonehot._components.layout import Layout
from jaxonehot._components.matching import stretches_in
from jaxonehot._components.packing import is_array_like, is_numeric, pack
from jaxonehot._components.stretches import joined, positions, sharded_like
from jaxonehot._components.trees import take_apart


def lined_up(layout: Layout, value: Any) -> Any:
    """The numbers of a tree, a named vector or any array, in the order of `layout`."""
    if _is_tree(value, layout):
        return _by_name(layout, value)
    return in_order_of((layout,), value)


def for_part(layout: Layout, chosen: np.ndarray, part: Layout | None, value: Any) -> Any:
    """The numbers of a labelled array, for some positions. None if it is to go by position.

    Args:
        layout: The whole vector's.
        chosen: The flat positions that are to be written.
        part: The layout of the component or subset at those positions, if they are one. The
            result then has its shape.
        value: Its labels may be those of the whole vector, or those of the part alone.
    """
    labels = list(axis_labels(value)[-1])
    spellings = [paths.labels_at(layout, chosen)]
    if part is not None:
        spellings.append(part.labels())
    # An array's elements have no names to mistake, so other components' names are foreign to it.
    scope = layout if part is None or part.is_group else part
    order = labelled.order_of_part(scope, labels, *spellings)
    if order is None and labels not in spellings:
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
        source, arrays = take_apart(tree, may_be_array, functools.partial(_by_labels, layout))
        data = pack(arrays)
    if source.signature == layout.signature:
        return data
    return sharded_like(jnp.asarray(joined(data, stretches_in(source, layout))), data)


def _may_be_array(layout: Layout, path: str) -> bool:
    found = paths.find(layout, path)
    return path != "" and not (found and found.layout.is_group)


def _by_labels(layout: Layout, node: Any, path: str) -> Any:
    """A Series within a tree, as the component at `path`."""
    if is_numeric(node) or len(labelled.axis_labels(node)) != 1:
        return node
    (labels,) = labelled.axis_labels(node)
    found = paths.find(layout, path)
    if found is None or not labelled.has_text(labels):
        return node
    values = for_part(layout, positions(found.stretches), found.layout, node)
    if values is None:
        return node
    return Named._by_rank[1]._wrap(values, (found.layout,)) if found.layout.is_group else values
