"""Softmax cross-entropy against targets that stay sparse."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.containers import to_numpy
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import PAD, canonical_ids, past_the_end
from jaxonehot._core.sharding import partitioned, spec_of, vary_like
from jaxonehot._encoding.bags import Bags, Padded, is_concrete
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._kernels import read_rows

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
    loss and gradient 0, whatever its logits, and does not count in the mean.

    Args:
        logits: Scores of shape `(..., num_classes)`.
        target: Integer ids of shape `(...)`; or a `OneHot`, a `MultiHot` or float probabilities,
            in the shape of `logits`. An empty bag is padding.
        label_smoothing: The share, from 0 to 1, of a uniform target that is mixed in.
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
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}.")
    target, is_ids = _as_target(target, logits.shape, padding, check)
    class_weights = _as_class_weights(class_weights, logits.shape[-1])
    return _loss(logits, target, _as_smoothing(label_smoothing), class_weights, is_ids, reduction)


def _as_target(target: Any, shape: tuple[int, ...], padding: int, check: bool) -> tuple[Any, bool]:
    """Bags or probabilities, and whether they hold one class for each example."""
    if not isinstance(target, Encoding | jax.Array | np.ndarray):
        target = to_numpy(target) if is_concrete(target) else jnp.asarray(target)
    is_float = jnp.issubdtype(target.dtype, jnp.floating)
    if not isinstance(target, Encoding) and target.shape == shape[:-1]:
        if not target.size:
            target = target.astype(np.int32)
        ids = canonical_ids(target, shape[-1], padding=padding, what="cross_entropy", check=check)
        return Padded(ids[..., None], None), True
    if target.shape != shape or not (is_float or isinstance(target, Encoding)):
        given = type(target).__name__ if isinstance(target, Encoding) else target.dtype
        raise ValueError(
            f"For logits of shape {shape}, cross_entropy needs integer ids of shape {shape[:-1]}, "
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


def _as_class_weights(class_weights: Any, num_classes: int) -> Array | None:
    if class_weights is None:
        return None
    class_weights = jnp.asarray(class_weights)
    if class_weights.shape != (num_classes,):
        raise ValueError(
            f"class_weights needs one weight for each of the {num_classes} classes, "
            f"got shape {class_weights.shape}."
        )
    return class_weights


def _as_smoothing(share: Any) -> Any:
    """`share`, or None if it is known to be 0."""
    known = is_concrete(share)
    if np.ndim(share) or (known and not 0 <= float(share) <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, got {share!r}.")
    return None if known and float(share) == 0 else share


@jax.jit(static_argnums=(4, 5))
def _loss(
    logits: Array, target: Any, smoothing: Any, class_weights: Any, is_ids: bool, reduction: str
) -> Array:
    dtype = jnp.result_type(logits, float)
    wide = lambda array: array.astype(wide_dtype(dtype))

    def run(logits: Array, target: Any, *options: Any) -> Array:
        smoothing, class_weights = jax.tree.map(wide, options)
        losses, counts = _losses(vary_like(wide(logits), target), target, smoothing, class_weights)
        if reduction != "mean":
            return losses if reduction == "none" else losses.sum()
        if is_ids and class_weights is not None:
            counts = read_rows(class_weights, past_the_end(target.ids, len(class_weights)))
        count = wide(counts.sum())
        return losses.sum() * (count != 0) / jnp.where(count == 0, 1, count)

    specs = lambda: jax.P(*spec_of(logits)[:-1]) if reduction == "none" else jax.P()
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
        return _times(mass, log_sum[..., None] - shifted).sum(-1)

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
            uniform = log_sum - (jnp.where(kept, logits.mean(-1), 0) - top)
        else:
            uniform = expected(by_class) / logits.shape[-1]
        losses = _times(1 - smoothing, losses) + _times(smoothing, uniform)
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
    return bags.reduce("sum", _times(mass, jnp.where(ids < logits.shape[-1], surprise, 0)))


def _times(mass: Array, surprise: Array) -> Array:
    """Their product, with 0 * inf taken as 0."""
    return mass * jnp.where((mass == 0) & jnp.isinf(surprise), 0, surprise)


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
