"""One loop that replays a jaxpr, some of whose values stand for arrays that are never built.

Every pass in this package is `interpret` with a handler of its own, which treats the equations that
it knows and leaves the rest to `plain_step`. This one turns each sine into a cosine:

    def step(eqn, args):
        return [jnp.cos(built(args[0]))] if eqn.primitive.name == "sin" else plain_step(eqn, args)

    interpret(program, args, step)

A handler may return a `Symbolic` in place of an array. `plain_step` builds any that it is given, so
an equation that the handler does not know still gets the right values.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxonehot._core.sharding import vary_over
from jaxonehot._core.trees import Combine, partition
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program

EqnHandler = Callable[[Eqn, list[Any]], Sequence[Any]]
"""Gives the results of one equation from its operands."""


class ShardMapOperand(NamedTuple):
    """How a value enters a `shard_map`: as a pytree of arrays, which are split by their specs."""

    arrays: Any
    specs: Any
    inside: Callable[[Any], Any] = lambda block: block
    """From one device's blocks of the arrays, what stands for the value there."""


class Symbolic(abc.ABC):
    """An array that is known by its structure. Building it is always right, only slower."""

    slicer: Callable[[Array], Any] | None = None
    """If it is set, it gives one entry of axis 0, and a `scan` over the array need not build it."""

    @abc.abstractmethod
    def build(self) -> Array:
        """The array that it stands for."""

    def in_blocks(self, eqn: Eqn, position: int) -> ShardMapOperand:
        """How it enters the `shard_map` of which it is an operand."""
        return ShardMapOperand(self.build(), eqn.params["in_specs"][position])


def built(value: Any) -> Any:
    """`value` as an array, if it is symbolic."""
    return value.build() if isinstance(value, Symbolic) else value


def all_built(values: Iterable[Any]) -> list[Any]:
    return [built(value) for value in values]


def plain_step(eqn: Eqn, args: Sequence[Any]) -> list[Any]:
    """The default rule: build the operands and do what JAX would."""
    with eqn.ctx.manager:
        return compat.bind(eqn, all_built(args))


def live_eqns(program: Program) -> list[Eqn]:
    """The equations that have an effect or lead to a result."""
    needed = set(variables(program.outvars))
    live = []
    for eqn in reversed(program.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            live.append(eqn)
    return live[::-1]


def variables(atoms: Iterable[Any]) -> list[Any]:
    """`atoms` without the literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


@contextlib.contextmanager
def as_part_of(eqn: Eqn) -> Iterator[None]:
    """Give the operations that are done meanwhile the source line and the settings of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        yield


def interpret(program: Program, args: Sequence[Any], step: EqnHandler = plain_step) -> list[Any]:
    """The results of `program`, each equation being done by `step`."""
    env = dict(zip([*program.constvars, *program.invars], [*program.consts, *args], strict=True))
    eqns = live_eqns(program)
    last_use = {var: eqn for eqn in eqns for var in variables(eqn.invars)}
    last_use.update(dict.fromkeys(variables(program.outvars)))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in eqns:
        with as_part_of(eqn):
            results = step(eqn, [read(atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))
        for var in variables(eqn.invars):
            if last_use[var] is eqn:  # Outside `jit` this frees the array.
                env.pop(var, None)
    return [read(atom) for atom in program.outvars]


def trace(fun: Callable[..., Any], *args: Any) -> tuple[Program, Combine]:
    """The program of `fun`, and a function that makes its result from the program's.

    The result may hold things that are no arrays; they are passed on as they are.
    """
    combiners = []

    def arrays_of(*args: Any) -> list[Any]:
        arrays, combine = partition(fun(*args), lambda leaf: isinstance(leaf, jax.Array))
        combiners.append(combine)
        return arrays

    program = compat.program_of(jax.make_jaxpr(arrays_of)(*args))
    return program, combiners[0]


def live_program(fun: Callable[..., Any], *args: Any) -> Program:
    """The program of `fun`, to be read and not run. No equation has an operand that it ignores."""
    jaxpr = jax.make_jaxpr(fun)(*args).jaxpr
    return compat.program_of(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0])


def conform(x: Array, aval: Any) -> Array:
    """`x` with the dtype and placement of `aval`, as the equations after it expect."""
    x = jnp.asarray(x)
    if x.dtype != aval.dtype:
        x = x.astype(aval.dtype)
    x = vary_over(x, aval.manual_axis_type.varying)
    if aval.sharding.mesh.explicit_axes and jax.typeof(x).sharding != aval.sharding:
        x = jax.sharding.reshard(x, aval.sharding)
    return x
