"""The exact cross-entropy of an output layer, without its logits.

Only the softmax's divisor needs every logit. The rest of the loss is linear in them, so

    (mass * logits).sum(-1) == (hidden * (mass @ table)).sum(-1) + mass @ bias

serves for any target. If each example has one id, its logit is read from the blocks instead. It is
then rounded as the others are, and its gradient cancels before it is rounded.

The divisor takes three passes over the table. `_forward` keeps a running maximum and sum for each
example. `_tangent` and its transpose `_backward` compute the logits again, one block at a time.

The tangent is a primitive, so that its transpose can be written by hand: JAX's own would add a
whole table at each block. A `custom_vjp` could do that too, but has no forward mode, and under
`vmap` it gives each example its own gradient of the table.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.derivatives import with_value
from jaxonehot._core.ids import PAD, is_class, past_the_end
from jaxonehot._core.sharding import partitioned, vary_like
from jaxonehot._encoding.bags import Bags, Padded
from jaxonehot._kernels import quick_if_finite, read_rows
from jaxonehot._losses.cross_entropy import (
    LossReduction,
    as_smoothing,
    as_target,
    check_reduction,
    is_kept,
    mass_times,
    mean_weights,
    reduced,
    reduced_spec,
)
from jaxonehot._losses.output_layer import (
    OutputLayer,
    TableSharding,
    allowed_block,
    allowed_rows,
    as_block_size,
    as_factors,
    as_one_pass,
    block_scores,
    both_sums,
    fold_blocks,
    for_each_class,
    is_ruled_out,
    read_block,
    row_scores,
    rows_in_a_block,
    vmap_pass,
)


class _SoftmaxPlan(NamedTuple):
    """The static arguments of a pass."""

    sharding: TableSharding
    block_size: int | None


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
    table is dense: for a sparse one, use `sampled_cross_entropy`. Logits of 16-bit factors are kept
    in float32, and only the result is rounded. Under `vmap`, examples that share a table make one
    batch, so a loss written for one example costs no more.

    With a table that is split by rows, the devices exchange the vectors, their gradients, and three
    numbers for each example. On an Auto mesh, a table with fewer rows than there are vectors is
    gathered.

    It has these limits:

    - Second derivatives that use reverse mode twice store the logits.
    - A `MultiHot` target is looked up in the table, whose gradient is dense all the same. `grad`
      then gives a `DenseGradientWarning` for a large one: pass `False` for that leaf in `sparse=`.
    - `vmap` over tables runs the forward pass on one table after another.
    - On a CPU, JAX 0.10 converts a whole bfloat16 table to float32 to read its blocks.

    Args:
        hidden: A vector for each example, of shape `(..., width)`.
        table: A row for each class, of shape `(num_classes, width)`.
        target: Integer ids of shape `(...)`; or a `OneHot`, a `MultiHot` or float probabilities,
            of shape `(..., num_classes)`.
        bias: A number for each class. `-inf` rules a class out, whatever its row holds. It then
            takes no share of label smoothing.
        label_smoothing: As in `cross_entropy`.
        class_weights: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        padding: As in `cross_entropy`.
        check: As in `cross_entropy`.
        block_size: How many classes to score at a time. By default a block holds about four million
            logits, and at least 512 classes.

    >>> table = jnp.log(jnp.array([[0.5], [0.25], [0.25]]))
    >>> round(float(joh.linear_cross_entropy(jnp.ones(1), table, 0)), 4)
    0.6931
    """
    hidden, table = as_factors(hidden, table, "hidden", "linear_cross_entropy")
    check_reduction(reduction)
    logits_shape = (*hidden.shape[:-1], len(table))
    target, is_ids = as_target(target, logits_shape, padding, check, "linear_cross_entropy")
    layer = OutputLayer(table, for_each_class(bias, len(table), "bias"))
    class_weights = for_each_class(class_weights, len(table), "class_weights", "weight")
    options = as_smoothing(label_smoothing), class_weights
    return _loss(hidden, layer, target, options, is_ids, reduction, as_block_size(block_size))


