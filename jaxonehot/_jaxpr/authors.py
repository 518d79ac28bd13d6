"""Which function made an equation, read from the Python frames that JAX keeps with it.

Only the wording of errors depends on this.
"""

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn


def functions_that_made(eqn: Eqn) -> list[str]:
    """The qualified names of the functions that were running, innermost first.

    JAX's own functions and ours are left out.
    """
    return [frame.function_name for frame in compat.callers(eqn)]
