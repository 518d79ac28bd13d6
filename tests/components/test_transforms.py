import gc
import operator
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxonehot import ComponentArray
from tests.helpers import assert_close, spec, temp_bytes


def named_loss(p):
    return p.rate * jnp.sum(jnp.sin(p.layer.weight @ p.layer.bias)) + p.decay**2


def flat_loss(v):
    return v[0] * jnp.sum(jnp.sin(v[1:5].reshape(2, 2) @ v[5:7])) + v[7] ** 2


def in_shard_map(f):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=(), out_specs=jax.P())


@pytest.mark.parametrize(
    "inside",
    [
        lambda f: f(),
        lambda f: jax.jit(f)(),
        lambda f: jax.checkpoint(f)(),
        lambda f: jax.vmap(f, axis_size=2)()[0],
        lambda f: lax.scan(lambda total, _: (total + f(), None), 0.0, length=1)[0],
        lambda f: lax.cond(True, f, f),
        lambda f: jax.grad(lambda x: x * f())(1.0),
        lambda f: in_shard_map(f)(),
    ],
    ids=["direct", "jit", "checkpoint", "vmap", "scan", "cond", "grad", "shard_map"],
)
def test_gradients_are_named_and_reads_in_an_inner_trace_leak_nothing(p, inside):
    loss = lambda p: inside(lambda: named_loss(p)) + named_loss(p)
    expected = p.with_data(2 * jax.grad(flat_loss)(p.data))
    with jax.checking_leaks():
        jax.eval_shape(jax.grad(jax.jit(loss)), p)
        jax.eval_shape(jax.vmap(loss), p[None])
        assert_close(jax.jit(jax.grad(loss))(p), expected)


def test_an_eager_gradient_leaks_nothing(p):
    with jax.checking_leaks():
        grads = jax.grad(lambda p: jax.jit(lambda: p.rate)() * p.decay)(p)
    assert grads.data.tolist() == [8, 0, 0, 0, 0, 0, 0, 1]


def test_a_constant_vector_keeps_no_tracer(p):
    seen = []

    def read():
        rate = p.rate
        seen.append(weakref.ref(rate))
        return rate * p.layer.bias

    with jax.checking_leaks():
        assert jax.jit(read)().tolist() == p.layer.bias.tolist()
    gc.collect()
    assert seen[0]() is None


def test_forward_mode_and_building_inside_a_gradient(p):
    assert_close(jax.jvp(named_loss, (p,), (p,)), jax.jvp(flat_loss, (p.data,), (p.data,)))
    f = lambda x: jnp.sum(ComponentArray(a=x, b=[x, 2.0]).at["a"].multiply(x) ** 2)
    assert jax.grad(f)(2.0) == 4 * 2.0**3 + 2 * 2.0


@pytest.mark.parametrize("count", [3, 8])
def test_vmap_and_scan_put_batch_axes_before_the_names(p, count):
    scales = jnp.arange(1.0, count + 1)
    mapped = jax.vmap(lambda s: s * p)(scales)
    _, scanned = lax.scan(lambda q, _: (q + p, q + p), 0 * p, length=count)
    assert_close([scanned, scales[:, None] * p], [mapped, mapped])
    assert_close(mapped.layer.weight, scales[:, None, None] * p.layer.weight)
    assert_close(jax.vmap(named_loss)(mapped), jax.vmap(flat_loss)(mapped.data))
    assert_close(mapped.at["rate"].set(-scales).rate, -scales)
    assert_close(mapped.to_tree(), jax.vmap(lambda q: q.to_tree())(mapped))


def test_indexing_keeps_names_only_while_their_axis_is_whole(p):
    batch = p.with_data(np.arange(64.0).reshape(8, 8))
    rows, every = np.array([7, 0]), slice(None)
    for key in [1, rows, np.arange(8) > 5, slice(2), None, ..., (rows, every), (1, None), (1, ...)]:
        assert_close(batch[key], p.with_data(batch.data[key]))
    reversed_ = slice(None, None, -1)
    for key in [(every, 0), (..., 0), (..., None), (0, reversed_), (0, every, None), np.eye(8) > 0]:
        assert_close(batch[key], batch.data[key])