@jax.jit(static_argnums=(4, 5, 6))
def _loss(
    hidden: Array,
    layer: OutputLayer,
    target: Any,
    options: Any,
    is_ids: bool,
    reduction: str,
    block_size: int | None,
) -> Array:
    dtype = jnp.result_type(hidden, *jax.tree.leaves(layer), float)
    # A float32 bias does not keep two 16-bit factors from being multiplied as they are.
    factor_dtype = jnp.result_type(hidden, layer.table, float)
    if wide_dtype(factor_dtype) != wide_dtype(dtype):
        factor_dtype = dtype
    plan = _SoftmaxPlan(
        TableSharding.of(layer.table, (hidden, layer.bias, target, options)), block_size
    )

    def run(hidden: Array, layer: OutputLayer, target: Any, options: Any) -> Array:
        widened = jax.tree.map(lambda x: x.astype(wide_dtype(dtype)), (layer.bias, *options))
        bias, smoothing, class_weights = widened
        layer = layer._replace(bias=bias)
        kept = is_kept(target, hidden.shape[:-1])
        # A padded example may hold NaN, which must not reach the gradient of the table.
        hidden = jnp.where(kept[..., None], hidden, 0).astype(factor_dtype)
        losses = _losses(hidden, layer, target, smoothing, class_weights, plan)
        losses = jnp.where(kept, losses, 0)
        return reduced(losses, mean_weights(kept, target, class_weights, is_ids), reduction)

    specs = lambda: reduced_spec(hidden, reduction)
    return partitioned(run, hidden, layer, target, options, out_specs=specs).astype(dtype)


def _losses(
    hidden: Array,
    layer: OutputLayer,
    target: Any,
    smoothing: Any,
    class_weights: Any,
    plan: _SoftmaxPlan,
) -> Array:
    num_classes = len(layer.table)
    has_one_id = isinstance(target, Padded) and target.ids.shape[-1] == 1
    ids = target.ids[..., 0] if has_one_id else jnp.full(hidden.shape[:-1], PAD, jnp.int32)
    top, log_sum, picked = _softmax_by_blocks(hidden, ids, layer, plan)
    dtype = top.dtype

    def expected(total_mass: Array, summed_rows: Array, summed_bias: Array | int) -> Array:
        """The surprise summed over some mass, from the same sums of the table and the bias."""
        summed_rows = lax.broadcast_to_rank(summed_rows, hidden.ndim)
        summed_logits = (hidden.astype(dtype) * summed_rows).sum(-1) + summed_bias
        return total_mass * log_sum - (summed_logits - total_mass * top)

    if has_one_id:
        mass = _mass_of_entries(target, class_weights, num_classes, dtype)[..., 0]
        losses = mass_times(mass, log_sum - (picked - top))
    elif isinstance(target, Bags):
        mass = _mass_of_entries(target, class_weights, num_classes, dtype)
        losses = expected(*_sums_over_bags(target, mass, layer))
    else:
        losses = expected(*_sums_over_classes(target.astype(dtype), class_weights, layer))
    if smoothing is not None:
        uniform = jnp.ones(num_classes, dtype)
        if layer.bias is not None:
            uniform = jnp.where(is_ruled_out(layer.bias), 0, uniform)
        uniform /= jnp.maximum(uniform.sum(), 1)
        if class_weights is not None:
            uniform *= class_weights
        smooth = expected(*_sums_over_classes(uniform, None, layer))
        losses = mass_times(1 - smoothing, losses) + mass_times(smoothing, smooth)
    return target.poisoned(losses, num_classes) if isinstance(target, Bags) else losses


def _mass_of_entries(bags: Bags, class_weights: Any, num_classes: int, dtype: Any) -> Array:
    mass = bags.masked_weights().astype(dtype)
    if class_weights is None:
        return mass
    return mass * read_rows(class_weights, past_the_end(bags.ids, num_classes))


def _sums_over_bags(bags: Any, mass: Array, layer: OutputLayer) -> tuple[Array, Array, Array | int]:
    """Each bag's mass, and its sums of the table's rows and of the bias, weighted by that mass."""
    table, bias = layer
    total = lambda entries: bags.arrange(bags.reduce("sum", entries))
    # A bad id would give NaN rows here, which the gradient would carry on to `hidden`.
    ids = jnp.where(is_class(bags.ids, len(table)), bags.ids, PAD)
    summed_bias: Array | int = 0
    if bias is not None:
        biases = read_rows(bias, past_the_end(ids, len(table)))
        summed_bias = total(mass_times(mass, biases))
        ids = jnp.where(is_ruled_out(biases), PAD, ids)
    return total(mass), dataclasses.replace(bags, ids=ids, weights=mass).product(table), summed_bias


