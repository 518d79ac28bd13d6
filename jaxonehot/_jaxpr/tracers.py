"""Which trace is running, and how to compute in another one.

JAX records each operation in the innermost trace, such as that of a `scan`'s body, and the result
dies with that trace. A value that is computed on demand and then cached must outlive whoever asks
for it first, so it is computed in the trace in which its operands were made.
"""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import find_top_trace, set_current_trace, take_current_trace

from jaxonehot._core.trees import is_tracer


def current_trace() -> Any:
    """The trace that records operations now, for `in_trace`."""
    return find_top_trace(())


with jax.core.eval_context():
    _EAGER = find_top_trace(())


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_eager() -> bool:
    """Whether no transform is running."""
    return current_trace() is _EAGER


# JAX does not publish the settings that key its own caches, but `linear_util.cache` uses the same
# key. So a cached function that makes a new object gives one for each state of them.
_OBJECT = linear_util.wrap_init(object, debug_info=jax.api_util.debug_info("", lambda: 0, (), {}))
_once_for_each_state = linear_util.cache(lambda _: object())


def settings() -> object:
    """One object for each state of the settings under which JAX would trace a function anew."""
    return object() if is_jit_disabled() else _once_for_each_state(_OBJECT)


def in_trace(trace: Any) -> AbstractContextManager[Any]:
    """A context that records operations in `trace`, which may be an outer one but must be live."""
    return set_current_trace(trace)


def in_trace_of(tracer: Any) -> AbstractContextManager[Any]:
    """A context that records operations in the trace of `tracer`, even if that is an outer one.

    Their results live exactly as long as `tracer` does, so keeping them beside it leaks nothing.
    """
    return set_current_trace(tracer._trace)


def belongs_to(value: Any, trace: Any) -> bool:
    """Whether `value` is a tracer of `trace`."""
    return isinstance(value, jax.core.Tracer) and value._trace is trace


def concrete_value(value: Any) -> Any:
    """`value` itself, or the array behind it as under a bare `jax.grad`. None if it has none."""
    if isinstance(value, jax.core.Tracer):
        return value.to_concrete_value()
    return value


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
    """Whether JAX has taken the current trace away, as `take_current_trace` does.

    What then stands in for it is None or the eager trace, by JAX's version. Either way, taking it
    once more changes nothing.
    """
    with take_current_trace() as trace:
        return trace is _current()
