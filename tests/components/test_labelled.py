"""Arrays that carry our labels are matched by name, and all others by position."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxonehot as joh
from jaxonehot import ComponentArray
from tests.helpers import assert_close


@pytest.fixture
def series(p):
    """The values of `p`, sorted by label, which is another order."""
    return pd.Series(np.asarray(p), index=p.labels()).sort_index()


def test_with_data_matches_a_series_by_label(p, series):
    assert series.index.tolist() != p.labels()
    for given in (series, series.to_dict(), series.set_axis(series.index.astype("category"))):
        assert_close((0 * p).with_data(given), p)


def polars_table(columns):
    import polars

    return polars.DataFrame(columns)


@pytest.mark.parametrize("table", [pd.DataFrame, polars_table, pa.table, pa.record_batch])
def test_with_data_matches_the_columns_of_a_table(p, series, table):
    columns = {label: [value, -value] for label, value in series.items()}
    assert_close(p.with_data(table(columns)), jnp.array([[1], [-1]]) * p)


def test_with_data_matches_the_last_coordinate_of_an_xarray(p, series):
    xarray = pytest.importorskip("xarray")
    assert_close(p.with_data(xarray.DataArray(series).expand_dims("draw")), p[None])


def test_labels_count_inside_lists_trees_and_matrices(p, series):
    shuffled = p[["decay", "layer", "rate"]]
    assert_close(p.with_data([series, shuffled]), jnp.ones((2, 1)) * p)
    for layer in (series.filter(like="layer"), series.filter(like="layer").rename(lambda x: x[6:])):
        assert_close(p.with_data({"rate": 1, "decay": 8, "layer": layer}), p)
    weight = series.filter(like="weight")[::-1]
    tree = p.to_tree() | {"layer": {"weight": weight, "bias": pd.Series([6.0, 7.0])}}
    assert_close(p.with_data(tree), p)
    assert_close(p.with_data(joh.jacobian(lambda q: q @ q / 2 * jnp.ones(1))(shuffled)), p[None])


def test_a_group_takes_the_labels_that_its_parent_gave(p, series):
    part = series.filter(like="layer")
    empty = 0 * p.layer
    written = [empty.with_data(part), empty.at[:].set(part), empty.at[empty == 0].set(part)]
    assert_close(written, [p.layer] * 3)


def test_an_array_takes_labels_that_name_other_components_by_position(p):
    bias = pd.Series({"rate": 6.0, "decay": 7.0})
    assert_close(p.at["layer.bias"].set(bias), p)
    assert_close(p.with_data(p.to_tree() | {"layer": {"weight": p.layer.weight, "bias": bias}}), p)


@pytest.mark.parametrize(
    "index", [None, [7, 6, 5, 4, 3, 2, 1, 0], list("76543210"), list("hgfedcba")]
)
def test_other_labels_go_by_position(p, index):
    numbered = ComponentArray.from_tree(list(np.asarray(p)))
    series = pd.Series(np.asarray(p), index=index)
    for q in (p, numbered):
        assert_close([q.with_data(series), q.at[:].set(series.to_numpy())], [q, q])
        assert (q - series).tolist() == (series - q).tolist() == [0] * 8
    assert_close(p.at["layer.bias"].set(series.iloc[5:7]), p)
    assert_close(p.at[p > 0].set(series), p)


def test_labels_that_are_partly_ours_never_move(p, series):
    for given in (series.rename({"rate": "rte"}), series.rename({"rate": "decay"}), series[1:]):
        with pytest.raises(ValueError, match=r"labels include .*\] missing"):
            p.with_data(given)
    in_place = series[p.labels()].rename({"rate": "Intercept"})
    assert_close(p.with_data(in_place), p)
    with pytest.raises(ValueError, match=r"\['rate'\] unexpected"):
        p.at[["decay"]].set(series[["rate"]])
    with pytest.raises(ValueError, match="labels on its rows"):
        p.with_data(pd.DataFrame(np.eye(8), index=p.labels()))


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "key, chosen",
    [
        (lambda p: "layer", slice(1, 7)),
        (lambda p: "layer.weight", slice(1, 5)),
        (lambda p: ["decay", "layer.bias"], slice(5, 8)),
        (lambda p: p.mask("layer"), slice(1, 7)),
        (lambda p: slice(2, 8), slice(2, 8)),
        (lambda p: np.array([7, 0, 3]), [0, 3, 7]),
    ],
)
def test_a_write_matches_the_labels_of_its_selection(p, series, run, key, chosen):
    part = series[np.array(p.labels())[chosen]][::-1]
    expected = p.at[np.arange(8)[chosen]].multiply(2)
    assert_close(run(lambda p: p.at[key(p)].add(part))(p), expected)


def test_a_write_takes_the_whole_vector_in_any_order(p, series):
    for whole in (series, p[["decay", "layer", "rate"]]):
        assert_close(p.at[p > 4].add(whole), p + p * (p > 4))
        assert_close((0 * p[None]).at[0].set(whole), p[None])
    assert_close(p.at[p.mask("rate", "decay")].set(p[["decay", "rate"]]), p)
    with pytest.raises(ValueError, match="layouts differ"):
        p.at[p.mask("rate", "decay")].set(ComponentArray(x=1.0, y=2.0))
    with pytest.raises(TypeError, match="index is traced"):
        jax.jit(lambda i: p.at[i].set(series))(np.arange(8))


@pytest.mark.parametrize("op", [operator.sub, operator.truediv, operator.eq, operator.lt])
def test_operators_pair_equal_labels_and_give_what_pandas_gives(p, series, op):
    other = series * 0 + np.float32([3, 1, 4, 1, 5, 9, 2, 6])
    pd.testing.assert_series_equal(op(p, other), op(series, other))
    pd.testing.assert_series_equal(op(other, p), op(other, series))
    table = pd.DataFrame([other, 2 * other])
    pd.testing.assert_frame_equal(op(p, table), op(series, table))
    pd.testing.assert_frame_equal(op(table, p), op(table, series))
    assert_close(p.map(op, other), op(p, p.with_data(other)))


def test_products_sum_over_equal_labels(p, series):
    table = pd.DataFrame([series, series**2])
    assert p @ series == series @ p == p @ p
    assert (table @ p).tolist() == (p @ table.T).tolist() == [p @ p, p @ p**2]


def test_a_column_of_names_or_a_labelled_mask_is_a_key(p, series):
    for names in (
        series.index[:2],
        np.array(series.index[:2].tolist()),
        pa.array(series.index[:2].tolist()),
    ):
        assert_close(p[names], p[["decay", "layer.bias[0]"]])
    assert p[series > 6].tolist() == p[None][0, series > 6].tolist() == [7, 8]
    assert_close(p.at[series > 6].set(0), p * (p <= 6))


def test_a_matrix_matches_labels_on_both_axes(p, series):
    dense = np.arange(64, dtype=np.float32).reshape(8, 8)
    matrix = joh.jacobian(lambda q: dense @ q)(p)
    table = pd.DataFrame(dense, p.labels(), p.labels()).sort_index().iloc[:, ::-1]
    assert not (matrix - table).to_numpy().any() and not (table - matrix).to_numpy().any()
    assert_close([matrix @ series, series @ matrix], [dense @ p.data, p.data @ dense])
    assert_close(matrix[series > 6, series.index[:1]], dense[6:, 7:])
    assert matrix["layer.weight[1,0]", "layer.bias[1]"] == dense[3, 6]
    assert_close(jax.jit(lambda m: m[~p.mask("layer"), p.mask("rate")])(matrix), dense[::7, :1])
    with pytest.raises(ValueError, match="Reorder by name"):
        matrix[p[["decay", "layer", "rate"]].mask("rate"), :]


def test_an_array_scalar_picks_an_item_of_a_matrix():
    matrix = joh.jacobian(lambda items: items)([jnp.ones(2), jnp.ones(3)])
    assert_close(matrix[jnp.int32(1), np.array(1)], jnp.eye(3))


def test_matrices_are_not_stacked_with_their_columns_in_two_orders(p):
    jacobian = joh.jacobian(lambda q: q.layer.bias)
    first, second = jacobian(p), jacobian(p[["decay", "layer", "rate"]])
    assert joh.concatenate([first, first]).shape == (4, 8)
    assert joh.concatenate([first, second], axis=1).shape == (2, 16)
    with pytest.raises(ValueError, match="layouts differ"):
        joh.concatenate([first, second])


@pytest.mark.parametrize(
    "index",
    [[("g", "s"), ("g", "w")], [(0, "g.s"), (0, "g.w")], [("g.s", "mean"), ("g.w", "mean")]],
)
def test_a_multi_index_that_spells_our_labels_is_matched_by_name(index):
    p = ComponentArray(g={"w": 1.0, "s": 2.0})
    series = pd.Series([20.0, 10.0], pd.MultiIndex.from_tuples(index))
    assert p.with_data(series).data.tolist() == [10, 20]
    assert p.at[:].add(series).data.tolist() == [11, 22]
    assert (series + p).tolist() == [22, 11]


def test_any_other_multi_index_goes_by_position():
    series = pd.Series([20.0, 10.0], pd.MultiIndex.from_tuples([("b", 2), ("b", 1)]))
    assert ComponentArray(b=[0.0, 0.0]).with_data(series).data.tolist() == [20, 10]


@pytest.mark.needs("polars")
def test_the_fields_of_a_polars_struct_are_labels():
    struct = polars_table({"bias": [20.0], "rate": [10.0]}).to_struct()
    assert ComponentArray(rate=1.0, bias=2.0).with_data(struct).data.tolist() == [[10, 20]]


def test_a_groups_own_labels_fit_any_selection_of_that_group():
    p = ComponentArray(a=1.0, g={"w": 2.0, "s": 3.0})
    series = pd.Series({"s": 30.0, "w": 20.0})
    assert p[["g.w", "g.s"]].with_data(series).data.tolist() == [20, 30]
    for key in (p.mask("g"), ["g.w", "g.s"], slice(1, 3)):
        assert p.at[key].set(series).data.tolist() == [1, 20, 30]
    for value in (10 * p.g[["s", "w"]], series.to_dict(), {"g": series.to_dict()}):
        assert p.at[p.mask("g")].set(value).data.tolist() == [1, 20, 30]


def test_labels_of_another_place_are_not_taken_for_a_groups_own():
    p = ComponentArray(w=0.0, s=1.0, g={"w": 2.0, "s": 3.0})
    with pytest.raises(ValueError, match="labels include 's'"):
        p.at[p.mask("g")].set(pd.Series({"s": 30.0, "w": 20.0}))


def test_pandas_updates_in_place_where_the_order_is_ours():
    p = ComponentArray(g={"w": 2.0, "s": 3.0})
    series = pd.Series([20.0, 30.0], p.labels())
    series += p.g
    assert series.tolist() == [22, 33]
