"""The rewrite of a program that `jax.grad` made, where sums of rows meet functions of a table."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxonehot as joh
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._sparsify.rewrite import Rewrite
from jaxonehot._sparsify.sums import SumOfRows
from jaxonehot._sparsify.thunks import LookupTable
from jaxonehot._sparsify.uses import RESULT
from tests.helpers import MB, assert_close, operations_as_large_as, spec, temp_bytes
from tests.sparsify.forms import SPARSE, index, loss_of
from tests.sparsify.layouts import LAYOUTS, STACK, TABLE, shape_with
from tests.sparsify.test_forms import IDS

FORMS = {name: (TABLE, form) for name, form in SPARSE.items()}
FORMS |= {name: (shape, form) for name, (shape, _, form) in LAYOUTS.items()}

# These compute a count as tall as the table, which XLA then fuses into the lookup.
FUSED_AWAY = ["sorted rows", "one-hot, eye"]
BUILDING_THE_RESULT = {
    *("broadcast_in_dim", "scatter-add", "dynamic_update_slice"),
    *("pad", "add", "transpose"),
}


@pytest.mark.parametrize("names", [list(FORMS)[start::24] for start in range(24)], ids=range(24))
def test_gradient_is_unchanged(names, rng):
    shapes = [shape_with(FORMS[name][0], 12) for name in names]
    tables = [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]

    def gradients(tables, ids):
        pairs = zip(names, tables, strict=True)
        return {name: jax.value_and_grad(loss_of(FORMS[name][1]))(W, ids) for name, W in pairs}

    ours, expected = jax.jit(lambda *xs: (joh.sparsify(gradients)(*xs), gradients(*xs)))(
        tables, IDS
    )
    for name in names:
        assert_close(ours[name], expected[name], rtol=1e-4, atol=2e-3 if name == "cast" else 2e-5)


@pytest.mark.parametrize("name", [name for name in FORMS if name not in FUSED_AWAY])
def test_nothing_but_the_result_is_as_tall_as_the_table(name):
    shape, form = FORMS[name]
    gradient = joh.sparsify(jax.grad(loss_of(form)))
    tall = operations_as_large_as(400_000, gradient, spec(*shape_with(shape, 10**6)), IDS)
    assert set(tall) <= BUILDING_THE_RESULT


def test_factor_without_the_rows_gets_its_gradient_from_the_rows_alone():
    loss = lambda A, B, ids: jnp.sin(jax.nn.softplus(A @ B)[ids]).sum()
    gradients = joh.sparsify(jax.grad(loss, (0, 1)))
    tall = operations_as_large_as(10**6, gradients, spec(10**6, 2), spec(2, 4), IDS)
    assert set(tall) <= BUILDING_THE_RESULT


# The gradient as `joh.jit` takes it: a sum of rows, with nothing built.


def rows_of(fun):
    """`fun`, whose first argument is a table. It returns the terms of its result, and the sum."""

    def rewritten(W, *args):
        program, _ = trace(fun, W, *args)
        rewrite = Rewrite.of(program, [RESULT._replace(as_rows=True)])
        assert not rewrite.uses.of(program.invars)[0].is_whole
        (result,) = rewrite.run([LookupTable(W), *args])
        assert isinstance(result, SumOfRows)
        return result.terms, result.build()

    return rewritten


def check_rows(fun, rng, shape=TABLE, ids=IDS):
    """`fun` gives the right sum of rows, and computes nothing as tall as the table for it."""
    terms = lambda *args: rows_of(fun)(*args)[0]
    tall = operations_as_large_as(400_000, terms, spec(*shape_with(shape, 10**6)), ids)
    assert tall <= {"pvary"}  # That changes only a type.
    W = jnp.asarray(rng.normal(size=shape_with(shape, 12)), jnp.float32)
    ours, expected = jax.jit(lambda *args: (rows_of(fun)(*args)[1], fun(*args)))(W, ids)
    assert_close(ours, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", FORMS)
def test_gradient_arrives_as_rows_that_follow_the_batch(name):
    shape, form = FORMS[name]
    terms = lambda *args: rows_of(jax.grad(loss_of(form)))(*args)[0]
    args = spec(*shape_with(shape, 10**6)), IDS
    if name in FUSED_AWAY:
        assert temp_bytes(terms, *args) < MB / 2
    else:
        assert not operations_as_large_as(400_000, terms, *args)


def test_table_of_a_stack_chosen_for_each_example(rng):
    form = lambda S, ids: jax.vmap(lambda f, i: S[f][i])(ids[:, 0] % 3, ids[:, 1])
    check_rows(jax.grad(loss_of(form)), rng, STACK)


def test_map_with_residuals_runs_on_the_rows(rng):
    form = lambda W, ids: lax.map(lambda row: jnp.tanh(row.cumsum()), W)[ids]
    check_rows(jax.grad(loss_of(form)), rng, ids=IDS[:2])


def test_map_sees_the_sum_of_a_repeated_id(rng):
    gradient = jax.grad(loss_of(index))
    check_rows(lambda W, ids: lax.map(lambda g: g * g, gradient(W, ids)), rng, ids=IDS[:2])


def test_gradient_of_nnx(rng):
    from flax import nnx

    def gradient(W, ids):
        layer = nnx.Embed(1, 4, rngs=nnx.Rngs(0))
        layer.embedding, layer.num_embeddings = nnx.Param(W), len(W)
        return nnx.grad(lambda layer: jnp.sin(layer(ids)).sum())(layer).embedding[...]

    check_rows(gradient, rng)


def test_gradient_of_equinox(rng):
    loss = lambda layer, ids: jnp.sin(jax.vmap(layer)(ids.ravel())).sum()
    check_rows(lambda W, i: eqx.filter_grad(loss)(eqx.nn.Embedding(weight=W), i).weight, rng)


def summed(add, gradient, total, batches):
    return lax.scan(lambda total, ids: (add(total, gradient(ids)), None), total, batches)[0]


ACCUMULATORS = {
    "added": functools.partial(summed, functools.partial(jax.tree.map, jnp.add)),
    "averaged": functools.partial(summed, lambda total, g: g / 4 + total),
    "subtracted": functools.partial(summed, jnp.subtract),
    "in jit": functools.partial(summed, jax.jit(lambda total, g: total + g)),
    "divided afterwards": lambda *args: summed(jnp.add, *args) / 4,
    "fori_loop": lambda gradient, total, ids: lax.fori_loop(
        0, 4, lambda t, total: total + gradient(jnp.asarray(ids)[t]), total
    ),
    "from the first gradient": lambda gradient, total, ids: summed(
        jnp.add, gradient, gradient(ids[0]), ids[1:]
    ),
    "nested": lambda gradient, total, ids: lax.scan(
        lambda total, ids: (summed(jnp.add, gradient, total, ids), None),
        total,
        ids.reshape(2, 2, 3),
    )[0],
    "some skipped": lambda gradient, total, ids: lax.scan(
        lambda total, i: (lax.cond(i[0] % 2, lambda: total + gradient(i), lambda: total), None),
        total,
        ids,
    )[0],
}
micro_gradient = jax.grad(loss_of(SPARSE["softplus"]))


@pytest.mark.parametrize("accumulate", ACCUMULATORS.values(), ids=ACCUMULATORS)
def test_sum_over_micro_batches_is_a_sum_of_rows(accumulate, rng):
    check_rows(
        lambda W, ids: accumulate(lambda i: micro_gradient(W, i), jnp.zeros_like(W), ids), rng
    )


@pytest.mark.parametrize("accumulate", ACCUMULATORS.values(), ids=ACCUMULATORS)
def test_sum_over_micro_batches_keeps_a_dense_start(accumulate, rng):
    total = lambda W, ids: accumulate(lambda i: micro_gradient(W, i), jnp.cos(W), ids)
    W = jnp.asarray(rng.normal(size=(12, 4)), jnp.float32)
    assert_close(*jax.jit(lambda *xs: (joh.sparsify(total)(*xs), total(*xs)))(W, IDS), atol=1e-5)
