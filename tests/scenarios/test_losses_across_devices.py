"""Scalar losses, one on each device, gather to a vector that can be differentiated."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.helpers import assert_close


def some_devices(count):
    """Different devices where there are enough. One GPU plays every part itself."""
    return list(itertools.islice(itertools.cycle(jax.devices()), count))


def mesh_of_up_to(count):
    size = min(count, jax.device_count())
    return jax.make_mesh((size,), ("x",), (jax.sharding.AxisType.Explicit,))


def squared_errors(weights, batch):
    return (batch["x"] @ weights - batch["y"]) ** 2


@pytest.mark.parametrize("size", [1, 3, 10])
def test_scalar_losses_gather_to_a_vector_with_the_gradient_of_one_device(rng, size):
    batch = {"x": rng.normal(size=(size, 2)).astype("f"), "y": rng.normal(size=size).astype("f")}
    devices = some_devices(4)
    weights = jnp.array([1.0, -2.0])
    pieces = joh.scatter(batch, devices)

    def loss(weights):
        copies = [jax.device_put(weights, device) for device in devices]
        sums = [squared_errors(w, piece).sum() for w, piece in zip(copies, pieces, strict=False)]
        losses = joh.gather(sums)
        assert losses.shape == (min(size, 4),)
        return losses.sum() / size

    errors = batch["x"] @ np.asarray(weights) - batch["y"]
    assert_close(
        jax.value_and_grad(loss)(weights), ((errors**2).mean(), 2 * errors @ batch["x"] / size)
    )


def test_devices_count_by_their_examples():
    first, second = some_devices(2)
    losses = [jax.device_put(np.array([1.0]), first), jax.device_put(np.full(3, 3.0), second)]
    assert joh.gather(losses).mean() == 2.5
    loss = joh.data_parallel(lambda _, x: x, mesh_of_up_to(3))
    assert loss(None, np.array([1.0, 3.0, 3.0, 3.0])) == pytest.approx(2.5)


def test_ten_examples_on_four_devices_with_a_loss_that_normalises(rng):
    x, weights = rng.normal(size=(10, 3)).astype("f"), jnp.array([1.0, 2.0, 3.0])
    one = lambda weights, x: weights @ (x / jnp.linalg.norm(x))
    loss = joh.data_parallel(one, mesh_of_up_to(4))
    mean = (x / np.linalg.norm(x, axis=1, keepdims=True)).mean(0)
    assert_close(jax.value_and_grad(loss)(weights, x), (mean @ np.asarray(weights), mean))


def test_sparse_gradients_of_two_devices_average_and_stay_sparse():
    table = jnp.zeros(1000)
    devices = some_devices(2)
    batch = joh.OneHot([0, 1], 1000), np.array([2.0, 4.0])
    one = lambda table, example: (example[0] @ table * example[1]).sum()
    pieces = joh.scatter(batch, devices)

    def gathered(table):
        pairs = zip(devices, pieces, strict=True)
        return joh.gather([one(jax.device_put(table, d), piece) for d, piece in pairs]).mean()

    parallel = joh.data_parallel(one, mesh_of_up_to(2))
    apart = [joh.grad(one)(table, piece) for piece in pieces]
    for mean in (
        joh.grad(gathered)(table),
        jax.jit(joh.grad(parallel))(table, batch),
        sum(jax.device_put(apart, devices[0])) / 2,
    ):
        mean = mean.coalesce()
        assert (mean.indices.tolist(), mean.rows.tolist()) == ([0, 1], [1, 2])


@pytest.mark.devices(4)
def test_a_lookup_takes_ids_that_are_split_over_an_explicit_mesh():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    ids = jax.device_put(np.array([3, 0, 2, 2]), jax.NamedSharding(mesh, jax.P("x")))
    assert (joh.OneHot(ids, 4) @ jnp.array([1.0, 2.0, 4.0, 8.0])).tolist() == [8, 1, 4, 4]
