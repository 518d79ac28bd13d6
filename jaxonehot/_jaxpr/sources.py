"""Which line of a user's code made an equation, or raised an error."""

import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxonehot._jaxpr.compat import Eqn, Program, callers, operation_name

_FRAMEWORKS = ("jax", "jaxonehot", "optax", "flax", "equinox", "haiku", "keras")


def _directories(packages: Sequence[str]) -> tuple[str, ...]:
    """Where those of `packages` that are loaded have their files."""
    paths = [path for name in packages for path in getattr(sys.modules.get(name), "__path__", ())]
    return tuple(path + os.sep for path in paths)


class Site(NamedTuple):
    """An operation, and the equation whose traceback leads to the user's line."""

    operation: Eqn
    located_by: Eqn
    calls_entered: int = 0
    """How many calls an analysis has carried it into. It is not in their bodies."""

    @classmethod
    def of(cls, eqn: Eqn) -> "Site":
        return cls(eqn, eqn)

    def carried_into_call(self) -> "Site":
        return self._replace(calls_entered=self.calls_entered + 1)

    def seen_from(self, call: Eqn) -> "Site":
        """This site, as it comes out of the body of `call`.

        A jitted function is traced once. So the tracebacks inside one of JAX's own lead to its
        first caller, who may be someone else. A framework's `jit` may hold the user's own code.
        """
        if self.calls_entered:
            return self._replace(calls_entered=self.calls_entered - 1)
        if call.primitive.name != "jit":
            return self
        file_name = call.params["jaxpr"].jaxpr.debug_info.func_filename or ""
        if file_name.startswith(_directories(["jax", "jaxonehot"])) or not self._users_frame():
            return self._replace(located_by=call)
        return self

    def __str__(self) -> str:
        text = f"`{operation_name(self.operation)}`"
        frame = self._users_frame()
        if frame is None:
            return text
        text += f" at {frame.file_name}:{frame.line_num}"
        line = linecache.getline(frame.file_name, frame.line_num).strip()
        return f"{text} (`{line}`)" if line else text

    def _users_frame(self) -> Any:
        """The innermost frame that is no framework's, or None."""
        frameworks = _directories(_FRAMEWORKS)
        frames = callers(self.located_by)
        return next((frame for frame in frames if not frame.file_name.startswith(frameworks)), None)


def body_as_called(call: Eqn, body: Program) -> Program:
    """`body`, for inlining: each equation leads to the line that `Site.seen_from` would give."""
    sources = [Site.of(eqn).seen_from(call).located_by.source_info for eqn in body.eqns]
    pairs = zip(body.eqns, sources, strict=True)
    return body._replace(eqns=[eqn.replace(source_info=source) for eqn, source in pairs])


def is_raised_by_us(error: BaseException) -> bool:
    """Whether the last code to run before `error`, other than JAX's, was this package's."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    outside_jax = [name for name in files if not name.startswith(_directories(["jax"]))]
    return outside_jax[-1].startswith(_directories(["jaxonehot"]))
