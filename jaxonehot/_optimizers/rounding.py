"""Stochastic rounding: its state, its seeds, and rounding the results of a step at random.

The rounding is written for whole tables, as any rule is. `lazy` reads it with the rest of the
update, and so rounds only the rows that it steps. `_kernels/rounding.py` has the arithmetic.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._jaxpr.call_stack import stacklevel_of_caller
from jaxonehot._kernels.rounding import mixed, rounded_at_random
from jaxonehot._optimizers.checks import state_error
from jaxonehot._optimizers.precision import is_narrow
from jaxonehot._optimizers.trees import Tree, arrays_by_path, parameter_of, replaced
from jaxonehot._rowsparse import RowLayout, is_row_sparse
from jaxonehot._rowsparse.opaque import Sealed, SealedLeaf

Seed = Array
"""An int32 from which some noise follows."""


class RoundingState(NamedTuple):
    """The state of an optimizer that rounds. It holds no typed key, so any library can save it."""

    inner_state: Tree
    rounding_key: Array
    """Two uint32s, drawn from the user's key."""
    rounding_step: Array

    @classmethod
    def start(cls, inner_state: Tree, key: Array) -> "RoundingState":
        return cls(inner_state, jax.random.bits(key, (2,), jnp.uint32), jnp.uint32(0))


def checked_key(key: Any) -> Array:
    """`key`, if it is a valid argument for `stochastic_rounding`."""
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and not key.ndim
    is_raw = dtype is not None and dtype == np.uint32 and key.ndim == 1
    if not (is_typed or is_raw):
        raise TypeError(
            f"stochastic_rounding needs one PRNG key, such as jax.random.key(0), got {key!r:.80}."
        )
    return key


def seed_of_step(state: RoundingState) -> Seed:
    """The seed of the next step. It is a hash, since the loop of `fold_in` slows a small step."""
    if not all(hasattr(state, field) for field in RoundingState._fields):
        raise state_error(
            f"it is a {type(state).__name__}, which has no key for stochastic rounding. To go on "
            "from a run that had none, use tx.init(params)._replace(inner_state=state)"
        )
    first, second = jnp.asarray(state.rounding_key)
    bits = mixed(mixed(first + state.rounding_step) ^ second)
    return lax.bitcast_convert_type(bits, jnp.int32)


def split_seed(seed: Seed, number: int) -> Seed:
    """Another seed, for each `number`."""
    bits = mixed(lax.bitcast_convert_type(seed, jnp.uint32) + np.uint32((number + 1) % 2**32))
    return lax.bitcast_convert_type(bits, jnp.int32)


def stored_at_random(
    new: Tree, old: Tree, seed: Seed, layouts: Mapping[KeyPath, RowLayout]
) -> Tree:
    """`new`, rounded wherever `old` has 16 bits. `layouts` are those of the sparse gradients."""
    olds = arrays_by_path(old)
    rounded = {}
    for number, (path, leaf) in enumerate(arrays_by_path(new).items()):
        if is_narrow(olds.get(path)) and not is_narrow(leaf):
            assert isinstance(leaf, jax.Array)
            parameter = parameter_of(path, leaf, layouts)
            count = 1 if parameter is None else len(layouts[parameter].axes)
            rounded[path] = rounded_at_random(
                leaf, olds[path].dtype, split_seed(seed, number), count
            )
    return replaced(new, rounded)


def sealed(updates: Tree, params: Tree, as_leaves: bool) -> Tree:
    """`updates`, with those of 16-bit parameters in a form that nothing can scale."""
    tables = arrays_by_path(params)
    kind = SealedLeaf if as_leaves else Sealed

    def seal(update: Any, dtype: np.dtype) -> SealedLeaf:
        # A `RowSparse` keeps its float32 rows, and with a wider dtype would widen its table.
        return kind(update.astype(dtype) if is_row_sparse(update) else update)

    rounded = {
        path: seal(update, tables[path].dtype)
        for path, update in arrays_by_path(updates).items()
        if is_narrow(tables[path])
    }
    return replaced(updates, rounded)


def _is_under(field: str, path: KeyPath) -> bool:
    return GetAttrKey(field) in path


def with_exact_hyperparams(state: Tree, init: Callable[[Tree], Tree], params: Tree) -> Tree:
    """`state`, with the hyperparameters that `init` gives for float32 parameters.

    `inject_hyperparams` takes the dtype of the parameters, and in bfloat16 0.999 is 1.
    """
    arrays = arrays_by_path(state)
    paths = [path for path in arrays if _is_under("hyperparams", path) and is_narrow(arrays[path])]
    if not paths:
        return state

    def zeros(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype") or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.zeros(leaf.shape, wide_dtype(leaf.dtype))

    @jax.jit  # XLA then builds nothing but these scalars.
    def exact() -> list[jax.Array]:
        wide = arrays_by_path(init(jax.tree.map(zeros, params)))
        return [jnp.asarray(wide[path]) for path in paths]

    return replaced(state, dict(zip(paths, exact(), strict=True)))


def warn_of_float16_squares(state: Tree) -> None:
    """Warn of a second moment in float16.

    Rounding is without bias for the moment, but not for a step that divides by its root.
    """
    for path, leaf in arrays_by_path(state).items():
        if _is_under("nu", path) and leaf.dtype == jnp.float16:
            warnings.warn(
                f"state{keystr(path)} averages squared gradients in float16, which holds nothing "
                "between 0 and 6e-8. Where gradients are below about 0.01 it is often 0, and the "
                "steps are then far too large. Call init on a bfloat16 or float32 copy of the "
                "parameters.",
                stacklevel=stacklevel_of_caller(),
            )
            return
