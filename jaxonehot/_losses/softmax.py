"""What a loss needs of `softmax(hidden @ table.T + bias)`, without storing the logits.

The forward pass keeps a running maximum and sum for each example. Each derivative computes the
logits again, one block at a time.

The tangent is a primitive, so that its transpose can be written by hand: JAX's own would add a
whole table at each block. A `custom_vjp` could do that too, but has no forward mode, and under
`vmap` it gives each example its own gradient of the table.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.sharding import vary_like
from jaxonehot._losses.blocks import (
    Classes,
    block_in_play,
    block_scores,
    fold_blocks,
    products,
    read_block,
    rows_in_a_block,
)
from jaxonehot._losses.spreading import Layout, as_one_pass, mapped


class Softmax(NamedTuple):
    """For each example. The surprise at a class, `-log p`, is `log_sum - (logit - top)`."""

    top: Array
    """The greatest logit. It counts as a constant."""
    log_sum: Array
    """`logsumexp(logits - top)`."""
    picked: Array
    """The logit at the example's id, or 0 if that is no class."""


class Plan(NamedTuple):
    layout: Layout
    block_size: int | None


class _Examples(NamedTuple):
    """What a derivative needs of each example."""

    hidden: Array
    ids: Array
    top: Array
    log_sum: Array


def softmax_by_blocks(hidden: Array, ids: Array, classes: Classes, plan: Plan) -> Softmax:
    """The `Softmax` of each vector of `hidden`, which has the dtype of the product."""
    operands = hidden.reshape(ids.size, hidden.shape[-1]), ids.ravel(), classes
    softmax = _softmax(plan, *vary_like(operands, operands))
    return jax.tree.map(lambda part: part.reshape(ids.shape), softmax)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(plan: Plan, hidden: Array, ids: Array, classes: Classes) -> Softmax:
    return as_one_pass(functools.partial(_forward, plan), (hidden, ids), classes)


@functools.partial(_softmax.defjvp, symbolic_zeros=True)
def _softmax_jvp(plan: Plan, primals: Any, tangents: Any) -> tuple[Softmax, Softmax]:
    hidden, ids, classes = primals
    softmax = _softmax(plan, *primals)
    d_hidden, _, d_classes = jax.tree.map(_unless_zero, tangents)
    examples = _Examples(hidden, ids, softmax.top, softmax.log_sum)
    d_log_sum, d_picked = _bind_tangent(plan, (examples, d_hidden), (classes, d_classes))
    return softmax, Softmax(jnp.zeros_like(softmax.top), d_log_sum, d_picked)


def _unless_zero(tangent: Any) -> Any:
    return None if isinstance(tangent, SymbolicZero) else tangent


# The three passes.


def _fold(plan: Plan, step: Any, carry: Any, hidden: Array, classes: Classes) -> Any:
    size = rows_in_a_block(hidden.shape[0], plan.block_size)
    return fold_blocks(step, vary_like(carry, hidden), len(classes.table), size)


def _forward(plan: Plan, examples: tuple[Array, Array], classes: Classes) -> Softmax:
    split = plan.layout.split(examples[0].shape[0], len(classes.table))

    def on_device(first: Array, examples: tuple[Array, Array], classes: Classes) -> Softmax:
        hidden, ids = examples

        def step(carry: Any, start: Array, size: int) -> Any:
            top, total, picked = carry
            logits = block_scores(hidden, classes, start, size)
            new_top = jnp.maximum(top, logits.max(1))
            total = total * jnp.exp(top - new_top) + jnp.exp(logits - new_top[:, None]).sum(1)
            return new_top, total, picked + _at_columns(logits, ids - first - start)

        zeros = jnp.zeros(hidden.shape[0], wide_dtype(hidden.dtype))
        # A finite start keeps a block whose logits are all -inf from giving NaN.
        lowest = zeros + jnp.finfo(zeros.dtype).min
        own_top, total, picked = _fold(plan, step, (lowest, zeros, zeros), hidden, classes)
        top = lax.pmax(own_top, split.classes) if split.classes else own_top
        total, picked = lax.psum((total * jnp.exp(own_top - top), picked), split.classes)
        return Softmax(top, jnp.log(total), picked)

    return split.run(on_device, jax.P(split.examples), examples, classes)


def _at_columns(block: Array, columns: Array) -> Array:
    """One entry of each row, or 0 where the column is outside the block."""
    places = jnp.arange(block.shape[0]), columns
    return block.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _probabilities(examples: _Examples, classes: Classes, start: Array, size: int) -> Array:
    logits = block_scores(examples.hidden, classes, start, size)
    return jnp.exp(logits - examples.top[:, None] - examples.log_sum[:, None])


