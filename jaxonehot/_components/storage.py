"""Format 1: what a pickle holds, and the name under which a checkpoint holds the array.

Saved files depend on everything here, the path of `load` included. Add formats; change none.
"""

import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components.base import NamedArray
from jaxonehot._components.layout import Layout
from jaxonehot._components.trees import one_level

FORMAT = 1
KEY_PREFIX = f"v{FORMAT}_"

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}


def leaf_name(*layouts: Layout) -> str:
    """The key of the one leaf: its first names, for people, and a digest of the whole layout.

    A checkpointer that stores leaves by key, as Orbax does, therefore refuses another layout.
    """
    return KEY_PREFIX + "_by_".join(map(_summary, layouts))


def pickled(named: NamedArray) -> tuple[Any, ...]:
    """The arguments of `load`: Python and NumPy objects, and none of JAX's."""
    data = named._data
    on_device = isinstance(data, jax.Array)
    sizes = tuple(layout.size for layout in named._layouts)
    if type(named._layouts) is not tuple and np.shape(data)[-len(sizes) :] == sizes:
        # A pickle cannot say that the axes have moved, and here the shape would not show it.
        named._checked()
    outlines = [_outline(layout) for layout in named._layouts]
    return load, (FORMAT, outlines, np.asarray(data) if on_device else data, on_device)


def load(version: int, *fields: Any) -> NamedArray:
    """Rebuild a pickled vector or matrix."""
    if version != FORMAT:
        raise ValueError(
            f"This ComponentArray was saved in format {version}, and this version of jaxonehot "
            f"reads format {FORMAT}. Upgrade jaxonehot."
        )
    outlines, data, on_device = fields
    if on_device and jax.dtypes.canonicalize_dtype(data.dtype) != data.dtype:
        raise ValueError(
            f"This ComponentArray was saved as {data.dtype}, which JAX would round. "
            "Call `jax.config.update('jax_enable_x64', True)` before loading it."
        )
    cls = NamedArray._by_rank[len(outlines)]
    return cls._wrap(jnp.asarray(data) if on_device else data, tuple(map(_layout, outlines)))


# Format 1 names the loader by this path, which `_compat.py` keeps importable.
load.__module__ = "jaxonehot._components._storage"


def layouts_as_json(layouts: Sequence[Layout]) -> list[Any]:
    """The layouts as `jax.export` stores them: the outlines, with each container by its name."""

    def plain(outline: tuple[Any, ...]) -> list[Any]:
        shape, members, container = outline
        kinds = [type(each).__name__ for each in container]
        if container and (type(container[0]) not in _SEQUENCES.values() or None in container[0]):
            raise ValueError(
                f"jax.export can save names that came from dicts, lists and tuples of arrays, and "
                f"these came from a {kinds[0]}. Export a function of `p.data`, and call "
                "`p.with_data` inside it."
            )
        return [shape, [[name, plain(child)] for name, child in members], kinds]

    return [plain(_outline(layout)) for layout in layouts]


def layouts_from_json(stored: list[Any]) -> tuple[Layout, ...]:
    """The inverse of `layouts_as_json`."""

    def outline(shape: Any, members: list[Any], kinds: list[str]) -> tuple[Any, ...]:
        container = [_SEQUENCES[kind]([0] * len(members)) for kind in kinds]
        return shape, [(name, outline(*child)) for name, child in members], container

    return tuple(_layout(outline(*each)) for each in stored)


def _summary(layout: Layout) -> str:
    """The first paths and a digest. The layout keeps it, since key paths are asked for often."""
    if "_summary" not in vars(layout):
        paths = "_".join(entry.path for entry in itertools.islice(layout.leaves(), 16))
        digest = hashlib.sha256(layout.signature.encode()).hexdigest()[:16]
        vars(layout)["_summary"] = f"{re.sub('[^A-Za-z0-9]+', '_', paths)[:48]}_{digest}"
    return vars(layout)["_summary"]


def _outline(layout: Layout) -> tuple[Any, ...]:
    """`(shape, members, container)`, with the container as itself around zeros."""
    members = [(n, _outline(c)) for n, c in zip(layout.names, layout.children, strict=True)]
    zeros = [0] * (len(members) if layout.is_group else 1)
    container = [layout.container.fill(zeros)] if layout.container else []
    return None if layout.is_group else layout.shape, members, container


def _layout(outline: tuple[Any, ...]) -> Layout:
    """The inverse of `_outline`."""
    shape, members, saved = outline
    names, container = [name for name, _ in members], None
    if saved:
        children, container = one_level(saved[0])
        if shape is None and [name for name, _ in children] != names:
            raise ValueError(
                f"This ComponentArray was saved from a {type(saved[0]).__name__} with the fields "
                f"{names}, which now has {[name for name, _ in children]}. Load it with the class "
                "as it was, and move the values over by name with `with_data`."
            )
    return Layout(shape, [(name, _layout(child)) for name, child in members], container)
