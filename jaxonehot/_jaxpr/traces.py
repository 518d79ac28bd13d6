"""Computing with a value later, in the trace in which it was made."""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.extend.core import set_current_trace, take_current_trace

from jaxonehot._core.trees import is_tracer


class TraceRef:
    """The trace that is current when this is made. It does not keep that trace alive."""

    def __init__(self) -> None:
        trace = _current()
        self._trace = None if trace is None else weakref.ref(trace)

    def is_current(self) -> bool:
        return self._trace is not None and self._trace() is _current()

    def resumed_for(self, values: Iterable[Any]) -> AbstractContextManager[Any]:
        """A context in which `values` can be used, even if JAX has set the current trace aside."""
        if not _is_set_aside():
            return nullcontext()
        trace = None if self._trace is None else self._trace()
        if trace is None or not any(map(is_tracer, values)):
            return jax.core.eval_context()
        return set_current_trace(trace)


def _current() -> Any:
    with take_current_trace() as trace:
        return trace


def _is_set_aside() -> bool:
    """What stands in for a trace that was taken is None or the eager one, by JAX's version."""
    with take_current_trace() as trace:
        return trace is _current()
