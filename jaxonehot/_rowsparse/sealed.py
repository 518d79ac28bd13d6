"""An update that can be added to its parameter, and cannot be changed on the way.

An update that was rounded at random is the step from a 16-bit number to one of its neighbours. If a
later part of a chain scaled it, adding it would round to the nearest after all, and small steps
would be lost.
"""

from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._rowsparse.opaque import key_type

_ADVICE = (
    "this update can only be added to its parameter, since changing it would undo "
    "stochastic_rounding or build its table. Put the whole chain inside jaxonehot.lazy, and use "
    "jaxonehot.global_norm(updates) or jaxonehot.todense(updates) to look at it"
)


class SealedLeaf:
    """It holds an array or a `RowSparse`. `eqx.apply_updates` needs each update to be a leaf."""

    __array_ufunc__ = None

    def __init__(self, step: Any) -> None:
        self.step = step

    def __radd__(self, parameter: Array) -> Array:
        return (parameter + self.step).astype(parameter.dtype)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"No arithmetic is allowed here: {_ADVICE}.")

    __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __pow__ = _refuse
    __array__ = astype = _refuse
    real = property(_refuse)  # Optax's norms start with it.


@jax.tree_util.register_pytree_node_class
class Sealed(SealedLeaf):
    """The same as a pytree, which can leave `jit`. One of its leaves allows no arithmetic."""

    def __init__(self, step: Any) -> None:
        self.step = step
        impl = key_type(1, "jaxonehot_seal", _ADVICE)
        self.seal = jax.random.wrap_key_data(jnp.zeros(1, jnp.uint32), impl=impl)

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.seal, self.step), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        self = object.__new__(cls)
        self.seal, self.step = children
        return self


def unsealed(tree: Any, is_leaf: Any) -> Any:
    """`tree`, with each sealed update as what it holds."""
    is_sealed = lambda node: isinstance(node, SealedLeaf)
    opened = lambda node: node.step if is_sealed(node) else node
    return jax.tree.map(opened, tree, is_leaf=lambda node: is_sealed(node) or is_leaf(node))
