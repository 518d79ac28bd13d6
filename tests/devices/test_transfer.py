from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxonehot as joh
from tests.helpers import assert_close

ROWS = [[0, 2], [], [1, 1, 3], [2], [3, 0]]
WEIGHTS = [[1.0, 2.0], [], [3.0, 4.0, 5.0], [6.0], [7.0, 8.0]]


def named(data):
    return joh.ComponentArray(a=0.0, b=[0.0, 0.0]).with_data(data)


def gradient():
    return joh.RowSparse([4, 0, joh.PAD, 4, 2], jnp.arange(15.0).reshape(5, 3), (5, 3))


def batch_of_gradients():
    ids, rows = jnp.array([[0, 3], [1, 1], [3, joh.PAD]]), jnp.arange(18.0).reshape(3, 2, 3)
    return jax.vmap(lambda ids, rows: joh.RowSparse(ids, rows, (4, 3)))(ids, rows)


KINDS = {
    "jax": (lambda: jnp.arange(15.0).reshape(5, 3), [0, 1, -1]),
    "numpy": (lambda: np.arange(15, dtype=np.float32).reshape(5, 3), [0, 1]),
    "onehot": (lambda: joh.OneHot(np.arange(15).reshape(5, 3) % 4 - 1, 4), [0, -2]),
    "multihot": (lambda: joh.MultiHot.from_rows(ROWS, 4, WEIGHTS).padded(), [0]),
    "ragged": (lambda: joh.MultiHot.from_rows(ROWS, 4, WEIGHTS), [0]),
    "rowsparse": (gradient, [0, 1]),
    "rowsparse batch": (batch_of_gradients, [0, 1, 2]),
    "named": (lambda: named(jnp.arange(30.0).reshape(5, 2, 3)), [0, 1]),
}
CASES = [(kind, axis) for kind, (_, axes) in KINDS.items() for axis in axes]


todense = jax.jit(lambda x: x.todense())


def dense(x):
    return np.asarray(todense(x) if hasattr(x, "todense") else x)


def devices_of(tree):
    return {device for leaf in jax.tree.leaves(tree) for device in leaf.devices()}


@pytest.mark.parametrize(("kind", "axis"), CASES)
def test_every_kind_splits_and_joins_as_its_dense_array(kind, axis):
    x, devices = KINDS[kind][0](), jax.devices()[1:3]
    pieces = joh.scatter(x, devices, axis=axis)
    wanted = np.array_split(dense(x), 2, axis)
    for piece, expected, device in zip(pieces, wanted, devices, strict=True):
        np.testing.assert_array_equal(dense(piece), expected)
        assert devices_of(piece) == {device}
    whole = joh.gather(pieces, axis=axis)
    np.testing.assert_array_equal(dense(whole), dense(x))
    assert devices_of(whole) == {devices[0]}
    assert isinstance(whole, jax.Array if kind == "numpy" else type(x))


def test_the_round_trip_can_be_compiled():
    arrays = [make() for make, _ in KINDS.values()]
    trip = lambda arrays: [joh.gather(joh.scatter(x, jax.devices()[:2])) for x in arrays]
    for whole, x in zip(jax.jit(trip)(arrays), arrays, strict=True):
        np.testing.assert_array_equal(dense(whole), dense(x))


@pytest.mark.parametrize(
    ("length", "count", "sizes"),
    [(10, 4, [3, 3, 2, 2]), (8, 4, [2] * 4), (5, 1, [5]), (3, 8, [1, 1, 1]), (0, 4, [0])],
)
def test_pieces_are_near_equal_and_never_needlessly_empty(length, count, sizes):
    pieces = joh.scatter(np.arange(length), jax.devices()[:count])
    assert [len(piece) for piece in pieces] == sizes
    assert joh.gather(pieces).tolist() == list(range(length))


class Batch(NamedTuple):
    inputs: dict
    mask: None
    names: np.ndarray
    keys: jax.Array
    split: str


