"""Softmax cross-entropy against targets that stay sparse, and what all the losses share.

A target puts some *mass* on each class, and the loss is the sum of `mass * surprise`, where a
class's *surprise* is `-log p`. For ids and bags, that sum runs over their entries alone.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.containers import to_numpy
from jaxonehot._core.derivatives import with_value
from jaxonehot._core.ids import PAD, canonical_ids, past_the_end
from jaxonehot._core.sharding import partitioned, spec_of, vary_like
from jaxonehot._encoding.bags import Bags, Padded, is_concrete
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._kernels import quick_if_finite, read_rows
from jaxonehot._losses.output_layer import (
    both_sums,
    for_each_class,
    is_ruled_out,
)

LossReduction = Literal["none", "mean", "sum"]


def cross_entropy(
    logits: ArrayLike,
    target: Any,
    *,
    label_smoothing: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    reduction: LossReduction = "none",
    padding: int = PAD,
    check: bool = True,
) -> Array:
    """`-(class_weights * target * log_softmax(logits)).sum(-1)`, without a dense target.

    A class with no target mass adds nothing, even if its logit is `-inf`. A padded example has
    loss and gradient 0, whatever its logits, and does not count in the mean. A `MultiHot` means its
    dense array, and is not normalised. 16-bit logits are summed in float32, and the loss is rounded
    to their dtype.

    It follows PyTorch's `cross_entropy`, with these differences:

    | | Here | PyTorch |
    |---|---|---|
    | Class axis | Last | 1 |
    | Default `reduction` | `"none"` | `"mean"` |
    | Ignored examples | `PAD`, `padding=`, an empty bag | `ignore_index=-100` |
    | Mean of nothing | 0 | NaN |
    | A `-inf` logit with probability 0 | Adds 0 | NaN |
    | A `-inf` logit under label smoothing | The other classes share it | An infinite loss |

    Args:
        logits: Scores of shape `(..., num_classes)`.
        target: Integer ids of shape `(...)`; or a `OneHot`, a `MultiHot` or float probabilities,
            in the shape of `logits`. An empty bag is padding.
        label_smoothing: The share, from 0 to 1, of a uniform target that is mixed in. A class whose
            logit is `-inf` gets none of it.
        class_weights: A weight for each class.
        reduction: "none", "sum" or "mean". As in PyTorch, the mean divides by the summed class
            weights of the targets for ids and a `OneHot`, and otherwise by the number of examples.
            The mean of nothing is 0.
        padding: An integer id that, like `PAD`, marks an example to leave out.
        check: Whether `checkify` can report a traced integer id that is out of range.

    >>> logits = jnp.log(jnp.array([[0.5, 0.5], [0.9, 0.1]]))
    >>> round(float(joh.cross_entropy(logits, [0, joh.PAD], reduction="mean")), 4)
    0.6931
    """
    if isinstance(logits, Encoding):
        raise TypeError(
            f"cross_entropy got a {type(logits).__name__} as its logits. "
            "The target comes second: call cross_entropy(logits, target)."
        )
    logits = jnp.asarray(logits)
    if not logits.ndim or not logits.shape[-1] or jnp.iscomplexobj(logits):
        raise ValueError(
            f"cross_entropy needs real logits with the classes on the last axis, got "
            f"{logits.dtype} of shape {logits.shape}."
        )
    check_reduction(reduction)
    target, is_ids = as_target(target, logits.shape, padding, check, "cross_entropy")
    class_weights = for_each_class(class_weights, logits.shape[-1], "class_weights", "weight")
    return _loss(logits, target, as_smoothing(label_smoothing), class_weights, is_ids, reduction)


@jax.jit(static_argnums=(4, 5))
def _loss(
    logits: Array, target: Any, smoothing: Any, class_weights: Any, is_ids: bool, reduction: str
) -> Array:
    dtype = jnp.result_type(logits, float)
    wide = lambda array: array.astype(wide_dtype(dtype))

    def run(logits: Array, target: Any, *options: Any) -> Array:
        smoothing, class_weights = jax.tree.map(wide, options)
        losses, kept = _losses(vary_like(wide(logits), target), target, smoothing, class_weights)
        return reduced(losses, mean_weights(kept, target, class_weights, is_ids), reduction)

    specs = lambda: reduced_spec(logits, reduction)
    operands = logits, target, smoothing, class_weights
    return partitioned(run, *operands, out_specs=specs).astype(dtype)


def _losses(logits: Array, target: Any, smoothing: Any, class_weights: Any) -> tuple[Array, Array]:
    """The loss of each example, and whether it counts."""
    is_sparse = isinstance(target, Bags)
    kept = is_kept(target, logits.shape[:-1])
    # The surprise at a class, -log p, is `log_sum - (logit - top)`.
    top = lax.stop_gradient(logits).max(-1)
    log_sum, top = _log_sum(logits, top, kept), jnp.where(kept, top, 0)

    def expected(mass: Array) -> Array:
        """The loss for a dense `mass`."""
        shifted = jnp.where(kept[..., None], logits, 0) - top[..., None]
        return mass_times(mass, log_sum[..., None] - shifted).sum(-1)

    by_class = None if class_weights is None else lax.broadcast_to_rank(class_weights, logits.ndim)
    weighted = lambda mass: mass if by_class is None else mass * by_class
    if not is_sparse:
        losses = expected(weighted(target.astype(logits.dtype)))
    elif isinstance(target, Flat) and target.select is not None:
        # An entry may serve several examples. Their dense targets are no larger than the logits.
        losses = expected(weighted(target.dense(logits.shape[-1]).astype(logits.dtype)))
    else:
        losses = _expected_at_entries(logits, top, log_sum, target, class_weights)
    if smoothing is not None:
        # The loss is linear in the target, so the loss for a uniform target is mixed in.
        if by_class is None:
            uniform = log_sum - (jnp.where(kept, _mean_of_allowed(logits), 0) - top)
        else:
            is_allowed = ~is_ruled_out(logits)
            count = jnp.maximum(is_allowed.sum(-1), 1).astype(logits.dtype)
            uniform = expected(jnp.where(is_allowed, by_class, 0)) / count
        losses = mass_times(1 - smoothing, losses) + mass_times(smoothing, uniform)
    if is_sparse:
        losses = target.poisoned(losses, logits.shape[-1])
    return losses, kept


def _expected_at_entries(
    logits: Array, top: Array, log_sum: Array, bags: Bags, class_weights: Array | None
) -> Array:
    """The loss of each bag, for which only the logits at its ids are read."""
    ids = past_the_end(bags.ids, logits.shape[-1])
    if isinstance(bags, Flat):
        picked = logits.at[bags.rows, ids].get(mode="fill", fill_value=0)
    else:
        picked = jnp.take_along_axis(logits, ids, -1, mode="fill", fill_value=0)
    mass = bags.masked_weights().astype(logits.dtype)
    if class_weights is not None:
        mass = mass * read_rows(class_weights, ids)
    surprise = bags.per_entry(log_sum) - (picked - bags.per_entry(top))
    return bags.reduce("sum", mass_times(mass, jnp.where(ids < logits.shape[-1], surprise, 0)))


@jax.custom_jvp
def _log_sum(logits: Array, top: Array, kept: Array) -> Array:
    """`logsumexp(logits - top)` for the `kept` examples and 0 for the rest; `top` is a constant."""
    return jnp.where(kept, jnp.log(jnp.exp(logits - top[..., None]).sum(-1)), 0)


@_log_sum.defjvp
def _log_sum_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The mask fuses into the pass that writes the gradient. JAX's own rule would copy the logits.
    logits, top, kept = primals
    log_sum = _log_sum(*primals)
    shifted = jnp.where(kept[..., None], logits, -jnp.inf) - jnp.where(kept, top, 0)[..., None]
    return log_sum, (jnp.exp(shifted - log_sum[..., None]) * tangents[0]).sum(-1)


def _mean_of_allowed(logits: Array) -> Array:
    """The mean of each example's logits, without those that are ruled out."""

    def allowed(logits: Array) -> Array:
        return jnp.where(is_ruled_out(logits), 0, logits)

    def if_all_are_finite(logits: Array) -> list[Array]:
        total = logits.sum(-1)
        return [total, jnp.full_like(total, logits.shape[-1])]

    def otherwise(logits: Array) -> list[Array]:
        ones = (~is_ruled_out(logits)).astype(logits.dtype)
        return both_sums(allowed(logits), ones, logits.ndim - 1)

    # Masking is slow and rarely needed, so the value comes from a branch. The derivative comes from
    # the plain masked sum.
    total, count = quick_if_finite(if_all_are_finite, otherwise, lax.stop_gradient(logits))
    return with_value(allowed(logits).sum(-1), total) / jnp.maximum(count, 1)


