import contextlib
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxonehot import ComponentArray
from jaxonehot._components import concatenate_components
from tests.helpers import assert_close

OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lt le gt ge eq ne"


@pytest.mark.parametrize("op", [getattr(operator, name) for name in OPERATORS.split()])
def test_operators_keep_names_with_any_operand_on_either_side(op):
    p = ComponentArray(a=1, b=[2, 3])
    both_ways = lambda x, y: (op(x, y), op(y, x))
    vector = np.array([3, 2, 1], np.int32)
    for other in (2, np.int32(2), vector, jnp.asarray(vector), p.with_data(vector)):
        plain = other.data if isinstance(other, ComponentArray) else other
        expected = tuple(map(p.with_data, both_ways(p.data, plain)))
        assert_close(both_ways(p, other), expected)
    assert_close(jax.jit(both_ways)(p, vector), expected)


def test_unary_operators_and_conversions(p):
    assert_close([-p, +p, abs(-p)], [p.with_data(-p.data), p, p])
    assert (~(p > 1)).rate and p.astype(jnp.int8).decay.dtype == jnp.int8
    assert (p == p).all() and not (p != p).any() and (p > 2).sum() == 6
    assert (p == "text") is False
    with pytest.raises(TypeError, match="does not combine with a list"):
        operator.eq(p, p.data.tolist())
    with pytest.raises(ValueError, match="ambiguous"):
        bool(p == p)
    with pytest.raises(TypeError, match="unhashable"):
        hash(p)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "std", "argmin", "prod", "any", "exp"])
def test_array_functions_see_the_flat_vector(p, name):
    expected = getattr(np, name)(np.arange(1.0, 9.0))
    for f in (getattr(jnp, name), getattr(np, name), jax.jit(lambda p: getattr(jnp, name)(p))):
        np.testing.assert_allclose(f(p), expected, rtol=1e-5)


def test_conversion_to_plain_arrays(p):
    assert np.asarray(p).tolist() == jnp.asarray(p).tolist() == list(p) == list(range(1, 9))
    assert np.array(p, dtype=float).flags.writeable
    assert_close(jax.grad(jnp.linalg.norm)(p), p / jnp.linalg.norm(p))


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_matmul_keeps_names_where_the_named_axis_survives(p, rng, convert):
    square, v = convert(rng.normal(size=(8, 8)).astype(np.float32)), p.data
    assert_close([square @ p, p @ square], [p.with_data(square @ v), p.with_data(v @ square)])
    plain = [p @ p, square[0] @ p, square[:3] @ p, p @ square[:, :3]]
    assert_close(plain, [v @ v, square[0] @ v, square[:3] @ v, v @ square[:, :3]])
    batch = p.with_data(square)
    assert_close([batch @ p, batch @ v], [jnp.asarray(square) @ v] * 2)
    assert_close(square[0] @ batch, p.with_data(square[0] @ square))
    with pytest.raises(ValueError, match="right operand of `@` has batch axes"):
        p @ batch
    with pytest.raises(ValueError, match=r"\(8, 3\) and \(8,\)"):
        square[:, :3] @ p


@pytest.mark.parametrize("op", [operator.add, operator.eq, operator.matmul])
def test_unlike_layouts_of_equal_size_show_both(op):
    with pytest.raises(
        ValueError, match=r"(?s)a: \(\) against x: \(\).*\(a: \(\), b: .*\(x: \(\), y"
    ):
        op(ComponentArray(a=1, b=2), ComponentArray(x=1, y=2))
    with pytest.raises(ValueError, match="Reorder by name"):
        op(ComponentArray(a=1, b=2), ComponentArray(b=2, a=1))


def test_the_first_difference_is_shown_however_deep_it_lies():
    tree = {f"c{i}": {"w": np.ones((2, 3))} for i in range(100)}
    with pytest.raises(ValueError, match=r"70: c70.w: \(2, 3\) against c70.w: \(3, 2\)") as error:
        ComponentArray(tree) * ComponentArray(tree | {"c70": {"w": np.ones((3, 2))}})
    assert len(str(error.value)) < 500


def test_an_array_of_the_wrong_length_gives_both_sizes(p):
    with pytest.raises(ValueError, match="it has 7 elements along an axis where they have 8"):
        jnp.ones(7) + p
    with pytest.raises(ValueError, match="it has 3 elements along an axis where they have 1"):
        ComponentArray(a=1.0) * jnp.ones(3)


def placement(kind):
    if kind == "device":
        return jax.device_put(0, jax.devices()[1]).sharding
    return jax.NamedSharding(jax.make_mesh((4,), ("x",), axis_types=(kind,)), jax.P("x"))


def named_results(p):
    ones, square = jnp.ones(8), jnp.eye(8)[::-1]
    reordered = p.with_data(p[["decay", "layer", "rate"]].with_data(p.data))
    written = [p.at["layer.bias"].add(1), p.at[3].set(0), p.at[p.mask("rate")].set(0)]
    return [
        p * 0,
        ones - p,
        p + p,
        p > 2,
        p.map(jnp.sin),
        square @ p,
        p @ square,
        reordered,
        *written,
    ]


def other_results(p):
    grads = jax.grad(lambda p: p.rate * p.layer.weight.sum())(p)
    joined = concatenate_components([p, ComponentArray(extra=p.data)])
    return [p.rate, p.layer.weight, p[2], p[1:4], p @ p, jnp.ones(8) @ p, jnp.sum(p), grads, joined]


@pytest.mark.parametrize("kind", ["device", AxisType.Auto, AxisType.Explicit])
def test_results_keep_the_device_and_the_sharding(p, kind):
    sharding = placement(kind)
    placed = jax.device_put(p, sharding)
    named = named_results(placed)
    # JAX takes an eager gradient on an explicit mesh only once that mesh is set.
    with jax.set_mesh(sharding.mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        others = other_results(placed)
    assert all(q.sharding.is_equivalent_to(sharding, 1) for q in named)
    assert all(x.devices() == sharding.device_set for x in others)
    both = jax.jit(lambda p: (named_results(p), other_results(p)))
    assert_close([(named, others), both(placed)], [both(p)] * 2)
    assert "[6. 7.]" in repr(placed)


@pytest.mark.parametrize("count", [2, 300])
def test_building_keeps_the_device_of_the_components(count):
    device = jax.devices()[1]
    arrays = jax.device_put(list(np.arange(count, dtype=np.float32)[:, None]), device)
    p = ComponentArray(first=-1, rest=arrays)
    assert (p.devices(), p.data.tolist()) == ({device}, list(range(-1, count)))


def test_an_empty_component_stays_on_its_device():
    p = jax.device_put(ComponentArray(none=[], a=1.0), jax.devices()[1])
    assert p.none.devices() == p[[]].devices() == p.at["none"].set(0).devices() == p.devices()
