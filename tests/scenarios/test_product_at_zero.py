"""A training run goes on, with the right gradient, when its factors reach exactly 0."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh


def test_training_goes_on_through_exact_zeros():
    tx, traces = optax.sgd(0.25), []

    @jax.jit
    def step(gates, state):
        traces.append(None)
        gradient = jax.grad(lambda gates: joh.prod(gates) + gates[:2].sum())(gates)
        updates, state = tx.update(gradient, state)
        return jnp.maximum(optax.apply_updates(gates, updates), 0), state, gradient

    gates = jnp.array([1.0, 2.5, 0.75, 1.25])
    state, zeros_seen = tx.init(gates), set()
    for _ in range(12):
        before = np.asarray(gates, float)
        zeros_seen.add(int((before == 0).sum()))
        gates, state, gradient = step(gates, state)
        expected = [np.delete(before, i).prod() + (i < 2) for i in range(4)]
        np.testing.assert_allclose(gradient, expected, rtol=1e-6)
    assert zeros_seen >= {0, 1, 2}
    assert len(traces) == 1
