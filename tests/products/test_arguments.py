"""Axes, masks, dtypes and ids, against NumPy, and the errors for bad ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxonehot as joh
from tests.helpers import assert_close, report_of


@pytest.mark.parametrize(
    ("axis", "dtype"), [(None, "f"), (1, "f"), (-1, "f"), ((2, 0), "f"), ((), "f"), ((2, 0), "F")]
)
def test_axes_and_mask(axis, dtype, rng):
    x, where = rng.uniform(0.8, 1.2, (2, 11, 35)).astype(dtype), rng.random((11, 35)) > 0.3
    x[:, ~where] = np.nan
    ours = lambda x: joh.prod(x, axis, where=where, keepdims=True)
    value, gradient = jax.jit(lambda x: (ours(x), jax.grad(lambda x: ours(x).real.sum())(x)))(x)
    expected = x.prod(axis, where=where, keepdims=True)
    assert_close(value, expected)
    assert_close(gradient, np.where(where, expected / np.where(where, x, 1), 0))
    assert jax.eval_shape(lambda x: joh.prod(x, axis), x).shape == x.prod(axis).shape


@pytest.mark.parametrize(("axis", "reverse"), [(None, False), (-1, True)])
def test_cumprod_axis_and_direction(axis, reverse, rng):
    x, cotangent = rng.uniform(0.9, 1.1, (2, 3, 300)).astype("f")
    if axis is None:
        cotangent = cotangent.ravel()
    flip = (lambda a: np.flip(a, axis)) if reverse else (lambda a: a)
    value, pullback = jax.vjp(lambda x: joh.cumprod(x, axis, reverse=reverse), x)
    assert_close(value, flip(flip(x).cumprod(axis)), 1e-4)
    sums = np.flip(np.flip(flip(cotangent * np.asarray(value)), axis).cumsum(axis), axis)
    assert_close(pullback(cotangent)[0], flip(sums).reshape(x.shape) / x, 1e-4)


def test_cumprod_mask():
    assert joh.cumprod([2, 9, 3], where=[True, False, True]).tolist() == [2, 2, 6]


@pytest.mark.parametrize("axis", [None, 1, (2, 0), ()])
def test_initial_and_a_mask_that_is_larger_than_x(axis, rng):
    x, where = rng.uniform(0.5, 2, (2, 1, 4)).astype("f"), rng.random((3, 4)) > 0.3

    def both(prod):
        fun = lambda x, initial: prod(x, axis, initial=initial, where=where, keepdims=True)
        gradients = jax.grad(lambda *args: fun(*args).sum(), (0, 1))
        return jax.jit(lambda *args: (fun(*args), gradients(*args)))(x, 3.0)

    assert_close(both(joh.prod), both(jnp.prod))


def test_initial_is_a_factor_like_any_other():
    assert joh.prod(np.float32([2.0**100] * 2), initial=2.0**-120) == 2.0**80
    assert joh.prod(np.zeros((0, 2), "f"), 0, initial=3).tolist() == [3, 3]
    assert_close(joh.prod(np.int8([2, 3]), initial=2.5), jnp.prod(np.int8([2, 3]), initial=2.5))


@pytest.mark.parametrize("argnums", [(0,), (0, 1)])
def test_the_gradient_of_initial_is_exact_beside_larger_ones(argnums):
    gradient = jax.grad(lambda initial, x: joh.prod(x, initial=initial), argnums)
    assert gradient(1.0, np.float32([2.0**-40, 3]))[0] == 3 * 2.0**-40


def test_a_mask_with_more_axes_than_x():
    x, where = np.float32([2, 3, 5]), np.array([[True, False, True], [False, True, True]])
    assert_close(joh.prod(x, 0, where=where), jnp.prod(x, 0, where=where))
    assert joh.prod(x, 1, where=where).tolist() == [10, 15]


@pytest.mark.parametrize("given", [bool, np.int8, np.float16])
def test_integers_need_not_be_promoted(given):
    x = np.array([100, 3, 7], given)
    assert_close(joh.prod(x, promote_integers=False), jnp.prod(x, promote_integers=False))


def test_cumprod_can_open_with_one():
    x = np.float32([[2, 3, 5], [1, 0, 7]])
    expected = jnp.cumulative_prod(x, axis=-1, include_initial=True)
    assert_close(joh.cumprod(x, -1, include_initial=True), expected)
    assert_close(joh.cumprod(x[:, ::-1], 1, reverse=True, include_initial=True), expected[:, ::-1])
    assert joh.cumprod(x[:0], include_initial=True).tolist() == [1]


def test_one_more_factor_along_a_sharded_axis():
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        x = jax.device_put(np.float32([2, 3]), jax.P("x"))
        assert joh.prod(x, initial=5) == 30
        assert joh.cumprod(x, include_initial=True).tolist() == [1, 2, 6]


def test_empty_inputs():
    empty = jnp.zeros((0, 2))
    assert joh.prod(empty, 0).tolist() == [1, 1]
    assert joh.prod(empty, 1).shape == (0,)
    assert joh.cumprod(empty, 0).shape == jax.grad(joh.prod)(empty).shape == (0, 2)
    assert joh.segment_prod(empty, [], 1).tolist() == [[1, 1]]
    assert joh.segment_prod([2.0], [joh.PAD], 0).shape == (0,)
    assert jax.value_and_grad(joh.prod)(3.0) == (3, 1)


@pytest.mark.parametrize("given", [bool, np.int8, np.uint8, np.int32])
def test_integers_are_as_in_jnp_prod(given):
    x = np.array([100, 3, 7], given)
    assert_close(joh.prod(x), jnp.prod(x))
    assert_close(joh.cumprod(x)[-1], jnp.prod(x))
    assert_close(joh.segment_prod(x, [0, 0, 0], 1)[0], jnp.prod(x))


def test_dtype_argument():
    assert_close(joh.prod(np.float16([300, 300]), dtype="float32"), np.float32(90000))
    assert_close(joh.prod(np.int32([2**20, 2**20]), dtype="float32"), np.float32(2**40))
    with jax.enable_x64():
        assert_close(joh.prod(np.float64([1e300, 1e-300]), dtype="float32"), np.float32(1))


def test_strict_promotion_and_disabled_jit():
    with jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        assert jax.grad(joh.prod)(jnp.array([3.0, 0.0])).tolist() == [0, 3]


def test_segments_unsorted_empty_and_padded(branches, rng):
    x, ids = rng.uniform(0.5, 1.5, (7, 2, 3)).astype("f"), np.array([3, -100, 0, 3, -1, 1, 3])
    x[ids < 0] = np.nan
    ours = lambda x, ids: joh.segment_prod(x, ids, 5, padding=-100)
    both = jax.jit(lambda *a: (ours(*a), jax.grad(lambda *a: ours(*a).sum())(*a)))
    expected = np.stack([x[ids == s].prod(0) for s in range(5)])
    assert_close(both(x, ids), (expected, np.nan_to_num(expected[ids.clip(0)] / x)))


@pytest.mark.parametrize("count", [2, 9])
def test_segment_gradient_with_repeated_ids(count):
    gradient = jax.grad(lambda x: joh.segment_prod(x, [0, 0, 1, joh.PAD], count).sum())
    assert jax.jit(gradient)(np.float32([3, 0, 5, np.nan])).tolist() == [0, 3, 1, 0]


def test_traced_bad_id_gives_nan_and_a_checkify_error():
    total = lambda x, ids: joh.segment_prod(x, ids, 2).sum()
    x, ids = jnp.array([2.0, 3.0]), np.array([[0, 1], [0, 2], [-2, 1]])
    value, gradient = jax.jit(jax.vmap(jax.value_and_grad(total), (None, 0)))(x, ids)
    np.testing.assert_array_equal(value, [5, np.nan, np.nan])
    assert np.isnan(gradient).any(axis=1).tolist() == [False, True, True]
    error, _ = jax.jit(checkify.checkify(total))(x, ids[1])
    assert "id 2 at position [1]" in report_of(error)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: joh.prod(x, 2), ValueError, r"axis 2, but x has shape \(2, 3\)"),
        (lambda x: joh.prod(x, (1, -1)), ValueError, r"axis \(1, -1\), which repeats"),
        (lambda x: joh.prod(x, 0.5), TypeError, "axis, got 0.5"),
        (lambda x: jax.jit(joh.prod)(x, 0), TypeError, "static_argnums"),
        (lambda x: joh.cumprod(x, -3), ValueError, "axis -3"),
        (lambda x: joh.cumprod(x, (0, 1)), TypeError, r"axis, got \(0, 1\)"),
        (lambda x: joh.prod(x, where=np.ones(2, bool)), ValueError, r"where has shape \(2,\)"),
        (lambda x: joh.prod(x[0], where=x > 0), ValueError, r"where has shape \(2, 3\)"),
        (lambda x: joh.prod(x[0], -1, where=x > 0), ValueError, "axis=-1 could mean"),
        (lambda x: joh.prod(x, initial=x[0]), ValueError, r"scalar, got shape \(3,\)"),
        (lambda x: joh.prod(x, where=x), TypeError, "boolean, got float32"),
        (lambda x: joh.prod(x, dtype=bool), TypeError, "numeric dtype, got bool"),
        (lambda x: joh.prod({"a": 1}), TypeError, "array of numbers, got {'a': 1}"),
        (lambda x: joh.segment_prod(x, [0, 7], 2), ValueError, r"id 7 at position \[1\]"),
        (lambda x: joh.segment_prod(x, [0.0, 1.0], 2), TypeError, "integer ids"),
        (lambda x: joh.segment_prod(x, [0], 2), ValueError, r"segment_ids of shape \(1,\)"),
        (lambda x: joh.segment_prod(x, [0, 0], -1), ValueError, "num_segments"),
    ],
)
def test_errors_name_the_value(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3), "f"))
