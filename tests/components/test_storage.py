"""The files in `format_1` hold `saved()` and `released.everything()`.

They must open for ever: never write them again.
"""

import collections
import copy
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxonehot as joh
from jaxonehot import ComponentArray
from tests.components import released
from tests.helpers import assert_close

FORMAT_1 = Path(__file__).parent / "format_1"
Pair = collections.namedtuple("Pair", "alpha delta")


def saved():
    layers = [{"w": np.arange(6.0).reshape(2, 3), "b": None}, (7.0, np.zeros((0, 2)))]
    p = ComponentArray.from_tree({"delta": -1.0, "layers": layers, "α": 0.5})
    return {"p": p, "hessian": joh.hessian(lambda p: p.delta * p["α"])(p)}


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def test_the_format_1_pickle_opens():
    loaded = pickle.loads((FORMAT_1 / "vectors.pickle").read_bytes())
    assert loaded["p"].layers[0].w.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert loaded["hessian"]["α", "delta"] == 1
    assert_close(loaded, saved())


def test_released_subsets_masks_and_tree_structures_open():
    structures = pickle.loads((FORMAT_1 / "structures.pickle").read_bytes())
    leaves, structure = structures["flattened"]
    for loaded in (structures["values"], jax.tree.unflatten(structure, leaves)):
        assert_close(loaded, released.named())
        assert loaded["vector"].to_tree()["g"].alpha.tolist() == [2, 3]
        assert loaded["subset"].keys() == ["layers[1].w", "a", "g.alpha"]
    leaves, structure = structures["flattened_moved"]
    with pytest.raises(ValueError, match="changed or moved"):
        jax.tree.unflatten(structure, leaves)["a"]


def test_a_new_pickle_names_the_loader_of_format_1(p):
    assert b"jaxonehot._components._storage" in pickle.dumps(p)


def test_the_format_1_checkpoint_opens():
    assert_close(restore(FORMAT_1 / "orbax", jax.tree.map(jnp.zeros_like, saved())), saved())


def test_pickle_keeps_the_dtype_and_the_tree(p):
    from flax import nnx

    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    module = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    vectors = [p.astype(jnp.bfloat16), p[None], *map(ComponentArray.from_tree, (state, module))]
    assert_close(through_pickle(vectors), vectors)
    assert isinstance(through_pickle(p).data, jax.Array)
    assert_close(through_pickle(vectors[-1]).to_tree(), module)


def test_moved_axes_are_pickled_only_where_the_shape_shows_them(p):
    mapped = jax.vmap(lambda s: s * p, out_axes=1)
    assert_close(through_pickle(mapped(jnp.ones(3))).data, mapped(jnp.ones(3)).data)
    with pytest.raises(ValueError, match="changed or moved"):
        pickle.dumps(mapped(jnp.ones(8)))


def test_copies_stay_on_their_device(p):
    placed = jax.device_put(p, jax.devices()[1])
    for clone in (copy.copy(placed), copy.deepcopy(placed)):
        assert clone.devices() == placed.devices() and (clone == placed).all()


def test_a_pickle_that_cannot_be_read_faithfully_is_refused(p, monkeypatch):
    load, (_, *fields) = p.__reduce__()
    with pytest.raises(ValueError, match="saved in format 2"):
        load(2, *fields)
    with jax.enable_x64():
        double = pickle.dumps(ComponentArray(a=0.1))
    with pytest.raises(ValueError, match="saved as float64"):
        pickle.loads(double)
    pair = pickle.dumps(ComponentArray.from_tree(Pair(1.0, 2.0)))
    monkeypatch.setitem(globals(), "Pair", collections.namedtuple("Pair", "delta alpha"))
    with pytest.raises(
        ValueError, match=r"\['alpha', 'delta'\], which now has \['delta', 'alpha'\]"
    ):
        pickle.loads(pair)


def test_orbax_restores_parameters_and_optimizer_state(p, tmp_path):
    tree = {"params": p, "state": optax.adam(0.1).init(p)}
    save(tmp_path / "step", tree)
    assert_close(restore(tmp_path / "step", jax.tree.map(jnp.ones_like, tree)), tree)


def test_another_layout_never_takes_the_saved_values(tmp_path):
    p = ComponentArray(alpha=[1.0, 2.0], delta=[3.0, 4.0])
    swapped = 0 * p[["delta", "alpha"]]
    save(tmp_path / "flat", p)
    for target in (swapped, ComponentArray(alpha=[0.0], delta=[0.0, 0.0, 0.0])):
        with pytest.raises(ValueError, match="alpha_delta"):
            restore(tmp_path / "flat", target)
    save(tmp_path / "tree", p.to_tree())
    for source in (restore(tmp_path / "tree", swapped.to_tree()), through_pickle(p)):
        assert swapped.with_data(source).data.tolist() == [3, 4, 1, 2]


def test_the_key_path_leads_to_the_leaf(p):
    (((key,), leaf),) = jax.tree.leaves_with_path(p)
    assert getattr(p, key.name) is leaf
