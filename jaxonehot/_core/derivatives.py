"""Giving a computation other derivatives than JAX would find in it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def with_value(original: Array, value: Array) -> Array:
    """`value`, with the derivative of `original`. The two are equal, but `value` is cheaper."""
    return value


@with_value.defjvp
def _with_value_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return with_value(*primals), tangents[0]


def with_forward_mode(
    rule: Callable[..., Any], nondiff_argnums: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """Wrap a `jax.custom_vjp` function so that `jvp`, `jacfwd` and `hessian` accept it too.

    The tangent is the transpose of the rule's pullback, which must therefore be built from
    linear operations that JAX can transpose. Each argument is an array or None, except for the
    static ones, which come first and are listed in `nondiff_argnums`.
    """
    count = len(nondiff_argnums)
    if nondiff_argnums != tuple(range(count)):
        raise ValueError(f"Static arguments must come first, got {nondiff_argnums}.")

    def call(*args: Any) -> Any:
        return rule(*args)

    def jvp(*args: Any) -> tuple[Any, Any]:
        *static, primals, tangents = args
        # An argument with no tangent is left out. Its cotangent would be wasted work, and could
        # give NaN as 0 * inf.
        moving = [i for i, tangent in enumerate(tangents) if _is_perturbed(tangent)]

        def restricted(*values: Any) -> Any:
            given = dict(zip(moving, values, strict=True))
            return rule(*static, *(given.get(i, primal) for i, primal in enumerate(primals)))

        out, pullback = jax.vjp(restricted, *(primals[i] for i in moving))
        (tangent_out,) = jax.linear_transpose(pullback, out)(tuple(tangents[i] for i in moving))
        return out, tangent_out

    call.__name__ = call.__qualname__ = getattr(rule, "__name__", "call")
    wrapped = jax.custom_jvp(call, nondiff_argnums=nondiff_argnums)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def _is_perturbed(tangent: Any) -> bool:
    if tangent is None or isinstance(tangent, SymbolicZero):
        return False
    return tangent.dtype != jax.dtypes.float0
