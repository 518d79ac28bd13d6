import collections
import dataclasses
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot import ComponentArray
from jaxonehot._components import concatenate_components
from tests.helpers import assert_close

Point = collections.namedtuple("Point", "y x")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    b: object
    a: object
    note: str = dataclasses.field(default="kept", metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Plain:
    b: float
    a: float


def test_components_keep_the_order_given(p):
    assert p.data.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert p.keys() == ["rate", "layer", "decay"]
    assert (p.shape, p.size, p.ndim, len(p), p.dtype) == ((8,), 8, 1, 8, jnp.float32)
    assert [leaf.shape for leaf in jax.tree.leaves(p)] == [(8,)]
    assert ComponentArray(types.MappingProxyType({"z": 1, "y": 2}), a=3).keys() == ["z", "y", "a"]


def test_a_vector_can_be_nested_or_extended(p):
    assert ComponentArray(first=0.0, rest=p).rest.layer.bias.tolist() == [6, 7]
    assert ComponentArray(p, extra=9.0).data.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert_close(ComponentArray(**p), p)


def test_empty_components_keep_their_names():
    p = ComponentArray(none=[], grid=np.zeros((0, 3)), group={}, a=1.0)
    for q in (p, jax.jit(lambda p: ComponentArray(p))(p)):
        assert (q.none.shape, q.grid.shape, q.group.keys(), q.labels()) == ((0,), (0, 3), [], ["a"])
    assert (ComponentArray().size, ComponentArray().to_tree()) == (0, {})


def test_anything_that_converts_to_an_array_is_a_component():
    class Column:
        def __array__(self, dtype=None, copy=None):
            return np.array([0.5, 1.5])

    assert ComponentArray(a=Column(), b=range(2)).data.tolist() == [0.5, 1.5, 0, 1]


def test_a_list_of_scalars_is_an_array_traced_or_not():
    build = lambda x: ComponentArray(v=[x, 2 * x], m=[[x], [x]], items=[jnp.ones(2), {"w": x}])
    assert_close(jax.jit(build)(1.0), build(1.0))
    assert (build(1.0).v.shape, build(1.0).m.shape, build(3.0).items[1].w) == ((2,), (2, 1), 3)


@pytest.mark.parametrize(
    "tree",
    [
        [1.0, (np.ones((2, 2), np.float32), [3.0])],
        Point(1.0, {"k": 2.0, "hole": None}),
        Registered(1.0, [2.0, None, 3.0]),
        collections.OrderedDict(z=1.0, a=2.0),
        {3: 1.0, 1: (), 2: None},
        {("a", "b"): 1.0},
        np.ones((2, 3), np.float32),
        None,
    ],
    ids=lambda tree: type(tree).__name__,
)
def test_trees_round_trip(tree):
    p = ComponentArray.from_tree(tree)
    assert_close(p.to_tree(), tree)
    assert_close(jax.jit(lambda p: p.to_tree())(p), tree)
    assert_close(ComponentArray.from_tree(p.to_tree()), p)
    assert_close(p.with_data(p.data * 0).with_data(p), p)


def test_an_unregistered_dataclass_round_trips():
    p = ComponentArray.from_tree(Plain(1.0, 2.0))
    assert (p.keys(), (2 * p).to_tree()) == (["b", "a"], Plain(2.0, 4.0))


def test_model_parameters_round_trip_and_read_by_name():
    from flax import linen, nnx

    state = nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0))))
    frozen = linen.FrozenDict(linen.Dense(2).init(jax.random.key(0), jnp.ones(2)))
    module = eqx.filter(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.is_array)
    p, q, r = map(ComponentArray.from_tree, (state, frozen, module))
    assert_close([p.to_tree(), q.to_tree(), r.to_tree()], [state, frozen, module])
    assert_close(p.layers[0].kernel, state["layers"][0]["kernel"][...])
    assert_close(q.params.kernel, frozen["params"]["kernel"])
    assert_close([layer.weight for layer in r.layers], [layer.weight for layer in module.layers])


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.normal(size=rng.integers(0, 3, rng.integers(3))).astype(np.float32)
    children = [random_tree(rng, depth - 1) for _ in range(rng.integers(4))]
    return [list, tuple, lambda c: dict(zip("abc", c, strict=False))][rng.integers(3)](children)


def test_random_trees_agree_with_jax_flattening(rng):
    for _ in range(40):
        tree = {"root": random_tree(rng, 3)}
        p = jax.device_get(ComponentArray.from_tree(tree))
        flat = [x for leaf in jax.tree.leaves(tree) for x in leaf.ravel()]
        assert p.data.tolist() == flat and len(set(p.labels())) == len(flat)
        assert jax.tree.all(jax.tree.map(np.array_equal, p.to_tree(), tree))
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            np.testing.assert_array_equal(p[name], leaf, strict=True)


@pytest.mark.parametrize(
    "a, b, dtype",
    [
        (1, 2, "int32"),
        (1, 2.5, "float32"),
        (True, np.int8(3), "int8"),
        (np.int32(16777216), 1.0, "float32"),
        (np.float16(0.1), np.float32(0.1), "float32"),
        (np.float16(0.1), jnp.bfloat16.dtype.type(1e30), "float32"),
        (0.5, jnp.bfloat16.dtype.type(3), "bfloat16"),
        (np.inf, np.float16(1), "float16"),
        (3, 1j, "complex64"),
    ],
)
def test_promotion_keeps_every_value(a, b, dtype):
    p = ComponentArray(a=a, b=b)
    assert (p.dtype, p.data.weak_type) == (dtype, False)
    assert p.data.tolist() == [np.asarray(a).item(), np.asarray(b).item()]