def _sums_over_classes(
    mass: Array, class_weights: Array | None, layer: OutputLayer
) -> tuple[Array, Array, Array | int]:
    """As `_sums_over_bags`, for a dense `mass` with the classes on its last axis."""
    table, bias = layer
    if class_weights is None:
        class_weights = jnp.ones(len(table), mass.dtype)
    else:
        # Weighting the mass instead would make an array as large as the logits.
        table = class_weights[:, None] * table
    if mass.ndim > 1:
        summed_rows = mass @ allowed_rows(table, bias)
    elif bias is None:
        summed_rows = (mass[:, None] * table).sum(0)
    else:
        summed_rows = _sum_of_allowed_rows(mass, table, bias)
    if bias is None:
        return mass @ class_weights, summed_rows, 0
    biases = mass_times(class_weights, bias)
    # In a product, a class that is ruled out would give NaN even where it has no mass.
    is_out = is_ruled_out(biases)
    is_impossible = mass @ is_out.astype(mass.dtype) > 0
    summed_bias = mass @ jnp.where(is_out, 0, biases)
    return mass @ class_weights, summed_rows, summed_bias + jnp.where(is_impossible, -jnp.inf, 0)


def _sum_of_allowed_rows(mass: Array, table: Array, bias: Array) -> Array:
    """`mass @ allowed_rows(table, bias)` for a vector `mass`, without a copy of the table."""

    def if_all_are_finite(mass: Array, table: Array, bias: Array) -> list[Array]:
        return [(mass[:, None] * table).sum(0)]

    def otherwise(mass: Array, table: Array, bias: Array) -> list[Array]:
        terms = mass[:, None] * allowed_rows(table, bias)
        above, below = both_sums(jnp.maximum(terms, 0), jnp.minimum(terms, 0), 0)
        return [above + below]

    operands = jnp.where(is_ruled_out(bias), 0, mass), table, bias
    mass, table, bias = operands = vary_like(operands, operands)
    # Masking is slow and rarely needed, so the value comes from a branch.
    (total,) = quick_if_finite(if_all_are_finite, otherwise, *lax.stop_gradient(operands))
    # Without the barrier, XLA stores the mass spread over a table, to share it with the gradient.
    return with_value(*if_all_are_finite(lax.optimization_barrier(mass), table, bias), total)


# The softmax, one block of classes at a time.


class _SoftmaxTerms(NamedTuple):
    """For each example. The surprise at a class, `-log p`, is `log_sum - (logit - top)`."""

    top: Array
    """The greatest logit. It counts as a constant."""
    log_sum: Array
    """`logsumexp(logits - top)`."""
    picked: Array
    """The logit at the example's id, or 0 if that is no class."""


class _Examples(NamedTuple):
    """What a derivative needs of each example."""

    hidden: Array
    ids: Array
    top: Array
    log_sum: Array


def _softmax_by_blocks(
    hidden: Array, ids: Array, layer: OutputLayer, plan: _SoftmaxPlan
) -> _SoftmaxTerms:
    """The `_SoftmaxTerms` of each vector of `hidden`, which has the dtype of the product."""
    operands = hidden.reshape(ids.size, hidden.shape[-1]), ids.ravel(), layer
    softmax = _softmax(plan, *vary_like(operands, operands))
    return jax.tree.map(lambda part: part.reshape(ids.shape), softmax)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(plan: _SoftmaxPlan, hidden: Array, ids: Array, layer: OutputLayer) -> _SoftmaxTerms:
    return as_one_pass(functools.partial(_forward, plan), (hidden, ids), layer)


@functools.partial(_softmax.defjvp, symbolic_zeros=True)
def _softmax_jvp(
    plan: _SoftmaxPlan, primals: Any, tangents: Any
) -> tuple[_SoftmaxTerms, _SoftmaxTerms]:
    hidden, ids, layer = primals
    softmax = _softmax(plan, *primals)
    d_hidden, _, d_layer = jax.tree.map(_unless_zero, tangents)
    examples = _Examples(hidden, ids, softmax.top, softmax.log_sum)
    d_log_sum, d_picked = _bind_tangent(plan, (examples, d_hidden), (layer, d_layer))
    return softmax, _SoftmaxTerms(jnp.zeros_like(softmax.top), d_log_sum, d_picked)


