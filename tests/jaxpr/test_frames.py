"""Each test fails if a library changes the frames that `_jaxpr/call_stack.py` reads."""

import operator

import jax
import jax.numpy as jnp
import pandas as pd
import pytest

from jaxonehot import ComponentArray
from jaxonehot._jaxpr import call_stack


@pytest.fixture(autouse=True)
def _unchecked():
    call_stack.self_check.cache_clear()
    yield
    call_stack.self_check.cache_clear()


@pytest.fixture
def p():
    return ComponentArray(a=1.0, b=2.0)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_operator_of_jax_is_told_from_a_function(p, run):
    assert isinstance(run(operator.mul)(jnp.ones(2), p), ComponentArray)
    assert isinstance(run(lambda x, p: jnp.multiply(x, jnp.asarray(p)))(jnp.ones(2), p), jax.Array)


def test_a_jax_operator_that_is_not_recognised_warns_once(p, monkeypatch):
    monkeypatch.setattr(call_stack, "_is_jax_operator", lambda frame: False)
    with pytest.warns(RuntimeWarning, match=r"`array \* p` drops the names"):
        assert isinstance(jnp.ones(2) * p, jax.Array)
    assert (jnp.ones(2) * p).tolist() == [1, 2]


def test_the_operand_of_a_pandas_operator_is_found(p):
    series = pd.Series({"b": 10.0, "a": 100.0})
    assert (series * p).tolist() == [20, 100]
    assert series @ p == series.to_frame().T.dot(p).item() == 120
    with pytest.raises(ValueError, match="updates in place by position"):
        series *= p


@pytest.mark.parametrize("reader", ["_pandas_operand", "_pandas_factor"])
def test_a_pandas_operator_that_is_not_recognised_warns(p, monkeypatch, reader):
    monkeypatch.setattr(call_stack, reader, lambda frame: None)
    with pytest.warns(RuntimeWarning, match="go by position"):
        pd.Series([1.0, 2.0]) * p


def test_a_probe_that_raises_warns():
    with pytest.warns(RuntimeWarning, match="so it breaks"):
        call_stack.self_check(lambda: 1 / 0, consequence="it breaks.")


def test_a_probe_does_not_run_in_the_callers_mesh():
    meshes = []
    with jax.set_mesh(jax.make_mesh((1,), ("x",))):
        probe = lambda: meshes.append(jax.sharding.get_abstract_mesh()) is None
        call_stack.self_check(probe, consequence="")
    assert [mesh.empty for mesh in meshes] == [True]


def test_only_the_user_is_warned_of_a_shadowed_component():
    p = ComponentArray(shape=1.0, dtype=2.0, ndim=3.0)
    assert jnp.sum(p) == 6 and jnp.shape(p) == (3,)
    with pytest.warns(UserWarning, match="own attribute"):
        assert p.shape == (3,)
