"""Reading and checking the arguments that several functions of this package take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._core.containers import to_numpy
from jaxonehot._core.ids import PAD, canonical_ids
from jaxonehot._encoding.bags import Padded, is_concrete
from jaxonehot._encoding.base import Encoding, check_is_one_table
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._kernels.packed import PackedTable, Table


def as_factors(vectors: Any, table: Any, name: str, what: str) -> tuple[Array, Array]:
    """The two sides of `vectors @ table.T`. `name` is what the function `what` calls the first."""
    vectors, table = as_factors_to_read(vectors, table, name, what)
    if isinstance(table, PackedTable):
        raise TypeError(f"{what} cannot train a quantized table. Pass the float one.")
    return vectors, table


def as_factors_to_read(vectors: Any, table: Any, name: str, what: str) -> tuple[Array, Table]:
    """`as_factors`, where the table may be quantized."""
    if isinstance(vectors, Encoding) or isinstance(table, Encoding):
        raise TypeError(
            f"{what} needs arrays as {name} and table, got {type(vectors).__name__} and "
            f"{type(table).__name__}. They are its first two arguments."
        )
    vectors = jnp.asarray(vectors)
    if isinstance(table, PackedTable):
        check_is_one_table(table)
    else:
        table = jnp.asarray(table)
    if table.ndim != 2 or not len(table) or vectors.shape[-1:] != table.shape[1:]:
        raise ValueError(
            f"{what} needs {name} of shape (..., width) and a table of shape (num_classes, width) "
            f"with at least one class, got {vectors.shape} and {table.shape}. "
            "For a kernel of shape (width, num_classes), pass kernel.T."
        )
    if jnp.iscomplexobj(vectors) or table.dtype.kind == "c":
        raise TypeError(f"{what} needs real arrays, got {vectors.dtype} and {table.dtype}.")
    return vectors, table


def as_target(
    target: Any, shape: tuple[int, ...], padding: int, check: bool, what: str
) -> tuple[Any, bool]:
    """Bags or probabilities for logits of `shape`, and whether each example has one class."""
    if not isinstance(target, Encoding | jax.Array | np.ndarray):
        target = to_numpy(target) if is_concrete(target) else jnp.asarray(target)
    is_float = jnp.issubdtype(target.dtype, jnp.floating)
    if not isinstance(target, Encoding) and target.shape == shape[:-1]:
        if target.size == 0:
            target = target.astype(np.int32)
        ids = canonical_ids(target, shape[-1], padding=padding, what=what, check=check)
        return Padded(ids[..., None], None), True
    if target.shape != shape or not (is_float or isinstance(target, Encoding)):
        given = type(target).__name__ if isinstance(target, Encoding) else target.dtype
        raise ValueError(
            f"For logits of shape {shape}, {what} needs integer ids of shape {shape[:-1]}, "
            f"or a OneHot, a MultiHot or float probabilities of shape {shape}. Got {given} of "
            f"shape {target.shape}. The class axis is the last one."
        )
    if padding != PAD:
        raise ValueError(
            f"padding={padding} applies to integer ids only. "
            "For a OneHot or a MultiHot, give it to the constructor."
        )
    if isinstance(target, Encoding):
        return target._bags(), isinstance(target, OneHot)
    return jnp.asarray(target), False


def for_each_class(values: Any, num_classes: int, name: str, noun: str = "number") -> Array | None:
    """The argument called `name` as a vector over the classes, if it was given."""
    if values is None:
        return None
    values = jnp.asarray(values)
    if values.shape != (num_classes,):
        raise ValueError(
            f"{name} needs one {noun} for each of the {num_classes} classes, "
            f"got shape {values.shape}."
        )
    return values


def as_smoothing(share: Any) -> Any:
    """`share`, or None if it is known to be 0."""
    known = is_concrete(share)
    if np.ndim(share) or (known and not 0 <= float(share) <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, got {share!r}.")
    return None if known and float(share) == 0 else share
