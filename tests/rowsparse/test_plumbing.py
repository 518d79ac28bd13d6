"""Norms and means of gradients, and what code is told that does not know a `RowSparse`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.sparsify.forms import ragged

IDS = np.random.default_rng(0).integers(0, 7, (4, 2, 3), np.int32)


def loss(p, ids):
    """Its gradient has repeated ids, padded and ragged bags with weights, columns and an array."""
    bags = joh.MultiHot(ids - 1, 7, ids / 3) @ p["table"]
    rows = bags.sum(0) + (ragged(ids, 7) @ p["table"]).sum(0) + p["columns"][:, ids].sum((1, 2))
    return jnp.sin(rows + p["bias"]).sum()


gradient = joh.grad(loss, sparse=True)


@pytest.fixture
def params(rng):
    shapes = {"table": (7, 2), "columns": (2, 7), "bias": (2,)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def each_dense(params):
    return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, IDS)


def is_sparse(leaf):
    return isinstance(leaf, joh.RowSparse)


def test_global_norm_is_that_of_the_dense_tree(params):
    @jax.jit
    def norms(params):
        one = gradient(params, IDS[0])
        each = jax.vmap(gradient, (None, 0))(params, IDS)
        trees = [one, one["table"].coalesce(), each]
        slope = jax.grad(lambda p: joh.global_norm(gradient(p, IDS[0])))(params)
        dense_slope = jax.grad(lambda p: optax.tree.norm(jax.grad(loss)(p, IDS[0])))(params)
        dense = [optax.tree.norm(joh.todense(tree)) for tree in trees]
        return [*map(joh.global_norm, trees), slope], [*dense, dense_slope]

    assert_close(*norms(params), rtol=1e-4, atol=1e-4)


def test_global_norm_of_other_leaves():
    assert joh.global_norm({"none": None}) == 0
    assert joh.global_norm([3, jnp.array([4j])]) == 5
    assert joh.global_norm(joh.RowSparse([joh.PAD, 1], jnp.array([np.nan, 2]), (3,))) == 2
    large = joh.RowSparse([1, 1], jnp.full(2, 1500, jnp.float16), (3,))
    assert_close(joh.global_norm([large, jnp.float16(4000)]), np.float32(5000))


def test_sum_and_mean_over_batch_axes(params):
    @jax.jit
    def reduced(params):
        mapped = jax.vmap(jax.vmap(gradient, (None, 0)), (None, 0))
        each = mapped(params, IDS.reshape(2, 2, 2, 3))
        tables = [each["table"], each["columns"]]
        assert is_sparse(tables[0].mean((0, 1)))
        reduce = lambda g: [g.sum(0), g.mean(1), g.mean((0, 1)), g.sum(-3).sum(0)]
        return joh.todense(list(map(reduce, tables))), list(map(reduce, joh.todense(tables)))

    assert_close(*reduced(params), atol=1e-5)


@pytest.mark.parametrize("axis", [1, -1, None])
def test_only_batch_axes_are_reduced(axis):
    each = jax.vmap(lambda row: joh.RowSparse(row, jnp.ones(2), (5, 2)))(jnp.arange(3))
    with pytest.raises(ValueError, match="batch axes only"):
        each.sum(axis)


def clipped_mean(params, ids):
    def clipped(ids):
        grads = gradient(params, ids)
        scale = jnp.minimum(1, 1 / joh.global_norm(grads))
        return jax.tree.map(lambda g: scale * g, grads, is_leaf=is_sparse)

    return jax.tree.map(lambda g: g.mean(0), jax.vmap(clipped)(ids), is_leaf=is_sparse)


def test_clipping_each_example(params):
    total, _ = optax.per_example_global_norm_clip(each_dense(params), 1.0)
    ours = joh.todense(jax.jit(clipped_mean)(params, IDS))
    assert_close(ours, jax.tree.map(lambda g: g / len(IDS), total), atol=1e-5)


def test_clipping_each_example_builds_no_table():
    def step(table, ids):
        each = jax.vmap(joh.grad(lambda table, ids: jnp.sin(table[ids]).sum()), (None, 0))
        clip = jax.vmap(lambda g: g / jnp.maximum(joh.global_norm(g), 1))
        return table + clip(each(table, ids)).mean(0)

    assert temp_bytes(step, spec(10**6, 4), IDS, donate_argnums=0) < MB


def mean_gradient(params, ids, axis_name="x"):
    grads = joh.pmean(gradient(params, ids), axis_name)
    assert is_sparse(grads["table"]) and grads["columns"].index_axes == (1,)
    return joh.todense(grads)


@pytest.mark.devices(4)
@pytest.mark.parametrize("how", ["pmap", "vmap", "shard_map", "unchecked shard_map"])
def test_pmean_is_that_of_the_dense_tree(how, params):
    if how.endswith("shard_map"):
        mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
        copies = jax.tree.map(lambda x: np.stack([x] * 4), params)
        first = lambda tree: jax.tree.map(lambda x: x[0], tree)
        mean = lambda copies, ids: mean_gradient(first(copies), ids[0], ("x", "y"))
        specs = {"in_specs": jax.P(("x", "y")), "out_specs": jax.P()}
        mapped = jax.shard_map(mean, mesh=mesh, check_vma=how == "shard_map", **specs)
        ours = jax.jit(mapped)(copies, IDS)
    else:
        mapped = getattr(jax, how)(mean_gradient, axis_name="x", in_axes=(None, 0))
        ours = jax.tree.map(lambda x: np.asarray(x)[3], mapped(params, IDS))
    assert_close(ours, jax.tree.map(lambda g: g.mean(0), each_dense(params)), atol=1e-5)


def stock(tx):
    return lambda grads: tx.update(grads, tx.init(jnp.ones((5, 2))), jnp.ones((5, 2)))


def mapped(fun):
    return lambda grads: jax.tree.map(fun, grads)


MISTAKES = {
    "adam": (stock(optax.adam(0.1)), "tx = jaxonehot.lazy(tx)"),
    "sgd": (stock(optax.sgd(0.1)), "tx = jaxonehot.lazy(tx)"),
    "clipping": (stock(optax.clip_by_global_norm(1.0)), "tx = jaxonehot.lazy(tx)"),
    "block clipping": (stock(optax.clip_by_block_rms(1.0)), "tx = jaxonehot.lazy(tx)"),
    "norm": (optax.tree.norm, "jaxonehot.global_norm(grads)"),
    "scaling": (mapped(lambda g: g / 2), "is_leaf="),
    "mean": (mapped(lambda g: g.mean(0)), "is_leaf="),
    "cast": (mapped(lambda g: g.astype(jnp.float16)), "is_leaf="),
    "lax.pmean": (
        lambda g: jax.vmap(lambda x: jax.lax.pmean((g, x), "x"), axis_name="x")(jnp.ones(2)),
        "jaxonehot.pmean(",
    ),
}


# Outside `jit` these call a method that JAX's keys lack, and JAX's error does not name the dtype.
CALL_A_METHOD = ["clipping", "block clipping", "norm", "mean", "cast"]


def one_row():
    return joh.RowSparse([1], jnp.ones((1, 2)), (5, 2))


@pytest.mark.parametrize(
    "name, is_jitted",
    [(name, True) for name in MISTAKES]
    + [(name, False) for name in MISTAKES if name not in CALL_A_METHOD],
)
def test_error_names_the_line_to_write(name, is_jitted):
    mistake, line = MISTAKES[name]
    with pytest.raises((TypeError, ValueError)) as caught:
        (jax.jit(mistake) if is_jitted else mistake)(one_row())
    assert line in str(caught.value)


@pytest.mark.parametrize("name", CALL_A_METHOD)
def test_outside_jit_a_method_of_the_ids_raises_as_the_manual_says(name):
    mistake, _ = MISTAKES[name]
    with pytest.raises(NotImplementedError, match="Cannot call abstract method"):
        mistake(one_row())
