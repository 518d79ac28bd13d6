"""Subsets of nested components, and labels as keys."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from jaxonehot import ComponentArray
from tests.components import released
from tests.helpers import assert_close

eager_and_jit = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eager_and_jit
def test_a_nested_subset_reads_and_writes_like_its_parent(p, run):
    subset = p[["layer.bias", "rate", "layer.weight"]]
    reads = lambda q: [q.layer.weight, q["layer"].bias, q.layer["bias[1]"], q["layer.weight[1,0]"]]
    assert_close(run(reads)(subset), reads(p))
    assert subset.layer.keys() == ["bias", "weight"]
    assert "layer" in subset and "layer" in dir(subset)
    written = run(lambda q: q.at["layer"].add(p.layer))(subset)
    assert written.data.tolist() == [12, 14, 1, 4, 6, 8, 10]


def test_a_subset_of_a_list_goes_by_the_parents_numbers():
    p = ComponentArray(layers=[{"w": 1.0}, {"w": [2.0, 3.0]}, {"w": 4.0}])
    for names in (["layers[2].w", "layers[1].w"], ["layers.2.w", "layers[1]"]):
        subset = p[names]
        assert subset.layers[1].w.tolist() == subset["layers[1].w"].tolist() == [2, 3]
        with pytest.raises(IndexError, match="No item 0"):
            subset.layers[0]


def test_a_subset_keeps_its_keys_order_and_checkpoint_key():
    subset = released.subset()
    built = ComponentArray({"layers[1].w": 6.0, "a": 1.0, "g.alpha": [2.0, 3.0]})
    assert_close(subset, built)
    assert list(subset.to_tree()) == subset.keys() == ["layers[1].w", "a", "g.alpha"]
    assert jax.tree.leaves_with_path(subset)[0][0] == jax.tree.leaves_with_path(built)[0][0]
    assert pickle.dumps(subset) == pickle.dumps(built)


@eager_and_jit
def test_subsets_join_to_the_layout_and_containers_of_their_parent(run):
    p = released.vector()
    parts = [p[["a", "g.alpha[0]"]], p[["g.alpha[1]", "g.delta", "layers[0]"]], p[["layers.1.w"]]]
    assert_close(run(joh.concatenate)(parts), p)
    assert_close(joh.concatenate([joh.concatenate(parts[:2]), 1 * parts[2]]), p)


def test_subsets_in_another_order_keep_it_and_still_match_by_name(p):
    joined = joh.concatenate([p[["layer.bias"]], p[["rate", "layer.weight", "decay"]]])
    assert joined.keys() == ["layer.bias", "rate", "layer.weight", "decay"]
    assert_close([p.with_data(joined), joined.with_data(p.to_tree())], [p, joined])
    with pytest.raises(ValueError, match="Reorder by name"):
        p + joined
    assert_close(p + p[["rate", "layer.weight", "layer.bias", "decay"]], 2 * p)


def test_names_that_were_given_with_dots_stay_as_they_are():
    joined = joh.concatenate([ComponentArray({"fc.w": 1.0}), ComponentArray({"fc.b": 2.0})])
    assert list(joined.to_tree()) == ["fc.w", "fc.b"]
    p = ComponentArray({"A": 1.0, "[A]": 2.0, "x.y": 3.0, "x.y.z": 4.0})
    assert_close(p.with_data(p[["x.y.z", "[A]", "x.y", "A"]]), p)
    assert (p.x.y, p.x["y.z"]) == (3, 4)


@pytest.mark.parametrize("name", ["layer.bias", "layer.bias[1]"])
def test_a_component_cannot_be_joined_twice(p, name):
    with pytest.raises(ValueError, match=r"'layer\.bias.*' is repeated"):
        joh.concatenate([p[[name]], p[["layer"]]])


def test_an_implied_group_named_like_an_attribute_warns():
    subset = ComponentArray(data={"x": 1.0, "y": 2.0})[["data.x"]]
    with pytest.warns(UserWarning, match="own attribute"):
        assert subset.data.shape == (1,)


def test_reads_through_an_implied_group_share_one_split():
    p = ComponentArray(net={f"c{i}": np.ones(3) for i in range(30)}, rest=0.0)
    subset = p[[f"net.c{i}" for i in range(30)]]
    loss = lambda q: jax.jit(lambda: q.net.c0.sum())() + sum(q.net[f"c{i}"][0] for i in range(30))
    with jax.checking_leaks():
        equations = jax.make_jaxpr(jax.grad(loss))(subset).eqns
    assert sum(eqn.outvars[0].aval.shape == (90,) for eqn in equations) <= 4
    assert jax.jit(jax.grad(loss))(subset).net.c0.tolist() == [2, 1, 1]


@eager_and_jit
def test_every_label_is_a_key(p, run):
    labels = p.labels()
    assert all(label in p for label in labels)
    assert_close(run(lambda p: jnp.stack([p[label] for label in labels]))(p), p.data)
    assert_close(run(lambda p: p[labels[::-1]])(p).data, p.data[::-1])
    assert_close(run(lambda p: p.at[labels[3]].set(0))(p), p.at[3].set(0))
    assert_close(p[None]["layer.weight[1, 0]"], p.data[3:4])


@pytest.mark.parametrize("bare", [2.0, np.float32([1, 2]), np.eye(2, dtype=np.float32)])
def test_the_labels_of_a_bare_array_are_keys(bare):
    p = ComponentArray.from_tree(bare)
    assert [p[label] for label in p.labels()] == np.ravel(bare).tolist()


@pytest.mark.parametrize("key", ["layer.bias[2]", "layer.weight[0]", "rate[0]", "layer[0]"])
def test_a_label_that_is_not_there_is_never_clamped(p, key):
    assert key not in p
    with pytest.raises(KeyError, match="No component"):
        p[key]


def test_the_items_of_a_subset_come_in_the_parents_order():
    p = ComponentArray(layers=[{"w": 1.0}, {"w": 2.0}], b=[3.0, 4.0])
    subset = p[["layers[1].w", "b[1]", "layers[0].w", "b[0]"]]
    assert subset.data.tolist() == [2, 4, 1, 3]
    reads = lambda q: [[x.w for x in q.layers], q.layers[-1].w, q.b @ jnp.array([1.0, 10.0])]
    assert_close(reads(subset), reads(p))
    assert subset.at["b"].set(jnp.array([30.0, 40.0])).data.tolist() == [2, 40, 1, 30]


def test_a_label_is_not_taken_for_a_name_that_is_spelled_like_it():
    p = ComponentArray({"b.0": 9.0, "b": [1.0, 2.0]})
    assert [p[label] for label in p.labels()] == [9, 1, 2]


def test_choosing_many_names_is_one_gather(rng):
    p = ComponentArray({f"c{i}": float(i) for i in range(2000)})
    numbers = rng.permutation(2000)[:1000]
    names = [f"c{i}" for i in numbers]
    assert (p[names].keys(), p[names].data.tolist()) == (names, numbers.tolist())
    assert np.flatnonzero(p.mask(*names)).tolist() == sorted(numbers)
    assert len(jax.make_jaxpr(lambda p: p[names])(p).eqns) < 10
