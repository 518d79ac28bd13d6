"""Pytree leaves that refuse arithmetic, since it would silently give a wrong step.

Optax maps its arithmetic over every leaf of a gradient. On plain integers that would scale or add
the ids of a `RowSparse`, and update the wrong rows. So the ids are stored as PRNG keys. That is the
one public dtype that passes through every transform but allows no arithmetic, and its name shows
in JAX's error, which can therefore carry our advice.

An update that was rounded at random is the step from a 16-bit number to one of its neighbours. If a
later part of a chain scaled it, adding it would round to the nearest after all, and small steps
would be lost. So it is *sealed*: it can be added to its parameter, and nothing else.
"""

import functools
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl

ADVICE = (
    "write tx = jaxonehot.lazy(tx) around the whole optimizer, "
    "jaxonehot.global_norm(grads) for a norm, jaxonehot.pmean(grads, axis_name) across devices, "
    "jax.tree.map(f, grads, is_leaf=lambda g: isinstance(g, jaxonehot.RowSparse)) to map, "
    "or jaxonehot.todense(grads)"
)

_ADVICE_ON_UPDATES = (
    "this update can only be added to its parameter, since changing it would undo "
    "stochastic_rounding or build its table. Put the whole chain inside jaxonehot.lazy, and use "
    "jaxonehot.global_norm(updates) or jaxonehot.todense(updates) to look at it"
)


def as_keys(ids: Array, height: int) -> Array:
    """`ids`, in which `height` stands for no row, in a dtype that allows no arithmetic."""
    # 0 stands for no row, so that the `zeros_like` of a gradient touches none.
    stored = jnp.where(ids < height, ids + 1, 0)
    words = lax.bitcast_convert_type(stored, jnp.uint32)
    if ids.dtype.itemsize == 4:
        words = words[..., None]
    count = words.shape[-1]
    impl = _key_type(count, f"jaxonehot_ids{32 * count}", f"RowSparse ids: {ADVICE}")
    return jax.random.wrap_key_data(words, impl=impl)


def from_keys(keys: Array, height: int) -> Array:
    """The inverse of `as_keys`."""
    words = jax.random.key_data(keys)
    if words.shape[-1] == 1:
        stored = lax.bitcast_convert_type(words[..., 0], jnp.int32)
    else:
        stored = lax.bitcast_convert_type(words, jnp.int64)
    return jnp.where(stored > 0, stored - 1, height)


@functools.cache
def _key_type(words: int, name: str, tag: str) -> Any:
    """A kind of PRNG key that draws nothing. JAX prints `tag` when it refuses arithmetic on one."""
    draws = dict.fromkeys(["seed", "split", "random_bits", "fold_in"], _refuse)
    return define_prng_impl(key_shape=(words,), name=name, tag=tag, **draws)


def _refuse(*_: Any) -> NoReturn:
    """What such a key does if it is asked for random bits. Its pickles name this function."""
    raise TypeError("These are not random keys but leaves of a jaxonehot gradient or update.")


class SealedLeaf:
    """A sealed array or `RowSparse`.

    It is no pytree, since `eqx.apply_updates` needs each update to be one leaf.
    """

    __array_ufunc__ = None

    def __init__(self, step: Any) -> None:
        self.step = step

    def __radd__(self, parameter: Array) -> Array:
        return (parameter + self.step).astype(parameter.dtype)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"No arithmetic is allowed here: {_ADVICE_ON_UPDATES}.")

    __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __pow__ = _refuse
    __array__ = astype = _refuse
    real = property(_refuse)  # Optax's norms start with it.


@jax.tree_util.register_pytree_node_class
class Sealed(SealedLeaf):
    """A sealed update as a pytree, which can leave `jit`.

    `jax.tree.map` reaches inside it, so it has one more leaf, a key, on which arithmetic raises.
    """

    def __init__(self, step: Any) -> None:
        self.step = step
        impl = _key_type(1, "jaxonehot_seal", _ADVICE_ON_UPDATES)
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
