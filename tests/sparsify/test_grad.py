import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify

import jaxonehot as joh
from tests.helpers import MB, assert_close, report_of, spec, temp_bytes

W = np.arange(12, dtype=np.float32).reshape(6, 2) / 7
IDS = np.array([[4, 1], [1, 1], [0, 5]], np.int32)


def loss(W, ids):
    return jnp.sin(jnp.asarray(W)[ids]).sum()


def two_tables(params, ids):
    return jnp.tanh((params["U"][ids] * params["V"][ids[::-1]]) @ params["w"]).sum()


PARAMS = jax.tree.map(
    lambda x: x.astype(np.float32), {"U": W, "V": -W, "w": np.ones(2), "unused": W}
)


def kinds(tree):
    return {name: isinstance(x, joh.RowSparse) for name, x in tree.items()}


@pytest.mark.parametrize(
    "sparse, expected",
    [
        (None, "UV"),
        (True, "UV"),
        (False, ""),
        ({"U": False, "V": None, "w": False, "unused": None}, "V"),
        ({"U": True, "V": False, "w": None, "unused": True}, ["U", "unused"]),
    ],
)
def test_sparse_chooses_the_leaves(sparse, expected):
    grads = joh.grad(two_tables, sparse=sparse)(PARAMS, IDS)
    assert kinds(grads) == {name: name in list(expected) for name in PARAMS}
    assert_close(joh.todense(grads), jax.grad(two_tables)(PARAMS, IDS))


def test_error_names_the_leaf_the_operation_and_the_line():
    def penalised(params, ids):
        return two_tables(params, ids) + (params["V"] ** 2).sum()

    with pytest.raises(ValueError, match=r"params\['V'\].*`integer_pow`.*test_grad.py.*\*\* 2"):
        joh.grad(penalised, sparse=True)(PARAMS, IDS)
    with pytest.raises(ValueError, match=r"params\['w'\].*dot_general"):
        joh.grad(two_tables, sparse=dict.fromkeys(PARAMS, True))(PARAMS, IDS)


def test_lookups_in_activations_do_not_make_a_parameter_a_table():
    def classifier(params, x):
        logits = x @ params["kernel"] + params["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, IDS[:, 0]).sum()

    params = {"kernel": W.T, "bias": W[:, 0]}
    grads = joh.grad(classifier, sparse=True)(params, W[:3])
    assert_close(grads, jax.grad(classifier)(params, W[:3]))


def test_slices_alone_are_not_lookups():
    line = lambda p, W: p[0] * 2 + p[1] + W[:3].sum()
    assert_close(joh.grad(line, (0, 1))(W[0], W), jax.grad(line, (0, 1))(W[0], W))


def test_frozen_table_touches_no_row():
    grads = joh.grad(lambda W: lax.stop_gradient(W)[IDS].sum())(W)
    assert grads.indices.size == 0
    tx = joh.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)))
    np.testing.assert_array_equal(tx.step(grads, tx.init(W), W)[0], W)


def test_frozen_table_touches_no_row_whatever_stands_before_its_lookup():
    loss = lambda W: lax.stop_gradient(jax.nn.softplus(W)).T[:, IDS].sum()
    grads = joh.grad(loss)(W)
    assert (grads.indices.size, grads.index_axes) == (0, (0,))


@pytest.mark.parametrize(
    "unpack",
    [lambda p: p.T[0] * p.T[1], lambda p: p[:, 0] * p[:, 1], lambda p: p.reshape(2, -1)[0]],
)
def test_to_unpack_an_array_is_not_to_look_it_up(unpack):
    loss = lambda p: jnp.sin(unpack(p)).sum()
    assert_close(joh.grad(loss, sparse=True)(W), jax.grad(loss)(W))


@pytest.mark.parametrize("function", [jax.nn.softplus, jax.nn.relu])
def test_function_that_is_moved_behind_a_lookup_keeps_its_own_derivatives(function):
    """At 0 the derivative of either function's body is not that of its rule."""
    f = lambda W: jnp.sin(function(W)[IDS]).sum()
    hessian = lambda grad: jax.jit(jax.jacfwd(lambda W: joh.todense(grad(f)(W))))(W)
    assert_close(hessian(joh.grad), hessian(jax.grad))


