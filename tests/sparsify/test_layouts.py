"""Stacks, columns, what comes before a lookup, and one-hots however they are written."""

import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse as jsparse

import jaxonehot as joh
from tests.helpers import MB, assert_close, largest_value, spec, temp_bytes
from tests.sparsify.forms import loss_of
from tests.sparsify.layouts import LAYOUTS, MIXER, hot, shape_with, unit_rows
from tests.sparsify.test_forms import IDS, both_gradients

TALL = 1_000_000


def table(rng, *shape):
    return jnp.asarray(rng.normal(size=shape), jnp.float32)


def axes_of(gradients):
    is_sparse = lambda g: isinstance(g, joh.RowSparse)
    leaves = jax.tree.leaves(gradients, is_sparse)
    return [g.index_axes if is_sparse(g) else None for g in leaves]


@pytest.mark.parametrize("name", LAYOUTS)
def test_form_gives_the_right_sparse_gradient(name, rng):
    shape, axes, form = LAYOUTS[name]
    W = table(rng, *shape_with(shape, 12))
    ours, expected = both_gradients(loss_of(form), W, IDS, sparse=True)
    assert ours[1].index_axes == axes
    assert_close(jax.jit(joh.todense)(ours), expected, rtol=1e-4, atol=2e-5)


def donated_step(name):
    shape, _, form = LAYOUTS[name]
    tx = joh.lazy(optax.sgd(0.1, momentum=0.9))

    def step(W, state, ids):
        loss, grads = joh.value_and_grad(loss_of(form), sparse=True)(W, ids)
        updates, state = tx.update(grads, state, W)
        return optax.apply_updates(W, updates), state, loss

    W = spec(*shape_with(shape, TALL))
    return step, W, jax.eval_shape(tx.init, W), spec(4, 3, dtype=jnp.int32)


# These compute something as tall as the table, which XLA then fuses into the lookup.
FUSED_AWAY = ["one-hot, eye", "one-hot, classes masked"]
# One for each set of index axes and each way of reading, for the copies that XLA may add.
COMPILED = [
    *("stack, indexed at once", "stack, mapped ragged bags", "stack, flattened", "stack, scanned"),
    *("stack, shared ids as well", "stack of vectors", "stack of stacks", "ensemble"),
    *("ensemble of columns", "columns, indexed", "columns, OneHot", "columns, window"),
    *("columns, in scan", "sliced and plain", "one-hot, joined to numbers"),
    *("grid, raveled", "grid, map_coordinates", "grid, channels last", "grid, flattened"),
]


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name not in FUSED_AWAY])
def test_gradient_builds_nothing_as_tall_as_the_table(name):
    shape, _, form = LAYOUTS[name]
    gradient = joh.value_and_grad(loss_of(form), sparse=True)
    assert largest_value(gradient, spec(*shape_with(shape, TALL)), IDS) < MB / 10


@pytest.mark.parametrize("name", FUSED_AWAY + COMPILED)
def test_donated_step_builds_nothing_as_tall_as_the_table(name):
    assert temp_bytes(*donated_step(name), donate_argnums=(0, 1)) < MB / 2


@pytest.mark.parametrize("name", LAYOUTS)
def test_default_finds_what_true_finds(name):
    shape, axes, form = LAYOUTS[name]
    gradient = jax.eval_shape(joh.grad(loss_of(form)), spec(*shape_with(shape, 12)), IDS)
    assert gradient.index_axes == axes


def test_rows_and_transposed_columns_train_one_model():
    tx = joh.lazy(optax.adamw(0.1, weight_decay=0.1))

    @jax.jit(static_argnums=0)
    def trained(lookup):
        W = jnp.ones((12, 4))
        state = tx.init(W)
        for ids in IDS:
            W, state = tx.step(joh.grad(loss_of(lookup))(W, ids), state, W)
        return W

    assert_close(trained(lambda W, ids: W.T[:, ids]), trained(lambda W, ids: W[ids]))


