"""One composed transition in float32, against the same steps taken one by one in float64.

A whole run this long takes minutes: `python -m benchmarks.accuracy --long` makes one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxonehot._jit import transitions


def transition_of(layout, steps):
    """The transition of `steps`, whose numbers have a leading axis."""
    extend = lambda transition, step: (transitions.extended(layout, transition, step), None)
    steps = jax.tree.map(np.float32, steps)
    (transition,), _ = lax.scan(extend, jnp.zeros((1, layout.width)), steps)
    return lambda column: transition[column]


@pytest.mark.parametrize("length", [100_000, 1_000_000])
def test_a_long_gap_keeps_small_decays_and_tiny_factors(length):
    decays = -np.linspace(2e-8, 0, length)  # Each is lost in a factor of float32.
    fading = np.full(length, -50 / length)
    layout = transitions.TransitionLayout(((0, 0), (1, 1)), None)
    transition = transition_of(
        layout, transitions.IdleNumbers({(0, 0): decays, (1, 1): fading}, None)
    )

    new = transitions.applied(layout, [transition], {0: 1.0, 1: 1.0})
    np.testing.assert_allclose(new[0], np.expm1(np.log1p(decays).sum()), rtol=1e-6)
    np.testing.assert_allclose(new[1], np.exp(np.log1p(fading).sum()), rtol=1e-2)


@pytest.mark.parametrize(
    "b1, b2, bound",
    [(0.9, 0.999, 1e-5), (0.9, 0.95, 1e-4), (0.99, 0.999, 1e-4), (0.95, 0.95, 1e-4)],
)
@pytest.mark.parametrize("first", [2, 10_000])
def test_a_curve_is_right_for_any_ratio_of_the_moment_to_eps(b1, b2, bound, first):
    sampling = transitions.choose_sampling(b1, b2)
    counts = first + np.arange(sampling.lifetime)
    weights = b1 / (1 - b1**counts)
    slopes = np.sqrt(b2 / (1 - b2**counts))
    each = lambda number: np.full(len(counts), number)
    layout = transitions.TransitionLayout(((1, 1), (2, 2)), transitions.AdamCurves(1, 2, sampling))
    changes = {(1, 1): each(b1 - 1), (2, 2): each(b2 - 1)}
    transition = transition_of(
        layout,
        transitions.IdleNumbers(changes, transitions.AdamStep([weights], slopes, each(1e-8))),
    )

    v = np.append(0, np.logspace(-26, 4, 300))
    idle = np.arange(len(counts))[:, None]
    divisors = slopes[:, None] * np.sqrt(v * b2**idle) + 1e-8
    expected = (weights[:, None] * b1**idle / divisors).sum(0)
    moved = transitions.applied(layout, [transition], {1: jnp.ones(len(v)), 2: jnp.asarray(v)})[0]
    np.testing.assert_allclose(moved, expected, rtol=bound)
