"""A softmax over each example's target and a few sampled classes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import PAD, canonical_ids, is_bad, is_class, poison
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._losses.arguments import as_factors, as_target, for_each_class
from jaxonehot._losses.blocks import Classes
from jaxonehot._losses.ruled_out import rows_in_play
from jaxonehot._losses.weighting import LossReduction, check_reduction, reduced, reduced_spec

_NAME = "sampled_cross_entropy"


def sampled_cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    target: Any,
    negatives: Any,
    *,
    bias: ArrayLike | None = None,
    log_q: ArrayLike | None = None,
    reduction: LossReduction = "none",
    padding: int = PAD,
    check: bool = True,
) -> Array:
    """The cross-entropy of a softmax over each example's target and the shared `negatives`.

    The logit of a class is `hidden @ table[class] + bias[class] - log_q[class]`. Only those rows
    are read, so `grad` gives a `RowSparse` for the table and the bias. It is a loss to train
    with, and lower than the exact one: score a model with `linear_cross_entropy`.

    Args:
        hidden: A vector for each example, of shape `(..., width)`.
        table: A row for each class, of shape `(num_classes, width)`.
        target: Integer ids of shape `(...)`, or a `OneHot`. A padded example has loss and
            gradient 0, and does not count in the mean.
        negatives: A vector of ids, as from `Sampler.sample`. One that is padding, equals an
            example's target, or has a `bias` or a `log_q` of `-inf` is left out. One that is
            repeated counts each time.
        bias: A number for each class.
        log_q: Each class's log probability of being drawn, as in `Sampler.log_q`. Leave it out
            only if all are equal. It gets no gradient. A target at `-inf` has a loss of 0.
        reduction: "none", "sum" or "mean". The mean of nothing is 0.
        padding: An integer id that, like `PAD`, marks a target or a negative to leave out.
        check: Whether `checkify` can report a traced id that is out of range.

    >>> loss = lambda table: joh.sampled_cross_entropy(jnp.ones(2), table, 7, [3, 7, joh.PAD])
    >>> value, gradient = joh.value_and_grad(loss)(jnp.zeros((1000, 2)))
    >>> round(float(value), 4), gradient
    (0.6931, RowSparse(float32[1000, 2], 4 ids))
    """
    hidden, table = as_factors(hidden, table, "hidden", _NAME)
    check_reduction(reduction)
    num_classes = len(table)
    ids = _as_ids(target, hidden.shape, num_classes, padding, check)
    negatives = _as_negatives(negatives, num_classes, padding, check)
    classes = Classes(table, for_each_class(bias, num_classes, "bias"))
    log_q = for_each_class(log_q, num_classes, "log_q")
    return _loss(hidden, classes, ids, negatives, log_q, reduction)


def _as_ids(
    target: Any, hidden_shape: tuple[int, ...], num_classes: int, padding: int, check: bool
) -> Array:
    batch = hidden_shape[:-1]
    if isinstance(target, OneHot):
        bags, _ = as_target(target, (*batch, num_classes), padding, check, _NAME)
        return bags.ids[..., 0]
    if isinstance(target, Encoding):
        raise TypeError(
            f"{_NAME} needs one target for each example, as ids or a OneHot, got a "
            f"{type(target).__name__}. Repeat the example for each target, or use "
            "linear_cross_entropy."
        )
    ids = canonical_ids(target, num_classes, padding=padding, what=_NAME, check=check)
    if ids.shape != batch:
        raise ValueError(
            f"For hidden of shape {hidden_shape}, {_NAME} needs target ids of shape {batch}, "
            f"got shape {ids.shape}."
        )
    return ids


def _as_negatives(negatives: Any, num_classes: int, padding: int, check: bool) -> Array:
    if isinstance(negatives, Encoding):
        raise TypeError(
            f"negatives must be a vector of ids, got a {type(negatives).__name__}. "
            "Pass its indices."
        )
    what = f"{_NAME}, among its negatives,"
    ids = canonical_ids(negatives, num_classes, padding=padding, what=what, check=check)
    if ids.ndim != 1:
        raise ValueError(
            f"negatives must be one vector of ids that all examples share, got shape {ids.shape}. "
            "To give each example its own, use jax.vmap."
        )
    return ids


@jax.jit(static_argnums=5)
def _loss(
    hidden: Array, classes: Classes, ids: Array, negatives: Array, log_q: Any, reduction: str
) -> Array:
    dtype = jnp.result_type(hidden, *jax.tree.leaves(classes), float)
    num_classes = len(classes.table)

    def run(hidden: Array, classes: Classes, ids: Array, negatives: Array, log_q: Any) -> Array:
        # Bad ids are read as padding and marked last, so that their NaN reaches no row.
        targets, sampled = (
            OneHot(jnp.where(is_class(each, num_classes), each, PAD), num_classes, check=False)
            for each in (ids, negatives)
        )
        losses = _losses(hidden, classes, targets, sampled, log_q, wide_dtype(dtype))
        kept = ids != PAD
        is_spoiled = is_bad(ids, num_classes) | (kept & is_bad(negatives, num_classes).any())
        return reduced(poison(losses, is_spoiled), kept, reduction)

    specs = lambda: reduced_spec(hidden, reduction)
    return partitioned(run, hidden, classes, ids, negatives, log_q, out_specs=specs).astype(dtype)


def _losses(
    hidden: Array, classes: Classes, targets: OneHot, sampled: OneHot, log_q: Any, dtype: Any
) -> Array:
    def at(chosen: OneHot, vector: Array | None) -> Array:
        if vector is None:
            return jnp.zeros(chosen.shape[:-1], dtype)
        return (chosen @ vector).astype(dtype)

    # A negative that is never drawn becomes padding, or its logit would be infinite.
    drawn = jnp.where(jnp.isneginf(at(sampled, log_q)), PAD, sampled.indices)
    sampled = OneHot(drawn, sampled.num_classes, check=False)

    target_log_q, sampled_log_q = lax.stop_gradient((at(targets, log_q), at(sampled, log_q)))
    # A target that is never drawn has an infinite logit, and so nothing to learn.
    has_loss = (targets.indices != PAD) & ~jnp.isneginf(target_log_q)
    hidden = jnp.where(has_loss[..., None], hidden, 0)
    for_all_examples = lambda vector: lax.broadcast_to_rank(vector, hidden.ndim)

    own = (hidden.astype(dtype) * (targets @ classes.table).astype(dtype)).sum(-1)
    own = jnp.where(has_loss, own + at(targets, classes.bias) - target_log_q, 0)
    biases = at(sampled, classes.bias)
    rows = rows_in_play(sampled @ classes.table, biases)
    others = jnp.inner(hidden, rows, preferred_element_type=dtype)
    others += for_all_examples(biases - sampled_log_q)
    negatives = for_all_examples(sampled.indices)
    competes = has_loss[..., None] & (negatives != PAD) & (negatives != targets.indices[..., None])
    others = jnp.where(competes, others, -jnp.inf)

    top = lax.stop_gradient(jnp.maximum(own, others.max(-1, initial=-jnp.inf)))
    total = jnp.exp(own - top) + jnp.exp(others - top[..., None]).sum(-1)
    return jnp.log(total) - (own - top)