# The arguments and the reductions that all the losses share.


def as_target(
    target: Any, shape: tuple[int, ...], padding: int, check: bool, what: str
) -> tuple[Any, bool]:
    """Bags or probabilities for logits of `shape`, and whether each example has one class."""
    if not isinstance(target, Encoding | jax.Array | np.ndarray):
        target = to_numpy(target) if is_concrete(target) else jnp.asarray(target)
    is_float = jnp.issubdtype(target.dtype, jnp.floating)
    if not isinstance(target, Encoding) and target.shape == shape[:-1]:
        if target.size == 0:  # An empty list has a float dtype.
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


def as_smoothing(share: Any) -> Any:
    """`share`, or None if it is known to be 0."""
    known = is_concrete(share)
    if np.ndim(share) or (known and not 0 <= float(share) <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, got {share!r}.")
    return None if known and float(share) == 0 else share


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}.")


def mass_times(mass: Array, surprise: Array) -> Array:
    """`mass * surprise`, with 0 * inf taken as 0."""
    return mass * jnp.where((mass == 0) & jnp.isinf(surprise), 0, surprise)


def is_kept(target: Any, batch_shape: tuple[int, ...]) -> Array:
    """Where an example is not padding."""
    if isinstance(target, Bags):
        return target.count(target.ids != PAD) > 0
    return jnp.ones(batch_shape, bool)


def mean_weights(kept: Array, target: Any, class_weights: Array | None, is_ids: bool) -> Array:
    """What each example adds to the divisor of a mean, as in PyTorch."""
    if is_ids and class_weights is not None:
        return read_rows(class_weights, past_the_end(target.ids, len(class_weights)))
    return kept


def reduced(losses: Array, weights: Array, reduction: str) -> Array:
    """The `losses`, their sum, or their sum over that of `weights`. The mean of nothing is 0."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = weights.sum().astype(losses.dtype)
    return losses.sum() * (count != 0) / jnp.where(count == 0, 1, count)


def reduced_spec(vectors: Array, reduction: str) -> jax.P:
    """How the result is split on an Explicit mesh, given an array with a vector for each loss."""
    if reduction == "none":
        return jax.P(*spec_of(vectors)[:-1])
    return jax.P()
