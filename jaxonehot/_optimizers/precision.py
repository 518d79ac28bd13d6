"""The dtype policy: compute in float32 or wider, and round once on storing.

Optax leaves dtypes to promotion, one operation at a time. So Adam squares a float16 gradient in
float16, and gets 0 for `2**-10`, before the result meets its float32 state. Here a parameter, its
gradient and its state are first cast to the widest of their dtypes, and to float32 at least.

That alone is not enough. A rule that was given `mu_dtype=bfloat16` rounds its new state itself,
after which rounding it at random would do nothing. So such casts are dropped.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.interpreter import interpret, plain_step, trace
from jaxonehot._jaxpr.primitives import ELEMENTWISE
from jaxonehot._kernels.rounding import NARROW_FLOATS
from jaxonehot._optimizers.tracing import Arguments, DenseOptimizer
from jaxonehot._optimizers.trees import Tree, arrays_by_path, parameter_of, replaced, result_types
from jaxonehot._rowsparse import is_row_sparse

Dtypes = Mapping[KeyPath, np.dtype]


def is_narrow(value: Any) -> bool:
    """Whether it is an array of 16-bit floats, or the type of one."""
    return hasattr(value, "dtype") and any(value.dtype == dtype for dtype in NARROW_FLOATS)


def widened(tree: Tree) -> Tree:
    """`tree`, with float32 for each 16-bit float."""
    widen = lambda leaf: leaf.astype(jnp.float32) if is_narrow(leaf) else leaf
    return jax.tree.map(widen, tree, is_leaf=is_row_sparse)


def float_dtypes(tree: Tree) -> dict[KeyPath, np.dtype]:
    return {
        path: jax.dtypes.canonicalize_dtype(leaf.dtype)
        for path, leaf in arrays_by_path(tree).items()
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    }


def cast(tree: Tree, dtypes: Dtypes) -> Tree:
    """`tree`, with these dtypes at those of their paths where it has floats."""
    arrays: dict[KeyPath, Any] = arrays_by_path(tree)
    new = {}
    for path, dtype in float_dtypes(tree).items():
        wanted = dtypes.get(path, dtype)
        if wanted != dtype and isinstance(arrays[path], jax.ShapeDtypeStruct):
            new[path] = arrays[path].update(dtype=wanted)
        elif wanted != dtype:
            new[path] = arrays[path].astype(wanted)
    return replaced(tree, new) if new else tree


def widest(*dtypes: np.dtype) -> np.dtype:
    """The narrowest dtype that holds every number of all `dtypes`."""
    size = max(dtype.itemsize for dtype in dtypes)
    candidates = {dtype for dtype in dtypes if dtype.itemsize == size}
    if len(candidates) > 1:
        return np.dtype(np.float32)  # Neither of float16 and bfloat16 holds the other.
    return candidates.pop()


class Precision:
    """The dtypes in which one call of an update computes, and in which it stores.

    Args:
        arguments: Those of the call.
        gradient_dtypes: The dtypes that the user's gradients had, if `arguments` has wider ones.
    """

    def __init__(self, arguments: Arguments, gradient_dtypes: Dtypes | None = None) -> None:
        grads, state, params, _ = arguments
        self._gradients = {**float_dtypes(grads), **(gradient_dtypes or {})}
        self._state = float_dtypes(state)
        self._params = float_dtypes(params)

        # A gradient, its parameter and its state are computed in one dtype: the widest of theirs.
        gradients, state_arrays = arrays_by_path(grads), arrays_by_path(state)
        kept_for = {path: parameter_of(path, state_arrays[path], gradients) for path in self._state}
        together = {path: {x, self._params.get(path, x)} for path, x in self._gradients.items()}
        for path, parameter in kept_for.items():
            if parameter in together:
                together[parameter].add(self._state[path])
        self._is_mixed = any(len(dtypes) > 1 for dtypes in together.values())

        self._wide = {path: wide_dtype(widest(*dtypes)) for path, dtypes in together.items()}
        self._wide_state = {path: wide_dtype(dtype) for path, dtype in self._state.items()}
        for path, parameter in kept_for.items():
            if parameter in self._wide:
                self._wide_state[path] = self._wide[parameter]
        is_unchanged = (self._wide, self._wide_state) == (self._gradients, self._state)
        self._is_wide = is_unchanged and not self._is_mixed
        """Whether nothing needs a cast, as when all is float32."""

    def widen_gradients(self, arguments: Arguments) -> Arguments:
        """A sparse gradient must be widened before it is merged, or its sums would be rounded."""
        return arguments._replace(grads=cast(arguments.grads, self._wide))

    def widen(self, arguments: Arguments) -> Arguments:
        grads, state, params, extra = self.widen_gradients(arguments)
        return Arguments(grads, cast(state, self._wide_state), cast(params, self._wide), extra)

    def update(self, rule: DenseOptimizer, wide: Arguments) -> tuple[Tree, Tree]:
        """The updates and the new state for arguments from `widen`, not yet rounded."""
        grads, state, params, extra = wide
        if self._is_wide:
            return rule.update(grads, state, params, **extra)
        try:
            program, combine = trace(lambda: rule.update(grads, state, params, **extra))
        except TypeError:
            # A `cond` refuses to choose between wide state and the state that a rule has cast.
            fresh = float_dtypes(result_types(rule.init, grads if params is None else params))
            state = cast(state, fresh)
            program, combine = trace(lambda: rule.update(grads, state, params, **extra))
        if any(map(_has_narrow_values, program.eqns)):
            program = inline(program, _has_narrow_values)
        return combine(widened(interpret(program, [], _wide_step)))

    def stored_dtypes(self, rule: DenseOptimizer, arguments: Arguments) -> tuple[Dtypes, Dtypes]:
        """The dtypes that `rule` by itself gives to dense updates and to the new state."""
        if self._is_wide:
            return {}, {}
        updates, state = self._gradients, self._state
        # Optax refuses an `eps` that is too small for float16 state, if it is shown that state.
        if self._is_mixed or np.dtype(np.float16) in state.values():
            grads = cast(arguments.grads, self._gradients)
            # A `cond` in the rule refuses mixed dtypes, and then has none of its own to keep.
            with contextlib.suppress(TypeError):
                results = result_types(rule.update, grads, *arguments[1:3], **arguments.extra)
                updates, state = map(float_dtypes, results)
        return self._at_least_the_parameters(updates), state

    def sparse_update_dtypes(self) -> Dtypes:
        """The wider of each gradient's dtype and its table's. The state's dtype does not count.

        With that of a wider state, adding a sparse update would widen its table. Its stored rows
        stay wide anyway, so a `RowSparse` adds exactly to any table. Only when it is made dense
        does it need the table's dtype, which only the parameters can tell.
        """
        return self._at_least_the_parameters(self._gradients)

    def _at_least_the_parameters(self, dtypes: Dtypes) -> Dtypes:
        return {path: widest(x, self._params.get(path, x)) for path, x in dtypes.items()}


def _has_narrow_values(eqn: Eqn) -> bool:
    return any(is_narrow(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def _wide_step(eqn: Eqn, operands: list[Any]) -> list[Any]:
    """Run `eqn` in float32 if it is elementwise, and otherwise in the dtypes of its trace.

    So an operand whose type says 16 bits may come in float32, and so may a result.
    """
    if not _has_narrow_values(eqn):
        return plain_step(eqn, operands)
    pairs = list(zip(operands, eqn.invars, strict=True))
    if eqn.primitive.name not in ELEMENTWISE:
        as_typed = [jnp.asarray(x, at.aval.dtype) if is_narrow(at.aval) else x for x, at in pairs]
        return plain_step(eqn, as_typed)
    wide = [jnp.asarray(x, jnp.float32) if is_narrow(at.aval) else x for x, at in pairs]
    if eqn.primitive.name == "convert_element_type" and is_narrow(eqn.outvars[0].aval):
        return compat.bind(eqn, wide, new_dtype=jnp.dtype(jnp.float32))
    return compat.bind(eqn, wide)
