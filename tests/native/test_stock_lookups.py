"""Lookups in plain JAX are computed by the core, and keep JAX's values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.native.helpers import natively

pytestmark = pytest.mark.cpu_only

HEIGHT = 2**15

POOLED = {
    "sum": lambda table, ids, w: table[ids].sum(1),
    "mean": lambda table, ids, w: table[ids].mean(1),
    "over the batch": lambda table, ids, w: table[ids].sum(0),
    "over all ids": lambda table, ids, w: table[ids].sum((0, 1)),
    "weighted": lambda table, ids, w: (w[..., None] * table[ids]).sum(1),
    "scaled": lambda table, ids, w: (table[ids] * 0.5).sum(1),
    "weighted by place": lambda table, ids, w: (table[ids] * w[:1, :, None]).sum(1),
    "take": lambda table, ids, w: jnp.take(table, ids, axis=0).sum(1),
    "take, clipping": lambda table, ids, w: jnp.take(table, ids, axis=0, mode="clip").sum(1),
    "take, filling": lambda table, ids, w: (
        jnp.take(table, ids, axis=0, fill_value=2) * w[..., None]
    ).sum(1),
    "vmap": lambda table, ids, w: jax.vmap(jax.vmap(lambda i: table[i]))(ids).sum(1),
    "in a call": jax.jit(lambda table, ids, w: table[ids].sum(1)),
    "in a checkpoint": jax.checkpoint(lambda table, ids, w: table[ids].sum(1)),
    "in a loop": lambda table, ids, w: lax.map(lambda i: table[i].sum(1), jnp.stack([ids, -ids])),
    "in a branch": lambda table, ids, w: lax.cond(
        ids[0, 0] > 0, lambda: table[ids].sum(1), lambda: w
    ),
}
READ = {
    "scaled first": lambda table, ids, w: (2 * table)[ids].sum(1),
    "rows": lambda table, ids, w: table[ids],
    "rows, filling": lambda table, ids, w: jnp.take(table, ids, axis=0, fill_value=2),
    "along the row": lambda table, ids, w: table[ids].sum(-1),
    "weighted along the row": lambda table, ids, w: (table[ids] * w[:1, None]).sum(1),
    "squared": lambda table, ids, w: (lambda rows: rows * rows)(table[ids]).sum(1),
}


def operands(rng, dtype=np.float32):
    """Some ids are negative, and some are out of range."""
    ids = rng.integers(-9, 30, (10, 8)).astype(np.int32)
    ids[:3, 0] = HEIGHT, HEIGHT + 5, -HEIGHT - 5
    table = rng.integers(-4, 5, (HEIGHT, 8)).astype(dtype)
    return table, ids, rng.integers(-2, 3, ids.shape).astype(np.float32)


def loss_of(form):
    def loss(table, ids, weights):
        result = form(table, ids, weights)
        return jnp.nansum(result.astype(jnp.float32) ** 2), result

    return loss


@pytest.mark.parametrize("name", POOLED | READ)
def test_value_and_gradient_are_those_of_jax(name, rng):
    loss, args = loss_of((POOLED | READ)[name]), operands(rng)
    ours = lambda *args: joh.todense(joh.grad(loss, has_aux=True)(*args))
    result = natively(ours, *args, handlers=["pool" if name in POOLED else "read_rows"])
    assert_close(result, jax.jit(jax.grad(loss, has_aux=True))(*args))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_table(dtype, rng):
    loss, args = loss_of(POOLED["weighted"]), operands(rng, dtype)
    value = natively(lambda *args: joh.grad(loss, has_aux=True)(*args)[1], *args, handlers=["pool"])
    assert_close(value, jax.jit(loss)(*args)[1])


IN_A_LOOP = {
    "index": lambda table, ids: table[ids],
    "one id": lambda table, ids: table[ids[0]][None],
    "vmap": lambda table, ids: jax.vmap(lambda i: table[i])(ids),
    "cast first": lambda table, ids: jnp.take(table.astype(jnp.float32), ids, axis=0),
}


@pytest.mark.parametrize("name", IN_A_LOOP)
def test_a_bfloat16_lookup_in_a_loop_of_the_loss_costs_its_batch(name, rng):
    def loss(table, ids):
        def turn(hidden, ids):
            rows = IN_A_LOOP[name](table, ids).astype(jnp.float32)
            return jnp.tanh(hidden + rows.sum(0) / 9), None

        return lax.scan(turn, jnp.zeros(8), ids)[0].sum()

    table, ids, _ = operands(rng, jnp.bfloat16)
    ours = joh.value_and_grad(loss)
    assert temp_bytes(ours, spec(1_000_000, 8, dtype=jnp.bfloat16), ids) < MB

    ids = ids[3:]  # Above these are the ids that are out of range.
    value, grads = jax.jit(ours)(table, ids)
    expected = jax.jit(jax.value_and_grad(loss))(table.astype(np.float32), ids)
    assert_close((value, grads.todense().astype(jnp.float32)), expected, rtol=0.02, atol=1e-3)


def test_checkify_sees_no_nan_in_a_fill_that_is_not_used(rng):
    table, ids, weights = operands(rng)
    loss = lambda table, ids: (jnp.take(table, ids, axis=0) * weights[..., None]).sum(1).sum()
    checked = jax.jit(checkify.checkify(joh.value_and_grad(loss), checkify.nan_checks))
    assert checked(table, ids.clip(0, 30))[0].get() is None
    assert "nan" in checked(table, ids)[0].get()


@pytest.mark.parametrize("outer", [jax.grad, joh.grad])
def test_second_derivatives_and_those_of_the_weights(outer, rng):
    table, ids, weights = operands(rng)
    ids = ids.clip(-9, 30)

    def norm_of_gradients(grad):
        inner = grad(lambda table, w: loss_of(POOLED["weighted"])(table, ids, w)[0], (0, 1))
        return lambda *args: sum(jnp.sum(g**2) for g in joh.todense(inner(*args)))

    ours = jax.jit(outer(norm_of_gradients(joh.grad), (0, 1)))(table, weights)
    expected = jax.jit(jax.grad(norm_of_gradients(jax.grad), (0, 1)))(table, weights)
    assert_close(joh.todense(ours), expected)