def _unless_zero(tangent: Any) -> Any:
    return None if isinstance(tangent, SymbolicZero) else tangent


# The three passes.


def _fold(plan: _SoftmaxPlan, step: Any, carry: Any, hidden: Array, layer: OutputLayer) -> Any:
    size = rows_in_a_block(hidden.shape[0], plan.block_size)
    return fold_blocks(step, vary_like(carry, hidden), len(layer.table), size)


def _forward(
    plan: _SoftmaxPlan, examples: tuple[Array, Array], layer: OutputLayer
) -> _SoftmaxTerms:
    split = plan.sharding.split(examples[0].shape[0], len(layer.table))

    def on_device(first: Array, examples: tuple[Array, Array], layer: OutputLayer) -> _SoftmaxTerms:
        hidden, ids = examples

        def step(carry: Any, start: Array, size: int) -> Any:
            top, total, picked = carry
            logits = block_scores(hidden, layer, start, size)
            # The sum so far is relative to the old maximum, so it is rescaled to the new one.
            new_top = jnp.maximum(top, logits.max(1))
            total = total * jnp.exp(top - new_top) + jnp.exp(logits - new_top[:, None]).sum(1)
            return new_top, total, picked + _at_columns(logits, ids - first - start)

        zeros = jnp.zeros(hidden.shape[0], wide_dtype(hidden.dtype))
        # A finite start keeps a block whose logits are all -inf from giving NaN.
        lowest = zeros + jnp.finfo(zeros.dtype).min
        own_top, total, picked = _fold(plan, step, (lowest, zeros, zeros), hidden, layer)
        top = lax.pmax(own_top, split.class_axes) if split.class_axes else own_top
        total, picked = lax.psum((total * jnp.exp(own_top - top), picked), split.class_axes)
        return _SoftmaxTerms(top, jnp.log(total), picked)

    return split.run(on_device, jax.P(split.example_axes), examples, layer)


def _at_columns(block: Array, columns: Array) -> Array:
    """One entry of each row, or 0 where the column is outside the block."""
    places = jnp.arange(block.shape[0]), columns
    return block.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _probabilities(examples: _Examples, layer: OutputLayer, start: Array, size: int) -> Array:
    logits = block_scores(examples.hidden, layer, start, size)
    return jnp.exp(logits - examples.top[:, None] - examples.log_sum[:, None])


def _tangent(plan: _SoftmaxPlan, by_example: Any, by_class: Any) -> list[Array]:
    """The tangents of `log_sum` and `picked`. Each argument pairs primals with their tangents."""
    split = plan.sharding.split(by_example[0].hidden.shape[0], len(by_class[0].table))

    def on_device(first: Array, by_example: Any, by_class: Any) -> list[Array]:
        examples, d_hidden = by_example
        layer, d_layer = by_class

        def step(carry: list[Array], start: Array, size: int) -> list[Array]:
            probabilities = _probabilities(examples, layer, start, size)
            d_logits = jnp.zeros_like(probabilities)
            if d_hidden is not None:
                d_logits += row_scores(d_hidden, allowed_block(layer, start, size))
            if d_layer.table is not None:
                d_logits += row_scores(examples.hidden, read_block(d_layer.table, start, size))
            if d_layer.bias is not None:
                d_logits += read_block(d_layer.bias, start, size)[None]
            d_log_sum = (probabilities * d_logits).sum(1)
            d_picked = _at_columns(d_logits, examples.ids - first - start)
            return [carry[0] + d_log_sum, carry[1] + d_picked]

        zeros = [jnp.zeros_like(examples.top)] * 2
        return lax.psum(_fold(plan, step, zeros, examples.hidden, layer), split.class_axes)

    return split.run(on_device, jax.P(split.example_axes), by_example, by_class)


