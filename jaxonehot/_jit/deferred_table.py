"""What a step returns in place of an array whose idle steps are pending.

No route gives an old value. The object holds nothing that looks like the array, and computes that
when any code asks: an operator, `jnp` or `np`, `pickle`, or flattening it as a pytree.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxonehot._core.trees import StandIn
from jaxonehot._jit.counters import ReturnedCount
from jaxonehot._jit.pending import (
    DeferredSpec,
    PendingSteps,
    StepHistory,
    all_caught_up,
    caught_up_in_place,
)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _one_caught_up(
    spec: DeferredSpec, number: int, pending: PendingSteps, arrays: list[Array]
) -> Array:
    return all_caught_up(spec, pending, arrays)[number].astype(arrays[number].dtype)


_caught_up_in_place = jax.jit(caught_up_in_place, static_argnums=0, donate_argnums=2)


class ReadFlag:
    """Tells a step that something has brought one of its tables up to date."""

    has_seen_a_read = False


class DeferredArrays:
    """A table, its moments and its average as a step left them, and their place in a history."""

    __slots__ = ("arrays", "counts", "current", "history", "place", "read_flag", "spec")

    def __init__(
        self,
        spec: DeferredSpec,
        arrays: list[Array],
        history: StepHistory,
        place: int,
        counts: list[ReturnedCount],
        read_flag: ReadFlag,
    ) -> None:
        self.spec = spec
        self.arrays = arrays
        self.history = history
        self.place = place
        self.counts = counts
        """The counters that the step returned with them."""
        self.read_flag = read_flag
        self.current: dict[int, Array] = {}
        """Those that have been brought up to date, by their numbers."""

    @property
    def pending(self) -> PendingSteps:
        return self.history.pending(self.place)

    def array(self, number: int, donate: bool) -> Array:
        """The present value of array `number`. With `donate`, all of them catch up in place."""
        self.read_flag.has_seen_a_read |= number not in self.current
        # The result is kept, so it must not belong to a trace that happens to be running.
        with jax.core.eval_context():
            if number not in self.current and donate:
                self._catch_up_in_place()
            if number not in self.current:
                self.current[number] = _one_caught_up(self.spec, number, self.pending, self.arrays)
        return self.current[number]

    def _catch_up_in_place(self) -> None:
        self.arrays = _caught_up_in_place(self.spec, self.pending, self.arrays)
        history = self.spec.start(self.arrays[0])
        last_updates = self.spec.last_updates_at(history.now, self.arrays[0])
        self.history, self.place = history._replace(last_updates=(last_updates,)), 0
        self.current = dict(enumerate(self.arrays)) | self.current


def _of_the_array(name: str) -> Callable[..., Any]:
    def method(self: "DeferredTable", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._array(), name)(*args, **kwargs)

    return method


def _as_stored(name: str) -> property:
    return property(lambda self: getattr(self._stored, name))


@jax.tree_util.register_pytree_node_class
class DeferredTable(StandIn):
    """An array that a step under `jaxonehot.jit` returned, with some idle steps pending.

    Given back to the step, or to another such function that looks it up, it costs the batch. Any
    other use brings all of it up to date, once.
    """

    __slots__ = ("_number", "_record")
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, record: DeferredArrays, number: int) -> None:
        self._record = record
        self._number = number

    @property
    def _stored(self) -> Array:
        return self._record.arrays[self._number]

    def _array(self, donate: bool = False) -> Array:
        return self._record.array(self._number, donate)

    def __jax_array__(self) -> Array:
        return self._array()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(f"A deferred table has no attribute {name!r}.")
        return getattr(self._array(), name)

    def __len__(self) -> int:
        return self.shape[0]

    def block_until_ready(self) -> "DeferredTable":
        """Wait for the step, without bringing the table up to date."""
        self._stored.block_until_ready()
        return self

    def tree_flatten(self) -> tuple[tuple[Array], None]:
        return (self._array(),), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Any:
        return children[0]

    shape, dtype, ndim, size = map(_as_stored, ["shape", "dtype", "ndim", "size"])
    nbytes, sharding, is_deleted = map(_as_stored, ["nbytes", "sharding", "is_deleted"])

    __getitem__, __iter__ = map(_of_the_array, ["__getitem__", "__iter__"])
    __repr__, __str__, __format__ = map(_of_the_array, ["__repr__", "__str__", "__format__"])
    __reduce_ex__, __bool__ = map(_of_the_array, ["__reduce_ex__", "__bool__"])
    __copy__, __deepcopy__ = map(_of_the_array, ["__copy__", "__deepcopy__"])
    __dlpack__, __dlpack_device__ = map(_of_the_array, ["__dlpack__", "__dlpack_device__"])
    __neg__, __pos__, __abs__ = map(_of_the_array, ["__neg__", "__pos__", "__abs__"])
    __eq__, __ne__, __lt__ = map(_of_the_array, ["__eq__", "__ne__", "__lt__"])
    __le__, __gt__, __ge__ = map(_of_the_array, ["__le__", "__gt__", "__ge__"])
    __add__, __radd__ = map(_of_the_array, ["__add__", "__radd__"])
    __sub__, __rsub__ = map(_of_the_array, ["__sub__", "__rsub__"])
    __mul__, __rmul__ = map(_of_the_array, ["__mul__", "__rmul__"])
    __pow__, __rpow__ = map(_of_the_array, ["__pow__", "__rpow__"])
    __mod__, __rmod__ = map(_of_the_array, ["__mod__", "__rmod__"])
    __matmul__, __rmatmul__ = map(_of_the_array, ["__matmul__", "__rmatmul__"])
    __truediv__, __rtruediv__ = map(_of_the_array, ["__truediv__", "__rtruediv__"])
    __floordiv__, __rfloordiv__ = map(_of_the_array, ["__floordiv__", "__rfloordiv__"])


def is_deferred(node: Any) -> bool:
    return isinstance(node, DeferredTable)