def lora(p, ids):
    return jnp.sin((p["base"] + p["A"] @ p["B"] / 2)[ids]).sum()


@pytest.fixture
def lora_params(rng):
    return {"A": table(rng, 12, 2), "B": table(rng, 2, 4), "base": table(rng, 12, 4)}


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_only_the_factor_with_the_rows_is_sparse(jit, lora_params):
    with jax.check_tracer_leaks():
        gradients = jit(joh.grad(lora, sparse=True))(lora_params, IDS)
    assert axes_of(gradients) == [(0,), None, (0,)]
    assert_close(joh.todense(gradients), jax.grad(lora)(lora_params, IDS), atol=1e-5)


def test_opting_out_for_one_leaf_changes_no_other():
    def loss(p, ids):
        return (
            (p["a"] @ MIXER + p["b"] @ MIXER)[ids] + (hot(ids, 12) + hot(ids, 12)) @ p["c"]
        ).sum()

    gradient = joh.grad(loss, sparse={"a": None, "b": False, "c": False})
    params = dict.fromkeys("abc", spec(12, 4))
    assert axes_of(jax.eval_shape(gradient, params, IDS)) == [(0,), None, None]


def test_frozen_base_is_computed_for_the_rows_alone():
    def loss(A, base, ids):
        return jnp.sin((unit_rows(base.astype(jnp.float32)) + A @ MIXER)[ids]).sum()

    base = spec(TALL, 4, dtype=jnp.float16)
    assert temp_bytes(joh.grad(loss, sparse=True), spec(TALL, 4), base, IDS) < MB / 2


