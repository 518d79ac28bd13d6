"""How the forward program uses each of its inputs: only by lookups, or also as a whole."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import live_eqns
from jaxonehot._kernels import pool_p
from jaxonehot._transforms.windows import READS, is_lookup, windows_of


class Use(NamedTuple):
    """What is done with one value. The default is nothing."""

    axes: frozenset[int] = frozenset()
    """The axes along which it is looked up."""
    transformed: bool = False
    """Whether it is cast, scaled or the like before a lookup."""
    whole: tuple[Eqn | None, ...] = ()
    """The first operation that needs all of it, if one does; None for being returned."""

    def join(self, other: "Use") -> "Use":
        # Someone else's rule may be a lookup after all, so it is the last to be blamed.
        whole = tuple(sorted((*self.whole, *other.whole), key=_is_custom_call))[:1]
        return Use(self.axes | other.axes, self.transformed or other.transformed, whole)

    @property
    def only_looked_up(self) -> bool:
        return self.axes == {0} and not self.whole


_RETURNED = Use(whole=(None,))


def _is_custom_call(eqn: Eqn | None) -> bool:
    return eqn is not None and eqn.primitive.name in compat.CUSTOM_CALLS


def input_uses(program: Program, results: Sequence[Use] | None = None) -> list[Use]:
    """The use of each input of `program`, given the uses of its results."""
    uses: dict[Any, Use] = {}

    def record(atoms: Sequence[Any], found: Sequence[Use]) -> None:
        for atom, use in zip(atoms, found, strict=True):
            if not isinstance(atom, Literal):
                uses[atom] = use.join(uses.get(atom, Use()))

    record(program.outvars, [_RETURNED] * len(program.outvars) if results is None else results)
    for eqn in reversed(live_eqns(program)):
        found = _operand_uses(eqn, [uses.get(var, Use()) for var in eqn.outvars])
        record(
            eqn.invars,
            [use._replace(whole=(eqn,)) if use.whole == (None,) else use for use in found],
        )
    return [uses.get(var, Use()) for var in program.invars]


def _operand_uses(eqn: Eqn, results: list[Use]) -> list[Use]:
    name, whole = eqn.primitive.name, [Use(whole=(eqn,))] * len(eqn.invars)
    if eqn.primitive is pool_p:
        return [Use(frozenset([eqn.params["mapped"]])), *whole[1:]]
    if name in READS and (windows := windows_of(eqn)):
        return [Use(frozenset([windows.axis] if is_lookup(eqn, windows) else [])), *whole[1:]]
    if name in (*compat.ELEMENTWISE, "broadcast_in_dim") and (
        results[0].axes or not results[0].whole
    ):
        return [_through(eqn, var, results[0]) for var in eqn.invars]
    if name in (*compat.PLACEMENTS, "device_put"):
        return results
    if name in compat.CALLS:
        return input_uses(compat.bodies(eqn)[0], results)
    if name in (*compat.CHECKPOINTS, "shard_map"):
        return input_uses(compat.bodies(eqn)[0])
    if name == "scan":
        consts, _ = compat.scan_counts(eqn)
        return input_uses(compat.bodies(eqn)[0])[:consts] + whole[consts:]
    if name == "cond":
        uses = [Use()] * (len(whole) - 1)
        for branch in compat.bodies(eqn):
            uses = list(map(Use.join, uses, input_uses(branch)))
        return [whole[0], *uses]
    return whole


def _through(eqn: Eqn, operand: Any, result: Use) -> Use:
    """The use of an operand of an elementwise operation or a broadcast."""
    shape, wanted = operand.aval.shape, eqn.outvars[0].aval.shape
    places = list(eqn.params.get("broadcast_dimensions", range(len(shape))))
    if all(axis in places and shape[places.index(axis)] == wanted[axis] for axis in result.axes):
        return Use(frozenset(map(places.index, result.axes)), True, result.whole)
    return Use(whole=(eqn,))
