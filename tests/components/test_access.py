import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot import ComponentArray
from tests.helpers import assert_close

eager_and_jit = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eager_and_jit
def test_reading_by_name_and_position(p, run):
    reads = lambda p: [p.rate, p.layer.weight, p["layer"]["bias"], p["layer.bias"], p[-1], p[1:3]]
    values = [x.tolist() for x in run(reads)(p)]
    assert values == [1, [[2, 3], [4, 5]], [6, 7], [6, 7], 8, [2, 3]]
    assert run(lambda p, i: p[i])(p, jnp.array([7, 0])).tolist() == [8, 1]


@eager_and_jit
def test_a_list_of_names_is_a_named_subset(p, run):
    subset = run(lambda p: p[["decay", "layer.bias", "rate"]])(p)
    assert subset.labels() == ["decay", "layer.bias[0]", "layer.bias[1]", "rate"]
    assert (subset.data.tolist(), subset["layer.bias"].tolist()) == ([8, 6, 7, 1], [6, 7])
    assert p[[]].size == 0


def test_numbered_components_read_as_a_list():
    p = ComponentArray(layers=[{"w": 1.0}, {"w": 2.0}, {"w": 3.0}])
    assert [p.layers[0].w, p.layers[-1].w, p["layers[1].w"], p["layers.1.w"]] == [1, 3, 2, 2]
    assert (len(p.layers), [layer.w for layer in p.layers[1:]]) == (3, [2, 3])
    assert p.layers.at[1:].set([{"w": 8}, {"w": 9}]).at[0].add(1).data.tolist() == [2, 8, 9]
    with pytest.raises(IndexError, match=r"No item 3 among the items \(0, 1, 2\)"):
        p.layers[3]


def test_an_array_index_into_a_list_is_never_taken_for_a_flat_position():
    p = ComponentArray.from_tree([np.array([1.0, 2.0]), np.array([3.0, 4.0])])
    for one in (jnp.int32(1), np.array(-1)):
        assert (p[one].tolist(), p[None][one].tolist()) == ([3, 4], [[3, 4]])
        assert p.at[one].set(0).data.tolist() == [1, 2, 0, 0]
    for use in (lambda i: p[i], lambda i: p.at[i], lambda i: p[None][i], lambda _: p[[0, 1]]):
        with pytest.raises(TypeError, match="chosen by one known integer"):
            jax.eval_shape(use, 1)
    assert p[None][np.array([0, 0])][1].tolist() == [[3, 4], [3, 4]]
    assert jax.jit(lambda i: ComponentArray.from_tree([5.0, 6.0])[i])(1) == 6


def test_a_mask_made_under_a_trace_picks_elements(p):
    total = lambda p: p[p.mask("*.bias")].sum()
    mapped = jax.shard_map(
        total, mesh=jax.make_mesh((2,), ("x",)), in_specs=jax.P(), out_specs=jax.P()
    )
    assert jax.jit(total)(p) == 13 == jax.jit(mapped)(p) == mapped(p)
    with pytest.raises(TypeError, match="This mask is traced"):
        jax.eval_shape(lambda p: p[p > 2], p)


def test_a_name_may_hold_dots_or_spaces():
    p = ComponentArray({"enc": {"fc.weight": 1.0}, "a b": 2.0, "ab": 3.0})
    assert (p["enc.fc.weight"], p["a b"], "enc.fc.weight" in p, "fc" in p) == (1, 2, True, False)
    assert p.mask("ab").data.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "read, error, message",
    [
        (lambda p: p.rtae, AttributeError, "No component 'rtae'. The nearest names: 'rate'"),
        (lambda p: p.layer.wieght, AttributeError, "nearest names: 'weight'"),
        (lambda p: p.max(), AttributeError, "use `p.data.max`"),
        (lambda p: p.items(), AttributeError, r"use `dict\(p\).items`"),
        (lambda p: p.bias, AttributeError, "nearest names: 'layer.bias'"),
        (lambda p: p["layer.bais"], KeyError, "nearest names: 'layer.bias'"),
        (lambda p: p["zzz"], KeyError, r"The names: \(rate, layer, decay\)"),
        (lambda p: p.at["decy"], KeyError, "nearest names: 'decay'"),
        (lambda p: p.mask("*.bais"), KeyError, "nearest names: 'layer.bias'"),
        (lambda p: p.mask(["rate"]), TypeError, "A pattern is a string"),
        (lambda p: p[["rate", "rate"]], ValueError, "'rate' is repeated"),
        (lambda p: p[["layer", "layer.bias"]], ValueError, "'layer' and 'layer.bias' overlap"),
        (lambda p: p["layer", "bias"], TypeError, "for a path"),
        (lambda p: p[8], IndexError, "index 8 .* size 8"),
        (lambda p: p.at[[0, -9]], IndexError, "index -9 .* size 8"),
        (lambda p: p[p], TypeError, "must be boolean"),
    ],
)
def test_a_wrong_key_says_what_is_there(p, read, error, message):
    with pytest.raises(error, match=message):
        read(p)


