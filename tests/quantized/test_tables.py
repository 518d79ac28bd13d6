"""What `quantize` keeps of a table, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

BITS = pytest.mark.parametrize("bits", [8, 4])
TABLE = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)


def assert_within_half_a_step(quantized, table):
    rows = np.float64(table).reshape(len(table), -1)
    errors = abs(np.float64(quantized.todense()).reshape(rows.shape) - rows).max(1)
    steps = np.ptp(rows, axis=1) / (2**quantized.bits - 1)
    assert (errors <= 0.5001 * steps + 2e-7 * abs(rows).max(1)).all()


@BITS
@pytest.mark.parametrize("row_shape", [(), (1,), (2,), (7,), (64,), (101,), (3, 5)])
def test_any_width_is_kept_to_half_a_step_in_its_bits_and_7_bytes(bits, row_shape, rng):
    sizes = 10.0 ** rng.integers(-20, 20, (200, *[1] * len(row_shape)))
    shifts = rng.choice([0, 1000], sizes.shape)
    table = np.float32((rng.normal(size=(200, *row_shape)) + shifts) * sizes)
    quantized = joh.quantize(table, bits)
    assert_within_half_a_step(quantized, table)
    assert quantized.shape == quantized.todense().shape == table.shape
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(quantized))
    assert quantized.nbytes == stored == 200 * (np.ceil(table[0].size * bits / 8) + 7)


@BITS
def test_a_constant_row_is_exact(bits):
    limits = np.finfo(np.float32)
    values = np.float32([0, 0.1, -1 / 3, 123456.789, limits.max, limits.min, limits.tiny])
    table = values[:, None].repeat(3, 1)
    assert_close(joh.quantize(table, bits).todense(), table, 0, 0)


@BITS
def test_rows_near_the_ends_of_float32(bits):
    table = np.float32([[-3e38, 1e38, 3e38], [0, 1e38, 3.4e38], [0, 1e-33, 3e-33]])
    assert_within_half_a_step(joh.quantize(table, bits), table)


@BITS
def test_whole_numbers_that_fit_are_exact(bits, rng):
    table = np.float32([rng.permutation(2**bits) - 5 for _ in range(3)])
    assert_close(joh.quantize(table, bits).todense(), table, 0, 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_any_float_table_is_read_as_float32(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        table = TABLE.astype(dtype)
        assert_close(joh.quantize(table).todense(), joh.quantize(np.float32(table)).todense(), 0, 0)


def test_a_table_of_no_rows():
    assert joh.quantize(jnp.zeros((0, 3))).todense().shape == (0, 3)


@BITS
def test_it_can_be_traced_and_mapped(bits):
    quantize = lambda table: joh.quantize(table, bits)
    assert_close(jax.jit(quantize)(TABLE), quantize(TABLE), 0, 0)
    assert jax.eval_shape(quantize, TABLE).nbytes == quantize(TABLE).nbytes
    stack = jax.vmap(quantize)(np.stack([TABLE, -TABLE]))
    assert_close(stack.todense()[1], quantize(-TABLE).todense())
    assert_close(jax.vmap(lambda table: table[2])(stack), stack.todense()[:, 2])
    with pytest.raises(ValueError, match="stack of quantized tables"):
        joh.OneHot([0], 2) @ stack


@BITS
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_it_needs_less_room_than_the_float_table(bits, dtype):
    table = spec(10**6, 64, dtype=dtype)
    assert temp_bytes(lambda table: joh.quantize(table, bits), table) < 100 * MB


@BITS
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_raises_or_spoils_its_own_row(bits, bad):
    table = TABLE.copy()
    table[4, 3] = bad
    with pytest.raises(ValueError, match=f"row 4, which has the value {bad}.*1 of 6 rows"):
        joh.quantize(table, bits)
    traced = jax.jit(joh.quantize, static_argnums=1)(table, bits)
    for rows in traced.todense(), traced[jnp.arange(6)]:
        assert jnp.isnan(rows).sum(1).tolist() == [0, 0, 0, 0, 5, 0]


@pytest.mark.parametrize(
    "table, bits, message",
    [
        (TABLE, 2, "8 or 4 bits.*bits=2"),
        (TABLE, 8.0, "bits"),
        (np.ones((2, 2), np.int32), 8, "real floats, got int32"),
        (np.ones((2, 2), np.complex64), 8, "real floats"),
        (np.ones((2, 0)), 8, r"shape \(2, 0\)"),
        (1.0, 8, r"shape \(\)"),
        ({"table": TABLE}, 8, "got a dict.*each table"),
    ],
)
def test_bad_arguments(table, bits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        joh.quantize(table, bits)


@pytest.mark.parametrize(
    "use, message",
    [
        (np.asarray, "todense"),
        (list, "todense"),
        (lambda table: np.ones((2, 6)) @ table, "todense"),
        (lambda table: jnp.ones((2, 6)) @ table, "todense"),
        (lambda table: table[0, 1], r"table\[ids\]\[\.\.\., columns\]"),
        (joh.quantize, "quantized already"),
        (lambda table: joh.linear_cross_entropy(TABLE, table, np.arange(6)), "cannot train"),
    ],
)
def test_it_never_goes_dense_by_itself(use, message):
    with pytest.raises(TypeError, match=message):
        use(joh.quantize(TABLE))


def test_asking_for_its_gradient_is_an_error():
    loss = lambda params: params["table"][jnp.array([1])].sum() * params["scale"]
    params = {"table": joh.quantize(TABLE), "scale": 1.0}
    with pytest.raises(TypeError, match=r"params\['table'\] is quantized, and has no gradient"):
        joh.grad(loss)(params)
    with pytest.raises(TypeError, match="uint8"):
        jax.grad(loss)(params)
    for grad in jax.grad, joh.grad:
        with pytest.raises(TypeError, match="no gradient"):
            grad(lambda table: joh.quantize(table)[1].sum())(TABLE)


def test_a_straight_through_estimator():
    def loss(table):
        fixed = jax.lax.stop_gradient(table)
        return ((table + (joh.quantize(fixed, 4).todense() - fixed)) ** 2).sum()

    assert_close(jax.grad(loss)(TABLE), 2 * joh.quantize(TABLE, 4).todense())


def test_a_parameter_of_an_nnx_model_has_no_gradient_either():
    from flax import nnx

    from jaxonehot.nnx import EmbeddingBag

    model = EmbeddingBag(6, 5, rngs=nnx.Rngs(0))
    model.embedding = nnx.Param(joh.quantize(TABLE))
    with pytest.raises(TypeError, match="no gradient"):
        joh.grad(lambda model: model(joh.OneHot([1], 6)).sum())(model)
