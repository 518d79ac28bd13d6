"""How losses are weighted, and reduced to one number."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._core.ids import past_the_end
from jaxonehot._core.sharding import spec_of
from jaxonehot._kernels import read_rows

LossReduction = Literal["none", "mean", "sum"]


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}.")


def times(mass: Array, surprise: Array) -> Array:
    """Their product, with 0 * inf taken as 0."""
    return mass * jnp.where((mass == 0) & jnp.isinf(surprise), 0, surprise)


def shares(kept: Array, target: Any, class_weights: Array | None, is_ids: bool) -> Array:
    """What each example adds to the divisor of a mean, as in PyTorch."""
    if is_ids and class_weights is not None:
        return read_rows(class_weights, past_the_end(target.ids, len(class_weights)))
    return kept


def reduced(losses: Array, shares: Array, reduction: str) -> Array:
    """The `losses`, their sum, or their sum over that of `shares`. The mean of nothing is 0."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = shares.sum().astype(losses.dtype)
    return losses.sum() * (count != 0) / jnp.where(count == 0, 1, count)


def reduced_spec(vectors: Array, reduction: str) -> jax.P:
    """How the result is split on an Explicit mesh, given an array with a vector for each loss."""
    if reduction == "none":
        return jax.P(*spec_of(vectors)[:-1])
    return jax.P()