def test_a_mixed_pytree_comes_back_unchanged():
    inputs = {"ids": joh.OneHot([0, 1, 2], 3), "x": [jnp.arange(3, dtype=jnp.bfloat16)]}
    keys = jax.random.split(jax.random.key(0), 3)
    batch = Batch(inputs, None, np.array(["a", "b", "c"]), keys, "train")
    pieces = joh.scatter(batch, jax.make_mesh((2,), ("x",)))
    assert [(p.names.tolist(), p.split, p.mask) for p in pieces] == [
        (["a", "b"], "train", None),
        (["c"], "train", None),
    ]
    whole = joh.gather(iter(pieces))
    assert_close(whole.inputs, inputs)
    assert (whole.names.tolist(), whole.split, whole.mask) == (["a", "b", "c"], "train", None)
    assert (whole.keys == keys).all()


def test_scalars_go_to_every_device_and_gather_to_a_vector():
    devices = jax.devices()[:3]
    pieces = joh.scatter({"x": jnp.ones((2, 3)), "t": jnp.float32(2), "n": 7}, devices, axis=1)
    assert [piece["t"].device for piece in pieces] == devices
    whole = joh.gather(pieces, axis=1)
    assert (whole["t"].tolist(), whole["n"].tolist()) == ([2.0] * 3, [7] * 3)
    assert whole["x"].shape == (2, 3)
    assert joh.gather([jnp.float32(1)]).shape == (1,)
    assert joh.scatter(None, devices) == [None] * 3
    assert joh.gather([None, None]) is None


def test_single_examples_are_stacked():
    pieces = [
        jax.device_put((named([i, 1.0, 2.0]), joh.OneHot(i, 3), joh.MultiHot([0] * i, 3)), device)
        for i, device in enumerate(jax.devices()[:3])
    ]
    metrics, labels, bags = joh.gather(pieces)
    assert metrics.a.tolist() == [0, 1, 2]
    assert labels.indices.tolist() == [0, 1, 2]
    assert bags.sum(-1).tolist() == [0, 1, 2]


def test_batches_of_gradients_may_store_unequal_numbers_of_ids():
    pieces = [batch_of_gradients(), batch_of_gradients() + batch_of_gradients()]
    np.testing.assert_array_equal(dense(joh.gather(pieces)), np.concatenate([*map(dense, pieces)]))


def test_gather_goes_to_the_given_device_or_sharding():
    pieces = joh.scatter(jnp.arange(6.0), jax.devices()[:4])
    assert joh.gather(pieces, jax.devices()[5]).devices() == {jax.devices()[5]}
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    whole = joh.gather(pieces, sharding)
    assert whole.sharding == sharding and whole.tolist() == [0, 1, 2, 3, 4, 5]


def cubes(x):
    sums = joh.gather([(piece**3).sum() for piece in joh.scatter(x, jax.devices()[1:4])])
    return sums @ jnp.array([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        joh.grad,
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.grad(jax.jit(f)),
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])),
    ],
)
def test_derivatives_are_those_of_one_device(transform):
    x = jax.device_put(jnp.arange(4.0), jax.devices()[6])
    assert_close(transform(cubes)(x), transform(lambda x: x**3 @ jnp.array([1.0, 1, 2, 3]))(x))


def test_each_gradient_goes_back_to_the_device_of_its_piece():
    pieces = joh.scatter(jnp.arange(5.0), jax.devices()[1:3])
    grads = jax.grad(lambda pieces: (joh.gather(pieces, jax.devices()[0]) ** 2).sum())(pieces)
    assert [g.device for g in grads] == jax.devices()[1:3]
    assert joh.gather(grads).tolist() == [0, 2, 4, 6, 8]


def test_weights_rows_and_named_values_are_differentiable():
    def loss(values, through):
        bags, rows, vectors = through(
            (
                joh.MultiHot.from_rows(ROWS, 4).with_values(values),
                joh.RowSparse([4, 0, 4, 1], values.reshape(4, 2), (5, 2)),
                named(jnp.tile(values[:3], (5, 1))),
            )
        )
        return sum((x**2).sum() for x in (bags.todense(), rows.todense(), vectors.data))

    trip = lambda tree: joh.gather(joh.scatter(tree, jax.devices()[:2]))
    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    assert_close(gradient(jnp.arange(8.0), trip), gradient(jnp.arange(8.0), tuple))


