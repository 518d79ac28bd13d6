"""Steps as Flax and Equinox users write them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxonehot as joh
from tests.helpers import assert_close
from tests.jit.runs import HEIGHT, batches, by_rows

TX = optax.adamw(0.02, weight_decay=0.1)


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(1)(nn.Embed(HEIGHT, 4)(ids).mean(1))


def test_a_linen_train_state():
    def step(state, ids):
        loss = lambda params: jnp.sin(state.apply_fn(params, ids)).mean()
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    def trained(step):
        params = LinenModel().init(jax.random.key(0), batches(1)[0])
        state = TrainState.create(apply_fn=LinenModel().apply, params=params, tx=TX)
        for ids in batches(10):
            state = step(state, ids)
        return state

    state = trained(joh.jit(step, donate_argnums=0, sparse=True))
    expected = trained(jax.jit(step))
    ids = jnp.arange(12).reshape(4, 3)
    assert_close(state.apply_fn(state.params, ids), expected.apply_fn(expected.params, ids))
    assert_close(joh.todense(state.opt_state), expected.opt_state)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(HEIGHT, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids):
        return jnp.sin(self.head(self.dropout(self.norm(self.embed(ids).mean(1))))).mean()


def nnx_step(model, optimizer, metrics, ids):
    loss, grads = nnx.value_and_grad(lambda model: model(ids))(model)
    optimizer.update(model, grads)
    metrics.update(values=loss)
    return loss


def nnx_run(step):
    model, metrics = Model(), nnx.metrics.Average()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    for ids in batches(10):
        step(model, optimizer, metrics, ids)
    return model, optimizer, metrics


def floats(node):
    state = nnx.state(node, nnx.Not(nnx.RngState))
    return jax.tree.leaves(state)


@pytest.fixture(scope="module")
def nnx_runs():
    ours = joh.jit(nnx_step, donate_argnums=(0, 1), sparse=True)
    return ours, nnx_run(ours), nnx_run(nnx.jit(nnx_step))


def test_nnx_arguments_change_in_place(nnx_runs):
    step, ours, theirs = nnx_runs
    assert len(by_rows(step, *ours, batches(1)[0])) == 3
    assert_close(floats(ours), floats(theirs), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit, joh.jit], ids=["eager", "nnx", "joh"])
def test_an_nnx_model_is_cloned_and_evaluated(nnx_runs, transform):
    _, (ours, *_), (theirs, *_) = nnx_runs
    models = [nnx.clone(each) for each in (ours, theirs)]
    for model in models:
        model.eval()
    ids = jnp.arange(HEIGHT - 12, HEIGHT).reshape(4, 3)
    assert_close(transform(lambda model: model(ids))(models[0]), models[1](ids), rtol=1e-4)


def test_the_state_of_a_split_model_is_left_as_it_was():
    graph, state = nnx.split(Model())
    evaluate = joh.jit(lambda state, ids: nnx.merge(graph, state)(ids))
    assert evaluate(state, batches(1)[0]) == evaluate(state, batches(1)[0])


@pytest.mark.parametrize("container", [nnx.State, dict])
def test_nnx_variables_that_are_replaced_are_donated(container):
    graph, params = nnx.split(nnx.Embed(HEIGHT, 4, rngs=nnx.Rngs(0)))
    params = container(params)

    @joh.jit(donate_argnums=0, sparse=True)
    def step(params, ids):
        grads = jax.grad(lambda params: nnx.merge(graph, params)(ids).sum())(params)
        return jax.tree.map(jnp.subtract, params, grads)

    (table,) = jax.tree.leaves(params)
    first = table[0]
    (new,) = jax.tree.leaves(step(step(params, jnp.arange(2)), jnp.arange(2)))
    assert table.is_deleted()
    assert_close(new[0], first - 2)


def test_an_nnx_argument_that_is_returned_is_the_same_object():
    model = Model()
    whole, part = joh.jit(lambda model: (model, model.embed))(model)
    assert whole is model and part is model.embed


def test_attributes_that_are_set_inside_stay_set():
    @joh.jit
    def prepare(model):
        model.eval()
        model.count = nnx.Variable(jnp.ones(()))

    for model in Model(), Model():
        prepare(model)
        assert model.dropout.deterministic and model.count[...] == 1


def test_nnx_arguments_that_share_a_variable():
    first, second = Model(), Model()
    second.embed = first.embed

    @joh.jit
    def add_one(first, second):
        first.embed.embedding[...] += 1
        return second.embed.embedding[0]

    before = first.embed.embedding[0]
    assert_close(add_one(first, second), before + 1)
    assert_close(second.embed.embedding[0], before + 1)


class EquinoxModel(eqx.Module):
    embed: eqx.nn.Embedding
    mlp: eqx.nn.MLP
    repeats: int

    def __call__(self, ids):
        return jnp.tile(self.mlp(jax.vmap(self.embed)(ids).mean(0)), self.repeats)


def test_an_equinox_model():
    def step(model, state, ids):
        grads = eqx.filter_grad(lambda model: jnp.sin(jax.vmap(model)(ids)).mean())(model)
        updates, state = TX.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    def trained(step):
        key = jax.random.key(0)
        model = EquinoxModel(
            eqx.nn.Embedding(HEIGHT, 4, key=key), eqx.nn.MLP(4, 1, 8, 1, key=key), 2
        )
        state = TX.init(eqx.filter(model, eqx.is_array))
        for ids in batches(10):
            model, state = step(model, state, ids)
        return model

    model = trained(joh.jit(step, donate_argnums=(0, 1), sparse=True))
    assert not isinstance(model.embed.weight, jax.Array)
    expected = trained(eqx.filter_jit(step))
    arrays = lambda model: jax.tree.leaves(eqx.filter(model, eqx.is_array))
    assert_close(arrays(model), arrays(expected), atol=2e-5)


def test_an_nnx_model_keeps_its_table_deferred():
    model, metrics = Model(), nnx.metrics.Average()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    step = joh.jit(nnx_step, donate_argnums=(0, 1), sparse=True)
    for _ in range(2):
        step(model, optimizer, metrics, jnp.arange(6).reshape(2, 3))
        assert not model.embed.embedding.get_raw_value()._record.current