@pytest.mark.parametrize("name", ["data", "keys", "map", "shape", "at"])
def test_a_component_named_like_a_method_is_never_silently_shadowed(name):
    p = ComponentArray({name: [1.0, 2.0], "other": 3.0})
    with pytest.warns(UserWarning, match=rf"`p\['{name}'\]`") as caught:
        getattr(p, name)
    assert caught[0].filename == __file__
    grads = jax.jit(jax.grad(lambda p: p[name].sum() * p.other + jnp.sum(0 * p)))(p)
    assert (grads[name].tolist(), jnp.asarray(p).tolist()) == ([3, 3], [1, 2, 3])


@eager_and_jit
@pytest.mark.parametrize(
    "write, expected",
    [
        (lambda p: p.at["rate"].set(0), [0, 2, 3, 4, 5, 6, 7, 8]),
        (lambda p: p.at["layer.weight"].add(np.array([[10], [20]])), [1, 12, 13, 24, 25, 6, 7, 8]),
        (lambda p: p.at["layer"].multiply(p.layer), [1, 4, 9, 16, 25, 36, 49, 8]),
        (
            lambda p: p.at["layer"].set({"bias": [0, 1], "weight": np.eye(2)}),
            [1, 1, 0, 0, 1, 0, 1, 8],
        ),
        (lambda p: p.at[["decay", "rate"]].subtract([8, 2]), [-1, 2, 3, 4, 5, 6, 7, 0]),
        (lambda p: p.at["layer.weight"].apply(jnp.transpose), [1, 2, 4, 3, 5, 6, 7, 8]),
        (lambda p: p.at[p > 6].divide(2).at[p.mask("rate")].max(9), [9, 2, 3, 4, 5, 6, 3.5, 4]),
        (lambda p: p.at[p < 3].apply(jnp.negative), [-1, -2, 3, 4, 5, 6, 7, 8]),
        (lambda p: p.at[1].power(3).at[5:].min(0), [1, 8, 3, 4, 5, 0, 0, 0]),
    ],
)
def test_writing_makes_a_changed_copy(p, run, write, expected):
    assert_close(run(write)(p), p.with_data(np.array(expected, np.float32)))
    assert p.at["layer.bias"].get().tolist() == [6, 7]


def test_a_bad_write_is_refused(p):
    with pytest.raises(ValueError, match=r"'layer.weight' has shape \(2, 2\).* shape \(4,\)"):
        p.at["layer.weight"].set(jnp.ones(4))
    with pytest.raises(ValueError, match=r"\['weight', 'bias'\] missing"):
        p.at["layer"].set(ComponentArray(other=jnp.ones(6)))
    with pytest.raises(TypeError, match="float32 values into a ComponentArray of int32"):
        ComponentArray(n=1).at["n"].set(0.5)
    with pytest.raises(AttributeError, match=r"p.at\['rate'\].set"):
        p.rate = 2.0
    with pytest.raises(TypeError, match=r"p.at\['rate'\].set"):
        p["rate"] = 2.0


def test_labels_are_row_major_from_zero(p):
    assert p.labels()[:3] == ["rate", "layer.weight[0,0]", "layer.weight[0,1]"]
    assert [float(p[p.mask(label)][0]) for label in p.labels()] == p.data.tolist()


@pytest.mark.parametrize(
    "patterns, chosen",
    [
        (["l1"], [0, 1]),
        (["l1*"], [0, 1, 2]),
        (["l?"], [0, 1]),
        (["*.w"], [0, 2, 3, 4]),
        (["stack[1]", "l10"], [2, 4]),
        (["stack[*].w"], [3, 4]),
        ([], []),
    ],
)
def test_a_pattern_matches_whole_names(patterns, chosen):
    p = ComponentArray(l1={"w": 0, "wb": 0}, l10={"w": 0}, stack=[{"w": 0}, {"w": 0}])
    mask = p.mask(*patterns)
    assert (mask.keys(), mask.dtype, np.flatnonzero(mask).tolist()) == (p.keys(), bool, chosen)


def test_map_keeps_names_and_refuses_a_new_shape(p):
    assert p.map(jnp.maximum, 9 - p).layer.weight.tolist() == [[7, 6], [5, 5]]
    with pytest.raises(ValueError, match=r"shape \(8,\), got \(\)"):
        p.map(jnp.sum)


def test_completion_offers_the_names(p):
    assert {"rate", "layer", "with_data"} <= set(dir(p)) and "weight" in dir(p.layer)
    assert "layer.weight" in p._ipython_key_completions_()


def test_the_repr_of_a_large_vector_is_short():
    text = repr(ComponentArray({f"c{i}": np.full((10, 10), i) for i in range(1000)}))
    assert "c7   (10, 10)  [7 7 7 7 7 7 ...]" in text and "... and 980 more" in text
    assert len(text) < 1500


def test_the_repr_survives_any_leaf(p):
    deleted = p + 1
    deleted.data.delete()
    leaves = [None, object(), "text", p, jnp.ones(3), jnp.ones((2, 8)), np.zeros(8, jax.float0)]
    others = [jax.tree.map(lambda _, leaf=leaf: leaf, p) for leaf in leaves]
    texts = [repr(q) for q in [*others, deleted, jax.eval_shape(lambda: p)]]
    jax.eval_shape(lambda p: texts.append(repr(p)), p)
    assert all("layer.weight  (2, 2)" in text for text in texts) and "traced" in texts[-1]
    assert "[1 2 3]" in repr(ComponentArray(a=[1, 2, 3]).astype(jnp.bfloat16))