def test_branch_that_is_not_taken_touches_no_row():
    either = lambda W, flag: lax.cond(flag, lambda: W[IDS[0]].sum(), lambda: W[IDS[2]].sum())
    assert set(joh.grad(either)(W, True).indices.tolist()) == {4, 1, joh.PAD}


def test_argnums_aux_and_keywords():
    def f(scale, ids, W, *, name):
        return scale * loss(W, ids), {"name": name, "ids": ids}

    ours = joh.value_and_grad(f, (-1, 0), has_aux=True)(2.0, IDS, W, name="run")
    theirs = jax.value_and_grad(f, (-1, 0), has_aux=True)(2.0, IDS, W, name="run")
    assert ours[0][1].pop("name") == theirs[0][1].pop("name") == "run"
    assert_close(joh.todense(ours), theirs)
    grads, aux = joh.grad(f, 2, has_aux=True)(2.0, IDS, W, name="run")
    assert isinstance(grads, joh.RowSparse) and aux["name"] == "run"


@pytest.mark.parametrize(
    "transform",
    [
        lambda g: jax.vmap(g, (None, 0)),
        lambda g: jax.vmap(jax.vmap(g, (None, 0)), (None, 1)),
        lambda g: lambda W, ids: jax.vmap(g, (0, None))(jnp.stack([W, 2 * W]), ids),
        lambda g: lambda W, ids: lax.map(lambda i: g(W, i), ids),
        lambda g: jax.jacfwd(lambda *xs: joh.todense(g(*xs))),
        lambda g: jax.grad(lambda *xs: (joh.todense(g(*xs)) ** 2).sum()),
    ],
)
def test_grad_composes(transform):
    ours, theirs = (jax.jit(transform(module.grad(loss)))(W, IDS) for module in (joh, jax))
    assert_close(joh.todense(ours), theirs)


@pytest.mark.parametrize(
    "table",
    [
        lambda W: W,
        lambda W: -W * W[0, 0] / 3,
        lambda W: jnp.where(W > 0.5, W, 0),
        lambda W: W.astype(jnp.float16).astype(jnp.float32),
    ],
)
def test_function_may_branch_on_values_outside_jit(table):
    def branching(W):
        total = loss(table(W), IDS)
        return total if total > 0 else -total

    assert_close(joh.todense(joh.grad(branching)(W)), jax.grad(branching)(W), atol=1e-3)


def test_branching_function_keeps_its_sparse_gradient_and_warns_of_a_dense_one_hot():
    absolute = lambda x: x if x > 0 else -x
    assert isinstance(joh.grad(lambda W: absolute(loss(2 * W, IDS)))(W), joh.RowSparse)
    with pytest.warns(UserWarning, match=r"dense one-hot matrix of shape \(3, 2, 6\)"):
        joh.grad(lambda W: absolute(jnp.dot(joh.OneHot(IDS, 6), W).sum()))(W)


def test_learned_scale_of_a_table_costs_no_table():
    def scaled(W, scale, ids):
        return jnp.sin((W * scale)[ids]).sum()

    ours = joh.grad(scaled, (0, 1), sparse=True)
    assert_close(joh.todense(ours(W, W[1], IDS)), jax.grad(scaled, (0, 1))(W, W[1], IDS))
    assert temp_bytes(ours, spec(10**6, 2), spec(2), IDS) < MB


@pytest.mark.parametrize("lookup", [lambda W, i: W[i], lambda W, i: joh.OneHot(i, 2) @ W])
@pytest.mark.parametrize("dtype, total", [(jnp.bfloat16, 9984), (jnp.float32, 10000)])
def test_repeated_id_is_rounded_once(lookup, dtype, total):
    f = lambda W: lookup(W.astype(jnp.bfloat16), np.zeros(10000, int)).astype(float).sum()
    grads = joh.grad(f)(jnp.ones(2, dtype))
    assert grads.dtype == dtype
    assert grads.todense().tolist() == [total, 0]
    assert grads.coalesce().rows.tolist() == [total, 0]
    assert (jnp.zeros(2, dtype) + grads).tolist() == [total, 0]


