import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
import scipy.optimize

import jaxonehot as joh
from jaxonehot import ComponentArray
from tests.helpers import assert_close


def loss(p):
    return p["rate"] * jnp.sum((p["layer"]["weight"] @ p["layer"]["bias"]) ** 2) + p["decay"] ** 2


def train(tx, params, grad=jax.grad):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state)
    return params


def test_optax_steps_it_as_it_steps_a_dict(p):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    assert_close(train(tx, p).to_tree(), train(tx, p.to_tree()))


def test_our_grad_is_dense_and_named_and_trains_under_lazy(p):
    looked_up = lambda p: loss(p) + p.layer.weight[jnp.array([1, 1])].sum()
    for f in (looked_up, lambda p: p.layer.weight[jnp.array([1, 1])].sum(), lambda p: p[2] * p[-1]):
        assert_close(jax.jit(joh.grad(f))(p), jax.jit(jax.grad(f))(p))
    tx = optax.adam(0.1)
    assert_close(train(joh.lazy(tx), p, joh.grad), train(tx, p))


def test_it_trains_beside_a_table_with_a_sparse_gradient(p):
    params, tx = {"p": p, "table": jnp.ones((5, 2))}, optax.sgd(0.1)
    f = lambda params: jnp.sum(params["table"][jnp.array([3])] * params["p"].layer.bias)
    grads = joh.grad(f)(params)
    assert isinstance(grads["table"], joh.RowSparse) and grads["p"].layer.bias.tolist() == [1, 1]
    stepped, _ = joh.lazy(tx).step(grads, joh.lazy(tx).init(params), params)
    assert_close(stepped, jax.tree.map(lambda x, g: x - 0.1 * g, params, jax.grad(f)(params)))


def test_a_mask_freezes_and_decays_by_name(p):
    frozen = p.mask("rate", "*.bias")
    freeze = optax.stateless(lambda updates, _: updates.at[frozen].set(0))
    by_name = optax.chain(optax.adamw(0.1, weight_decay=0.5 * p.mask("*.weight").data), freeze)
    flags = lambda *bits: {
        "rate": bits[0],
        "layer": {"weight": bits[1], "bias": bits[0]},
        "decay": False,
    }
    by_leaf = optax.chain(
        optax.adamw(0.1, weight_decay=0.5, mask=flags(False, True)),
        optax.freeze(flags(True, False)),
    )
    trained = train(by_name, p)
    assert_close(trained.to_tree(), train(by_leaf, p.to_tree()))
    assert_close(trained[frozen], p[frozen], rtol=0, atol=0)


@pytest.mark.parametrize(
    "masked",
    [
        optax.freeze,
        lambda mask: optax.adamw(0.1, mask=~mask),
        lambda mask: optax.masked(optax.sgd(0.1), mask),
        lambda mask: optax.selective_transform(optax.sgd(0.1), freeze_mask=mask),
    ],
)
def test_a_mask_given_as_a_flag_for_each_leaf_is_refused(p, masked):
    with pytest.raises(ValueError, match="truth value of an array"):
        masked(p.mask("rate")).init(p)


def test_optax_still_masks_whole_vectors(p):
    params, tx = {"p": p, "flags": p.mask("rate")}, optax.freeze({"p": True, "flags": False})
    assert not tx.update(params, tx.init(params))[0]["p"].any()


def rosenbrock(p, args=None):
    return (1 - p.x) ** 2 + 10 * jnp.sum((p.y - p.x**2) ** 2)


START = {"y": [0.0, 2.0], "x": 0.5}


@pytest.mark.parametrize("method", ["BFGS", "trust-exact"])
def test_scipy_minimizes_it(method):
    p = ComponentArray(START)

    def flat(f):
        compiled = jax.jit(f)
        return lambda x: compiled(p.with_data(x))

    hess = flat(joh.hessian(rosenbrock)) if method == "trust-exact" else None
    jac = flat(jax.grad(rosenbrock))
    result = scipy.optimize.minimize(flat(rosenbrock), p, jac=jac, hess=hess, method=method)
    assert_close(p.with_data(result.x), 0 * p + 1, atol=1e-3)


def test_optimistix_minimizes_it_and_finds_its_roots():
    p = ComponentArray(START)
    minimum = optimistix.minimise(rosenbrock, optimistix.BFGS(1e-6, 1e-6), p).value
    assert_close(minimum, 0 * p + 1, atol=1e-3)
    residual = lambda p, _: ComponentArray(first=p.x**2 - 4, rest=p.y - p.x)
    root = optimistix.root_find(residual, optimistix.Newton(1e-5, 1e-5), p).value
    assert_close(root, 0 * p + 2)


@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint, diffrax.BacksolveAdjoint])
def test_diffrax_keeps_names_on_the_state_the_arguments_and_the_adjoint(adjoint):
    def field(t, y, args):
        return ComponentArray(u=-args.k * y.u, v=args.speed)

    def final(inputs):
        y0, args = inputs
        term, saveat = diffrax.ODETerm(field), diffrax.SaveAt(ts=ts)
        sol = diffrax.diffeqsolve(
            term, diffrax.Heun(), 0, 1, 0.01, y0, args, saveat=saveat, adjoint=adjoint()
        )
        return sol.ys[-1].u.sum() + sol.ys.v[-1], sol.ys

    ts = np.float32([0, 0.5, 1])  # As many times as the state has elements.
    y0, args = ComponentArray(u=[1.0, 2.0], v=0.0), ComponentArray(speed=3.0, k=1.0)
    grads, ys = jax.jit(jax.grad(final, has_aux=True))((y0, args))
    assert_close([ys.u, ys.v], [np.exp(-ts)[:, None] * y0.u, 3 * ts], rtol=1e-3)
    e = np.exp(-1)
    exact = ComponentArray(u=[e, e], v=1.0), ComponentArray(speed=1.0, k=-3 * e)
    assert_close(grads, exact, rtol=1e-3)


def test_it_holds_the_parameters_of_a_linen_model():
    from flax import linen
    from flax.training.train_state import TrainState

    model, x = linen.Dense(2), jnp.ones((4, 3))
    tree = model.init(jax.random.key(0), x)

    @jax.jit
    def step(state):
        return state.apply_gradients(grads=jax.grad(state.apply_fn)(state.params))

    def stepped(params, f):
        return step(TrainState.create(apply_fn=f, params=params, tx=optax.adam(0.1))).params

    f = lambda tree: jnp.sum(model.apply(tree, x) ** 2)
    p = stepped(ComponentArray.from_tree(tree), lambda p: f(p.to_tree()))
    assert_close(p.to_tree(), stepped(tree, f))


def test_it_holds_the_parameters_of_an_nnx_model():
    from flax import nnx

    graph, state = nnx.split(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    f = lambda state: jnp.sum(nnx.merge(graph, state)(jnp.ones(3)) ** 2)
    grads = jax.grad(lambda p: f(p.to_tree()))(ComponentArray.from_tree(state))
    assert_close(grads.to_tree(), jax.grad(f)(state))


def test_it_can_be_one_nnx_parameter(p):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.p = nnx.Param(p)

    model = Model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: loss(model.p.get_value()))(model))
    assert_close(model.p.get_value(), p - 0.1 * jax.grad(loss)(p))
