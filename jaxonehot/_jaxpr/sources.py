"""Which line of a user's code made an equation, or raised an error.

JAX keeps a Python traceback with each equation, and that is what these functions read.
"""

import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, callers, operation_name

_FRAMEWORKS = (
    "jax",
    "jaxonehot",
    "optax",
    "flax",
    "equinox",
    "haiku",
    "keras",
    "diffrax",
    "lineax",
)


def _directories(packages: Sequence[str]) -> tuple[str, ...]:
    """Where those of `packages` that are loaded have their files."""
    paths = [path for name in packages for path in getattr(sys.modules.get(name), "__path__", ())]
    return tuple(path + os.sep for path in paths)


class Site(NamedTuple):
    """An operation, and the equations in whose bodies it stands, from the innermost outwards.

    It prints as its name and the user's line, as in "`cumsum` at model.py:12 (`h = W.cumsum(0)`)".
    """

    operation: Eqn
    enclosing: tuple[Eqn, ...] = ()

    def __str__(self) -> str:
        text = f"`{operation_name(self.operation)}`"
        frame = self._users_frame()
        if frame is None:
            return text
        text += f" at {frame.file_name}:{frame.line_num}"
        line = linecache.getline(frame.file_name, frame.line_num).strip()
        return f"{text} (`{line}`)" if line else text

    def _users_frame(self) -> Any:
        """The innermost frame that is no framework's, or None.

        A jitted function is traced once. So the tracebacks inside one of JAX's own lead to its
        first caller, who may be someone else. A framework's `jit` may hold the user's own code.
        """
        frame = _users_frame(self.operation)
        for call in self.enclosing:
            if frame is None or (call.primitive.name == "jit" and is_library_call(call)):
                frame = _users_frame(call)
        return frame


def _users_frame(eqn: Eqn) -> Any:
    frameworks = _directories(_FRAMEWORKS)
    frames = (frame for frame in callers(eqn) if not frame.file_name.startswith(frameworks))
    return next(frames, None)


def is_library_call(eqn: Eqn) -> bool:
    """Whether `eqn` is a `jit` or a custom call of a function of JAX's or of ours."""
    body = eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")
    file_name = (body and body.jaxpr.debug_info.func_filename) or ""
    return file_name.startswith(_directories(["jax", "jaxonehot"]))


def is_raised_by_us(error: BaseException) -> bool:
    """Whether the last code to run before `error`, other than JAX's, was this package's."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    outside_jax = [name for name in files if not name.startswith(_directories(["jax"]))]
    return outside_jax[-1].startswith(_directories(["jaxonehot"]))


def functions_that_made(eqn: Eqn) -> list[str]:
    """The qualified names of the functions that were running, innermost first.

    JAX's own functions and ours are left out. Only the wording of errors depends on this.
    """
    return [frame.function_name for frame in compat.callers(eqn)]
