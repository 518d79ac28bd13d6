import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.devices.programs import batch_loss, example_loss, exchanged_bytes
from tests.helpers import MB, assert_close, spec

WEIGHTS = np.array([0.5, -1.0, 2.0], np.float32)


def normalising(w, x):
    """NaN, with a NaN gradient, at an example of zeros."""
    return jnp.sin(w @ (x / jnp.linalg.norm(x)))


@functools.cache
def on_one_device(example_loss):
    return jax.jit(lambda params, batch: jax.vmap(example_loss, (None, 0))(params, batch).mean())


def examples(rng, count):
    return rng.normal(size=(count, 3)).astype(np.float32)


@functools.cache
def both_gradients(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1)))


@pytest.mark.parametrize(("count", "devices"), [(10, 4), (8, 8), (3, 8), (1, 2), (5, 1)])
def test_any_batch_size_gives_the_loss_and_gradient_of_one_device(make_mesh, rng, count, devices):
    x, loss = examples(rng, count), joh.data_parallel(normalising, make_mesh(devices))
    expected = both_gradients(on_one_device(normalising))(WEIGHTS, x)
    assert_close(both_gradients(loss)(WEIGHTS, x), expected)


@pytest.mark.parametrize("count", [5, 8])
def test_a_sum_with_aux_and_shared_arguments(make_mesh, rng, count):
    def one(w, x, shift, *, mode):
        value = getattr(jnp, mode)(w * x + shift)
        return value**2, {"named": joh.ComponentArray(v=value), "best": joh.OneHot(x.argmax(), 3)}

    def plain(w, x, shift, mode):
        losses, aux = jax.vmap(lambda x: one(w, x, shift, mode=mode))(x)
        return losses.sum(), aux

    loss = joh.data_parallel(one, make_mesh(4), has_aux=True, reduction="sum")
    both = lambda f: jax.jit(
        jax.value_and_grad(functools.partial(f, mode="max"), (0, 2), has_aux=True)
    )
    arguments = WEIGHTS, examples(rng, count), np.float32([1, 2, 3])
    assert_close(both(loss)(*arguments), both(plain)(*arguments))


def test_a_sum_inside_shard_map_is_over_all_shares(make_mesh):
    mesh = make_mesh(2)
    loss = joh.data_parallel(lambda w, x: (w * x, -x), has_aux=True, reduction="sum")
    specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": (jax.P(), jax.P("x"))}
    x = joh.shard_rows(np.arange(4, dtype="f"), mesh, "x")
    value, aux = jax.jit(jax.shard_map(loss, mesh=mesh, **specs))(2.0, x)
    assert (value, aux.tolist()) == (12, [0, -1, -2, -3])


def test_a_wrong_reduction_or_aux_is_explained(make_mesh):
    with pytest.raises(ValueError, match="got 'none'"):
        joh.data_parallel(normalising, reduction="none")
    with pytest.raises(TypeError, match=r"must return \(scalar, aux\)"):
        joh.data_parallel(normalising, make_mesh(2), has_aux=True)(WEIGHTS, np.ones((2, 3)))


def test_the_mean_of_no_examples_is_zero(make_mesh, rng):
    loss = joh.data_parallel(normalising, make_mesh(4))
    value, (gradient, _) = both_gradients(loss)(WEIGHTS, examples(rng, 0))
    assert value == 0 and gradient.tolist() == [0, 0, 0]


def test_padding_does_not_turn_infinity_into_nan(make_mesh):
    loss = joh.data_parallel(lambda w, x: jnp.log(w + x), make_mesh(4))
    value, (gradient, _) = both_gradients(loss)(0.0, np.array([1.0, 0.0]))
    assert (value, gradient) == (-np.inf, np.inf)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.grad,
        joh.grad,
        jax.jacfwd,
        lambda f: jax.jit(jax.hessian(f)),
        lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
        lambda f: lambda w, x: jax.jit(jax.vmap(f, (0, None)))(np.stack([WEIGHTS, -WEIGHTS]), x),
    ],
)
def test_under_each_transform(make_mesh, rng, transform):
    x, loss = examples(rng, 5), joh.data_parallel(normalising, make_mesh(4))
    expected = transform(on_one_device(normalising))(WEIGHTS, x)
    assert_close(transform(loss)(jnp.asarray(WEIGHTS), x), expected)