@pytest.mark.parametrize(
    "a, b",
    [
        (np.int32(16777217), 1.0),
        (16777217, 1.0),
        (np.int32(2**31 - 1), 1.0),
        (np.array([0, 2**32 + 2]), 1),
        (2**70 + 1, 1.0),
        (2**70, 1),
        (np.uint32(2**31), np.int32(-1)),
        (300, np.int8(1)),
        (np.int16(257), jnp.bfloat16.dtype.type(1)),
        (1e5, np.float16(1)),
        (0.1, jnp.bfloat16.dtype.type(1)),
    ],
)
def test_promotion_that_changes_a_value_names_the_component(a, b):
    with pytest.raises(ValueError, match=r"Component 'group\.a' holds"):
        ComponentArray(b=b, group={"a": a})


def test_device_and_traced_integers_are_checked_too():
    build = lambda a: ComponentArray(a=a, b=1.0)
    with pytest.raises(ValueError, match="'a' holds 16777217, which becomes"):
        build(jnp.int32(16777217))
    with pytest.raises(TypeError, match="'a' is a traced int32"):
        jax.jit(build)(jnp.int32(1))
    assert build(jnp.int32(7)).a == jax.jit(build)(jnp.int16(7)).a == 7


def test_double_precision_is_kept_when_it_is_on():
    with jax.enable_x64():
        assert ComponentArray(a=np.int32(16777217), b=0.1).data.tolist() == [16777217, 0.1]
        assert ComponentArray(a=np.float32(1), b=0.1).dtype == jnp.float32
        with pytest.raises(ValueError, match="'a' holds 9007199254740993"):
            ComponentArray(a=2**53 + 1, b=0.1)


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: ComponentArray({"a": 1}, a=2), ValueError, "'a' is repeated"),
        (lambda: ComponentArray({0: 1, "0": 2}), ValueError, "'0' is repeated"),
        (lambda: ComponentArray([1.0, 2.0]), TypeError, "got a list.*from_tree"),
        (lambda: ComponentArray(a={"f": jax.nn.relu}), TypeError, r"'a\.f' is a .*not numbers"),
        (lambda: ComponentArray(a="text"), TypeError, "'a' is a str"),
        (lambda: ComponentArray(a=np.array(["x"])), TypeError, "'a' has dtype"),
        (lambda: ComponentArray(a=jax.random.key(0)), TypeError, "'a' has dtype key"),
        (lambda: ComponentArray(a=[[1], [2, 3]]), ValueError, "'a' is a ragged list"),
        (lambda: ComponentArray(a=ComponentArray(b=1)[None]), ValueError, "'a' has batch axes"),
    ],
)
def test_bad_components_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_with_data_wraps_an_array_or_matches_a_tree_by_name(p):
    assert p.with_data(np.arange(8.0)).decay == 7
    tree = {"decay": 8, "layer": {"bias": [6, 7], "weight": [[2, 3], [4, 5]]}, "rate": 1.0}
    assert_close((0 * p).with_data(tree), p)
    assert_close((0 * p).with_data(ComponentArray(tree)), p)
    items = ComponentArray.from_tree([np.zeros(2), [0.0, 0.0]])
    assert items.with_data([[1, 2], [3, 4]]).data.tolist() == [1, 2, 3, 4]


def test_with_data_gives_both_sizes(p):
    with pytest.raises(ValueError, match=r"cover 8 elements.*\(7,\)"):
        p.with_data(jnp.ones(7))
    with pytest.raises(ValueError, match=r"'layer.bias' needs shape \(2,\), got shape \(3,\)"):
        p.with_data(p.to_tree() | {"layer": {"weight": p.layer.weight, "bias": [1, 2, 3]}})
    with pytest.raises(ValueError, match=r"\['decay'\] missing, \['delay'\] unexpected"):
        p.with_data({"rate": 1, "layer": p.layer, "delay": 2})


def test_concatenate_joins_names_or_batches(p):
    assert_close(concatenate_components([p[["rate", "layer"]], ComponentArray(decay=8)]), p)
    batch = concatenate_components([p[None], 2 * p[None]])
    assert batch.decay.tolist() == [8, 16]
    wider = concatenate_components([batch[["decay"]], batch[["rate"]]], axis=-1)
    assert (wider.keys(), wider.data.tolist()) == (["decay", "rate"], [[8, 1], [16, 2]])


@pytest.mark.parametrize(
    "parts, axis, error, message",
    [
        (lambda p: [p, p[["rate"]]], 0, ValueError, "'rate' is repeated"),
        (lambda p: [p, p.data], 0, TypeError, "Part 1 is a"),
        (lambda p: [], 0, ValueError, "nothing to concatenate"),
        (lambda p: [p], 1, ValueError, "no axis 1"),
        (lambda p: [p[None], p.layer[None]], 0, ValueError, "layouts differ"),
        (lambda p: [p[None], p], 0, ValueError, r"\(1, 8\), \(8,\)"),
        (lambda p: [p, ComponentArray(n=16777217)], 0, ValueError, "'n' holds 16777217"),
    ],
)
def test_concatenate_refuses_what_does_not_fit(p, parts, axis, error, message):
    with pytest.raises(error, match=message):
        concatenate_components(parts(p), axis)
