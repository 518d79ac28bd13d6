"""`x @ table`, `x.T @ y` and `weight @ x.T` equal the dense products, under each transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS, normal
from tests.helpers import MB, assert_close, spec, temp_bytes

SQUARE = normal(CLASSES, CLASSES)


def products(x, w):
    """Each product feeds the next, so that a derivative passes through all three."""
    return jnp.sin(w[:2] @ x.T) @ (x @ jnp.sin(x.T @ (x @ w[:, :2]) / 20))


def loss(x, w):
    return products(x, w).sum()


TRANSFORMS = {
    "jacfwd": lambda x, w: jax.jacfwd(products, 1)(x, w),
    "vmap of grad": lambda x, w: jax.vmap(jax.grad(loss, 1), (None, 0))(x, jnp.stack([w, -w])),
    "hessian": lambda x, w: jax.hessian(lambda s: jax.checkpoint(loss)(x, w * s))(0.5),
}


def test_values_and_gradients(form):
    x, dense = form
    run = jax.jit(jax.value_and_grad(loss, 1))
    assert_close(run(x, SQUARE), run(dense, SQUARE), 1e-4, 1e-4)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(layout, name):
    x, dense = layout
    run = jax.jit(TRANSFORMS[name])
    assert_close(run(x, SQUARE), run(dense, SQUARE), 1e-4, 1e-3)


@pytest.mark.parametrize("build", [joh.MultiHot, joh.MultiHot.from_rows])
def test_third_derivative_through_the_values_and_the_table(build):
    ids, values = np.array([[0, 2], [2, 2]]), normal(2, 2)
    sparse = lambda values: build(ids, 3, values)
    dense = lambda values: (np.eye(3, dtype=np.float32)[ids] * values[..., None]).sum(1)

    def third(encode):
        def curve(s):
            x = encode(values * s)
            return (x.T @ (x @ (SQUARE[:3, 0] * s))).sum()

        return jax.jit(jax.grad(jax.jacfwd(jax.grad(curve))))(0.7)

    assert_close(third(sparse), third(dense), 1e-4)


@pytest.mark.parametrize("row", [(), (2, 3)])
def test_tables_and_batches_of_any_rank(layout, row):
    x, dense = (array.reshape(2, 3, CLASSES) for array in layout)
    table, y = normal(CLASSES, *row), normal(2, 3, *row)
    weight = jnp.moveaxis(table, 0, -1)
    got = jax.jit(lambda x: (x @ table, x.T @ y, weight @ x.T, x[1, 2] @ table))(x)
    expected = (
        np.tensordot(dense, table, 1),
        np.tensordot(dense, y, ((0, 1), (0, 1))),
        np.tensordot(weight, dense, (-1, -1)),
        np.tensordot(dense[1, 2], table, 1),
    )
    assert_close(got, expected, atol=1e-5)


def test_numpy_operands(layout):
    x, dense = layout
    w = np.array(SQUARE)
    run = lambda x: (x @ w, w @ x.T, w[:, :6] @ x, w @ x[0])
    assert_close(jax.jit(run)(x), run(dense), atol=1e-5)


def test_wide_bags_take_the_column_loop_with_the_same_result(rng):
    ids, values = rng.integers(-1, 50, (128, 33)), normal(128, 33)
    dense = lambda values: (jax.nn.one_hot(ids, 50) * values[..., None]).sum(1)
    run = lambda encode: jax.jit(
        jax.value_and_grad(lambda v, table: ((encode(v) @ table) ** 2).mean(), (0, 1))
    )(values, normal(50, 64))
    assert_close(run(lambda values: joh.MultiHot(ids, 50, values)), run(dense), 1e-4)


@pytest.mark.parametrize(
    ("table", "plain", "weighted"),
    [
        ("bfloat16", "bfloat16", "float32"),
        ("int32", "int32", "float32"),
        ("bool", "int32", "float32"),
        ("complex64", "complex64", "complex64"),
    ],
)
def test_result_dtypes(table, plain, weighted):
    for name, expected in {"one-hot": plain, "ragged": plain, "view": weighted}.items():
        x = FORMS[name]()[0]
        both = lambda t, x=x: (x @ t, x.T @ t[:6])
        assert {y.dtype.name for y in jax.eval_shape(both, spec(7, dtype=table))} == {expected}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_sums_of_small_integers_do_not_wrap(dtype):
    most = np.iinfo(dtype).max
    ids = np.zeros(300, np.int32)
    table = np.full(1, most, dtype)
    ones = np.ones(300, dtype)
    bags = [joh.MultiHot(ids[None], 1), joh.MultiHot.from_rows([ids], 1, [ones])]
    sums = [joh.OneHot(ids, 1).T @ (most * ones), (most * ones) @ joh.OneHot(ids, 1)]
    sums += [product for x in bags for product in (x @ table, table @ x.T, joh.pool(x, table))]
    sums += [x.T @ table for x in bags]
    assert [total.tolist() for total in sums] == [[300 * most]] * len(sums)
    assert joh.pool(bags[0], table, "mean").tolist() == [most]


@pytest.mark.parametrize("dtype, mark", [(np.int8, -128), (np.uint8, 255)])
def test_lookup_that_adds_nothing_keeps_small_integers_and_marks_a_bad_id(dtype, mark):
    @jax.jit
    def lookups(ids, table):
        x = joh.OneHot(ids, 2)
        return x @ table, joh.pool(x, table), joh.pool(joh.MultiHot(ids[:, None], 2), table, "max")

    results = lookups(np.int32([1, 2, -1]), np.array([3, 4], dtype))
    assert_close(results, (np.array([4, mark, 0], dtype),) * 3)


def test_transposed_encoding_becomes_a_numpy_array(layout):
    x, dense = layout
    np.testing.assert_array_equal(np.asarray(x.T), dense.T)
    assert np.asarray(x.reshape(2, 3, CLASSES).T).shape == x.reshape(2, 3, CLASSES).T.shape


@pytest.mark.parametrize("ragged", [False, True])
def test_many_bags_store_no_row_for_each_id(ragged):
    def gradient(table, ids, offsets):
        x = joh.MultiHot(ids.reshape(1024, 32), len(table))
        if ragged:
            x = joh.MultiHot.from_offsets(ids, offsets, len(table))
        # These are what an optimizer gets. A gradient that leaves `jit` is merged first.
        return joh.grad(lambda table: ((x @ table) ** 2).sum())(table)._parts

    arguments = spec(1_000_000, 64), spec(32_768, dtype=jnp.int32), spec(1024, dtype=jnp.int32)
    memory = jax.jit(gradient).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2 * MB


def test_complex_gradients():
    x, dense = FORMS["ragged, weighted"]()
    gradient = jax.jit(jax.grad(lambda t, x: (abs(x.T @ (x @ t)) ** 2).sum()))
    table = SQUARE[0] + 1j * SQUARE[1]
    assert_close(gradient(table, x), gradient(table, dense), 1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bit_rows_are_added_in_float32_and_rounded_once(dtype):
    ids, table = np.zeros(10_000, int), jnp.ones(2, dtype)

    @jax.jit
    def sums(ids, table):
        x = joh.OneHot(ids, 2)
        bags = joh.MultiHot(ids, 2), joh.MultiHot.from_offsets(ids, [0], 2)[0]
        gradient = jax.grad(lambda table: (x @ table).sum())(table)
        tangent = jax.jvp(bags[0].__matmul__, (table,), (table,))[1]
        transposed = x.T @ jnp.ones(10_000, dtype)
        return [gradient[0], transposed[0], tangent, *(bag @ table for bag in bags)]

    assert_close(sums(ids, table), [dtype(10_000)] * 5, rtol=0)


def test_a_row_that_is_not_named_cannot_spoil_the_result():
    table = jnp.array([1, jnp.inf])
    for x in (joh.OneHot([0], 2), joh.MultiHot([[0, -1]], 2), joh.MultiHot.from_rows([[0]], 2)):
        assert (x @ table).tolist() == [1]


def test_an_operand_of_the_wrong_size_raises(layout):
    x, _ = layout
    with pytest.raises(ValueError, match=r"7 classes on the first axis, got shape \(8, 7\)"):
        x @ jnp.ones((8, 7))
    with pytest.raises(ValueError, match=r"7 classes on the last axis, got shape \(7, 6\)"):
        jnp.ones((7, 6)) @ x.T
    with pytest.raises(ValueError, match=r"\(6,\), so y must start with them"):
        x.T @ jnp.ones((7, 6))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_lookup_and_its_gradient_cost_the_batch(mode):
    def loss(table, ids, offsets):
        padded = joh.MultiHot(ids.reshape(256, 8), len(table))
        ragged = joh.MultiHot.from_offsets(ids, offsets, len(table))
        return (joh.pool(padded, table, mode) * joh.pool(ragged, table, mode)).sum()

    arguments = spec(1_000_000, 64), spec(2048, dtype=jnp.int32), spec(256, dtype=jnp.int32)
    assert temp_bytes(joh.value_and_grad(loss, sparse=True), *arguments) < 4 * MB
