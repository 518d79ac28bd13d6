"""From a named matrix to standard errors, against NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh
from jaxonehot import ComponentArray, ComponentMatrix
from tests.helpers import assert_close

DENSE = np.float32(np.random.default_rng(0).normal(size=(8, 8)) + 6 * np.eye(8))


@pytest.fixture
def out():
    return ComponentArray(u=np.arange(3.0), v=np.ones(5))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_standard_errors_by_name(p, transform):
    errors = transform(lambda m: m.inv().diagonal().map(jnp.sqrt))(ComponentMatrix(DENSE, p))
    assert_close(errors, p.with_data(np.sqrt(np.diag(np.linalg.inv(DENSE)))))


def test_the_inverse_and_a_solution_have_the_names_of_the_columns(p, out):
    matrix, inverse = ComponentMatrix(DENSE, out, p), np.linalg.inv(DENSE)
    assert_close(matrix.inv(), ComponentMatrix(inverse, p, out))
    series = pd.Series(out, out.labels())[::-1]
    for b in (out, out.data, out.data.tolist(), series, {"v": out.v, "u": out.u}):
        assert_close(matrix.solve(b), p.with_data(inverse @ out.data))
    assert_close(matrix.solve(matrix), ComponentMatrix(np.eye(8), p))
    for b in (DENSE[:, :2], pd.DataFrame(DENSE[:, :2], out.labels())[::-1]):
        assert_close(matrix.solve(b), np.eye(8, 2))


def test_batch_axes_lead_every_result(p):
    matrix, scales = ComponentMatrix(DENSE, p), np.arange(1, 9, dtype="f")[:, None]
    batch = matrix.with_data(scales[..., None] * DENSE)
    assert_close([batch.solve(p), batch.inv() @ p], [matrix.solve(p) / scales] * 2)
    assert_close(matrix.solve(scales * p), scales * matrix.solve(p))
    assert_close(batch.diagonal(), scales * matrix.diagonal())
    assert_close([next(iter(batch)), batch.mean(0)], [matrix, 4.5 * matrix])
    assert "first of a batch of (8,)" in repr(batch)


def test_a_solution_can_be_differentiated(p):
    ours = jax.grad(lambda m: m.solve(p).rate)(ComponentMatrix(DENSE, p))
    assert_close(ours.data, jax.grad(lambda m: jnp.linalg.solve(m, p.data)[0])(DENSE))


def test_to_pandas_and_back(p, out):
    matrix = ComponentMatrix(DENSE, out, p)
    table = pd.DataFrame(matrix, *matrix.labels())
    assert table.loc["v[0]", "decay"] == DENSE[3, 7] and (table.dtypes == np.float32).all()
    assert_close(matrix.with_data(table.iloc[::-1, ::-1]), matrix)
    for difference in (table - 2 * matrix, matrix - 2 * table):
        pd.testing.assert_frame_equal(difference, -table)
    with pytest.raises(ValueError, match="in place"):
        table += matrix


def test_a_block_keeps_its_names(p):
    matrix = ComponentMatrix(DENSE, p)
    assert_close(matrix.block("layer"), ComponentMatrix(DENSE[1:7, 1:7], p.layer))
    ends = ComponentMatrix(DENSE[::-7], p[["decay", "rate"]], p)
    assert_close(matrix.block(["decay", "rate"], slice(None)), ends)
    assert matrix.block(~p.mask("layer")).labels() == (["rate", "decay"],) * 2
    assert_close(matrix.block("layer.weight").diagonal(), np.diag(DENSE)[1:5].reshape(2, 2))
    shuffled = matrix.block(["decay", "layer", "rate"], ["layer", "rate", "decay"])
    assert_close(matrix.with_data(pickle.loads(pickle.dumps(shuffled))), matrix)


def test_it_prints_a_corner_of_its_values(p):
    rows = ComponentArray(y=np.zeros(30))
    lines = repr(ComponentMatrix(np.arange(240).reshape(30, 8) / 2, rows, p)).splitlines()
    assert lines[3].split()[:2] == ["rate", "layer.weight[0,0]"]
    assert lines[5].split() == ["y[1]", "4", "4.5", "5", "5.5", "6", "6.5", "..."]
    assert lines[-2] == "  ... and 10 more"
    for leaf in (None, jax.ShapeDtypeStruct((8, 8), "f"), np.ones(3)):
        text = repr(jax.tree.structure(ComponentMatrix(DENSE, p)).unflatten([leaf]))
        assert len(text.splitlines()) == 4


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda m, p: m.solve(p), ValueError, r"(?s)layouts differ.*\(u: \(3,\).*\(rate: \(\)"),
        (lambda m, p: m.diagonal(), ValueError, r"(?s)layouts differ.*\(u: \(3,\).*\(rate: \(\)"),
        (lambda m, p: m.with_data(m.T), ValueError, "'u', 'v'. missing.*'rate'"),
        (lambda m, p: m.with_data(p.data), ValueError, r"\(8, 8\).*Got shape \(8,\)"),
        (lambda m, p: m.solve(np.ones(3)), ValueError, r"8 rows, got shape \(3,\)"),
        (lambda m, p: m.block("u", "layer").inv(), ValueError, "3 rows .* 6 columns"),
        (lambda m, p: m.block(slice(2)), TypeError, "got slice"),
        (lambda m, p: ComponentMatrix(DENSE, p.labels()), TypeError, "got a list"),
    ],
)
def test_misuse_is_explained(p, out, call, error, message):
    with pytest.raises(error, match=message):
        call(ComponentMatrix(DENSE, out, p), p)


def test_a_matrix_on_an_explicit_mesh(p):
    def run(p):
        hessian = joh.hessian(lambda p: jnp.sum(p**3), chunk_size=3)(p)
        return hessian.solve(p), hessian.block("layer").inv().diagonal()

    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        results = jax.jit(run)(jax.device_put(p, jax.P("x")))
    assert_close(results, (0 * p + 1 / 6, 1 / (6 * p.layer)))


def test_a_batch_of_vectors_fills_a_matrix_by_name():
    matrix, rows = joh.ComponentMatrix(np.eye(2), joh.ComponentArray(a=0.0, b=0.0)), np.eye(2)
    swapped = joh.ComponentArray(b=0.0, a=0.0).with_data(rows)
    assert matrix.with_data(swapped).data.tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="names differ"):
        matrix.with_data(joh.ComponentArray(u=0.0, v=0.0).with_data(rows))
