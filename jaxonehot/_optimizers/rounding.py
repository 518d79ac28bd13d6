"""Stochastic rounding: its state, its seeds, and the dense update that rounds at random.

The update is written for whole tables, as any rule is. `lazy` reads it, and so rounds only the
rows that it steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxonehot._core.frameworks import holds_equinox_module
from jaxonehot._kernels.rounding import mixed, rounded_at_random
from jaxonehot._optimizers.float32 import is_narrow, widened
from jaxonehot._optimizers.state_fit import state_error
from jaxonehot._optimizers.tracing import Arguments, DenseUpdate
from jaxonehot._optimizers.trees import Tree, UpdateFunction, arrays_by_path, replaced
from jaxonehot._optimizers.widening import Widening
from jaxonehot._rowsparse import is_row_sparse
from jaxonehot._rowsparse.sealed import Sealed, SealedLeaf

Seed = Array
"""An int32 from which some noise follows."""


class RoundingState(NamedTuple):
    """It holds no typed key, so that any library can save it."""

    inner_state: Tree
    rounding_key: Array
    """Two uint32s, drawn from the user's key."""
    rounding_step: Array

    @classmethod
    def start(cls, inner_state: Tree, key: Array) -> "RoundingState":
        return cls(inner_state, jax.random.bits(key, (2,), jnp.uint32), jnp.uint32(0))


def checked_key(key: Any) -> Array:
    """The argument `stochastic_rounding`."""
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and not key.ndim
    is_raw = dtype is not None and dtype == np.uint32 and key.ndim == 1
    if not (is_typed or is_raw):
        raise TypeError(
            f"stochastic_rounding needs one PRNG key, such as jax.random.key(0), got {key!r:.80}."
        )
    return key


def seed_of_step(state: RoundingState) -> Seed:
    """A hash, and not `fold_in`, whose loop would cost a small step a good part of its time."""
    if not all(hasattr(state, field) for field in RoundingState._fields):
        raise state_error(
            f"it is a {type(state).__name__}, which has no key for stochastic rounding. To go on "
            "from a run that had none, use tx.init(params)._replace(inner_state=state)"
        )
    first, second = jnp.asarray(state.rounding_key)
    bits = mixed(mixed(first + state.rounding_step) ^ second)
    return lax.bitcast_convert_type(bits, jnp.int32)


def split(seed: Seed, number: int) -> Seed:
    """Another seed, for each `number`."""
    bits = mixed(lax.bitcast_convert_type(seed, jnp.uint32) + np.uint32(number + 1))
    return lax.bitcast_convert_type(bits, jnp.int32)


def rounding_at_random(update: UpdateFunction, apply: bool) -> DenseUpdate:
    """The dense update for a rule that is `in_float32`. Its keywords are `seed` and `extra`.

    The update of a 16-bit parameter is the float32 step from it to its rounded new value. Adding
    that gives the new value exactly, so `update` and `step` agree.
    """

    def dense_update(arguments: Arguments) -> tuple[Tree, Tree]:
        grads, state, params, keywords = arguments
        wide_state, wide_params = widened((state, params))
        wide_update = Widening(grads, wide_state, wide_params).around(update)
        updates, new_state = wide_update(grads, wide_state, wide_params, **keywords["extra"])

        new_params, new_state = _stored(
            (optax.apply_updates(_where_updated(wide_params, updates), updates), new_state),
            (params, state),
            (wide_params, wide_state),
            keywords["seed"],
        )
        if apply:
            return new_params, new_state
        old, new = (arrays_by_path(tree) for tree in (params, new_params))
        steps = {
            path: widened(new[path]) - widened(old[path]) for path in new if is_narrow(new[path])
        }
        return replaced(updates, steps), new_state

    return dense_update


def _where_updated(params: Tree, updates: Tree) -> Tree:
    is_none = lambda leaf: leaf is None
    keep = lambda update, param: None if update is None else param
    return jax.tree.map(keep, updates, params, is_leaf=is_none)


def _stored(new: Tree, old: Tree, wide_old: Tree, seed: Seed) -> Tree:
    """`new`, rounded wherever `old` has 16 bits."""
    olds, wide_olds = (arrays_by_path(tree) for tree in (old, wide_old))
    rounded = {}
    for number, (path, leaf) in enumerate(arrays_by_path(new).items()):
        if not is_narrow(olds.get(path)):
            continue
        if leaf is wide_olds[path]:
            rounded[path] = olds[path]  # Rounding what the rule passes by would read all of it.
        else:
            assert isinstance(leaf, jax.Array)
            rounded[path] = rounded_at_random(leaf, olds[path].dtype, split(seed, number))
    return replaced(new, rounded)


def sealed(updates: Tree, params: Tree) -> Tree:
    """`updates`, with those of 16-bit parameters in a form that nothing can scale."""
    tables = arrays_by_path(params)
    kind = SealedLeaf if holds_equinox_module(updates) else Sealed

    def seal(update: Any, dtype: np.dtype) -> SealedLeaf:
        # A `RowSparse` keeps its float32 rows, and with a wider dtype would widen its table.
        return kind(update.astype(dtype) if is_row_sparse(update) else update)

    rounded = {
        path: seal(update, tables[path].dtype)
        for path, update in arrays_by_path(updates).items()
        if is_narrow(tables[path])
    }
    return replaced(updates, rounded)
