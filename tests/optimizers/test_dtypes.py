"""A rule runs in float32 or wider, and its results are rounded once."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.optimizers.training import stepper

F16, BF16, F32 = jnp.float16, jnp.bfloat16, jnp.float32


def gradient(value, dtype, ids=(0,)):
    return joh.RowSparse(list(ids), jnp.full((len(ids), 1), value, dtype), (2, 1))


def dtypes(tree):
    return jax.tree.map(lambda leaf: leaf.dtype, tree)


@pytest.mark.parametrize("with_params", [True, False])
@pytest.mark.parametrize("wrap", [joh.lazy, lambda tx: joh.accumulate(tx, 1)])
def test_narrow_gradient_does_not_narrow_an_equinox_update(wrap, with_params):
    model = eqx.nn.Embedding(weight=jnp.zeros((2, 1)))
    grads = eqx.tree_at(lambda model: model.weight, model, gradient(1, F16))
    tx = wrap(optax.adam(1e-8))
    updates, _ = tx.update(grads, tx.init(model), model if with_params else None)
    assert_close(eqx.apply_updates(model, updates).weight, jnp.array([[-1e-8], [0]]), atol=0)


@pytest.mark.parametrize("with_params", [True, False])
def test_wide_moment_does_not_widen_an_equinox_table(with_params):
    model = eqx.nn.Embedding(weight=jnp.ones((2, 1), F16))
    grads = eqx.tree_at(lambda model: model.weight, model, gradient(2**-10, F16))
    tx = joh.lazy(optax.adam(0.125, eps=2**-14, mu_dtype=F32))
    updates, _ = tx.update(grads, tx.init(model), model if with_params else None)
    expected = jnp.array([[1 - 0.125 * 16 / 17], [1]], F16)
    assert_close(eqx.apply_updates(model, updates).weight, expected)


@pytest.mark.parametrize("convert", [lambda grad: grad, joh.todense], ids=["sparse", "dense"])
@pytest.mark.parametrize("guard", [lambda tx: tx, lambda tx: optax.apply_if_finite(tx, 1)])
def test_gradient_is_squared_in_the_dtype_of_the_state(convert, guard):
    tx = joh.lazy(guard(optax.adam(0.125)))
    table = jnp.ones((2, 1), F16)
    state = tx.init(table.astype(F32))
    grad = convert(gradient(2**-10, F16))
    for step in tx.step, stepper(tx):
        new_table, new_state = jax.jit(step)(grad, state, table)
        assert_close(new_table, jnp.array([[0.875], [1]], F16))
        assert dtypes(new_state) == dtypes(state)


def test_duplicates_merge_in_the_widest_dtype():
    tx = joh.lazy(optax.sgd(1.0))
    table = jnp.zeros((2, 1))
    table, _ = tx.step(gradient(60_000, F16, [0, 0]), tx.init(table), table)
    assert table.tolist() == [[-120_000], [0]]


def test_table_decays_in_the_widest_dtype():
    tx = joh.lazy(optax.add_decayed_weights(2.0**-20))
    table = jnp.full((2, 1), 2**-10, F16)
    updates, _ = tx.update(gradient(0, F32), tx.init(table), table)
    assert updates.todense().tolist() == [[2**-30], [0]]


def test_dense_sum_of_a_round_is_not_narrowed():
    tx = joh.accumulate(optax.sgd(1.0), 2, use_grad_mean=False)
    table = jnp.zeros(1)
    state = tx.init(table)
    for _ in range(2):
        table, state = tx.step(jnp.full(1, 60_000, F16), state, table)
    assert table.tolist() == [-120_000]


@pytest.mark.parametrize("values, mean", [([60_000, 60_000], False), ([2**-24, 0], True)])
def test_dense_round_reaches_a_wide_state_unrounded(values, mean):
    tx = joh.accumulate(optax.adam(0.125, eps=1e-12), 2, use_grad_mean=mean)
    table = jnp.ones(1, F16)
    state = tx.init(table.astype(F32))
    step = jax.jit(tx.step)
    for value in values:
        table, state = step(jnp.full(1, value, F16), state, table)
    assert_close(table, jnp.array([0.875], F16))


MIXED = [mix for mix in itertools.product([F16, F32], repeat=3) if F32 in mix] + [(BF16, F32, BF16)]


@pytest.mark.parametrize("grad_dtype, state_dtype, table_dtype", MIXED)
def test_mixed_step_is_exact_and_keeps_optax_dtypes(grad_dtype, state_dtype, table_dtype):
    rule = optax.adamw(0.125, eps=2**-10, weight_decay=0.5)
    params = dict.fromkeys(["sparse", "dense"], jnp.ones((2, 1), table_dtype))
    grads = {"sparse": gradient(2**-10, grad_dtype, [0, 1])}
    grads["dense"] = grads["sparse"].todense()
    state = rule.init(optax.tree.cast(params, state_dtype))
    new_params, new_state = jax.jit(joh.lazy(rule).step)(grads, state, params)

    assert_close(new_params, jax.tree.map(lambda x: jnp.full_like(x, 0.875), params), 1e-4)
    _, plain_state = jax.eval_shape(rule.update, joh.todense(grads), state, params)
    assert dtypes(new_state) == dtypes(plain_state)


@pytest.mark.filterwarnings("ignore:On a CPU this version of JAX")
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("convert", [lambda grad: grad, joh.todense], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    "rule",
    [
        lambda dtype: optax.adamw(0.01, eps=1e-4, weight_decay=0.5, mu_dtype=dtype),
        lambda _: optax.apply_if_finite(optax.adamw(0.01, eps=1e-4, weight_decay=0.5), 1),
    ],
    ids=["named dtype", "guarded"],
)
def test_16_bit_step_is_the_float32_step_rounded_once(dtype, convert, rule, rng):
    table, rows = jnp.asarray(rng.normal(size=(2, 200, 4)), dtype)
    grad = convert(joh.RowSparse(range(200), rows / 64, table.shape))
    state = jax.tree.map(lambda x: x + 0.01 if x.ndim else x, rule(dtype).init(table))
    ours = jax.jit(joh.lazy(rule(dtype)).step)(grad, state, table)

    widen = lambda leaf: leaf.astype(F32) if leaf.dtype == dtype else leaf
    wide = jax.jit(stepper(rule(None)))(*jax.tree.map(widen, (joh.todense(grad), state, table)))
    assert dtypes(ours) == dtypes((table, state))
    for actual, exact in zip(*map(jax.tree.leaves, (ours, wide)), strict=True):
        # A last bit of float32 may tip a rounding.
        assert (actual != exact.astype(actual.dtype)).mean() < 0.005


def test_a_named_dtype_under_a_cond_is_used_as_optax_uses_it():
    rule = optax.apply_if_finite(optax.adam(0.125, mu_dtype=BF16), 1)
    table, grad = jnp.ones((2, 1)), gradient(1, F32, [0, 1])
    state = jax.tree.map(lambda x: x + 1 if x.ndim else x, rule.init(table))
    expected = jax.jit(stepper(rule))(grad.todense(), state, table)
    assert_close(jax.jit(joh.lazy(rule).step)(grad, state, table), expected, 1e-3)


@pytest.mark.parametrize("convert", [lambda grad: grad, joh.todense], ids=["sparse", "dense"])
def test_optax_still_refuses_float16_moments_beside_a_tiny_eps(convert):
    rule, table, grad = optax.adam(0.1), jnp.ones((2, 1), F16), gradient(1, F16)
    try:
        rule.update(grad.todense(), rule.init(table))
    except ValueError:
        with pytest.raises(ValueError, match="eps=1e-08"):
            joh.lazy(rule).step(convert(grad), rule.init(table), table)
    else:
        pytest.skip("needs an Optax that checks eps")
