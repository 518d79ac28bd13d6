"""Softmax cross-entropy against targets that stay sparse."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import PAD, past_the_end
from jaxonehot._core.sharding import partitioned, vary_like
from jaxonehot._encoding.bags import Bags
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat
from jaxonehot._kernels import read_rows
from jaxonehot._losses.arguments import as_smoothing, as_target, for_each_class
from jaxonehot._losses.ruled_out import is_ruled_out, mean_in_play
from jaxonehot._losses.weighting import (
    LossReduction,
    check_reduction,
    reduced,
    reduced_spec,
    shares,
    times,
)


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
    loss and gradient 0, whatever its logits, and does not count in the mean.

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
        return reduced(losses, shares(kept, target, class_weights, is_ids), reduction)

    specs = lambda: reduced_spec(logits, reduction)
    operands = logits, target, smoothing, class_weights
    return partitioned(run, *operands, out_specs=specs).astype(dtype)


def _losses(logits: Array, target: Any, smoothing: Any, class_weights: Any) -> tuple[Array, Array]:
    """The loss of each example, and whether it counts."""
    is_sparse = isinstance(target, Bags)
    kept = target.count(target.ids != PAD) > 0 if is_sparse else jnp.ones(logits.shape[:-1], bool)
    # The surprise at a class, -log p, is `log_sum - (logit - top)`.
    top = lax.stop_gradient(logits).max(-1)
    log_sum, top = _log_sum(logits, top, kept), jnp.where(kept, top, 0)

    def expected(mass: Array) -> Array:
        shifted = jnp.where(kept[..., None], logits, 0) - top[..., None]
        return times(mass, log_sum[..., None] - shifted).sum(-1)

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
        if by_class is None:
            uniform = log_sum - (jnp.where(kept, mean_in_play(logits), 0) - top)
        else:
            is_in_play = ~is_ruled_out(logits)
            count = jnp.maximum(is_in_play.sum(-1), 1).astype(logits.dtype)
            uniform = expected(jnp.where(is_in_play, by_class, 0)) / count
        losses = times(1 - smoothing, losses) + times(smoothing, uniform)
    return target.poisoned(losses, logits.shape[-1]) if is_sparse else losses, kept


def _expected_at_entries(
    logits: Array, top: Array, log_sum: Array, bags: Bags, class_weights: Array | None
) -> Array:
    ids = past_the_end(bags.ids, logits.shape[-1])
    if isinstance(bags, Flat):
        picked = logits.at[bags.rows, ids].get(mode="fill", fill_value=0)
    else:
        picked = jnp.take_along_axis(logits, ids, -1, mode="fill", fill_value=0)
    mass = bags.masked_weights().astype(logits.dtype)
    if class_weights is not None:
        mass = mass * read_rows(class_weights, ids)
    surprise = bags.per_entry(log_sum) - (picked - bags.per_entry(top))
    return bags.reduce("sum", times(mass, jnp.where(ids < logits.shape[-1], surprise, 0)))


@jax.custom_jvp
def _log_sum(logits: Array, top: Array, kept: Array) -> Array:
    """`logsumexp(logits - top)` for the `kept` examples and 0 for the rest; `top` is a constant."""
    return jnp.where(kept, jnp.log(jnp.exp(logits - top[..., None]).sum(-1)), 0)


@_log_sum.defjvp
def _log_sum_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Masking here, in the pass that writes the gradient, spares a masked copy of the logits.
    logits, top, kept = primals
    log_sum = _log_sum(*primals)
    shifted = jnp.where(kept[..., None], logits, -jnp.inf) - jnp.where(kept, top, 0)[..., None]
    return log_sum, (jnp.exp(shifted - log_sum[..., None]) * tangents[0]).sum(-1)
