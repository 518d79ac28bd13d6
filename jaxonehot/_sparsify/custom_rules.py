"""Users' own derivative rules, which JAX calls long after the function around them was traced."""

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
    """`jax.vjp`. A traced rule saves its constants as NumPy arrays, but is written for JAX's."""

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
        moving, combine = partition(
            operands, [i >= first and is_float(x) for i, x in enumerate(operands)]
        )
        call = lambda moving: list(filter(is_float, plain_step(eqn, combine(moving))))
        return list(map(jnp.asarray, vjp(call, moving)[1](cotangents)[0]))

    results = [var.aval for var in eqn.outvars if is_float(var.aval)]
    return trace(pullback, [var.aval for var in eqn.invars], results)[0]