def _backward(
    plan: _SoftmaxPlan, examples: _Examples, cotangents: list[Array], layer: OutputLayer
) -> tuple[Array, OutputLayer]:
    """The transpose of `_tangent`, where `ct_x` is the cotangent of `x`.

    It computes every gradient, and the compiler drops those that are not used.
    """
    split = plan.sharding.split(examples.hidden.shape[0], len(layer.table))

    def on_device(first: Array, by_example: Any, layer: OutputLayer) -> tuple[Array, OutputLayer]:
        examples, (ct_log_sum, ct_picked) = by_example
        hidden = examples.hidden
        product = functools.partial(jnp.einsum, preferred_element_type=examples.top.dtype)

        def step(carry: Any, start: Array, size: int) -> Any:
            ct_hidden, (ct_table, ct_bias) = carry
            columns = examples.ids - first - start
            is_picked = columns[:, None] == jnp.arange(size, dtype=columns.dtype)[None]
            ct_logits = ct_log_sum[:, None] * _probabilities(examples, layer, start, size)
            ct_logits += jnp.where(is_picked, ct_picked[:, None], 0)
            if ct_bias is not None:
                ct_bias = _with_block(ct_bias, ct_logits.sum(0), start)
            ct_logits = ct_logits.astype(hidden.dtype)
            rows = allowed_block(layer, start, size).astype(hidden.dtype)
            ct_hidden += product("ec,cw->ew", ct_logits, rows)
            ct_table = _with_block(ct_table, product("ec,ew->cw", ct_logits, hidden), start)
            return ct_hidden, OutputLayer(ct_table, ct_bias)

        zeros = jnp.zeros_like(hidden, examples.top.dtype), jax.tree.map(jnp.zeros_like, layer)
        ct_hidden, ct_layer = _fold(plan, step, zeros, hidden, layer)
        ct_hidden = lax.psum(ct_hidden, split.class_axes).astype(hidden.dtype)
        return ct_hidden, lax.psum(ct_layer, split.example_axes)

    out_specs = jax.P(split.example_axes), jax.P(split.class_axes)
    return split.run(on_device, out_specs, (examples, cotangents), layer)


def _with_block(table: Array, rows: Array, start: Array) -> Array:
    rows = rows.astype(table.dtype)
    return lax.dynamic_update_slice_in_dim(table, rows, start, 0, allow_negative_indices=False)


# `_tangent` as a primitive. Its operands are the leaves of `(by_example, by_class)`.

tangent_p = Primitive("jaxonehot_softmax_tangent")
tangent_p.multiple_results = True


def _bind_tangent(plan: _SoftmaxPlan, by_example: Any, by_class: Any) -> list[Array]:
    leaves, structure = jax.tree.flatten((by_example, by_class))
    return tangent_p.bind(*leaves, plan=plan, structure=structure)


def _compute(*leaves: Array, plan: _SoftmaxPlan, structure: Any) -> list[Array]:
    return _tangent(plan, *structure.unflatten(leaves))


def _result_types(*avals: Any, plan: _SoftmaxPlan, structure: Any) -> list[Any]:
    (examples, _), _ = structure.unflatten(avals)
    return [examples.log_sum] * 2


def _jvp(leaves: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    compute = functools.partial(_compute, **params)
    return jax.jvp(compute, list(leaves), list(map(ad.instantiate_zeros, tangents)))


def _transpose(
    cotangents: Sequence[Any], *leaves: Any, plan: _SoftmaxPlan, structure: Any
) -> list[Any]:
    (examples, d_hidden), (layer, d_layer) = structure.unflatten(leaves)
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    ct_hidden, ct_layer = _backward(plan, examples, cotangents, layer)

    def for_tangent(tangent: Any, cotangent: Array) -> list[Array | None]:
        if tangent is None:
            return []
        return [cotangent if ad.is_undefined_primal(tangent) else None]

    return [
        *[None] * len(examples),
        *for_tangent(d_hidden, ct_hidden),
        *[None] * len(jax.tree.leaves(layer)),
        *for_tangent(d_layer.table, ct_layer.table),
        *for_tangent(d_layer.bias, ct_layer.bias),
    ]


def _batch(
    leaves: Sequence[Array], axes: Sequence[Any], *, plan: _SoftmaxPlan, structure: Any
) -> Any:
    pairs = list(zip(leaves, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    in_front = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    is_mapped = structure.unflatten(axis is not None for axis in axes)
    bind = functools.partial(_bind_tangent, plan)
    return vmap_pass(bind, size, is_mapped, *structure.unflatten(in_front)), [0, 0]


tangent_p.def_impl(_compute)
tangent_p.def_abstract_eval(_result_types)
mlir.register_lowering(tangent_p, mlir.lower_fun(_compute))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _batch