def test_arrays_on_another_device_are_moved(make_mesh, rng):
    x, loss = examples(rng, 5), joh.data_parallel(normalising, make_mesh(2))
    gradient = jax.grad(loss)(*jax.device_put((WEIGHTS, x), jax.devices()[5]))
    assert_close(gradient, both_gradients(on_one_device(normalising))(WEIGHTS, x)[1][0])


def test_the_default_mesh_is_the_contexts_or_the_arguments_or_all_devices(make_mesh):
    loss, x = joh.data_parallel(lambda w, x: w * x), np.arange(6.0)
    results = [loss(2.0, x), jax.jit(loss)(2.0, joh.shard_rows(x, make_mesh(2), "x"))]
    with jax.set_mesh(make_mesh(4)):
        results.append(loss(2.0, x))
    assert_close(results, [jnp.float32(5)] * 3)
    assert [len(result.devices()) for result in results] == [8, 2, 4]


@pytest.mark.parametrize(("axis_name", "share"), [(None, 8), ("x", 2), ("y", 4), (("y", "x"), 8)])
def test_each_device_computes_its_share(make_mesh, axis_name, share):
    mesh = make_mesh(2, 4)
    loss = joh.data_parallel(lambda w, x: jnp.tanh(x @ w).sum(), mesh, axis_name=axis_name)
    compiled = jax.jit(loss).lower(spec(256, 256), spec(1023, 256)).compile()
    assert compiled.cost_analysis()["flops"] == pytest.approx(2 * 1024 * 256**2 / share, rel=0.1)


def test_a_batch_may_hold_every_kind_of_array(make_mesh, rng):
    rows = [[0, 2], [], [1, 1, 3], [2], [3, 0]]
    ragged = joh.MultiHot.from_rows(rows, 6, rng.normal(size=8))
    batch = {
        "encodings": [ragged, ragged.padded(), joh.OneHot([1, joh.PAD, 3, 3, 4], 6)],
        "named": joh.ComponentArray(a=0.0, b=[0.0, 0.0]).with_data(examples(rng, 5)),
        "key": jax.random.split(jax.random.key(0), 5),
        "shared": (None, "mean", 0.5, jnp.float32(3)),
    }

    def one(table, example):
        _, mode, shift, scale = example["shared"]
        pooled = sum(joh.pool(x, table, mode) for x in example["encodings"])
        noise = jax.random.normal(example["key"])
        return jnp.sin(pooled @ example["named"].b + shift * noise) * scale

    def plain(table):
        split = {key: value for key, value in batch.items() if key != "shared"}
        return jax.vmap(lambda x: one(table, {**x, "shared": batch["shared"]}))(split).mean()

    table, loss = rng.normal(size=(6, 2)).astype(np.float32), joh.data_parallel(one, make_mesh(4))
    value, grads = jax.jit(joh.value_and_grad(lambda t: loss(t, batch), sparse=True))(table)
    assert_close((value, grads.todense()), jax.jit(jax.value_and_grad(plain))(table), atol=1e-5)
    assert set(np.asarray(grads.indices).tolist()) - {joh.PAD} == {0, 1, 2, 3, 4}


def test_bfloat16_losses_are_added_in_float32():
    value = joh.data_parallel(lambda _, x: x)(None, jnp.ones(1001, jnp.bfloat16))
    assert value.dtype == jnp.bfloat16 and value == 1


def test_it_is_traced_once_for_each_shape():
    traced = []
    loss = joh.data_parallel(lambda w, x: traced.append(x) or w * x)
    assert [loss(jnp.float32(w), np.ones(8)) for w in (1, 2)] == [1, 2]
    assert len(traced) == 1


