"""The one policy for ids, through every constructor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxonehot as joh
from tests.helpers import report_of

BUILDERS = {
    "OneHot": joh.OneHot,
    "MultiHot": lambda ids, n, **options: joh.MultiHot(ids[:, None], n, **options),
    "from_rows": lambda ids, n, **options: joh.MultiHot.from_rows(ids[:, None], n, **options),
    "from_offsets": lambda ids, n, **options: joh.MultiHot.from_offsets(
        ids, np.arange(len(ids)), n, **options
    ),
}
TABLE = np.float32([1, 2, 4, 8, 16])


@pytest.fixture(params=BUILDERS)
def build(request):
    """From a vector of ids, an encoding with one of them in each row."""
    return BUILDERS[request.param]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_any_integer_dtype_names_the_same_class(dtype):
    ids = np.array([5, 127], dtype)
    traced = jax.jit(joh.OneHot, static_argnums=1)
    for x in (traced(ids, 300), *(build(ids, 300) for build in BUILDERS.values())):
        assert x.indices.dtype == np.int32
        np.testing.assert_array_equal(x.todense(), np.eye(300)[[5, 127]])


def test_the_greatest_unsigned_id_is_not_padding():
    assert joh.OneHot(np.uint8([255]), 300).indices.tolist() == [255]
    with pytest.raises(ValueError, match="id 4294967295"):
        joh.OneHot(np.uint32([2**32 - 1]), 5)
    lookup = jax.jit(lambda ids: joh.OneHot(ids, 5) @ TABLE)
    assert np.isnan(lookup(np.uint32([2**32 - 1]))).all()


@pytest.mark.parametrize("padding", [joh.PAD, 0, 5, -100])
def test_padding_is_a_mask(build, padding):
    table = np.float32([np.inf, 2, np.inf, np.inf, np.inf])
    ids = np.array([padding, 1, joh.PAD])
    for x in (build(ids, 5, padding=padding), jax.jit(lambda i: build(i, 5, padding=padding))(ids)):
        assert x.indices.ravel().tolist() == [joh.PAD, 1, joh.PAD]
        assert (x @ table).tolist() == [0, 2, 0]
        assert (x.T @ np.float32([np.nan, 1, np.inf])).tolist() == [0, 1, 0, 0, 0]


def test_a_masked_id_is_padding():
    assert joh.OneHot(np.ma.array([1, 99], mask=[False, True]), 5).indices.tolist() == [1, -1]


@pytest.mark.parametrize("bad", [5, -2, 2**32 + 2, 2**32 - 1])
def test_a_concrete_bad_id_raises_with_its_value_position_and_range(build, bad):
    with pytest.raises(ValueError, match=rf"id {bad} at position \[.*0 <= id < 5"):
        build(np.array([0, bad]), 5)


def test_the_position_has_every_axis_and_a_constant_is_checked_under_jit():
    ids = jnp.array([[0, 1], [7, 9]])
    with pytest.raises(ValueError, match=r"id 7 at position \[1, 0\]"):
        jax.jit(lambda: joh.OneHot(ids, 5))()


@pytest.mark.parametrize("check", [True, False])
def test_a_traced_bad_id_gives_nan_and_writes_no_row(build, check):
    @jax.jit
    def run(ids):
        x = build(ids, 5, check=check)
        loss = lambda table: (x @ table).sum()
        gradients = jax.grad(loss)(TABLE), joh.grad(loss)(TABLE).todense()
        return x @ TABLE, x.todense()[:, 0], x.sum(-1), x.T @ jnp.ones(3), gradients

    *by_row, transposed, gradients = run(np.array([5, 1, -2]))
    for result in by_row:
        assert np.isnan(result).tolist() == [True, False, True]
    assert np.isnan(transposed).all()
    assert [gradient.tolist() for gradient in gradients] == [[0, 1, 0, 0, 0]] * 2


def test_an_integer_table_has_no_nan_and_gives_its_least_value(build):
    result = jax.jit(lambda ids: build(ids, 5) @ jnp.arange(5))(np.array([5, 1]))
    assert result.tolist() == [np.iinfo(np.int32).min, 1]


def test_checkify_gives_the_message_of_the_concrete_error():
    ids = np.array([[0, 1], [7, 9]])
    with pytest.raises(ValueError, match="id 7") as concrete:
        joh.OneHot(ids, 5)
    error, _ = jax.jit(checkify.checkify(lambda ids: joh.OneHot(ids, 5) @ TABLE))(ids)
    assert str(concrete.value) in report_of(error)


def test_checkify_lets_a_valid_id_pass():
    error, row = checkify.checkify(jax.jit(lambda i: joh.OneHot(i, 5) @ TABLE))(2)
    assert (error.get(), row) == (None, TABLE[2])


@pytest.mark.parametrize("debugging", [jax.debug_nans, jax.disable_jit])
def test_debugging_modes_give_the_concrete_error(debugging):
    lookup = jax.jit(lambda ids: joh.OneHot(ids, 5) @ TABLE)
    with debugging(True), pytest.raises(ValueError, match=r"id 7 at position \[1\]"):
        lookup(np.array([0, 7]))


def test_only_a_constructor_checks_and_check_false_leaves_that_out(build):
    def use(ids, check):
        return joh.pool(build(ids, 5, check=check)[::-1].reshape(1, 2, 5), TABLE)

    ids = np.array([0, 7])
    assert jax.jit(checkify.checkify(lambda ids: use(ids, False)))(ids)[0].get() is None
    assert "callback" not in jax.jit(use, static_argnums=1).lower(ids, True).as_text()
    assert "id 7" in report_of(jax.jit(checkify.checkify(lambda ids: use(ids, True)))(ids)[0])


def checked_loss(table, ids):
    return (joh.OneHot(ids, 5) @ table).sum()


def in_a_scan(table, ids):
    return jax.lax.scan(lambda _, ids: (None, checked_loss(table, ids)), None, ids[None])[1][0]


AROUND_A_CHECK = {
    "nothing": checked_loss,
    "jit": jax.jit(checked_loss),
    "scan": in_a_scan,
    "cond": lambda table, ids: jax.lax.cond(ids[0] == 0, checked_loss, lambda *_: 0.0, table, ids),
    "vmap": lambda table, ids: jax.vmap(checked_loss, (None, 0))(table, ids[None])[0],
    "checkpoint": jax.checkpoint(checked_loss),
}


@pytest.mark.parametrize("grad", [lambda f: f, jax.grad, joh.grad], ids=["value", "jax", "ours"])
@pytest.mark.parametrize("around", AROUND_A_CHECK)
def test_a_check_has_no_effect_and_yet_is_reported(around, grad):
    """An effect would take each call off JAX's fast path."""
    run, ids = grad(AROUND_A_CHECK[around]), np.array([0, 7])
    assert not jax.make_jaxpr(run)(TABLE, ids).effects
    error, _ = jax.jit(checkify.checkify(run))(TABLE, ids)
    assert "id 7 at position [1]" in report_of(error)


