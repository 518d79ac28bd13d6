"""What acts at once when a program is replayed outside `jit`: moves, and checks of ids."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxonehot._core.ids import CHECK_SCOPE
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import all_built, built, plain_step
from jaxonehot._transforms.rows import Sparse


def forward_step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """`plain_step`, but a bad id that is concrete raises, and a move notes where its array is now,
    to send the gradient back there.
    """
    is_id_check = eqn.primitive.name == "check" and CHECK_SCOPE in str(eqn.source_info.name_stack)
    if is_id_check and not any(isinstance(arg, jax.core.Tracer) for arg in args):
        return compat.bind(eqn, all_built(args), debug=False)
    if eqn.primitive.name != "device_put":
        return plain_step(eqn, args)
    return list(map(jax.device_put, all_built(args), eqn.params["devices"]))


def move_back(eqn: Eqn, args: list[Any], keep: list[bool], _: Any) -> list[Any]:
    """Of a gradient that is kept sparse only the ids and rows move, to all of a table's devices."""

    def move(x: Any, is_kept: bool, place: Any, var: Any) -> Any:
        if not is_kept:
            return jax.device_put(built(x), place)
        if isinstance(place, jax.NamedSharding):
            place = place.update(spec=jax.P())
        return Sparse(jax.device_put(x.parts, place) if isinstance(x, Sparse) else (), var.aval)

    return list(map(move, args, keep, eqn.params["devices"], eqn.outvars))
