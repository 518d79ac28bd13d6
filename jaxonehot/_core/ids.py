"""The rules for ids, and their checks.

After `canonical_ids`, an id is one of three things:

- a class, `0 <= id < num_classes`;
- `PAD`, which is nothing: a zero row, no gradient, and not counted;
- bad, which only a traced id can be. It gives NaN in its output and never names a row.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxonehot._core.containers import UnequalRows, to_numpy

PAD: int = -1
"""The id that stands for nothing.

Encodings, quantized tables, the losses and the layers all read an id in this way:

| Id | Meaning |
|---|---|
| `0 <= id < num_classes`, in any integer dtype | That class |
| `PAD`, the value given as `padding=`, or a masked entry of a NumPy array | Padding |
| Any other, concrete | A `ValueError` with the value, its position and the range |
| Any other, traced | A bad id: NaN in that output, and no row of a table is written for it |
| A float or boolean dtype | A `TypeError`. To treat such values as labels, use `onehot` |

Padding gives a row of zeros and no gradient, is not counted in a mean, and touches no row of a
table. It is a mask and not a zero weight, so an infinity or a NaN beside it does no harm.
`padding=` is a value and not a position: unlike PyTorch's `padding_idx`, -1 never means the last
row. `PAD` is padding whatever `padding=` is. A null in a column of ids is an error, so fill it with
`PAD` first.

A bad id gives NaN for its example in `x @ table`, `pool`, `todense`, `sum(-1)`, the losses and the
scores of `top_k`. It makes all of `x.T @ y` and `sum(0)` NaN. An integer result, such as `argmax`,
gets its dtype's least value, or its greatest if it is unsigned.

`jax.debug_nans` finds a bad id. Up to JAX 0.12.1 `checkify` reports it too, also from inside `scan`
or `vmap`; from 0.12.2 it passes over the primitives of other libraries. Without `checkify` the
check compiles to nothing. `check=False` hides it from `checkify`, and changes nothing else.
Indexing, reshaping and `pool` never check again.

