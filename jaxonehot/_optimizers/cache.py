"""Reading an update once, however often it is traced and however many tables it steps.

The key is what the jaxpr says, and not which function made it. So a schedule that has changed since
the last trace is read anew, and two tables that are stepped alike share one row program even if
their heights differ.

A program that holds a constant or a Python function has no key. It could hold a tracer, which must
not outlive its trace.
"""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.custom_derivatives import has_own_derivative
from jaxonehot._optimizers.row_steps import Rows, RowStep

T = TypeVar("T")

_MOST_ENTRIES = 256

_entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


class _HasNoKey(Exception):
    """Some part of a program cannot be compared by its value."""


def cached(make_key: Callable[[], Hashable], make: Callable[[], T]) -> T:
    """`make()`, or what it gave for an equal key."""
    try:
        # These two settings change what a trace gives, and no jaxpr records them.
        key = make_key(), jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh()  # type: ignore[attr-defined]
        hash(key)
    except (_HasNoKey, TypeError):  # A parameter of any primitive may refuse to be hashed.
        return make()
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
            return _entries[key]
    result = make()
    with _lock:
        _entries[key] = result
        if len(_entries) > _MOST_ENTRIES:
            _entries.popitem(last=False)
    return result


def key_of_program(program: Program) -> Hashable:
    """Programs with equal keys compute the same."""
    if program.consts:
        raise _HasNoKey
    names = _Names()
    inputs = names.of([*program.constvars, *program.invars])
    eqns = [(_of_operation(e), names.of(e.invars), names.of(e.outvars)) for e in program.eqns]
    return inputs, tuple(eqns), names.of(program.outvars)


def key_of_steps(inputs: Sequence[Any], steps: Sequence[RowStep], results: Sequence[Rows]) -> Any:
    """The same for the steps of one row. It leaves out how many rows there are."""
    names = _Names()
    given = names.of(inputs)
    keys = [(_of_operation(s.eqn), names.of(s.operands), names.of(s.results)) for s in steps]
    return given, tuple(keys), names.of(results)


def key_of_operation(eqn: Eqn) -> Hashable:
    """What `eqn` does, but for the shapes of its results. Failing that, `eqn` itself."""
    try:
        key = _of_operation(eqn)
        hash(key)
    except (_HasNoKey, TypeError):
        return eqn
    return key


class _Names:
    """Calls each value by its type, and by the order in which it first appears."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def of(self, values: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple(map(self._name, values))

    def _name(self, value: Any) -> Hashable:
        if isinstance(value, Literal):
            return value.aval, np.asarray(value.val).tobytes()
        number = self._numbers.setdefault(value, len(self._numbers))
        if isinstance(value, Rows):
            aval: Any = value.var.aval
            return number, value.axes, value.row_shape, aval.dtype, aval.weak_type
        return number, value.aval


def _of_operation(eqn: Eqn) -> Hashable:
    if eqn.effects or has_own_derivative(eqn) or eqn.primitive.name == compat.HIGH_LEVEL_CALL:
        raise _HasNoKey
    # These two parameters would bring the table's height into the key of a row's steps. The type of
    # the result, which is in the key too, says all that they do.
    params = {name: x for name, x in eqn.params.items() if name not in ("shape", "new_sizes")}
    return eqn.primitive, eqn.ctx, _of_parameter(tuple(params.items()))


def _of_parameter(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        return key_of_program(compat.program_of(value))
    if isinstance(value, tuple | list):
        return tuple(map(_of_parameter, value))
    if callable(value) and not isinstance(value, jax.sharding.Mesh):
        raise _HasNoKey
    return value