@pytest.mark.parametrize("name", ["stack, mapped", "columns, scores", "one-hot, joined to numbers"])
def test_gradient_can_be_mapped_and_differentiated(name, rng):
    shape, _, form = LAYOUTS[name]
    W = table(rng, *shape_with(shape, 12))

    def derived(gradient):
        each = jax.vmap(gradient, (None, 0))(W, jnp.stack([IDS, IDS // 2]))
        size = lambda W: (joh.todense(gradient(W, IDS)) ** 2).sum()
        return joh.todense(each), jax.grad(size)(W), jax.jvp(size, (W,), (W,))

    ours = jax.jit(lambda: derived(joh.grad(loss_of(form), sparse=True)))()
    assert_close(ours, jax.jit(lambda: derived(jax.grad(loss_of(form))))(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "form, touched",
    [
        (lambda W, ids: jnp.pad(W, [(2, 0), (0, 0)])[ids], [1]),
        (lambda W, ids: jnp.concatenate([MIXER[:3], W])[ids], [0]),
        (lambda W, ids: joh.OneHot(ids - 1, 11) @ W[1:], [1, 3]),
        (lambda W, ids: jnp.take(W[1:], 5 * ids, 0, fill_value=0), [1, 6]),
    ],
)
def test_what_is_no_row_of_the_table_touches_none(form, touched):
    gradient = joh.grad(loss_of(form), sparse=True)(jnp.ones((12, 4)), jnp.array([0, 1, 3]))
    assert sorted(set(gradient.indices.tolist()) - {joh.PAD}) == touched


@pytest.mark.parametrize(
    "lookup",
    [
        lambda W, ids: jnp.take(W, ids, 0, fill_value=0),
        lambda W, ids: jnp.concatenate([W, MIXER])[ids],
        lambda W, ids: joh.OneHot(jnp.where(ids < 11, ids, joh.PAD), 11) @ W,
    ],
)
def test_row_that_was_cut_off_puts_no_nan_in_another_gradient(lookup, rng):
    loss = lambda p, ids: jnp.sin(lookup(unit_rows(p["W"][:-1]) @ p["B"], ids)).sum()
    params = {"W": table(rng, 12, 4).at[-1].set(0), "B": table(rng, 4, 4)}
    ours, expected = both_gradients(loss, params, jnp.array([3, 11]), sparse=True)
    assert np.isfinite(ours[1]["B"]).all()
    assert_close(joh.todense(ours[1]["B"]), expected[1]["B"], atol=1e-5)


def test_bcoo_index_below_the_first_row_reads_none(rng):
    def loss(W, ids):
        return jnp.sin(jsparse.BCOO((jnp.ones(3), ids[:, None]), shape=(12,)) @ W).sum()

    ours, expected = both_gradients(loss, table(rng, 12, 4), jnp.array([-1, -20, 3]), sparse=True)
    assert_close(joh.todense(ours), expected, atol=1e-5)


@pytest.mark.parametrize(
    "counts",
    [
        lambda ids: 200 * hot(ids, 12, dtype=jnp.uint8) + 100 * hot(ids, 12, dtype=jnp.uint8),
        lambda ids: jnp.zeros(12, jnp.int8).at[ids].add(100),
    ],
)
def test_narrow_integers_in_a_one_hot_wrap_as_in_the_array(counts, rng):
    loss = lambda W, ids: (counts(ids).astype(jnp.float32) @ W).sum()
    ours, expected = both_gradients(loss, table(rng, 12, 4), jnp.array([3, 5, 3]), sparse=True)
    assert axes_of(ours[1]) == [(0,)]
    assert_close(joh.todense(ours), expected, rtol=1e-4)


def test_bad_id_stays_bad_when_its_classes_are_moved():
    def loss(W, ids):
        return (jnp.concatenate([joh.OneHot(ids, 6), joh.OneHot(0 * ids, 6)], 1) @ W).sum()

    value = jax.jit(lambda ids: joh.value_and_grad(loss, sparse=True)(jnp.ones((12, 4)), ids)[0])
    assert value(jnp.array([5, joh.PAD])) == 12
    assert np.isnan(value(jnp.array([6, 0])))


def test_numbers_and_weights_beside_a_one_hot_get_their_gradients(rng):
    def loss(W, numbers, weights):
        x = jnp.hstack([weights * hot(IDS[:, 0], 10), numbers])
        return jnp.sin(x @ W).sum()

    args = table(rng, 12, 4), table(rng, 4, 2), table(rng, 4, 1)
    ours = jax.jit(joh.grad(loss, (0, 1, 2), sparse=True))(*args)
    assert axes_of(ours) == [(0,), None, None]
    assert_close(joh.todense(ours), jax.grad(loss, (0, 1, 2))(*args), atol=1e-5)


def test_use_of_the_whole_table_is_blamed_and_not_the_slice():
    loss = lambda W: W[1:][IDS].sum() + (W**3).sum()
    with pytest.warns(joh.DenseGradientWarning, match="made dense by `integer_pow`"):
        jax.eval_shape(joh.grad(loss, sparse=True), spec(12, 4))


def test_rows_beside_columns_are_dense():
    loss = lambda W: W[IDS].sum() + W[:, IDS % 4].sum()
    with pytest.raises(ValueError, match="made dense by"):
        jax.eval_shape(joh.grad(loss, sparse=True), spec(12, 4))


def test_moved_lookup_of_nearly_every_row_is_reported():
    loss = lambda S: S[:, jnp.arange(1, TALL)].sum()
    with pytest.warns(joh.DenseGradientWarning, match="holds 999,999 ids for its 1,000,000 rows"):
        jax.eval_shape(joh.grad(loss, sparse=True), spec(2, TALL, 2))


def test_function_that_branches_on_values_may_index_a_stack(rng):
    def loss(S):
        total = S[np.arange(3), IDS].sum()
        return total if total > 0 else -total

    S = table(rng, 3, 12, 4)
    assert_close(joh.grad(loss, sparse=True)(S).todense(), jax.grad(loss)(S))


def test_stock_equinox_linear_on_one_hots():
    layer = eqx.nn.Linear(12, 4, key=jax.random.key(0))
    loss = lambda layer: jnp.sin(jax.vmap(layer)(hot(IDS[0], 12))).sum()
    gradients = joh.grad(loss, sparse=True)(layer)
    assert axes_of(gradients) == [(1,), None]
    assert_close(joh.todense(gradients), eqx.filter_grad(loss)(layer))


def test_columns_of_a_stock_dense_layer():
    from flax import nnx

    layer = nnx.Linear(4, 12, rngs=nnx.Rngs(0))
    loss = lambda layer: jax.nn.logsumexp(layer(MIXER)[:, IDS[1]], 1).sum()
    gradients = joh.grad(loss, sparse=True)(layer)
    assert axes_of(gradients) == [(0,), (1,)]
    assert_close(jax.tree.leaves(joh.todense(gradients)), jax.tree.leaves(nnx.grad(loss)(layer)))


def test_stock_lstm_on_one_hots_builds_nothing_as_tall_as_its_kernels():
    from flax import linen

    def model_and_loss(height):
        model = linen.RNN(linen.OptimizedLSTMCell(4))
        return model, lambda params, ids: model.apply(params, hot(ids, height)).sum()

    model, loss = model_and_loss(12)
    params = jax.jit(model.init)(jax.random.key(0), hot(IDS, 12))
    ours, expected = both_gradients(loss, params, IDS, sparse=True)
    assert axes_of(ours[1]).count((0,)) == 4
    assert_close(joh.todense(ours), expected, atol=1e-5)

    model, loss = model_and_loss(TALL)
    params = jax.eval_shape(model.init, jax.random.key(0), spec(4, 3, TALL))
    assert temp_bytes(joh.grad(loss, sparse=True), params, IDS) < MB / 2


@pytest.mark.devices(4)
@pytest.mark.parametrize(
    "name", ["stack, mapped", "columns, indexed", "one-hot, added", "low rank"]
)
def test_lookup_inside_shard_map(name, rng):
    shape, axes, form = LAYOUTS[name]
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    on_device = lambda W, ids: jax.lax.psum(loss_of(form)(W, ids), "x")
    loss = jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    W = table(rng, *shape_with(shape, 12))
    ours, expected = both_gradients(loss, W, jnp.tile(IDS, (4, 1)), sparse=True)
    assert ours[1].index_axes == axes
    assert_close(joh.todense(ours), expected, rtol=1e-4, atol=1e-4)


STEPS = [
    lambda x: x[1:],
    lambda x: x[::-1, 1:] if x.shape[1] > 1 else x[::-1],
    lambda x: jnp.pad(x, [(1, 2), (0, 1)], constant_values=1),
    lambda x: jnp.concatenate([x[3:], jnp.tanh(x)]),
    lambda x: jnp.stack([x, x * x], 1).reshape(2 * len(x), -1),
    lambda x: x[: len(x) // 2 * 2].reshape(2, -1, x.shape[1]).swapaxes(0, 1).sum(1),
    lambda x: (x.T * jnp.cos(jnp.arange(len(x)))).T,
    lambda x: x @ np.resize(MIXER, (x.shape[1], 3)),
    lambda x: x / (1 + jnp.abs(x).max(1, keepdims=True)),
    lambda x: x[1:] - x[:-1],
]


@pytest.mark.parametrize("seed", range(8))
def test_random_chain_of_steps_before_a_lookup(seed, rng):
    steps = random.Random(seed).choices(STEPS, k=4)

    def form(W, ids):
        for step in steps:
            W = step(W)
        return W[7 * ids % len(W)]

    ours, expected = both_gradients(loss_of(form), table(rng, 200, 4), IDS, sparse=True)
    assert_close(joh.todense(ours), expected, rtol=1e-3, atol=1e-4)
    tall = jax.eval_shape(joh.grad(loss_of(form), sparse=True), spec(TALL, 4), IDS)
    assert tall.indices.size <= 16 * IDS.size
