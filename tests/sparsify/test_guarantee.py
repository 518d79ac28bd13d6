"""Under `sparse=True`, a leaf that is looked up is sparse, or the user is told why it is not."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import sparse as jsparse

import jaxonehot as joh
from jaxonehot._jaxpr import interpreter
from jaxonehot._sparsify import kernel_lookups, one_hots
from tests.helpers import assert_close, spec
from tests.sparsify.forms import loss_of
from tests.sparsify.test_forms import both_gradients

N = 11
IDS = np.int32([3, 0, 3, 8, 1])
ROWS = np.arange(len(IDS))
W = np.random.default_rng(0).normal(size=(N, 4)).astype(np.float32)
WIDE = spec(N, 2**13)
MIXER = W[:4]
MATRIX = np.eye(N, dtype=np.float32)[IDS]
BCOO = jsparse.BCOO.fromdense(MATRIX)
BCSR = jsparse.BCSR.fromdense(MATRIX)


def hot(ids, count=N):
    return jax.nn.one_hot(ids, count)


def either_way(W, i):
    return lax.cond(i % 2, lambda W: W[i], lambda W: -W[i], W)


@jax.custom_vjp
def on_the_host(W, ids):
    return jax.pure_callback(lambda W, ids: W[ids], spec(len(ids), 4), W, ids)


on_the_host.defvjp(lambda W, ids: (on_the_host(W, ids), ids), lambda ids, g: (hot(ids).T @ g, None))


@jax.custom_vjp
def with_dense_rule(W, ids):
    return W[ids]


def dense_pullback(ids, g):
    return jax.pure_callback(lambda ids, g: np.eye(N, dtype=g.dtype)[ids].T @ g, W, ids, g), None


with_dense_rule.defvjp(lambda W, ids: (W[ids], ids), dense_pullback)
densely_on_the_host = jax.custom_vjp(on_the_host.fun)
densely_on_the_host.defvjp(lambda W, ids: (on_the_host(W, ids), ids), dense_pullback)


def set_in_a_while_loop(ids):
    def mark(carry):
        row, x = carry
        return row + 1, x.at[row, ids[row]].set(1)

    return lax.while_loop(lambda carry: carry[0] < len(ids), mark, (0, jnp.zeros((5, N))))[1]


def winners(ids):
    scores = jnp.sin(ids[:, None] * W[:, 0])
    return scores == scores.max(1, keepdims=True)


def offsets(ids):
    return ids[:, None] - jnp.arange(N)


# Most forms are in `layouts.py`. These have ids of one axis, one id, or a constant matrix.
KEPT_SPARSE = {
    "one column": lambda W, ids: W[:, 0][ids],
    "sliced, pooled": lambda W, ids: joh.OneHot(ids, N - 1) @ W[1:],
    "sliced, in jit": jax.jit(lambda W, ids: W[1:][ids]),
    "where": lambda W, ids: jnp.where(jnp.arange(N) == ids[0], 1.0, 0.0) @ W,
    "joined": lambda W, ids: jnp.hstack([hot(ids, 9), W[:5, :2] > 0]) @ W,
    "flattened": lambda W, ids: hot(ids[:2], 5).reshape(-1) @ W[1:],
    "batched product": lambda W, ids: hot(ids[:4].reshape(2, 2)) @ jnp.stack([W, -W]),
    "masked and summed": lambda W, ids: jnp.where(hot(ids)[..., None] > 0, W, 0).sum(1),
    "BCOO": lambda W, ids: BCOO @ W,
    "BCSR": lambda W, ids: BCSR @ W,
    "one row of eye": lambda W, ids: jnp.eye(N)[ids[0]] @ W,
    "one id compared to labels": lambda W, ids: (ids[0] == np.arange(N)) @ W,
    "sliced by a branch": lambda W, ids: lax.cond(ids[0] > 2, lambda: W[1:], lambda: W[:-1])[ids],
    "callback with a one-hot in its rule": on_the_host,
    "eye, and a map": lambda W, ids: jnp.eye(N)[ids] @ lax.map(jnp.sin, W),
    "placed, as in a vector quantizer": lambda W, ids: jax.device_put(W.T)[ids % 4],
    "noise added first": lambda W, ids: (W * jax.random.normal(jax.random.key(0), W.shape))[ids],
    "set, classes first": lambda W, ids: jnp.zeros((N, 5)).at[ids, ROWS].set(1).T @ W,
}

WARNED_OF = {
    "mixed by a branch": (
        lambda W, ids: lax.cond(ids[0] > 2, lambda: W[1:].cumsum(0), lambda: W[:-1])[ids],
        "cumsum",
    ),
    "vmap of cond, and L2": (
        lambda W, ids: jax.vmap(either_way, (None, 0))(W, ids) + (W**2).sum(),
        "integer_pow|broadcast_in_dim",
    ),
    "mixed in a short slice": (lambda W, ids: W[:4].cumsum(0)[ids % 4], "slice"),
    "smoothed, in checkpoint": (
        jax.checkpoint(lambda W, ids: (0.9 * hot(ids) + 0.1) @ W),
        "dot_general",
    ),
    "compared to labels": (lambda W, ids: (ids[:, None] == np.arange(N)[::-1]) @ W, "dot_general"),
    "smoothed": (lambda W, ids: (0.9 * hot(ids) + 0.1) @ W, "dot_general"),
    "densified OneHot": (lambda W, ids: joh.OneHot(ids, N).todense() @ W, "dot_general"),
    "densified MultiHot": (lambda W, ids: joh.MultiHot(ids, N).todense() @ W, "dot_general"),
    "convolved": (
        lambda W, ids: lax.conv(hot(ids).T[None], W.T[..., None], (1,), "SAME"),
        "conv_general_dilated",
    ),
    "densified BCOO": (lambda W, ids: BCOO.todense() @ W, "dot_general"),
    "NumPy's eye": (lambda W, ids: jnp.asarray(np.eye(N))[ids] @ W, "dot_general"),
    "made outside": (lambda W, ids: MATRIX @ W, "dot_general"),
    "no offset": (lambda W, ids: (offsets(ids) == 0) @ W, "dot_general"),
    "hat function": (lambda W, ids: jax.nn.relu(1.0 - abs(offsets(ids))) @ W, "dot_general"),
    "bins": (lambda W, ids: ((offsets(ids) >= 0) & (offsets(ids) < 1)) @ W, "dot_general"),
    "winners": (lambda W, ids: winners(ids) @ W, "dot_general"),
    "slice updated": (
        lambda W, ids: lax.dynamic_update_index_in_dim(jnp.zeros(N), 1.0, ids[0], 0) @ W,
        "dot_general",
    ),
    "set in NumPy's zeros": (
        lambda W, ids: jnp.asarray(np.zeros((5, N))).at[ROWS, ids].set(1) @ W,
        "dot_general",
    ),
    "columns set": (lambda W, ids: jnp.zeros((2, N)).at[:, ids].set(1) @ W, "dot_general"),
    "set in a while loop": (lambda W, ids: set_in_a_while_loop(ids) @ W, "dot_general"),
    "classes reordered": (lambda W, ids: hot(ids)[:, np.arange(N)[::-1]] @ W, "dot_general"),
    "counts of a OneHot": (lambda W, ids: joh.OneHot(ids, N).sum(0) @ W, "dot_general"),
    "ragged_dot": (
        lambda W, ids: lax.ragged_dot(hot(ids), W[None], jnp.array([5])),
        "ragged_dot_general",
    ),
    "BCOO mask": (lambda W, ids: (BCOO.T[:, :4] * W).data, "bcoo_extract"),
    "through a Ref": (lambda W, ids: jax.new_ref(W)[ids], r"\w+"),
    "custom rule that is dense": (lambda W, ids: with_dense_rule(W, ids), "custom_vjp_call"),
    "callback with a dense rule": (lambda W, ids: densely_on_the_host(W, ids), "custom_vjp_call"),
}


@pytest.mark.parametrize("name", KEPT_SPARSE)
def test_lookup_by_another_route_is_sparse(name):
    loss = loss_of(KEPT_SPARSE[name])
    ours, expected = both_gradients(loss, W, IDS, sparse=True)
    assert_close(ours[1].todense(), expected[1], atol=1e-5)


def warnings_of(gradient, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(gradient, *args)
    return [w for w in caught if w.category is joh.DenseGradientWarning]


@pytest.mark.parametrize("name", WARNED_OF)
def test_lookup_that_goes_dense_is_reported_with_its_line(name):
    form, operation = WARNED_OF[name]
    (warning,) = warnings_of(joh.grad(loss_of(form), sparse=True), W, IDS)
    pattern = rf"^W, of shape \(11, 4\), .* dense by `({operation})` at \S*test_guarantee.py:\d+"
    with pytest.raises(joh.DenseGradientWarning, match=pattern):
        raise warning.message
    assert not warnings_of(joh.grad(loss_of(form)), W, IDS)


@pytest.mark.parametrize("name", ["mixed by a branch", "smoothed", "hat function"])
def test_reported_gradient_is_still_the_right_array(name):
    loss = loss_of(WARNED_OF[name][0])
    with pytest.warns(joh.DenseGradientWarning) as caught:
        gradient = joh.grad(loss, sparse=True)(W, IDS)
    assert caught[0].filename == __file__
    assert_close(gradient, jax.grad(loss)(W, IDS))


@pytest.mark.parametrize(
    "form, count",
    [
        (lambda W, ids: W[ids].mean(0) @ W[1:].T, 15),
        (lambda W, ids: W[ids].sum() + W[:5].sum() + W[4:].sum(), 17),
        (lambda W, ids: W[ids].sum() + W.reshape(N, 2, -1)[2:].sum(), 14),
        (lambda W, ids: lax.dynamic_slice_in_dim(W, ids[0], 10), 10),
        (lambda W, ids: W[jnp.arange(N)], 11),
        (lambda W, ids: W[np.arange(1, N)], 10),
        (lambda W, ids: joh.OneHot(jnp.arange(N), N) @ W, 11),
        (lambda W, ids: jnp.tanh(W).T[:, jnp.tile(ids, 9)], 45),
        (lambda W, ids: lax.map(lambda i: W[i], jnp.tile(ids, 9)), 45),
    ],
)
def test_row_sparse_as_large_as_its_table_is_reported_unless_that_is_small(form, count):
    message = f"holds {count} ids for its 11 rows.*guarantee.py"
    with pytest.warns(joh.DenseGradientWarning, match=message):
        gradient = jax.eval_shape(joh.grad(loss_of(form), sparse=True), WIDE, IDS)
    assert isinstance(gradient, joh.RowSparse)
    with pytest.warns(joh.DenseGradientWarning, match=message):
        jax.eval_shape(joh.grad(loss_of(form)), spec(N, 2**17), IDS)
    assert not warnings_of(joh.grad(loss_of(form), sparse=True), W, IDS)


def test_frozen_table_is_not_reported():
    loss = lambda W: jax.nn.softplus(lax.stop_gradient(W))[IDS].sum()
    assert joh.grad(loss, sparse=True)(W).indices.size == 0


def test_determinant_is_not_taken_for_a_lookup():
    gradient = joh.grad(lambda W: jnp.linalg.slogdet(W)[1], sparse=True)(W[:4])
    assert_close(gradient, np.linalg.inv(W[:4]).T, atol=1e-4)


def test_line_is_the_callers_when_a_function_of_jax_was_traced_before():
    elsewhere = loss_of(lambda W, ids: jnp.cumsum(W, 0))
    jax.eval_shape(joh.grad(elsewhere), W, IDS)
    here = loss_of(lambda W, ids: jnp.cumsum(W, 0)[1:][ids])
    (warning,) = warnings_of(joh.grad(here, sparse=True), W, IDS)
    assert "(`here = " in str(warning.message)


def test_line_is_not_that_of_an_earlier_function_of_jax():
    def loss(W):
        table = jnp.clip(W, -1, 1)
        return table[IDS].sum() + table[1:].sum()

    (warning,) = warnings_of(joh.grad(loss, sparse=True), WIDE)
    assert "(`return table[IDS]" in str(warning.message)


def test_line_is_inside_a_function_that_a_framework_compiles():
    @eqx.filter_jit
    def loss(W):
        return W.cumsum(0)[1:][IDS].sum()

    (warning,) = warnings_of(joh.grad(loss, sparse=True), W)
    assert "(`return W.cumsum" in str(warning.message)


def test_table_in_a_named_vector_is_reported():
    params = joh.ComponentArray(table=W, rate=1.0)
    loss = lambda params: params.rate * params.table[IDS].sum()
    with pytest.warns(joh.DenseGradientWarning, match="ComponentArray"):
        jax.eval_shape(joh.grad(loss, sparse=True), params)
    jax.eval_shape(joh.grad(lambda params: params.rate * params.table[0, 1], sparse=True), params)


def test_by_default_each_large_leaf_is_reported_once_also_beside_a_sparse_one():
    def loss(p, ids):
        tied = p["tied"][ids] @ p["tied"].T + p["tied"][ids + 1].sum()
        others = p["sliced"][1:].cumsum(0)[ids] + p["sparse"][ids] + p["small"][1:].cumsum(0)[ids]
        return tied.sum() + others.sum() + p["never looked up"].sum()

    params = dict.fromkeys(["tied", "sliced", "sparse", "never looked up"], spec(2**16, 16))
    params["small"] = spec(2**16 - 1, 16)
    reported = [str(w.message).split(",")[0] for w in warnings_of(joh.grad(loss), params, IDS)]
    assert reported == ["p['sliced']", "p['tied']"]
    accepted = dict.fromkeys(params) | {"tied": False, "sliced": False}
    assert not warnings_of(joh.grad(loss, sparse=accepted), params, IDS)
    assert not warnings_of(joh.grad(loss, sparse=False), params, IDS)


def absolute(x):
    return x if x > 0 else -x


@pytest.mark.parametrize("form", [lambda W: hot(IDS) @ W, lambda W: W[1:].cumsum(0)[IDS]])
def test_function_that_branches_on_values_is_reported_too(form):
    loss = lambda W: absolute(form(W).sum())
    with pytest.warns(joh.DenseGradientWarning, match="test_guarantee.py"):
        assert_close(joh.grad(loss, sparse=True)(jnp.asarray(W)), jax.grad(loss)(jnp.asarray(W)))


def test_function_that_branches_on_values_may_have_dense_layers():
    loss = lambda W, A, B: absolute((jax.nn.relu(W[IDS] @ A) @ B).sum())
    gradients = joh.grad(loss, (0, 1, 2), sparse=True)(W, MIXER, MIXER)
    assert [isinstance(g, joh.RowSparse) for g in gradients] == [True, False, False]
    with pytest.raises(ValueError, match="made dense by"):
        joh.grad(lambda W: absolute(W[IDS].sum() + W.sum()), sparse=True)(W)


@pytest.mark.parametrize(
    "loss",
    [
        lambda W: W[IDS][: jnp.sum(IDS > 2)].sum(),
        lambda W: W[IDS].sum() * jnp.ones(jnp.sum(IDS > 2)).sum(),
        lambda W: W[IDS][jnp.asarray(IDS) > 2].sum(),
    ],
)
def test_function_may_take_a_shape_from_values_outside_jit(loss):
    assert_close(joh.grad(loss, sparse=True)(W).todense(), jax.grad(loss)(W))


@pytest.mark.parametrize("module, name", [(one_hots, "step"), (kernel_lookups, "run")])
def test_fault_in_a_pass_is_not_taken_for_a_function_that_branches(module, name, monkeypatch):
    def broken(*_):
        raise TypeError("a fault of ours")

    monkeypatch.setattr(module, name, broken)
    with pytest.raises(TypeError, match="a fault of ours"):
        joh.grad(lambda W: (hot(IDS) @ (2 * W)).sum())(W)


def test_pass_that_asks_a_tracer_for_its_value_is_not_hidden_either(monkeypatch):
    monkeypatch.setattr(interpreter, "built", bool)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.eval_shape(joh.grad(lambda W, id: W[id] * 2 + (W * W)[id]), W[:, 0], IDS[0])


def scores(p, ids):
    return jnp.tanh(p["table"][ids] @ p["hidden"] + p["bias"]) @ p["head"].T + p["head"][:, 0]


def attended(p, ids):
    h = p["table"][jnp.stack([ids, ids])] + p["head"][:5]
    same_word = jnp.stack([ids, ids])[:, :, None] == ids
    weights = jax.nn.softmax(jnp.where(same_word, h @ p["hidden"] @ h.mT, -9))
    return (h + weights @ h)[jnp.arange(2), ids[:2] % 5]


INNOCENT = {
    "integer labels": lambda p, ids: optax.softmax_cross_entropy_with_integer_labels(
        scores(p, ids), ids
    ),
    "indexed log_softmax": lambda p, ids: jax.nn.log_softmax(scores(p, ids))[ROWS, ids],
    "mapped classifier": jax.vmap(lambda p, i: jax.nn.log_softmax(scores(p, i))[i], (None, 0)),
    "one-hot labels": lambda p, ids: optax.softmax_cross_entropy(scores(p, ids), hot(ids)),
    "labels in an einsum": lambda p, ids: jnp.einsum(
        "bc,bc->", jax.nn.log_softmax(scores(p, ids)), hot(ids)
    ),
    "labels made outside": lambda p, ids: optax.softmax_cross_entropy(scores(p, ids), MATRIX),
    "lengths masked": lambda p, ids: (
        (p["table"][ids] * (jnp.arange(4) < ids[:, None])) @ p["hidden"]
    ),
    "multi-label": lambda p, ids: optax.sigmoid_binary_cross_entropy(scores(p, ids), hot(ids)),
    "our cross entropy": lambda p, ids: joh.cross_entropy(scores(p, ids), ids, label_smoothing=0.1),
    "top k of scores": lambda p, ids: lax.top_k(scores(p, ids), 2)[0],
    "examples shuffled": lambda p, ids: scores(p, ids)[ids % 5],
    "summed by segment": lambda p, ids: hot(ids % 2, 2).T @ scores(p, ids),
    "padding masked": lambda p, ids: scores(p, ids) * (ids != 0)[:, None] * (ids == 3)[:, None],
    "diagonal": lambda p, ids: scores(p, ids).sum() + p["hidden"] * (1 - jnp.eye(4)),
    "intercept spared": lambda p, ids: scores(p, ids).sum() + p["bias"] * (jnp.arange(4) == 0),
    "lookup without a gradient": lambda p, ids: (
        scores(p, ids).sum() + lax.stop_gradient(p["head"])[ids] + jnp.round(p["head"][ids])
    ),
    "attention": attended,
    "max pooling": lambda p, ids: joh.pool(joh.MultiHot(ids, N), p["table"], "max") @ p["hidden"],
    "more ids than rows": lambda p, ids: scores(p, jnp.tile(ids, 9)),
}


@pytest.mark.parametrize("name", INNOCENT)
def test_other_parameters_are_not_taken_for_tables(name):
    params = {"table": W, "hidden": MIXER, "bias": W[0], "head": W}
    gradients = jax.eval_shape(joh.grad(loss_of(INNOCENT[name]), sparse=True), params, IDS)
    assert [key for key, g in gradients.items() if isinstance(g, joh.RowSparse)] == ["table"]


def test_lookup_for_a_metric_does_not_make_a_table():
    loss = lambda W, ids: ((W**2).sum(), jax.nn.relu(W[ids]))
    assert not warnings_of(joh.grad(loss, has_aux=True, sparse=True), W, IDS)


def test_stock_sequence_models_are_not_reported():
    from flax import linen

    class Model(linen.Module):
        @linen.compact
        def __call__(self, ids):
            h = linen.Embed(N, 4)(ids) + linen.Embed(9, 4)(jnp.arange(ids.shape[1]))
            h += linen.SelfAttention(2)(linen.LayerNorm()(h), mask=linen.make_causal_mask(ids))
            h = linen.RNN(linen.GRUCell(4))(linen.Conv(4, 3)(h))
            logits = linen.Dense(N)(h[:, -1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 0]).mean()

    ids = np.stack([IDS, IDS])
    params = jax.eval_shape(Model().init, jax.random.key(0), ids)
    assert not warnings_of(joh.grad(Model().apply, sparse=True), params, ids)


def test_stock_layer_is_reported_with_the_line_that_calls_it():
    from flax import nnx

    loss = lambda layer: layer(hot(IDS) + 0.1).sum()
    with pytest.warns(joh.DenseGradientWarning, match=r"layer\.kernel.*\(`loss = lambda layer"):
        joh.grad(loss, sparse=True)(nnx.Linear(N, 2, rngs=nnx.Rngs(0)))
    loss = lambda layer: jax.vmap(layer)(hot(IDS) + 0.1).sum()
    with pytest.warns(joh.DenseGradientWarning, match=r"layer\.weight.*\(`loss = lambda layer"):
        joh.grad(loss, sparse=True)(eqx.nn.Linear(N, 2, key=jax.random.key(0)))
