"""What acts at once when a loss is replayed outside `jit`: moves, and checks of ids."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxonehot._core.ids import CHECK_SCOPE
from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import all_built, plain_step


def eager_step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """`plain_step`, except where the equation was staged and would have done more if it had run."""
    name = eqn.primitive.name
    is_id_check = name == "check" and CHECK_SCOPE in str(eqn.source_info.name_stack)
    if is_id_check and not any(map(is_tracer, args)):
        # The ids are known after all, so a bad one raises.
        return compat.bind(eqn, all_built(args), debug=False)
    if name == "device_put":
        # Called anew, a move notes where its array is now, and sends the gradient back there.
        return list(map(jax.device_put, all_built(args), eqn.params["devices"]))
    return plain_step(eqn, args)
