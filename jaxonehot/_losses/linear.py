"""The exact cross-entropy of an output layer, without its logits.

Only the softmax's divisor needs every logit. The rest of the loss is linear in them, so

    (mass * logits).sum(-1) == (hidden * (mass @ table)).sum(-1) + mass @ bias

serves for any target. One id for each example is read from the blocks instead: its logit is then
rounded as the others are, and its gradient cancels before it is rounded.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import PAD, is_class, past_the_end
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.bags import Bags, Padded
from jaxonehot._kernels import read_rows
from jaxonehot._losses.arguments import as_factors, as_smoothing, as_target, for_each_class
from jaxonehot._losses.blocks import Classes, as_block_size
from jaxonehot._losses.ruled_out import is_ruled_out, rows_in_play, sum_of_rows_in_play
from jaxonehot._losses.softmax import Plan, softmax_by_blocks
from jaxonehot._losses.spreading import Layout
from jaxonehot._losses.weighting import (
    LossReduction,
    check_reduction,
    reduced,
    reduced_spec,
    shares,
    times,
)


def linear_cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    target: Any,
    *,
    bias: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    reduction: LossReduction = "none",
    padding: int = PAD,
    check: bool = True,
    block_size: int | None = None,
) -> Array:
    """`cross_entropy(hidden @ table.T + bias, target, ...)`, without storing the logits.

    They are computed one block of classes at a time, and once more for the gradient. That of the
    table is dense: for a sparse one, use `sampled_cross_entropy`.

    Args:
        hidden: A vector for each example, of shape `(..., width)`.
        table: A row for each class, of shape `(num_classes, width)`.
        target: Integer ids of shape `(...)`; or a `OneHot`, a `MultiHot` or float probabilities,
            of shape `(..., num_classes)`.
        bias: A number for each class. `-inf` rules a class out, whatever its row holds.
        label_smoothing: As in `cross_entropy`.
        class_weights: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        padding: As in `cross_entropy`.
        check: As in `cross_entropy`.
        block_size: How many classes to score at a time. By default the batch's size decides.

    >>> table = jnp.log(jnp.array([[0.5], [0.25], [0.25]]))
    >>> round(float(joh.linear_cross_entropy(jnp.ones(1), table, 0)), 4)
    0.6931
    """
    hidden, table = as_factors(hidden, table, "hidden", "linear_cross_entropy")
    check_reduction(reduction)
    logits_shape = (*hidden.shape[:-1], len(table))
    target, is_ids = as_target(target, logits_shape, padding, check, "linear_cross_entropy")
    classes = Classes(table, for_each_class(bias, len(table), "bias"))
    class_weights = for_each_class(class_weights, len(table), "class_weights", "weight")
    options = as_smoothing(label_smoothing), class_weights
    return _loss(hidden, classes, target, options, is_ids, reduction, as_block_size(block_size))


@jax.jit(static_argnums=(4, 5, 6))
def _loss(
    hidden: Array,
    classes: Classes,
    target: Any,
    options: Any,
    is_ids: bool,
    reduction: str,
    block_size: int | None,
) -> Array:
    dtype = jnp.result_type(hidden, *jax.tree.leaves(classes), float)
    # A float32 bias does not keep two 16-bit factors from being multiplied as they are.
    factor_dtype = jnp.result_type(hidden, classes.table, float)
    if wide_dtype(factor_dtype) != wide_dtype(dtype):
        factor_dtype = dtype
    plan = Plan(Layout.of(classes.table, (hidden, classes.bias, target, options)), block_size)

    def run(hidden: Array, classes: Classes, target: Any, options: Any) -> Array:
        widened = jax.tree.map(lambda x: x.astype(wide_dtype(dtype)), (classes.bias, *options))
        bias, smoothing, class_weights = widened
        classes = classes._replace(bias=bias)
        kept = jnp.ones(hidden.shape[:-1], bool)
        if isinstance(target, Bags):
            kept = target.count(target.ids != PAD) > 0
        hidden = jnp.where(kept[..., None], hidden, 0).astype(factor_dtype)
        losses = _losses(hidden, classes, target, smoothing, class_weights, plan)
        losses = jnp.where(kept, losses, 0)
        return reduced(losses, shares(kept, target, class_weights, is_ids), reduction)

    specs = lambda: reduced_spec(hidden, reduction)
    return partitioned(run, hidden, classes, target, options, out_specs=specs).astype(dtype)


def _losses(
    hidden: Array, classes: Classes, target: Any, smoothing: Any, class_weights: Any, plan: Plan
) -> Array:
    num_classes = len(classes.table)
    has_one_id = isinstance(target, Padded) and target.ids.shape[-1] == 1
    ids = target.ids[..., 0] if has_one_id else jnp.full(hidden.shape[:-1], PAD, jnp.int32)
    top, log_sum, picked = softmax_by_blocks(hidden, ids, classes, plan)
    dtype = top.dtype

    def expected(total_mass: Array, summed_rows: Array, summed_bias: Array | int) -> Array:
        """The surprise summed over some mass, from the same sums of the table and the bias."""
        summed_rows = lax.broadcast_to_rank(summed_rows, hidden.ndim)
        summed_logits = (hidden.astype(dtype) * summed_rows).sum(-1) + summed_bias
        return total_mass * log_sum - (summed_logits - total_mass * top)

    if has_one_id:
        mass = _mass_of_entries(target, class_weights, num_classes, dtype)[..., 0]
        losses = times(mass, log_sum - (picked - top))
    elif isinstance(target, Bags):
        mass = _mass_of_entries(target, class_weights, num_classes, dtype)
        losses = expected(*_sums_over_bags(target, mass, classes))
    else:
        losses = expected(*_sums_over_classes(target.astype(dtype), class_weights, classes))
    if smoothing is not None:
        uniform = jnp.ones(num_classes, dtype)
        if classes.bias is not None:
            uniform = jnp.where(is_ruled_out(classes.bias), 0, uniform)
        uniform /= jnp.maximum(uniform.sum(), 1)
        if class_weights is not None:
            uniform *= class_weights
        smooth = expected(*_sums_over_classes(uniform, None, classes))
        losses = times(1 - smoothing, losses) + times(smoothing, smooth)
    return target.poisoned(losses, num_classes) if isinstance(target, Bags) else losses


def _mass_of_entries(bags: Bags, class_weights: Any, num_classes: int, dtype: Any) -> Array:
    mass = bags.masked_weights().astype(dtype)
    if class_weights is None:
        return mass
    return mass * read_rows(class_weights, past_the_end(bags.ids, num_classes))


def _sums_over_bags(bags: Any, mass: Array, classes: Classes) -> tuple[Array, Array, Array | int]:
    """Each bag's mass, and its sums of the table's rows and of the bias, weighted by that mass."""
    table, bias = classes
    total = lambda entries: bags.arrange(bags.reduce("sum", entries))
    # A bad id would give NaN rows here, which the gradient would carry on to `hidden`.
    ids = jnp.where(is_class(bags.ids, len(table)), bags.ids, PAD)
    summed_bias: Array | int = 0
    if bias is not None:
        biases = read_rows(bias, past_the_end(ids, len(table)))
        summed_bias = total(times(mass, biases))
        ids = jnp.where(is_ruled_out(biases), PAD, ids)
    return total(mass), dataclasses.replace(bags, ids=ids, weights=mass).product(table), summed_bias


def _sums_over_classes(
    mass: Array, class_weights: Array | None, classes: Classes
) -> tuple[Array, Array, Array | int]:
    """As `_sums_over_bags`, for a dense `mass` with the classes on its last axis."""
    table, bias = classes
    if class_weights is None:
        class_weights = jnp.ones(len(table), mass.dtype)
    else:
        # Weighting the mass instead would make an array as large as the logits.
        table = class_weights[:, None] * table
    if mass.ndim > 1:
        summed_rows = mass @ rows_in_play(table, bias)
    elif bias is None:
        summed_rows = (mass[:, None] * table).sum(0)
    else:
        summed_rows = sum_of_rows_in_play(mass, table, bias)
    if bias is None:
        return mass @ class_weights, summed_rows, 0
    biases = times(class_weights, bias)
    # In a product, a class that is ruled out would give NaN even where it has no mass.
    is_out = is_ruled_out(biases)
    is_impossible = mass @ is_out.astype(mass.dtype) > 0
    summed_bias = mass @ jnp.where(is_out, 0, biases)
    return mass @ class_weights, summed_rows, summed_bias + jnp.where(is_impossible, -jnp.inf, 0)
