import jax
import numpy as np
import pytest

from jaxonehot._rowsparse import Bags, merge

CASES = {
    "few ids": (1000, [(5, 3)], 2),
    "table smaller than the batch": (50, [(40, 5)], 2),
    "a slot for each row": (2000, [(40, 5), (7, 1)], 2),
    "hashed": (2**30, [(300, 4), (9, 2)], 1),
    "by columns": (10**5, [(128, 32)], 32),
}


@pytest.mark.parametrize("chunk", [None, 16])
@pytest.mark.parametrize("name", CASES)
def test_merge_equals_a_dictionary_of_sums(name, chunk, rng, branches):
    height, shapes, width = CASES[name]
    pool = np.append(rng.integers(0, height, 400) // 8 * 8, [0, height - 1, height, height])
    parts, expected = [], {}
    for shape in shapes:
        ids = rng.choice(pool[-min(len(pool), shape[0] * 3) :], shape).astype(np.int32)
        rows = rng.integers(-9, 9, (shape[0], width)).astype(np.float32)
        weights = np.where(ids < height, rng.integers(-3, 3, shape), np.nan).astype(np.float32)
        parts.append(Bags(ids, rows, weights))
        for (m, k), row in np.ndenumerate(ids):
            expected[row] = expected.get(row, 0) + rows[m] * weights[m, k]
    expected.pop(height, None)
    ids, rows = map(np.asarray, jax.jit(lambda parts: merge(parts, height, chunk))(tuple(parts)))
    real = ids < height
    assert sorted(ids[real]) == sorted(expected)
    np.testing.assert_array_equal(rows[real], [expected[i] for i in ids[real]])
    assert not rows[~real].any()
    if chunk:
        assert len(ids) % chunk == 0 and real[: real.sum()].all()
