import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot import ComponentArray
from tests.helpers import assert_close

each_summary = pytest.mark.parametrize("name", ["mean", "std", "var"])


@pytest.fixture
def trace(p, rng):
    """As many draws as names, so that no shape tells the axes apart."""
    return p.with_data(rng.normal(size=(2, 8, 8)))


@each_summary
def test_batch_axes_keep_the_names_and_the_last_does_not(p, trace, name):
    expected = getattr(np.asarray(trace), name)
    summarise = jax.jit(lambda trace, axis: getattr(trace, name)(axis), static_argnums=1)
    for axis in (0, -2, (0, 1)):
        assert_close(summarise(trace, axis), p.with_data(expected(axis)))
    for axis in (None, -1, (0, 2)):
        assert_close(summarise(trace, axis), expected(axis))


def test_keywords_are_those_of_jax(p, trace):
    expected = np.asarray(trace).std(1, ddof=1, keepdims=True)
    assert_close(trace.std(axis=1, ddof=1, keepdims=True), p.with_data(expected))


@each_summary
def test_functions_give_plain_arrays(trace, name):
    expected = getattr(np.asarray(trace), name)(0)
    from_numpy = getattr(np, name)(trace, axis=0)
    assert type(from_numpy) is np.ndarray
    assert_close([from_numpy, getattr(jnp, name)(trace, 0)], [expected] * 2)


def test_a_component_wins_over_the_method():
    trace = ComponentArray(mean=0.0, std={"log": 0.0}).with_data([[1.0, 2.0], [3.0, 6.0]])
    assert (trace.mean.tolist(), trace.std.log.tolist()) == ([1, 3], [2, 6])
    assert (trace.var(0).mean, ComponentArray.mean(trace, 0).std.log) == (1, 4)


def test_a_mask_must_have_the_same_names():
    p = ComponentArray(a=1.0, b=2.0)
    assert p.mean(where=p.mask("a")) == 1
    with pytest.raises(ValueError, match="layouts differ"):
        p.mean(where=ComponentArray(b=0.0, a=0.0).mask("a"))
