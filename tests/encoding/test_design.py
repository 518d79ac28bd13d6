"""Design matrices: products of two encodings, chosen classes, covariates and SciPy's form."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS, assert_is, dense_of, normal
from tests.helpers import MB, assert_close, spec, temp_bytes

cross = jax.jit(lambda x, y: x.T @ y)


def random_rows(rng, lengths, classes):
    rows = [rng.integers(0, classes, length) for length in lengths]
    values = [rng.integers(-3, 4, length).astype("f") for length in lengths]
    return joh.MultiHot.from_rows(rows, classes, values), dense_of(rows, classes, values)


@pytest.mark.parametrize("other", ["one-hot", "padded, weighted", "view"])
def test_product_of_two_encodings(form, other):
    (x, dense_x), (y, dense_y) = form, FORMS[other]()
    assert_close(x.T @ y[:, 1:], dense_x.T @ dense_y[:, 1:])


def test_product_over_several_steps_with_long_rows_and_runs_of_empty_ones(rng):
    lengths = rng.poisson(2, (2, 300))
    x, dense_x = random_rows(rng, [*lengths[0], 900, *[0] * 140_000, 3], 5)
    y, dense_y = random_rows(rng, [*lengths[1], 700, *[0] * 140_000, 2], 4)
    np.testing.assert_array_equal(x.T @ y, dense_x.T @ dense_y)


@pytest.mark.parametrize("classes", [5, 25])
def test_product_of_wide_padded_bags(rng, classes):
    ids = rng.integers(-1, classes, (2, 3, 21))
    dense = (ids[..., None] == np.arange(classes)).sum(-2).reshape(6, classes).astype("f")
    x = joh.MultiHot(ids, classes)
    assert_close(x.T @ x, dense.T @ dense)


@pytest.mark.parametrize("build", [joh.MultiHot, joh.MultiHot.from_rows])
def test_long_bags_of_few_classes_do_not_overflow_a_count(build):
    x = build(np.zeros((1, 2**16), int), 2)
    assert (x.T @ x).tolist() == [[2**32, 0], [0, 0]]


def test_long_ragged_bags_of_few_classes_keep_their_gradient(rng):
    x, _ = random_rows(rng, [9, 0, 14], 3)

    def loss(values, form):
        y = form(x.with_values(values)[jnp.array([2, 1, 2, 0]) + jnp.zeros((), int)])
        return ((y.T @ y) ** 2).sum()

    both = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(both(x.values, lambda x: x), both(x.values, joh.MultiHot.todense))


def test_product_with_other_batch_shapes(layout):
    x, dense = layout
    cube, dense_cube = x.reshape(2, 3, 7), dense.reshape(2, 3, 7)
    assert_close(cube.T @ cube, dense.T @ dense)
    assert_close(x[:2].T @ cube, np.einsum("ic,ijd->cjd", dense[:2], dense_cube))
    assert_close(x[0].T @ x[3], np.outer(dense[0], dense[3]))
    assert_close(x.T @ joh.OneHot(3, 6), dense[3])
    assert_close(x[:0].T @ x[:0], np.zeros((7, 7), "f"))
    with pytest.raises(ValueError, match=r"batch axes of x, \(6,\).*shape \(2, 7\)"):
        x.T @ x[:2]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(f, (0, 1)),
        lambda f: jax.hessian(f, (0, 1)),
        lambda f: jax.jacrev(jax.grad(f), 1),
        lambda f: lambda u, v: jax.vmap(f, (0, None))(jnp.stack([u, -2 * u]), v),
    ],
    ids=["grad", "hessian", "reverse twice", "vmap"],
)
def test_product_is_differentiable_in_both_values(layout, transform):
    x, y = layout[0], layout[0][::-1, 2:]

    def loss(form):
        return lambda u, v: jnp.sin(form(x.with_values(u)).T @ form(y.with_values(v))).sum()

    values = normal(*x.indices.shape), normal(*y.indices.shape, seed=1)
    expected = jax.jit(transform(loss(joh.MultiHot.todense)))(*values)
    assert_close(jax.jit(transform(loss(lambda x: x)))(*values), expected, 1e-4, 1e-5)


def test_product_under_our_grad_and_without_jit():
    x, dense = FORMS["ragged, weighted"]()
    loss = lambda values: (x.with_values(values).T @ x).sum()
    with jax.disable_jit():
        assert_close(x.T @ x, dense.T @ dense)
    assert joh.grad(loss)(x.values).tolist() == [0] * 3 + [-3] + [7.25] * 4 + [-1] + [4] * 2


def test_product_for_each_example(layout):
    x, dense = layout
    assert_close(jax.vmap(cross)(x, x), dense[:, :, None] * dense[:, None])


@pytest.mark.parametrize("build", [joh.MultiHot, joh.MultiHot.from_rows])
def test_product_keeps_its_precision(build):
    ids = np.zeros((300, 1), int)
    with jax.enable_x64():
        x, ones = build(ids, 1, np.full(ids.shape, 1 + 2.0**-40)), build(ids, 1)
        assert_close([x.T @ ones, ones.T @ x], [np.full((1, 1), 300 + 300 * 2.0**-40)] * 2, 0, 0)
    halves = build(ids, 1, jnp.ones(ids.shape, jnp.bfloat16))
    assert_close(halves.T @ halves, jnp.full((1, 1), 300, jnp.bfloat16))
    small = build(ids, 1, np.full(ids.shape, 100, np.int8))
    assert_close(small.T @ small, np.int32([[3_000_000]]))


def test_counts_pass_the_last_consecutive_float32():
    x = joh.MultiHot(np.zeros((4100, 65), int), 65)
    assert (x.T @ x)[0, 0] == 4100 * 65**2


@pytest.mark.parametrize("build", [joh.MultiHot, joh.MultiHot.from_rows])
def test_a_bad_id_spoils_the_product_and_survives_a_choice_of_classes(build):
    @jax.jit
    def run(ids):
        x, good = build(ids, 3), joh.OneHot([0, 1], 2)
        return x.T @ good, good.T @ x, x[:, 1:].todense()[1], x[:, [0]].todense()[1], x[1, 2]

    assert all(np.isnan(result).all() for result in run(np.array([[0], [3]])))


@pytest.mark.parametrize(("dtype", "mark"), [(np.int32, -(2**31)), (np.uint32, 2**32 - 1)])
def test_a_bad_id_marks_all_of_an_integer_product(dtype, mark):
    build = jax.jit(lambda ids: joh.MultiHot(ids, 2, np.array([[3], [4]], dtype)))
    x = build(np.array([[0], [5]]))
    assert (x.T @ x).tolist() == [[mark] * 2] * 2


@pytest.mark.parametrize("width", [1, 3, 30, None])
def test_product_and_its_gradient_cost_the_nonzeros_and_the_result(width):
    def loss(values, ids, offsets):
        x = joh.MultiHot(ids, 2000, values)
        if width is None:
            x = joh.MultiHot.from_offsets(ids.ravel(), offsets, 2000, values.ravel())
        return ((x.T @ x) ** 2).sum()

    shape = 1_000_000, width or 5
    arguments = spec(*shape), spec(*shape, dtype=jnp.int32), spec(shape[0], dtype=jnp.int32)
    assert temp_bytes(jax.grad(loss), *arguments) < (100 + 80 * shape[1]) * MB


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("width", [2, 12])
def test_a_design_on_a_mesh(rng, axis_type, width):
    ids, covariates = rng.integers(0, 5, (8, width)), normal(8, 2)

    def loss(covariates, ids):
        x = joh.concatenate([joh.MultiHot(ids, 5)[:, 1:][:, [3, 0]], covariates], -1)
        return x.T @ x

    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: (f(*args) ** 2).sum()))
    expected = both(loss)(covariates, ids)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,))):
        arguments = jax.device_put((covariates, ids), jax.P("x"))
        assert_close(both(loss)(*arguments), expected, 1e-4)
        total = lambda *args: jax.lax.psum(loss(*args), "x")
        shares = jax.shard_map(total, in_specs=jax.P("x"), out_specs=jax.P())
        assert_close(both(shares)(*arguments), expected, 1e-4)


def test_classes_are_chosen_as_in_numpy(form):
    x, dense = form
    mask = np.arange(CLASSES) % 3 == 0
    for classes in [np.s_[1:], np.s_[:-1], np.s_[::-2], np.s_[5:2], [6, 0, -4], (2, 1), mask, []]:
        assert_is(x[:, classes], dense[:, classes])
    assert type(x[..., 1:]) is type(x)
    for key in [np.s_[[3, 0], 1:], np.s_[3, [4, 1]], np.s_[None, 2:, [6]]]:
        assert_is(x[key], dense[key])
    for key in [np.s_[:, 3], np.s_[0, -4], np.s_[[3, 0], 3], np.s_[[3, 0], ..., 3]]:
        assert_close(x[key], dense[key])


def test_classes_are_chosen_under_jit_at_no_cost_for_the_others(layout):
    x, dense = layout
    rest, column = jax.jit(lambda x, i: (x[:, [6, 3]], x[:, i]))(x, -4)
    assert_is(rest, dense[:, [6, 3]])
    assert_close(column, dense[:, 3])
    choose = lambda ids: joh.OneHot(ids, 10**9)[:, 1:][:, [5, 10**8]]
    assert temp_bytes(choose, spec(100, dtype=jnp.int32)) < MB


@pytest.mark.parametrize(
    ("choose", "error", "message"),
    [
        (lambda x: x[:, 7], IndexError, "out of bounds"),
        (lambda x: x[:, [1, -6]], IndexError, "Class 1 is chosen more than once"),
        (lambda x: x[:, [True, False]], IndexError, "boolean index"),
        (lambda x: x[:, 1.0], IndexError, "integers or a mask, got 1.0"),
        (lambda x: x[:, "a"], IndexError, "integers or a mask, got 'a'"),
        (lambda x: x[[0, 1], [0, 1]], IndexError, "pair these classes"),
        (lambda x: x[None][0, :, [0, 1]], IndexError, "move their axis"),
        (lambda x: x[None][:, [0, 1], ..., 1], IndexError, "move their axis"),
        (lambda x: jax.jit(lambda i: x[:, i])(np.arange(2)), TypeError, "are traced"),
        (lambda x: joh.concatenate([x, np.ones(2)], -1), ValueError, r"got shape \(2,\)"),
        (lambda x: x[None].to_scipy(), ValueError, r"reshape\(-1, 7\)"),
        (lambda x: jax.jit(lambda x: x.to_scipy())(x), TypeError, "traced"),
        (lambda x: jax.jit(lambda i: joh.OneHot(i, 2))(x.indices).to_scipy(), ValueError, "id 2"),
    ],
)
def test_misuse_is_explained(choose, error, message):
    with pytest.raises(error, match=message):
        choose(joh.OneHot([0, 2], 7))


def test_dense_covariates_join_an_encoding(form):
    (x, dense), covariates = form, normal(6, 2)
    joined = joh.concatenate([np.ones((6, 1)), x, pd.DataFrame(np.asarray(covariates))], axis=1)
    assert_is(joined, np.hstack([np.ones((6, 1)), dense, covariates]))
    assert isinstance(jnp.concatenate([x, covariates], 1), jax.Array)
    total = lambda covariates: (joh.concatenate([x, covariates], -1) @ jnp.arange(9.0)).sum()
    assert jax.grad(total)(covariates).tolist() == [[7, 8]] * 6


def test_to_scipy(form):
    x, dense = form
    matrix = x.to_scipy()
    assert (matrix.format, matrix.dtype, matrix.nnz) == ("csr", np.float32, (dense != 0).sum())
    np.testing.assert_array_equal(matrix.toarray(), dense)
    np.testing.assert_array_equal(x[3].to_scipy().toarray(), dense[3])
    assert x[:0].to_scipy().shape == (0, 7)


def test_to_scipy_widens_16_bit_floats():
    assert joh.MultiHot([[0]], 1, jnp.ones((1, 1), jnp.bfloat16)).to_scipy().dtype == np.float32
