"""Random layouts, against a dict from each label to its value that is built beside the tree."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh
from jaxonehot import ComponentArray

NAMES = ["a", "b", "w", "a b", "fc.x", "α", "q[r]"]
SHAPES = [(), (), (0,), (1,), (2,), (2, 1), (0, 2), (2, 2)]


def random_tree(rng, path, depth, values, arrays):
    """A tree of distinct numbers. It adds each to `values`, and each array's path to `arrays`."""
    if path and (depth == 0 or rng.random() < 0.4):
        array = np.zeros(SHAPES[rng.integers(len(SHAPES))], np.float32)
        for index in np.ndindex(array.shape):
            suffix = str(list(index)).replace(" ", "") if index else ""
            array[index] = values[path + suffix] = len(values) + 1
        arrays[path] = array
        return array
    count = rng.integers(0, 4) if path else 3
    if path and rng.random() < 0.4:
        return [random_tree(rng, f"{path}[{i}]", depth - 1, values, arrays) for i in range(count)]
    paths = {name: f"{path}.{name}" if path else name for name in shuffled(rng, NAMES)[:count]}
    return {name: random_tree(rng, paths[name], depth - 1, values, arrays) for name in paths}


def shuffled(rng, items):
    items = list(items)
    return [items[i] for i in rng.permutation(len(items))]


def by_label(p):
    return dict(zip(p.labels(), p.data.tolist(), strict=True))


def step_by_step(p, path):
    """`p.a[0].b` for "a[0].b", through every group on the way."""
    for step in path.replace("q[r]", "q").replace("[", ".").replace("]", "").split("."):
        p = p[int(step) if step.isdigit() else step.replace("q", "q[r]")]
    return p


@pytest.mark.parametrize("seed", range(12))
def test_names_never_drop_or_shift(seed):
    rng = np.random.default_rng(seed)
    values, arrays = {}, {}
    p = ComponentArray.from_tree(random_tree(rng, "", 3, values, arrays))
    assert list(by_label(p).items()) == list(values.items())
    assert {label: jax.device_get(p)[label] for label in values} == values

    labels = shuffled(rng, values)
    series = pd.Series(values, dtype="float32")[labels]
    assert by_label((0 * p).with_data(series)) == values

    names = shuffled(rng, arrays)
    cut, other_cut = rng.integers(len(names) + 1, size=2)
    subset = pickle.loads(pickle.dumps(jax.device_get(p[names[:cut]])))
    assert subset.keys() == names[:cut]
    for name in names[:cut]:
        np.testing.assert_array_equal(step_by_step(subset, name), arrays[name], strict=True)

    @jax.jit
    def rearranged(p):
        in_order = [p[list(arrays)[:other_cut]], p[list(arrays)[other_cut:]]]
        in_any_order = [p[names[:cut]], p[names[cut:]]]
        mask = ~p.mask(*labels[:cut])
        return (
            p + joh.concatenate(in_order),
            (0 * p).with_data(joh.concatenate(in_any_order)),
            (0 * p).with_data(p[labels]),
            p.at[mask].set(-p[mask]),
            p.at[labels[cut:]].subtract(2 * series.iloc[cut:].sort_index()),
        )

    twice, rejoined, relabelled, *negated = map(by_label, rearranged(p))
    assert twice == {label: 2 * value for label, value in values.items()}
    assert rejoined == relabelled == values
    assert negated == [values | {label: -values[label] for label in labels[cut:]}] * 2
