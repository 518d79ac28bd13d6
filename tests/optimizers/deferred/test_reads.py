"""`catch_up` pays for every row that a function reads, and for few others."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback

import jaxonehot as joh
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._optimizers.deferred.reads import Reads
from tests.helpers import assert_close
from tests.sparsify import forms

HEIGHT = 300
TABLE = np.random.default_rng(0).normal(size=(HEIGHT, 4)).astype(np.float32)
IDS = np.array([[3, 5, 7], [0, 9, 9], [11, 2, 3], [6, 6, 1]], np.int32)
HALVE = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))

WITHOUT_A_GRADIENT = {
    "stop_gradient": lambda W, ids: lax.stop_gradient(W)[ids],
    "argmax": lambda W, ids: W[ids].argmax(-1),
    "clipped from out of range": lambda W, ids: W[ids + 1000],
    "normalised rows": lambda W, ids: (W / jnp.linalg.norm(W, axis=1, keepdims=True))[ids],
    "max of a bag": lambda W, ids: joh.pool(joh.MultiHot(ids, len(W)), W, "max"),
}
WHOLE = {
    **{name: forms.DENSE[name] for name in ("L2 term", "tied softmax", "columns", "no rule")},
    "returned": lambda W, ids: 2 * W,
    "scanned over": lambda W, ids: lax.map(jnp.sum, W).max(),
    "while": lambda W, ids: lax.while_loop(lambda i: W[i, 0] < 1, lambda i: i + 1, 0),
    "mined from all rows": lambda W, ids: W[(W[ids] @ W.T).argmax(-1)],
}


def reads_of(form):
    return Reads(trace(lambda W: joh.sparsify(form)(W, jnp.asarray(IDS)), TABLE)[0])


@pytest.mark.parametrize("name", forms.SPARSE | WITHOUT_A_GRADIENT)
def test_no_other_row_matters(name):
    form = (forms.SPARSE | WITHOUT_A_GRADIENT)[name]
    reads = reads_of(form)
    assert not reads.whole
    assert reads.chained_lookup() is None

    @jax.jit
    def results(table):
        ids = jnp.concatenate([array.ravel() for array in reads.ids([table])[0]])
        is_read = joh.MultiHot(ids, HEIGHT).todense() > 0
        spoilt = jnp.where(is_read[:, None], table, 100.0)
        return form(table, jnp.asarray(IDS)), form(spoilt, jnp.asarray(IDS)), is_read.sum()

    expected, actual, count = results(TABLE)
    assert_close(actual, expected)
    assert count <= 2 * IDS.size


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_reads_the_whole_table(name):
    assert reads_of(WHOLE[name]).whole == {0}


@pytest.mark.parametrize("lookup", [lambda W: W[IDS], lambda W: W[IDS].sum(1)])
def test_a_function_that_takes_a_gradient_reads_only_its_rows(lookup):
    """The table is large, so that the kernels compute the lookup."""
    table = jnp.zeros((5000, 64), jnp.bfloat16)
    fun = joh.value_and_grad(lambda W: (lookup(W) ** 2).sum())
    reads = Reads(trace(fun, table)[0])
    assert not reads.whole
    assert set(np.concatenate(reads.ids([table])[0], axis=None)) == set(IDS.ravel())


def one_step_behind(params, trained=None):
    """Under `HALVE`, the rows from 256 on owe a halving. The sweep has stepped the others."""
    tx = joh.deferred(HALVE)

    def no_gradient(leaf):
        if not eqx.is_inexact_array(leaf):
            return None
        return joh.RowSparse([joh.PAD], jnp.zeros((1, *leaf.shape[1:])), leaf.shape)

    step = lambda params: tx.step(jax.tree.map(no_gradient, params), tx.init(params), params)
    return tx, *eqx.filter_jit(step)(params)


def paid_rows(new, old):
    return np.flatnonzero((np.asarray(new) != np.asarray(old)).any(1)).tolist()


def test_each_table_pays_for_its_own_rows_and_only_once():
    tx, params, state = one_step_behind(dict.fromkeys(["users", "items", "whole", "unused"], TABLE))

    def fun(params, user, *, item):
        jax.debug.callback(calls.append, user)
        best = params["whole"].sum(1).argmax() * 0 + item
        return {"score": params["users"][user] @ params["items"][best], "name": "any result"}

    calls = []
    catch_up = jax.jit(lambda params, state: tx.catch_up(params, state, fun, 280, item=290))
    new, new_state = catch_up(params, state)
    paid = jax.tree.map(paid_rows, new, params)
    assert paid == {"users": [280], "items": [290], "whole": list(range(256, 300)), "unused": []}
    assert_close(new["whole"], TABLE / 2)
    assert_close(catch_up(new, new_state), (new, new_state), 0, 0)
    assert calls == []


def test_a_second_catch_up_of_all_rows_changes_nothing():
    tx, params, state = one_step_behind(TABLE)
    catch_up = jax.jit(tx.catch_up)
    once = catch_up(params, state)
    assert_close(once[0], TABLE / 2)
    assert_close(catch_up(*once), once, 0, 0)


@pytest.mark.parametrize(
    "fun",
    [
        lambda W: W[W[280].argmax() + 290],
        lambda W: W[jnp.where(W[:, 0] > 0, 280, jnp.arange(HEIGHT))][jnp.array([270])],
        lambda W: W[lax.cond(W[280, 0] > 0, lambda: 290, lambda: 291)],
        lambda W: lax.scan(lambda i, _: (W[i].argmax(), None), jnp.int32(280), length=2)[0],
    ],
)
def test_ids_that_come_from_looked_up_rows_are_refused(fun):
    tx = joh.deferred(HALVE)
    with pytest.raises(ValueError, match=r"(?s)test_reads\.py.*ids depend on rows of the table"):
        tx.catch_up(TABLE, tx.init(TABLE), fun)


def test_side_effects_are_refused_and_not_repeated():
    tx, count = joh.deferred(HALVE), jax.new_ref(jnp.int32(0))

    def counts(W):
        count[...] += 1
        return W[count[...]]

    draws = jax.jit(lambda W: W[io_callback(lambda: np.int32(3), jnp.int32(0))])
    for fun in counts, draws:
        with pytest.raises(ValueError, match=r"(?s)would repeat.*test_reads\.py"):
            tx.catch_up(TABLE, tx.init(TABLE), fun)
    assert count[...] == 0


def test_a_function_that_cannot_be_traced_gets_all_rows_with_a_warning():
    tx, table, state = one_step_behind(TABLE)
    with pytest.warns(UserWarning, match="every row") as caught:
        table, _ = tx.catch_up(table, state, lambda W: W[1] if W[0, 0] > 0 else W[2])
    assert caught[0].filename == __file__
    assert_close(table, TABLE / 2)


def test_linen():
    model, ids = nn.Embed(HEIGHT, 4), jnp.array([290])
    tx, params, state = one_step_behind(model.init(jax.random.key(0), ids))
    new, _ = tx.catch_up(params, state, model.apply, ids)
    assert paid_rows(new["params"]["embedding"], params["params"]["embedding"]) == [290]


def test_equinox_model_with_more_than_arrays():
    layers = [eqx.nn.Embedding(weight=jnp.asarray(TABLE)), eqx.nn.Lambda(jax.nn.relu)]
    tx, model, state = one_step_behind(eqx.nn.Sequential(layers))
    fun = lambda model, ids: jax.vmap(model)(ids).sum()

    @eqx.filter_jit
    def step(model, state, ids):
        model, state = tx.catch_up(model, state, fun, ids)
        updates, state = tx.update(joh.grad(fun)(model, ids), state, model)
        return model, tx.catch_up(eqx.apply_updates(model, updates), state)[0]

    caught_up, stepped = step(model, state, jnp.array([290]))
    assert paid_rows(caught_up[0].weight, model[0].weight) == [290]
    expected = jnp.asarray(TABLE / 4).at[290].add(-1.0 * (TABLE[290] > 0))
    assert_close(stepped[0].weight, expected)


class Sampling(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(HEIGHT, 4, rngs=nnx.Rngs(0))
        self.rngs = nnx.Rngs(1)

    def __call__(self):
        return (self.embed(jax.random.randint(self.rngs(), (20,), 200, HEIGHT)) ** 2).sum()


@pytest.mark.parametrize("every", [None, 1])
def test_nnx_optimizer_with_ids_from_a_random_stream(every):
    tx = joh.deferred(optax.adamw(0.1, weight_decay=0.5))
    if every:
        tx = joh.accumulate(tx, every)

    def catch_up(model, optimizer, *fun):
        tx.catch_up(model, optimizer.opt_state, *fun)

    @nnx.jit
    def step(model, optimizer, dense, dense_optimizer):
        catch_up(model, optimizer, Sampling.__call__)
        optimizer.update(model, joh.grad(Sampling.__call__)(model))
        dense_optimizer.update(dense, nnx.grad(Sampling.__call__)(dense))

    model, dense = Sampling(), Sampling()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    dense_optimizer = nnx.Optimizer(dense, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param)
    for _ in range(5):
        step(model, optimizer, dense, dense_optimizer)
    nnx.jit(catch_up)(model, optimizer)
    catch_up(model, optimizer)
    assert_close(model.embed.embedding[...], dense.embed.embedding[...], atol=1e-5)
