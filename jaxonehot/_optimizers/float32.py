"""Running a rule for 16-bit arrays in float32, so that nothing is rounded before it is stored.

It is not enough to widen the arguments. A rule that was given `mu_dtype=bfloat16` rounds its new
state to the nearest, after which rounding it at random would do nothing. So such casts are dropped.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.frames import stacklevel_of_caller
from jaxonehot._jaxpr.inlining import inline
from jaxonehot._jaxpr.interpreter import interpret, plain_step, trace
from jaxonehot._kernels.rounding import NARROW_FLOATS
from jaxonehot._optimizers.trees import (
    Tree,
    UpdateFunction,
    arrays_by_path,
    replaced,
    result_types,
)
from jaxonehot._rowsparse import is_row_sparse


def is_narrow(value: Any) -> bool:
    """Whether it is an array of 16-bit floats, or the type of one."""
    return hasattr(value, "dtype") and any(value.dtype == dtype for dtype in NARROW_FLOATS)


def widened(tree: Tree) -> Tree:
    """`tree`, with float32 for each 16-bit float."""
    widen = lambda leaf: leaf.astype(jnp.float32) if is_narrow(leaf) else leaf
    return jax.tree.map(widen, tree, is_leaf=is_row_sparse)


def _is_under(field: str, path: KeyPath) -> bool:
    return GetAttrKey(field) in path


def with_exact_hyperparams(state: Tree, init: Callable[[Tree], Tree], params: Tree) -> Tree:
    """`inject_hyperparams` takes the dtype of the parameters, and in bfloat16 0.999 is 1."""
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
    """Rounding is without bias for such a moment, but not for a step that divides by its root."""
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


def in_float32(update: UpdateFunction, init: Callable[[Tree], Tree]) -> UpdateFunction:
    """`update`, with no 16-bit float in its arguments, its arithmetic or its results."""

    def wide_update(grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        grads, state, params = widened((grads, state, params))
        try:
            program, combine = trace(lambda: update(grads, state, params, **extra))
        except TypeError:
            # A `cond` refuses to choose between wide state and the state that a rule has cast.
            fresh = result_types(init, grads if params is None else params)
            program, combine = trace(lambda: update(grads, _like(state, fresh), params, **extra))
        if any(map(_has_narrow_values, program.eqns)):
            program = inline(program, _has_narrow_values)
        return combine(widened(interpret(program, [], _wide_step)))

    return wide_update


def _like(state: Tree, fresh: Tree) -> Tree:
    """`state`, in 16 bits wherever `fresh` is."""
    arrays = arrays_by_path(state)
    narrow = {path: x for path, x in arrays_by_path(fresh).items() if is_narrow(x)}
    return replaced(state, {path: arrays[path].astype(x.dtype) for path, x in narrow.items()})


def _has_narrow_values(eqn: Eqn) -> bool:
    return any(is_narrow(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def _wide_step(eqn: Eqn, operands: list[Any]) -> list[Any]:
    """An operand whose type says 16 bits may come in float32, and so may a result."""
    if not _has_narrow_values(eqn):
        return plain_step(eqn, operands)
    pairs = list(zip(operands, eqn.invars, strict=True))
    if eqn.primitive.name not in compat.ELEMENTWISE:
        as_typed = [jnp.asarray(x, at.aval.dtype) if is_narrow(at.aval) else x for x, at in pairs]
        return plain_step(eqn, as_typed)
    wide = [jnp.asarray(x, jnp.float32) if is_narrow(at.aval) else x for x, at in pairs]
    if eqn.primitive.name == "convert_element_type" and is_narrow(eqn.outvars[0].aval):
        return compat.bind(eqn, wide, new_dtype=jnp.dtype(jnp.float32))
    return compat.bind(eqn, wide)
