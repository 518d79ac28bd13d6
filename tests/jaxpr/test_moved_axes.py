"""Each test fails if a library changes the variables that `_jaxpr/call_stack.py` reads."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

from jaxonehot import ComponentArray
from jaxonehot._jaxpr import call_stack


class Empty(linen.Module):
    pass


def linen_scan(f, out_axes):
    scan = linen.scan(lambda module, carry, x: (carry, f(x)), out_axes=out_axes)
    return lambda x: linen.apply(lambda module: scan(module, 0, x)[1], Empty())({})


def nnx_scan(graph):
    def transform(f, out_axes):
        scan = nnx.scan(lambda c, x: (c, *f(x)), out_axes=(nnx.Carry, *out_axes), graph=graph)
        return lambda x: scan(0, x)[1:]

    return transform


MAPS = {
    "vmap": jax.vmap,
    "pmap": jax.pmap,
    "filter_vmap": eqx.filter_vmap,
    "filter_pmap": eqx.filter_pmap,
    "nnx.vmap": nnx.vmap,
    "linen.scan": linen_scan,
    "nnx.scan of a graph": nnx_scan(True),
    "nnx.scan of a tree": nnx_scan(False),
}


@pytest.mark.devices(2)
@pytest.mark.parametrize("name, axis", [*((name, 1) for name in MAPS), ("filter_vmap", -1)])
def test_only_the_result_whose_axis_moved_refuses_its_names(name, axis):
    p = ComponentArray(a=1.0, b=10.0)
    kept, moved = MAPS[name](lambda s: (s * p, 2 * s * p), out_axes=(0, axis))(jnp.arange(1.0, 3))
    assert jax.device_get(kept).b.tolist() == [10, 20]
    assert moved.data.tolist() == [[2, 4], [20, 40]]
    with pytest.raises(ValueError, match="changed or moved"):
        moved["b"]


@pytest.mark.parametrize("name", call_stack._PROBES)
def test_each_probe_passes_and_fails_without_the_rules(name, monkeypatch):
    assert call_stack.sees(name)
    monkeypatch.setattr(call_stack, "_RULES", {})
    assert not call_stack.sees(name)


@pytest.mark.parametrize(
    "rule, transform", [(("jax", "vmap_f"), "vmap"), (("equinox", "combine"), "filter_vmap")]
)
def test_a_transform_that_is_not_recognised_warns(rule, transform, monkeypatch, request):
    call_stack.self_check.cache_clear()
    request.addfinalizer(call_stack.self_check.cache_clear)
    monkeypatch.setitem(call_stack._RULES, rule, lambda node, local, outer: local["renamed"])
    p = ComponentArray(a=1.0, b=10.0)
    with pytest.warns(RuntimeWarning, match="may leave names on the wrong axis") as caught:
        MAPS[transform](lambda s: s * p, out_axes=1)(jnp.ones(2))
    assert any(f".{transform}`" in str(warning.message) for warning in caught)