def test_traced_ids_lower_for_any_platform(build):
    step = jax.jit(jax.vmap(lambda ids: joh.grad(lambda t: (build(ids, 5) @ t).sum())(TABLE).rows))
    exported = jax.export.export(step, platforms=["another"])(np.int32([[0, 1]]))
    assert "stablehlo" in exported.mlir_module()


def test_wide_traced_ids_are_checked_before_they_are_narrowed():
    with jax.enable_x64():
        lookup = jax.jit(lambda ids: joh.OneHot(ids, 5) @ TABLE)
        np.testing.assert_array_equal(
            lookup(np.array([2**32 + 2, 2**32 - 1, 2])), [*[np.nan] * 2, 4]
        )
        assert joh.OneHot([2**32], 2**33).indices.tolist() == [2**32]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        joh.OneHot([0], 2**33)


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_floats_and_booleans_are_not_ids(build, dtype):
    for run in (build, jax.jit(build, static_argnums=1)):
        with pytest.raises(TypeError, match=r"integer ids, got (float32|bool).*use onehot"):
            run(np.ones(2, dtype), 5)


def test_counts_and_padding_must_be_static_integers(build):
    ids = np.array([0])
    for count in (2.0, True, None):
        with pytest.raises(TypeError, match="num_classes must be a Python integer"):
            build(ids, count)
    with pytest.raises(TypeError, match="static_argnums"):
        jax.jit(build)(ids, 5)
    with pytest.raises(ValueError, match="0 or more, got -1"):
        build(ids, -1)
    with pytest.raises(TypeError, match="padding must be a Python integer"):
        build(ids, 5, padding=None)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3)])
def test_ids_can_be_checked_under_a_vmap_over_nothing(shape):
    def lookups(ids):
        ragged = joh.MultiHot.from_offsets(ids, ids[:1], 5)
        return joh.OneHot(ids, 5) @ jnp.ones(5) + ragged @ jnp.ones(5)

    mapped = checkify.checkify(jax.vmap(jax.vmap(lookups)))
    error, result = jax.jit(mapped)(np.zeros(shape, np.int32))
    assert (error.get(), result.shape) == (None, shape)
