"""Stock Flax and Equinox models and training loops, with two lines changed."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

IDS = np.array([[4, 1], [1, 1], [0, 5]], np.int32)
KEY = np.uint32([0, 1])
TX = optax.adagrad(0.1)  # It leaves a row with no gradient alone, so lazy and dense agree.


class NnxModel(nnx.Module):
    def __init__(self, height=7, dtype=None):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(height, 4, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.dropout(self.norm(self.embed(ids))))


class LinenRnn(linen.Module):
    height: int = 7
    dtype: object = None

    @linen.compact
    def __call__(self, ids):
        def step(module, h, token):
            rows = linen.Embed(self.height, 4, dtype=self.dtype)(token)
            return jnp.tanh(linen.Dense(4)(h) + rows), None

        scan = linen.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(self, jnp.zeros((ids.shape[1], 4)), ids)[0]


class EqxModel(eqx.Module):
    embed: eqx.nn.Embedding
    head: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, height=7):
        self.embed = eqx.nn.Embedding(height, 4, key=KEY)
        self.head = eqx.nn.MLP(4, 1, 3, 1, key=KEY)
        self.dropout = eqx.nn.Dropout(0.5)

    def __call__(self, ids):
        return self.head(self.dropout(jax.vmap(self.embed)(ids).sum(0), key=KEY))


def square(model, ids):
    return (model(ids) ** 2).sum()


def nnx_step(grad):
    def step(model, optimizer, ids):
        optimizer.update(model, grad(square)(model, ids))

    return step


def linen_step(grad):
    def step(state, ids):
        grads = grad(lambda params: (state.apply_fn(params, ids) ** 2).sum())(state.params)
        return state.apply_gradients(grads=grads)

    return step


def eqx_step(grad, tx):
    def step(model, state, ids):
        grads = grad(lambda model: square(jax.vmap(model), ids))(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    return step


def numbers(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [x for x in jax.tree.leaves(eqx.filter(tree, eqx.is_array)) if not is_key(x)]


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f])
def test_nnx_loop_matches_its_dense_self_with_dropout_and_batch_statistics(jit):
    def train(grad, tx):
        model = NnxModel()
        optimizer, step = nnx.Optimizer(model, tx, wrt=nnx.Param), jit(nnx_step(grad))
        for _ in range(2):
            step(model, optimizer, IDS)
        return numbers(nnx.state((model, optimizer)))

    assert_close(train(joh.grad, joh.lazy(TX)), train(nnx.grad, TX), atol=1e-5)


def test_nnx_gradient_is_shaped_like_the_model_and_one_call_gives_the_state():
    grads = joh.grad(square, sparse=True)(NnxModel(), IDS)
    assert isinstance(grads.embed.embedding.get_value(), joh.RowSparse)
    assert_close(
        joh.todense(nnx.state(grads, nnx.Param)), nnx.grad(square)(NnxModel(), IDS), atol=1e-5
    )


def test_nnx_variable_that_is_shared_gets_the_whole_gradient():
    def tied():
        model = nnx.List([nnx.Embed(7, 2, rngs=nnx.Rngs(0)) for _ in range(2)])
        model[1].embedding = model[0].embedding
        return model

    f = lambda model: (model[0](IDS) * model[1](IDS[::-1])).sum()
    table = tied()[0].embedding[...]
    expected = jax.grad(lambda W: (W[IDS] * W[IDS[::-1]]).sum())(table)
    assert_close(joh.grad(f)(tied())[0].embedding.get_value().todense(), expected)

    model = tied()
    optimizer = nnx.Optimizer(model, joh.lazy(optax.sgd(1.0)), wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, joh.grad(f)(model)))(model, optimizer)
    assert_close(model[1].embedding[...], table - expected)


def test_nnx_objects_that_are_not_differentiated_advance_too():
    rngs, model = nnx.Rngs(0), NnxModel()
    joh.grad(lambda w, rngs: w * jax.random.normal(rngs()))(1.0, rngs)
    joh.sparsify(model)(IDS)
    assert rngs.default.count[...] == model.dropout.rngs.count[...] == 1


def test_linen_train_state_matches_its_dense_self():
    def train(grad, tx):
        model = LinenRnn()
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, IDS), tx=tx)
        return jax.jit(linen_step(grad))(state, IDS).params

    assert_close(train(joh.grad, joh.lazy(TX)), train(jax.grad, TX))


def test_equinox_loop_matches_its_dense_self():
    model, tx = EqxModel(), joh.lazy(TX)
    state = TX.init(eqx.filter(model, eqx.is_array))
    expected = numbers(eqx.filter_jit(eqx_step(eqx.filter_grad, TX))(model, state, IDS))
    assert_close(numbers(eqx.filter_jit(eqx_step(joh.grad, tx))(model, state, IDS)), expected)
    grads = joh.grad(lambda model: square(jax.vmap(model), IDS))(model)
    assert isinstance(grads.embed.weight, joh.RowSparse) and grads.dropout.p is None
    assert_close(numbers(tx.step(grads, state, model)), expected)


def large_nnx_step(dtype=None):
    def build():
        model = NnxModel(10**6, dtype)
        return model, nnx.Optimizer(model, joh.lazy(optax.adamw(0.1)), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(build))

    def step(state, ids):
        objects = nnx.merge(graph, state)
        nnx_step(joh.grad)(*objects, ids)
        return nnx.state(objects)

    return step, state, IDS


def large_linen_step(dtype=None):
    model, tx = LinenRnn(10**6, dtype), joh.lazy(optax.adamw(0.1))
    create = lambda: TrainState.create(apply_fn=model.apply, params=model.init(KEY, IDS), tx=tx)
    return linen_step(joh.grad), jax.eval_shape(create), IDS


def large_equinox_step():
    is_array = lambda x: isinstance(x, jax.ShapeDtypeStruct)
    params, static = eqx.partition(eqx.filter_eval_shape(EqxModel, 10**6), is_array)
    tx = joh.lazy(optax.adam(0.1))

    def step(carry, ids):
        model, state = eqx_step(joh.grad, tx)(eqx.combine(carry[0], static), carry[1], ids)
        return eqx.filter(model, eqx.is_array), state

    return step, (params, jax.eval_shape(tx.init, params)), spec(3, 2, dtype=jnp.int32)


LARGE_STEPS = {
    "nnx": large_nnx_step,
    "nnx, bfloat16 compute": lambda: large_nnx_step(jnp.bfloat16),
    "linen": large_linen_step,
    "linen, bfloat16 compute": lambda: large_linen_step(jnp.bfloat16),
    "equinox": large_equinox_step,
}


@pytest.mark.parametrize("name", LARGE_STEPS)
def test_donated_step_copies_no_table(name):
    assert temp_bytes(*LARGE_STEPS[name](), donate_argnums=0) < MB


def test_python_float_in_an_equinox_module_is_not_trained():
    class Scaled(eqx.Module):
        embed: eqx.nn.Embedding
        scale: float = 2.0

    model = Scaled(eqx.nn.Embedding(7, 4, key=KEY))
    f = lambda model: model.scale * jax.vmap(model.embed)(IDS[0]).sum()
    assert_close(joh.todense(joh.grad(f)(model)), eqx.filter_grad(f)(model))
