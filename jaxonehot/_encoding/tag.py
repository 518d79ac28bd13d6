"""A mark on a dense matrix that says which ids it was built from.

Stock layers densify their input through `__jax_array__`. The mark costs nothing, and lets
`sparsify` and `grad` go back to the ids and never build the matrix.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

tag_p = Primitive("jaxonehot_tag")
"""The identity on its first operand; the others are the leaves of the encoding.

Its parameters are the encoding's `treedef`, and `mapped`: for each `vmap` around it, outermost
first, which leaves have that leading axis.
"""


_watched: contextvars.ContextVar[list[tuple[int, ...]]] = contextvars.ContextVar("watched")


@contextlib.contextmanager
def watch_tags() -> Iterator[list[tuple[int, ...]]]:
    """Collect the shapes of the matrices that are marked meanwhile."""
    token = _watched.set([])
    try:
        yield _watched.get()
    finally:
        _watched.reset(token)


def tag(dense: Array, encoding: Any) -> Array:
    """`dense`, marked as equal to `encoding.todense()`."""
    _watched.get([]).append(dense.shape)
    leaves, treedef = jax.tree.flatten(encoding)
    return tag_p.bind(dense, *leaves, treedef=treedef, mapped=())


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    return tag_p.bind(*primals, **params), tangents[0]


def _batch(args: Any, axes: Any, *, treedef: Any, mapped: Any) -> tuple[Array, int | None]:
    if axes[0] is None:
        return args[0], None
    args = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(args, axes, strict=True)]
    here = tuple(axis is not None for axis in axes[1:])
    return tag_p.bind(*args, treedef=treedef, mapped=(here, *mapped)), 0


tag_p.def_impl(lambda dense, *_, **__: dense)
tag_p.def_abstract_eval(lambda dense, *_, **__: dense)
mlir.register_lowering(tag_p, lambda ctx, dense, *_, **__: [dense])
ad.primitive_jvps[tag_p] = _jvp
batching.primitive_batchers[tag_p] = _batch