def test_complex_and_64_bit_tables():
    f = lambda W: jnp.abs((W * (1 + 2j))[IDS] + joh.OneHot(IDS, 6) @ W).sum()
    with jax.enable_x64():
        for table in W.astype(np.float64) + 1, W + 1j:
            assert_close(joh.grad(f)(table).todense(), jax.grad(f)(table))


def test_effects_happen_once(capsys):
    def noisy(W):
        jax.debug.print("step")
        return loss(2 * W, IDS)

    jax.block_until_ready(joh.grad(noisy)(W))
    jax.effects_barrier()
    assert capsys.readouterr().out == "step\n"


def test_bad_traced_id_gives_nan_touches_no_row_and_is_reported_by_checkify():
    f = joh.value_and_grad(lambda W, ids: ((joh.OneHot(ids, 6) @ W) ** 2).sum())
    error, (value, grads) = checkify.checkify(jax.jit(f))(W, jnp.array([1, 6, -2]))
    assert np.isnan(value)
    assert grads.indices.tolist() == [1, joh.PAD, joh.PAD]
    assert "id 6 at position [1]" in report_of(error)
    tx = joh.lazy(optax.adamw(0.1))
    changed = (tx.step(grads, tx.init(W), W)[0] != W).any(1)
    assert changed.tolist() == [False, True, False, False, False, False]


@pytest.mark.parametrize(
    "call, error, match",
    [
        (lambda: joh.grad(lambda W: W)(W), TypeError, r"real scalar, got float32\[6,2\]"),
        (lambda: joh.grad(lambda W: (W.sum(), 1))(W), TypeError, "has_aux=True"),
        (lambda: joh.grad(jnp.sum, has_aux=True)(W), TypeError, r"\(loss, aux\)"),
        (lambda: joh.grad(loss, 1)(W, IDS), TypeError, "only int32.*argnums"),
        (lambda: joh.grad(loss, 2)(W, IDS), TypeError, "2 positional arguments"),
        (lambda: joh.grad(loss, (0, -2))(W, IDS), ValueError, "twice"),
        (lambda: joh.grad(loss, sparse="yes")(W, IDS), TypeError, "'yes'"),
        (lambda: joh.grad(two_tables, sparse={"U": True})(PARAMS, IDS), ValueError, "prefix"),
    ],
)
def test_misuse_says_what_to_do(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_custom_rules_may_branch_on_values_outside_jit():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (g if jnp.linalg.norm(g) < 1 else g / 2,))
    fold = jax.custom_jvp(lambda x: x)
    fold.defjvp(lambda xs, ts: (xs[0], ts[0] if xs[0].sum() < 0 else -ts[0]))
    for rule in clip, fold:
        f = lambda W, rule=rule: rule(jnp.asarray(W)[IDS]).sum()
        assert_close(joh.todense(joh.grad(f)(W)), jax.grad(f)(W))
    with pytest.raises(ValueError, match="sparse gradient was asked for"):
        joh.grad(lambda W: clip(W[IDS]).sum(), sparse=True)(W)


def test_bad_id_that_is_computed_outside_jit_raises():
    f = joh.grad(lambda W, ids: (joh.OneHot(ids.reshape(-1) + 1, 6) @ W).sum())
    with pytest.raises(ValueError, match=r"id 6 at position \[5\].*0-based"):
        f(W, jnp.asarray(IDS))


@pytest.mark.parametrize("lookup", [lambda T: T[jnp.arange(2), IDS], lambda T: T[1][IDS]])
def test_stacked_tables_are_sparse_unless_declined(lookup):
    f, stack = lambda T: jnp.sin(lookup(T)).sum(), jnp.stack([W, -W])
    assert_close(joh.grad(f, sparse=False)(stack), jax.grad(f)(stack))
    gradient = joh.grad(f)(stack)
    assert gradient.index_axes == (0, 1)
    assert_close(gradient.todense(), jax.grad(f)(stack))


def test_step_needs_no_implicit_rank_promotion():
    f = lambda W: loss(2 * W, IDS) + (joh.MultiHot(IDS, 6, IDS / 2) @ W).sum() + W[IDS, 1].sum()
    tx = joh.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)))
    step = lambda grad: jax.jit(lambda W: tx.step(grad(f)(W), tx.init(W), W))(W)
    with jax.numpy_rank_promotion("raise"):
        assert_close(step(joh.grad), step(jax.grad))