Ids are checked in their own dtype and then stored as int32. More than `2**31 - 1` classes need
`jax_enable_x64`, and are stored as int64. Without that option, `jax.jit` and `jnp.asarray` cut an
int64 array to 32 bits before it can be checked, so build the encoding from the NumPy array first.
"""

_OUT_OF_RANGE = (
    "{what} got id {value} at position {position}, outside the range 0 <= id < {num_classes}. "
    "Ids are 0-based; mark padding with jaxonehot.PAD (-1) or pass its value as padding=."
)


def id_dtype(num_classes: int) -> np.dtype:
    """The narrowest of int32 and int64 that holds every id, and `num_classes` itself."""
    if num_classes <= np.iinfo(np.int32).max:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"{num_classes:,} rows need 64-bit ids. "
            "Call jax.config.update('jax_enable_x64', True) at start-up, or use fewer rows."
        )
    return np.dtype(np.int64)


def static_count(count: Any, name: str) -> int:
    """`count` as a Python int that is at least 0."""
    try:
        if isinstance(count, bool | np.bool_):
            raise TypeError
        count = operator.index(count)
    except TypeError:
        raise TypeError(
            f"{name} must be a Python integer, got {count!r}. "
            "Under jax.jit, close over it or list it in static_argnums."
        ) from None
    if count < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}.")
    return count


def canonical_ids(
    ids: Any, num_classes: int, *, padding: int = PAD, what: str, check: bool = True
) -> Any:
    """`ids` as an array of `id_dtype(num_classes)`, with `padding` turned into `PAD`.

    A JAX array stays one. Anything else is copied into a NumPy array.
    A bad id raises when concrete. When traced it stays out of range, and `checkify` reports it
    unless `check` is false. `what` names the caller in errors.
    """
    if isinstance(padding, bool) or not isinstance(padding, int | np.integer):
        raise TypeError(f"padding must be a Python integer, got {padding!r}.")
    ids = _integer_array(ids, what)
    if isinstance(ids, np.ndarray):
        return np.asarray(_canonical(ids, num_classes, int(padding), what, np))
    if isinstance(ids, jax.core.Tracer):
        return _canonical(ids, num_classes, int(padding), what, jnp, check)
    with jax.ensure_compile_time_eval():
        return _canonical(ids, num_classes, int(padding), what, jnp)


def host_ids(ids: Any, num_classes: int, *, padding: int = PAD, what: str) -> np.ndarray:
    """`canonical_ids` for concrete ids, as a NumPy array wherever they were."""
    return _canonical(np.asanyarray(_integer_array(ids, what)), num_classes, padding, what, np)


def is_class(ids: Array, num_classes: int) -> Array:
    """Where canonical `ids` name a class."""
    return (ids >= 0) & (ids < num_classes)


def is_bad(ids: Array, num_classes: int) -> Array:
    """Where canonical `ids` are neither a class nor `PAD`."""
    return (ids < PAD) | (ids >= num_classes)


def past_the_end(ids: Array, num_classes: int) -> Array:
    """Send all that is no class to `num_classes`.

    JAX's "fill" and "drop" modes wrap a negative id, so these are the ids to give them.
    """
    return jnp.where(is_class(ids, num_classes), ids, num_classes)


def poison(values: Array, bad: Array) -> Array:
    """`values` with NaN wherever `bad`, which covers their leading axes.

    Integers have no NaN, and get what `jnp.take` fills with: their most extreme value.
    """
    fill: Any = jnp.nan
    if jnp.issubdtype(values.dtype, jnp.integer):
        limits = jnp.iinfo(values.dtype)
        fill = limits.min or limits.max
    bad = bad.reshape(bad.shape + (1,) * (values.ndim - bad.ndim))
    return jnp.where(bad, np.asarray(fill).astype(values.dtype), values)


def _integer_array(ids: Any, what: str) -> Any:
    if not isinstance(ids, jax.Array | np.ndarray) or ids.dtype == object:
        ids = _read_ids(ids, what)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"{what} needs integer ids, got {ids.dtype}. "
            "For labels use onehot; for class scores use onecold. If missing values made a column "
            "of ids float, use .fillna(jaxonehot.PAD).astype(int), or .fill_null(jaxonehot.PAD) "
            "in Arrow and Polars."
        )
    return ids


def _read_ids(values: Any, what: str) -> np.ndarray | Array:
    try:
        ids = to_numpy(values)
        if ids.dtype == object and ids.ndim and not np.ma.isMaskedArray(ids):
            ids = to_numpy(ids.tolist())  # The objects may be integers, or rows of them.
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except UnequalRows:
        raise ValueError(
            f"{what} needs ids that form an array, got rows of unequal length. "
            "Use MultiHot.from_rows, or pad the rows with jaxonehot.PAD."
        ) from None
    if not ids.size:  # With no values to go by, a library picks any dtype.
        return np.zeros(ids.shape, np.int32)
    return ids


def _canonical(
    ids: Any, num_classes: int, padding: int, what: str, xp: Any, check: bool = True
) -> Any:
    """`canonical_ids` for an integer array. `xp` is NumPy or `jax.numpy`."""
    # Each comparison is made in the ids' own dtype, so that none is narrowed before its check.
    given, wanted = np.iinfo(ids.dtype), np.iinfo(id_dtype(num_classes))
    scalar = ids.dtype.type
    is_masked = np.ma.isMaskedArray(ids)
    mask = np.ma.getmaskarray(ids) if is_masked else False
    if is_masked:
        ids = ids.data

    def find_padding(ids: Any) -> Any:
        is_padding = xp.zeros_like(ids, bool) | mask
        for value in {PAD, padding}:
            if given.min <= value <= given.max:
                is_padding |= ids == scalar(value)
        return is_padding

    def find_bad(ids: Any) -> Any:
        outside = ids < 0
        if num_classes <= given.max:
            outside |= ids >= scalar(num_classes)
        return outside & ~find_padding(ids)

    if check and ids.size:
        if isinstance(ids, jax.core.Tracer):
            ids = checked(
                ids, lambda ids: _report_to_checkify(ids, find_bad(ids), num_classes, what)
            )
        else:
            _raise_if_bad(ids, find_bad(ids), num_classes, what)
    as_given = ids
    if given.max > wanted.max:
        # Clipping keeps a bad id bad, where the cast could wrap it around to a valid one.
        ids = xp.clip(ids, scalar(max(given.min, wanted.min)), scalar(wanted.max))
    ids = ids.astype(wanted.dtype)
    if padding == PAD and not is_masked:
        return ids
    return xp.where(find_padding(as_given), PAD, ids)


def _report_to_checkify(ids: Array, bad: Array, num_classes: int, what: str) -> None:
    # Masked reductions, unlike indexing, also work on ids that are sharded.
    order = jnp.arange(ids.size).reshape(ids.shape)
    first = jnp.min(jnp.where(bad, order, ids.size))
    value = jnp.sum(jnp.where(order == first, ids, 0), dtype=ids.dtype)
    message = _message(what, "{}", ["{}"] * ids.ndim, num_classes)
    checkify.debug_check(~bad.any(), message, value, *jnp.unravel_index(first, ids.shape))


def _raise_if_bad(ids: Any, bad: Any, num_classes: int, what: str) -> None:
    if not bad.any():
        return
    if not getattr(ids, "is_fully_addressable", True):
        ids, bad = jax.device_put((ids, bad), jax.NamedSharding(ids.sharding.mesh, jax.P()))
    position = np.unravel_index(np.asarray(bad).argmax(), ids.shape)
    raise ValueError(_message(what, np.asarray(ids)[position], position, num_classes))


def _message(what: str, value: Any, position: Any, num_classes: int) -> str:
    position = f"[{', '.join(map(str, position))}]"
    return _OUT_OF_RANGE.format(what=what, value=value, position=position, num_classes=num_classes)


# Checks of traced values, which cost nothing unless `checkify` is there to report them.
#
# A bare `checkify.debug_check` is an effect. An effect takes every call of a jitted function off
# JAX's fast path, and this one can neither be serialized by `jax.export` nor lowered for platforms
# that JAX does not know. So the check is kept in a parameter of a primitive that is the identity.
# The checked array passes through the primitive, or JAX would drop it as unused under `grad`.
#
# Up to JAX 0.12.1, `checkify` takes any primitive with a `call_jaxpr` for a call, and runs that
# jaxpr. Later versions refuse such a primitive, and have no public way to give `checkify` a rule.
# There the parameter has another name, and `checkify` passes over it.


class _CheckedPrimitive(Primitive):
    def bind(self, *args: Any, **params: Any) -> Any:
        if "subfuns" not in params:
            return super().bind(*args, **params)
        # This is `checkify`, which hands over the jaxpr with its checks turned into values.
        (body,) = params["subfuns"]
        return body.call_wrapped(*args)


checked_p = _CheckedPrimitive("jaxonehot_checked")
checked_p.multiple_results = True


def checked(array: Array, check: Callable[[Array], object]) -> Array:
    """`array`, on which `checkify` runs `check`, a function that calls `checkify.debug_check`."""

    def body(array: Array) -> Array:
        check(array)
        return array

    parameter = "call_jaxpr" if checkify_runs_checks() else "jaxpr"
    (array,) = checked_p.bind(array, **{parameter: jax.make_jaxpr(body)(array)})
    return array


@functools.cache
def checkify_runs_checks() -> bool:
    """Whether this JAX's `checkify` looks inside a call that it has no rule for."""

    def call(x: Array) -> Any:
        return checked_p.bind(x, call_jaxpr=jax.make_jaxpr(lambda x: x)(x))

    try:
        jax.eval_shape(checkify.checkify(call), 0)
    except NotImplementedError:
        return False
    return True


def _identity(array: Any, **params: Any) -> list[Any]:
    return [array]


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return checked_p.bind(*arrays, **params), list(tangents)


def _batch(batch: Any, arrays: Sequence[Array], axes: Sequence[Any], **params: Any) -> Any:
    (array,) = arrays
    (axis,) = axes
    if axis is None:
        return checked_p.bind(array, **params), [None]
    if not array.size:
        return [array], [axis]  # JAX's check would raise for an empty batch.
    (body,) = params.values()
    return [checked(array, jax.vmap(jaxpr_as_fun(body), axis))], [axis]


checked_p.def_impl(_identity)
checked_p.def_abstract_eval(_identity)
ad.primitive_jvps[checked_p] = _jvp
batching.fancy_primitive_batchers[checked_p] = _batch
mlir.register_lowering(checked_p, lambda context, array, **params: [array])