def _tangent(plan: Plan, by_example: Any, by_class: Any) -> list[Array]:
    """The tangents of `log_sum` and `picked`. Each argument pairs primals with their tangents."""
    split = plan.layout.split(by_example[0].hidden.shape[0], len(by_class[0].table))

    def on_device(first: Array, by_example: Any, by_class: Any) -> list[Array]:
        examples, d_hidden = by_example
        classes, d_classes = by_class

        def step(carry: list[Array], start: Array, size: int) -> list[Array]:
            probabilities = _probabilities(examples, classes, start, size)
            d_logits = jnp.zeros_like(probabilities)
            if d_hidden is not None:
                d_logits += products(d_hidden, block_in_play(classes, start, size))
            if d_classes.table is not None:
                d_logits += products(examples.hidden, read_block(d_classes.table, start, size))
            if d_classes.bias is not None:
                d_logits += read_block(d_classes.bias, start, size)[None]
            d_log_sum = (probabilities * d_logits).sum(1)
            d_picked = _at_columns(d_logits, examples.ids - first - start)
            return [carry[0] + d_log_sum, carry[1] + d_picked]

        zeros = [jnp.zeros_like(examples.top)] * 2
        return lax.psum(_fold(plan, step, zeros, examples.hidden, classes), split.classes)

    return split.run(on_device, jax.P(split.examples), by_example, by_class)


def _backward(
    plan: Plan, examples: _Examples, cotangents: list[Array], classes: Classes
) -> tuple[Array, Classes]:
    """The transpose of `_tangent`. The compiler drops any gradient that is not used."""
    split = plan.layout.split(examples.hidden.shape[0], len(classes.table))

    def on_device(first: Array, by_example: Any, classes: Classes) -> tuple[Array, Classes]:
        examples, (of_log_sum, of_picked) = by_example
        hidden = examples.hidden
        product = functools.partial(jnp.einsum, preferred_element_type=examples.top.dtype)

        def step(carry: Any, start: Array, size: int) -> Any:
            of_hidden, (of_table, of_bias) = carry
            columns = examples.ids - first - start
            is_picked = columns[:, None] == jnp.arange(size, dtype=columns.dtype)[None]
            of_logits = of_log_sum[:, None] * _probabilities(examples, classes, start, size)
            of_logits += jnp.where(is_picked, of_picked[:, None], 0)
            if of_bias is not None:
                of_bias = _with_block(of_bias, of_logits.sum(0), start)
            of_logits = of_logits.astype(hidden.dtype)
            rows = block_in_play(classes, start, size).astype(hidden.dtype)
            of_hidden += product("ec,cw->ew", of_logits, rows)
            of_table = _with_block(of_table, product("ec,ew->cw", of_logits, hidden), start)
            return of_hidden, Classes(of_table, of_bias)

        zeros = jnp.zeros_like(hidden, examples.top.dtype), jax.tree.map(jnp.zeros_like, classes)
        of_hidden, of_classes = _fold(plan, step, zeros, hidden, classes)
        of_hidden = lax.psum(of_hidden, split.classes).astype(hidden.dtype)
        return of_hidden, lax.psum(of_classes, split.examples)

    out_specs = jax.P(split.examples), jax.P(split.classes)
    return split.run(on_device, out_specs, (examples, cotangents), classes)


def _with_block(table: Array, rows: Array, start: Array) -> Array:
    rows = rows.astype(table.dtype)
    return lax.dynamic_update_slice_in_dim(table, rows, start, 0, allow_negative_indices=False)


# `_tangent` as a primitive. Its operands are the leaves of `(by_example, by_class)`.

tangent_p = Primitive("jaxonehot_softmax_tangent")
tangent_p.multiple_results = True


def _bind_tangent(plan: Plan, by_example: Any, by_class: Any) -> list[Array]:
    leaves, structure = jax.tree.flatten((by_example, by_class))
    return tangent_p.bind(*leaves, plan=plan, structure=structure)


def _compute(*leaves: Array, plan: Plan, structure: Any) -> list[Array]:
    return _tangent(plan, *structure.unflatten(leaves))


def _result_types(*avals: Any, plan: Plan, structure: Any) -> list[Any]:
    (examples, _), _ = structure.unflatten(avals)
    return [examples.log_sum] * 2


def _jvp(leaves: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    compute = functools.partial(_compute, **params)
    return jax.jvp(compute, list(leaves), list(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangents: Sequence[Any], *leaves: Any, plan: Plan, structure: Any) -> list[Any]:
    (examples, d_hidden), (classes, d_classes) = structure.unflatten(leaves)
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    of_hidden, of_classes = _backward(plan, examples, cotangents, classes)

    def for_tangent(tangent: Any, cotangent: Array) -> list[Array | None]:
        if tangent is None:
            return []
        return [cotangent if ad.is_undefined_primal(tangent) else None]

    return [
        *[None] * len(examples),
        *for_tangent(d_hidden, of_hidden),
        *[None] * len(jax.tree.leaves(classes)),
        *for_tangent(d_classes.table, of_classes.table),
        *for_tangent(d_classes.bias, of_classes.bias),
    ]


def _batch(leaves: Sequence[Array], axes: Sequence[Any], *, plan: Plan, structure: Any) -> Any:
    pairs = list(zip(leaves, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    in_front = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    is_mapped = structure.unflatten(axis is not None for axis in axes)
    bind = functools.partial(_bind_tangent, plan)
    return mapped(bind, size, is_mapped, *structure.unflatten(in_front)), [0, 0]


tangent_p.def_impl(_compute)
tangent_p.def_abstract_eval(_result_types)
mlir.register_lowering(tangent_p, mlir.lower_fun(_compute))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _batch