def test_an_array_on_a_mesh_can_be_scattered(make_mesh):
    x = joh.shard_rows(jnp.arange(4.0), make_mesh(4), "x")
    assert [p.device for p in joh.scatter(x, jax.devices()[:3])] == jax.devices()[:3]
    for gradient_of in (joh.grad(cubes), jax.jit(jax.grad(cubes))):
        assert gradient_of(x).tolist() == [0, 3, 24, 81]


def test_both_work_under_set_mesh_and_inside_shard_map(make_mesh):
    with jax.set_mesh(make_mesh(2)):
        x = jnp.arange(8.0)
        pieces = joh.scatter(x, jax.devices()[:3])
        assert [p.device for p in pieces] == jax.devices()[:3]
        assert joh.gather(pieces).tolist() == x.tolist()
        assert jax.jit(jax.grad(cubes))(x[:4]).tolist() == [0, 3, 24, 81]
        local = jax.shard_map(lambda x: cubes(x)[None], in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert local(jax.device_put(x, jax.P("x"))).tolist() == [98, 1650]


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, {}, r"tree\['x'\] has length 3.*\['y'\] has length 4"),
        ((np.ones(3), joh.MultiHot.from_rows, np.ones(2)), {}, r"tree\[2\] has length 2"),
        ([np.ones(3)], {"axis": 1}, r"tree\[0\] has shape \(3,\), and so no axis 1"),
        (lambda: joh.OneHot([0, 1], 3), {"axis": -1}, "holds its classes"),
        (lambda: {"p": named(np.ones(3))}, {}, r"tree\['p'\].*holds its names"),
    ],
)
def test_scatter_names_what_it_cannot_split(tree, options, message):
    with pytest.raises(ValueError, match=message):
        joh.scatter(tree() if callable(tree) else tree, jax.devices(), **options)


def test_bad_devices_are_named():
    with pytest.raises(ValueError, match="no devices"):
        joh.scatter(np.ones(3), [])
    with pytest.raises(TypeError, match=r"needs devices.*got 4"):
        joh.scatter(np.ones(3), 4)
    with pytest.raises(TypeError, match=r"one device.*got 'cpu'"):
        joh.gather([1.0], "cpu")


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (list, "no pieces"),
        (lambda: [{"a": 1.0}, {"b": 1.0}], r"pieces\[0\] is.*'a'.*pieces\[1\] is.*'b'"),
        (lambda: [1.0, None], r"one structure.*pieces\[1\] is.*None"),
        (lambda: [1.0, np.ones(2)], r"pieces\[0\] is 1.0, but pieces\[1\] is array\[2\]"),
        (lambda: [[np.ones((1, 2))], [np.ones((1, 3))]], r"pieces\[1\]\[0\] is array\[1, 3\]"),
        (lambda: [np.ones((1, 3)), joh.OneHot([0], 3)], r"is OneHot\[1, 3\].*one kind"),
        (lambda: [joh.OneHot([0], 2), joh.OneHot([0], 3)], r"OneHot\[1, 2\].*OneHot\[1, 3\]"),
        (lambda: [joh.ComponentArray(a=1.0), joh.ComponentArray(b=1.0)], r"(?s)\ba\b.*\bb\b"),
        (lambda: ["train", "test"], "'train'.*'test'.*equal"),
    ],
)
def test_gather_names_what_it_cannot_join(pieces, message):
    with pytest.raises(ValueError, match=message):
        joh.gather(pieces())


def test_gather_refuses_one_array_in_place_of_a_list():
    with pytest.raises(TypeError, match="a piece from each device"):
        joh.gather(jnp.ones((2, 3)))


@pytest.mark.parametrize("foreign", [pd.Series(range(4)), scipy.sparse.eye(4, format="csr")])
def test_another_librarys_array_does_not_go_whole_to_every_device(foreign):
    batch, message = {"x": np.ones(4), "y": foreign}, r"\['y'\] is a \w+ of shape \(4,.*np.asarray"
    with pytest.raises(TypeError, match=message):
        joh.scatter(batch, jax.devices()[:2])
    with pytest.raises(TypeError, match=message):
        joh.data_parallel(lambda w, example: w * example["x"])(1.0, batch)
