"""Many steps in a `scan`, a `fori_loop` or a `while_loop`, whose carry then holds the histories."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, Var

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import built, variables
from jaxonehot._jaxpr.sources import Site
from jaxonehot._jit.reading import ReadingProgram
from jaxonehot._jit.stages import body_of, carries_of
from jaxonehot._jit.update import TableGroup, Values
from jaxonehot._optimizers.rounding import Seed, split_seed

if TYPE_CHECKING:
    from jaxonehot._jit.step import StagedStep, Verdict


class LoopStage:
    """A loop whose body is the `step` of some tables. It runs as an `UpdateStage` does."""

    def __init__(self, eqn: Eqn, step: "StagedStep") -> None:
        self._eqn = eqn
        self._step = step
        self._carries = carries_of(eqn)
        _, operands = body_of(eqn)
        self._outside = dict(zip(step.program.invars, operands, strict=True))
        first = len(eqn.invars) - len(operands)
        self._carried = [step.program.invars[carry.operand - first] for carry in self._carries]
        self.groups = list(map(self._from_outside, step.groups))

    @property
    def verdicts(self) -> dict[Var, "Verdict"]:
        return {self._outside[var]: verdict for var, verdict in self._step.verdicts.items()}

    @property
    def looked_up(self) -> list[Var]:
        return [self._outside[var] for var in self._step.looked_up]

    @property
    def whole_reads(self) -> dict[Var, Site | None]:
        """All the operands, but for the constants that the body only looks up."""
        first = len(self._eqn.invars) - len(self._outside)
        num_constants = self._carries[0].operand - first
        constants = itertools.islice(self._outside, num_constants)
        looked_up = {var for var in constants if var not in self._step.whole_reads}
        whole = [x for var, x in self._outside.items() if var not in looked_up]
        return dict.fromkeys(variables([*self._eqn.invars[:first], *whole]))

    def _from_outside(self, group: TableGroup) -> TableGroup:
        """A group of the body, in terms of the loop's operands and results."""
        result_of = dict(zip(self._carried, self._eqn.outvars, strict=False))
        arrays = {self._outside[var]: result_of[var] for var in group.arrays}
        return group._replace(arrays=arrays, deferred=tuple(map(self._outside.get, group.deferred)))  # type: ignore[arg-type]

    def run(
        self, values: Values, stored: Values, histories: Sequence[Any], seed: Seed | None
    ) -> tuple[Values, list[Any]]:
        step = self._step
        value_of = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        stepped = {var for group in step.groups for var in group.arrays}
        given = {
            var: stored[x] if var in stepped else value_of(x) for var, x in self._outside.items()
        }

        def turn(state: Any, entries: Mapping[int, Array]) -> tuple[Any, list[Any]]:
            carry, histories, seed = state
            inputs = given | dict(zip(self._carried, carry, strict=True))
            inputs |= {step.program.invars[position]: entry for position, entry in entries.items()}
            outputs, histories = step.run(list(inputs.values()), histories, seed)
            outputs = list(map(built, outputs))
            seed = None if seed is None else split_seed(seed, -2)
            return (outputs[: len(carry)], histories, seed), outputs[len(carry) :]

        start = [built(given[var]) for var in self._carried], list(histories), seed
        if self._eqn.primitive.name == "scan":
            first = self._carries[-1].operand + 1
            stacked = list(enumerate(given.values()))[first:]
            xs = {position: built(x) for position, x in stacked}
            (carry, histories, _), ys = compat.scan_like(self._eqn, turn, start, xs)
        else:
            goes_on = self._condition(value_of)
            carry, histories, _ = lax.while_loop(goes_on, lambda state: turn(state, {})[0], start)
            ys = []
        return dict(zip(self._eqn.outvars, [*carry, *ys], strict=True)), list(histories)

    def _condition(self, value_of: Callable[[Var], Any]) -> Callable[[Any], Array]:
        """The condition of a `while_loop`, which may look the tables up too."""
        condition, count = compat.while_condition(self._eqn)
        constants = list(map(value_of, self._eqn.invars[:count]))

        def goes_on(state: Any) -> Array:
            carry, histories, _ = state
            values = dict(zip(self._carried, carry, strict=True))
            current = self._step.as_seen(values, histories)
            return jnp.asarray(
                built(ReadingProgram(condition).run([*constants, *current.values()])[0])
            )

        return goes_on
