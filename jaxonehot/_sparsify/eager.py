"""What acts at once when a loss is replayed outside `jit`: moves, and checks of ids."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxonehot._core.checking import checked_p
from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import all_built, interpret, plain_step


def eager_step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """`plain_step`, except where the equation was staged and would have done more if it had run."""
    if eqn.primitive is checked_p and not compat.is_staged():
        args = all_built(args)
        if not any(map(is_tracer, args)):
            # The ids are known after all, so a bad one raises.
            interpret(compat.bodies(eqn)[0], args, _raising_step)
    if eqn.primitive.name == "device_put":
        # Called anew, a move notes where its array is now, and sends the gradient back there.
        return list(map(jax.device_put, all_built(args), eqn.params["devices"]))
    return plain_step(eqn, args)


def _raising_step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    if eqn.primitive.name == "check":
        return compat.bind(eqn, args, debug=False)
    return plain_step(eqn, args)
