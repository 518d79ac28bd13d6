"""A named parameter vector, moved to another device, can be scaled, mapped over and trained."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh


def parameters():
    return joh.ComponentArray(layer1={"weight": np.ones((2, 3)), "bias": np.zeros(2)}, scale=2.0)


def test_scaling_and_mapping_keep_the_names_and_the_device():
    device = jax.devices()[-1]
    p = jax.device_put(parameters(), device)
    zero = jnp.zeros(())
    with jax.transfer_guard_device_to_host("disallow"):
        results = [p * 0, 0 * p, np.float32(0) * p, zero * p, p.map(jnp.zeros_like)]
        results.append(jax.jit(lambda p: p.map(jnp.sin) * 0)(p))
    for result in results:
        assert result.labels() == p.labels()
        assert result.devices() == result.layer1.weight.devices() == {device}
        assert result.layer1.weight.tolist() == [[0, 0, 0], [0, 0, 0]]
    assert p.map(jnp.square).scale == 4


def test_it_trains_on_that_device():
    device = jax.devices()[-1]
    loss = lambda p: jnp.sum((p.scale * (p.layer1.weight @ jnp.ones(3) + p.layer1.bias) - 1) ** 2)
    tx = optax.sgd(0.01)

    @jax.jit
    def step(p, state):
        updates, state = tx.update(jax.grad(loss)(p), state)
        return optax.apply_updates(p, updates), state

    p = jax.device_put(parameters(), device)
    state = tx.init(p)
    for _ in range(100):
        p, state = step(p, state)
    assert p.devices() == {device} and loss(p) < 1e-6
