"""Every optimizer takes a whole Equinox model, and steps its 16-bit tables in place."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

IDS = jnp.array([3, 0, 3])


class Model(eqx.Module):
    embed: eqx.nn.Embedding
    activation: object
    dropout: eqx.nn.Dropout
    order: jax.Array

    def __call__(self, ids):
        return self.activation(jax.vmap(self.embed)(ids)[:, self.order]).sum()


OPTIMIZERS = {
    "adagrad": joh.lazy(optax.adagrad(0.1)),
    "masked adamw": joh.lazy(optax.adamw(0.1, mask=lambda p: jax.tree.map(jnp.ndim, p))),
    "rowwise_adagrad": joh.rowwise_adagrad(0.1, weight_decay=0.1),
    "ftrl": joh.ftrl(0.1),
    "accumulate": joh.accumulate(joh.ftrl(0.1), 1),
}


@pytest.mark.parametrize("keep", [lambda leaf: True, eqx.is_array, eqx.is_inexact_array])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_whole_model_is_stepped_as_its_table_alone(name, keep, rng):
    tx = OPTIMIZERS[name]
    table = jnp.asarray(rng.normal(size=(5, 2)), jnp.float32)
    model = Model(eqx.nn.Embedding(weight=table), jnp.tanh, eqx.nn.Dropout(), jnp.array([1, 1]))

    @eqx.filter_jit
    def three_ways(model, state):
        grads = joh.grad(lambda model: model(IDS))(model)
        updated = eqx.apply_updates(model, tx.update(grads, state, model)[0])
        alone, _ = tx.step(grads.embed.weight, tx.init(table), table)
        stepped, new_state = tx.step(grads, state, model)
        assert jax.tree.structure(new_state) == jax.tree.structure(state)
        return updated, stepped, alone

    *models, expected = three_ways(model, tx.init(eqx.filter(model, keep)))
    assert (expected != table).any()
    for stepped in models:
        assert_close(stepped.embed.weight, expected)
        assert (stepped.activation, stepped.order.tolist()) == (jnp.tanh, [1, 1])


class Scaled(eqx.Module):
    table: jax.Array
    scale: float
    key: jax.Array | None = None


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("key", [None, jax.random.key(0)], ids=["numbers", "key"])
def test_python_float_and_random_key_without_a_gradient_stay(name, key):
    tx = OPTIMIZERS[name]
    model = Scaled(jnp.ones(4), 2.0, key)
    grads = Scaled(joh.RowSparse([1], jnp.ones(1), (4,)), None)
    stepped, _ = eqx.filter_jit(tx.step)(grads, tx.init(model), model)
    assert (stepped.table != 1).tolist() == [False, True, False, False]
    assert stepped.scale == 2


def test_python_float_that_is_given_a_gradient_is_trained():
    tx = joh.lazy(optax.sgd(1.0, momentum=0.9))
    model = Scaled(jnp.ones(4), 2.0)
    grads = jax.grad(lambda model: model.scale * model.table[1])(model)
    assert tx.step(grads, tx.init(model), model)[0].scale == 1


def by_updates(apply_updates):
    def step(tx, grads, state, model):
        updates, state = tx.update(grads, state, model)
        return apply_updates(model, updates), state

    return step


WAYS = {
    "eqx.apply_updates": by_updates(eqx.apply_updates),
    "optax.apply_updates": by_updates(optax.apply_updates),
    "tx.step": lambda tx, *args: tx.step(*args),
}
RULES = {"sgd": optax.sgd(0.125), "adam": optax.adam(0.125, eps=1e-4, mu_dtype=jnp.float32)}


def embedding_step(way, rule):
    tx = joh.lazy(RULES[rule])

    def step(model, state, ids):
        loss = lambda model: (jax.vmap(model)(ids).astype(float) ** 2).sum()
        value, grads = joh.value_and_grad(loss)(model)
        return *WAYS[way](tx, grads, state, model), value

    return tx, step


def large_step(way, rule, dtype):
    tx, step = embedding_step(way, rule)
    model = jax.eval_shape(
        lambda table: eqx.nn.Embedding(weight=table), spec(10**6, 64, dtype=dtype)
    )
    return step, model, jax.eval_shape(tx.init, model), spec(512, dtype=jnp.int32)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rule, rows", [("sgd", [0.75, 1, 0.5]), ("adam", [0.875, 1, 0.875])])
def test_16_bit_table_gets_its_step(way, rule, rows):
    tx, step = embedding_step(way, rule)
    model = eqx.nn.Embedding(weight=jnp.ones((3, 1), jnp.float16))
    model, *_ = jax.jit(step)(model, tx.init(model), jnp.array([2, 0, 2]))
    assert_close(model.weight[:, 0], jnp.array(rows, jnp.float16))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_table_is_not_built_unless_a_warning_says_so(way, rule, dtype):
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_built = temp_bytes(*large_step(way, rule, dtype), donate_argnums=(0, 1)) > 4 * MB
    assert is_built == any("whole bfloat16 table" in str(each.message) for each in caught)
    assert dtype == jnp.bfloat16 or not is_built


@pytest.mark.parametrize("apply_updates", [eqx.apply_updates, optax.apply_updates])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("table_dtype", [jnp.float32, jnp.float16])
def test_a_16_bit_gradient_needs_no_parameters_to_cost_its_batch(apply_updates, rule, table_dtype):
    tx = joh.lazy(RULES[rule])

    def step(model, state, ids):
        gradient = joh.RowSparse(ids, jnp.full((3, 1), 2, jnp.float16), model.weight.shape)
        updates, state = tx.update(eqx.tree_at(lambda m: m.weight, model, gradient), state)
        return apply_updates(model, updates), state

    model, ids = eqx.nn.Embedding(weight=jnp.ones((3, 1), table_dtype)), jnp.array([2, 0, 2])
    stepped, _ = jax.jit(step)(model, tx.init(model), ids)
    expected = {"sgd": [0.75, 1, 0.5], "adam": [0.875, 1, 0.875]}[rule]
    assert_close(stepped.weight[:, 0], jnp.array(expected, table_dtype), 1e-4)

    embedding = lambda table: eqx.nn.Embedding(weight=table)
    large = jax.eval_shape(embedding, spec(10**7, 1, dtype=table_dtype))
    assert temp_bytes(step, large, jax.eval_shape(tx.init, large), ids, donate_argnums=(0, 1)) < MB