def nnx_linear(count):
    from flax import nnx

    return nnx.Linear(count, 4, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "layer",
    [
        nnx_linear,
        lambda n: eqx.nn.Sequential([embedding(n), eqx.nn.Lambda(jnp.tanh)]),
    ],
    ids=["nnx", "equinox"],
)
def test_stock_layers_stay_lookups(make_mesh, layer):
    model, ids = layer(20_000), np.arange(126) * 157
    x = ids if isinstance(model, eqx.Module) else joh.OneHot(ids, 20_000)
    one = lambda model, x: (model(x) ** 2).sum()
    arrays, rest = eqx.partition(model, eqx.is_array)
    loss = joh.data_parallel(one, make_mesh(4))
    gradient = lambda arrays, x: joh.grad(loss, sparse=True)(eqx.combine(arrays, rest), x)
    compiled = jax.jit(gradient).lower(arrays, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * MB
    assert exchanged_bytes(compiled.as_text()) < 0.05 * MB
    plain = lambda arrays, x: one(eqx.combine(arrays, rest), x)
    expected = jax.jit(jax.grad(on_one_device(plain)))(arrays, x)
    assert_close(*map(jax.tree.leaves, (joh.todense(compiled(arrays, x)), expected)))


def embedding(count):
    return eqx.nn.Embedding(count, 4, key=jax.random.key(0))


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["all axes", "one axis of two"])
def test_inside_shard_map_the_mean_is_over_all_devices(make_mesh, rng, shape):
    mesh = make_mesh(*shape)
    params = {"table": examples(rng, 9), "head": WEIGHTS}
    batch = joh.MultiHot(rng.integers(-1, 9, (12, 2)), 9), examples(rng, 12)[:, 0]
    local = joh.value_and_grad(joh.data_parallel(example_loss), sparse=True)
    specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": jax.P(), "axis_names": {"x"}}
    split = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("x")))
    result = jax.jit(jax.shard_map(local, mesh=mesh, **specs))(params, split)
    assert_close(joh.todense(result), jax.jit(jax.value_and_grad(batch_loss))(params, batch))


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (
            lambda: (np.ones(3), np.ones(4)),
            ValueError,
            r"batch\[0\] has length 3.*\[1\] has length 4",
        ),
        (lambda: {"x": 1.0}, ValueError, "examples on axis 0"),
        (lambda: joh.OneHot(1, 3), ValueError, "holds its classes"),
        (lambda: [joh.RowSparse([0], np.ones(1), (3,))], TypeError, r"batch\[0\] is a RowSparse"),
        (lambda: np.ones((3, 2)), TypeError, r"one scalar.*got shape \(2,\)"),
    ],
)
def test_a_bad_batch_or_loss_is_named(batch, error, message):
    with pytest.raises(error, match=message):
        joh.data_parallel(lambda _, x: x)(None, batch())


def test_a_bad_mesh_is_named(make_mesh):
    with pytest.raises(ValueError, match=r"axis_name='data'.*\('x',\)"):
        joh.data_parallel(normalising, make_mesh(2), axis_name="data")
    with pytest.raises(TypeError, match="needs a mesh"):
        joh.data_parallel(normalising, jax.devices())
    with pytest.raises(ValueError, match="no devices"):
        joh.data_parallel(normalising, jax.sharding.Mesh(np.array([], object), ("x",)))


def test_a_table_on_another_auto_mesh_of_the_same_devices_is_not_copied(monkeypatch):
    mesh = lambda name: jax.make_mesh((4,), (name,), axis_types=(jax.sharding.AxisType.Auto,))
    table = joh.shard_rows(np.arange(8, dtype=np.float32), mesh("rows"), "rows")
    loss = joh.data_parallel(lambda table, i: table[i], mesh("examples"))
    monkeypatch.setattr(jax, "device_put", lambda *_: pytest.fail("The table was moved."))
    value, gradient = jax.value_and_grad(loss)(table, np.array([1, 7, 7, 5]))
    assert (value, gradient.tolist()) == (5, [0, 0.25, 0, 0, 0, 0.25, 0, 0.5])