def misplacers(p, size):
    x = jnp.arange(1.0, size + 1)
    mapped = jax.vmap(lambda s: s * p, out_axes=1)
    in_a_tree = jax.vmap(lambda s: (s * p, s * p), out_axes=(0, -1))
    named_output = lambda x: x[0] * p
    return [
        lambda: mapped(x),
        lambda: jax.jit(mapped)(x),
        lambda: jax.tree.map(jnp.negative, in_a_tree(x))[1],
        lambda: jax.vmap(mapped)(jnp.stack([x, x])),
        lambda: jax.jacfwd(named_output)(x),
        lambda: jax.jacrev(named_output)(x),
        lambda: jax.jit(jax.jacrev(named_output))(x),
    ]


@pytest.mark.parametrize("size", [3, 8], ids=["oblong", "square"])
def test_names_never_land_on_the_wrong_axis(p, size):
    for make in misplacers(p, size):
        moved = make()
        for use in (lambda q: q.rate, operator.neg, lambda q: q[0], lambda q: q.at["rate"].set(0)):
            with pytest.raises(ValueError, match=rf"of shape \(8,\).*8, {size}\)"):
                use(moved)
        assert moved.with_data(jnp.swapaxes(moved.data, -1, -2)).rate.shape[-1] == size


def test_square_results_with_names_on_the_right_axis_are_read(p):
    x = jnp.arange(8.0)
    first, moved = jax.vmap(lambda s: (s * p, s * p), out_axes=(0, 1))(x)
    assert_close([first.rate, jax.vmap(lambda q: q.rate, in_axes=1)(moved)], [x, x])
    for transform in (jax.jacfwd, jax.jacrev):
        assert_close(transform(lambda p: x * p.decay)(p).decay, x)


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev])
def test_a_stock_jacobian_between_named_vectors_points_to_ours(p, transform):
    nested = transform(lambda p: 2 * p)(p)
    with pytest.raises(TypeError, match=r"joh\.jacobian"):
        nested["rate"]
    assert_close(nested.data.data, 2 * jnp.eye(8))


def test_equal_layouts_share_one_compilation():
    traces = []
    f = jax.jit(lambda p: traces.append(p.keys()) or p.a)
    f(ComponentArray(a=1.0, b={"c": [2, 3]}))
    f(ComponentArray({"a": 4}, b=ComponentArray(c=np.zeros(2))))
    f(ComponentArray.from_tree({"a": 5.0, "b": {"c": jnp.ones(2)}}))
    assert f(ComponentArray(b={"c": [2, 3]}, a=7.0)) == 7
    assert traces == [["a", "b"], ["b", "a"]]


def test_trees_of_different_types_do_not_share_one():
    f = jax.jit(lambda p: p.to_tree())
    assert [type(f(ComponentArray.from_tree(tree))) for tree in ([1.0], (1.0,))] == [list, tuple]


def wide(count, size=1):
    return ComponentArray({f"c{i}": np.zeros(size, np.float32) for i in range(count)})


def read_all(p):
    return sum(jnp.sum(p[name] ** 2) for name in ComponentArray.keys(p))


def variables(jaxpr):
    for eqn in jaxpr.eqns:
        yield from eqn.outvars
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from variables(inner)


def traced(f, *args):
    return [var.aval for var in variables(jax.make_jaxpr(f)(*args).jaxpr)]


@pytest.mark.parametrize(
    "loss",
    [
        read_all,
        lambda p: lax.scan(lambda total, _: (total + read_all(p), None), 0.0, length=2)[0],
        lambda p: sum(jnp.sum(leaf) for leaf in p.to_tree().values()),
    ],
    ids=["direct", "closed over", "to_tree"],
)
def test_the_gradient_of_many_reads_costs_a_fixed_number_of_vectors(loss):
    def vectors(count):
        return sum(aval.shape == (3 * count,) for aval in traced(jax.grad(loss), wide(count, 3)))

    assert vectors(40) == vectors(80) <= 8


def test_reads_through_a_group_share_its_split():
    p = ComponentArray(net=wide(30, 3))
    loss = lambda p: sum(p.net[f"c{i}"].sum() + p[f"net.c{i}"].sum() for i in range(30))
    assert sum(aval.shape == (90,) for aval in traced(jax.grad(loss), p)) <= 3


def test_the_compiled_gradient_needs_about_one_vector():
    p = jax.tree.map(lambda data: spec(*data.shape), wide(40, 10_000))
    assert temp_bytes(jax.grad(read_all), p) <= 1.1 * 4 * p.size


def test_traces_grow_linearly():
    def rewrite(p):
        for name in ComponentArray.keys(p):
            p = p.at[name].set(2 * p[name])
        return p

    for f in (jax.grad(read_all), rewrite):
        assert len(traced(f, wide(120))) <= 3.1 * len(traced(f, wide(40)))
