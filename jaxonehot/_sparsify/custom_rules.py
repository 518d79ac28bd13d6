"""Users' own derivative rules, which JAX calls long after the function around them was traced.

The rewrite must know two things of such a rule. If it is not linear, as one that clips a gradient
is not, a lookup cannot be pushed through it. If it closes over a value of the loss, the loss cannot
be traced first and differentiated later. Both show when the rule itself is traced.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._core.trees import partition
from jaxonehot._jaxpr import compat, tracers
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import has_bodies
from jaxonehot._jaxpr.interpreter import plain_step, trace
from jaxonehot._jaxpr.sources import is_library_call
from jaxonehot._sparsify.sparsity import gives_zeros


def vjp(fun: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`jax.vjp`, with all the residuals as JAX arrays.

    A traced rule saves its constants as NumPy arrays, but its backward half may use `.at` on them.
    """

    def as_jax_array(leaf: Any) -> Any:
        is_numeric = getattr(leaf, "dtype", jax.dtypes.float0) != jax.dtypes.float0
        return jnp.asarray(leaf) if is_numeric and not isinstance(leaf, jax.Ref) else leaf

    result, pullback, *aux = jax.vjp(fun, *args, has_aux=has_aux)  # type: ignore[call-overload]
    return result, jax.tree.map(as_jax_array, pullback), *aux


def has_linear_pullback(eqn: Eqn) -> bool:
    """Whether each `custom_vjp` rule in `eqn` does only linear operations to its cotangents."""
    calls = [x for x in _users_rules([eqn]) if compat.operation_name(x) == "custom_vjp_call"]
    try:
        return all(gives_zeros(_pullback_program(x), len(x.invars)) for x in calls)
    except Exception:
        # A rule may refuse to be traced. If that matters, it recurs when JAX calls the rule.
        return False


def close_over(program: Program, its_trace: Any) -> bool:
    """Whether a rule in `program` holds a value of the trace that made it, which has ended."""
    for eqn in _users_rules(program.eqns):
        try:
            if any(tracers.belongs_to(x, its_trace) for x in _pullback_program(eqn).consts):
                return True
        except jax.errors.UnexpectedTracerError:
            return True
        except Exception:
            # A rule may refuse to be traced, or to be differentiated. If that matters, it recurs.
            continue
    return False


def _users_rules(eqns: Iterable[Eqn]) -> Iterator[Eqn]:
    """The calls with a custom rule that may hold a user's code, at any depth in `eqns`."""
    for eqn in eqns:
        if (name := compat.operation_name(eqn)) in compat.CUSTOM_CALLS:
            # The rule of `odeint` calls the user's function. That of `relu` is not worth a look.
            if name == "custom_vjp_call" or not is_library_call(eqn):
                yield eqn
        elif has_bodies(eqn):
            for body in compat.bodies(eqn):
                yield from _users_rules(body.eqns)


def _pullback_program(eqn: Eqn) -> Program:
    """From the operands and the results' cotangents, the cotangents of the operands."""

    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.inexact)
    first = eqn.params.get("num_consts", 0)

    def pullback(operands: list[Array], cotangents: list[Array]) -> list[Array]:
        has_cotangent = [i >= first and is_float(x) for i, x in enumerate(operands)]
        primals, combine = partition(operands, has_cotangent)
        call = lambda primals: list(filter(is_float, plain_step(eqn, combine(primals))))
        return list(map(jnp.asarray, vjp(call, primals)[1](cotangents)[0]))

    results = [var.aval for var in eqn.outvars if is_float(var.aval)]
    return trace(pullback, [var.aval for var in eqn.invars], results)[0]
