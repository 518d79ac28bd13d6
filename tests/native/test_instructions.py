"""The core computes each primitive as XLA does, at awkward values too."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxonehot._kernels import IndexedSlices, RowProgram, Write, plan_update, update_rows
from jaxonehot._kernels.native import library, translation
from jaxonehot._kernels.native.assembly import assemble
from jaxonehot._kernels.native.translation import translate
from jaxonehot._kernels.rounding import row_rounded_at_random
from tests.helpers import assert_close, spec
from tests.native.helpers import by_xla, natively

AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 3e9, -3e9, 1e-12, np.inf, -np.inf, np.nan]
PAIRS = np.float32(list(itertools.product(AWKWARD, repeat=2))).T
whole = lambda x: x.astype(jnp.int32)

RULES = {
    "rounding at random": lambda x, y: [
        row_rounded_at_random(x / y, dtype, whole(jnp.max(y)), whole(jnp.max(x)))
        for dtype in (jnp.bfloat16, jnp.float16)
    ],
    "arithmetic": lambda x, y: [x + y, x - y, x * y, x / y, -x, jnp.square(x), 2 - x],
    "fused": lambda x, y: [
        x * y + x,
        y + x * x,
        -y + x * y,
        x * y + lax.abs(x),
        *(f(x, y.min()) for f in (jnp.add, jnp.subtract, jnp.multiply)),
        *(f(y.max(), x) for f in (jnp.add, jnp.subtract, jnp.multiply)),
    ],
    "order": lambda x, y: [
        lax.max(x, y),
        lax.min(x, y),
        lax.clamp(-1.0, x, y),
        abs(x),
        lax.sign(x),
    ],
    "roots": lambda x, y: [lax.sqrt(x), lax.rsqrt(x), lax.floor(x), lax.ceil(x), x**0.5],
    "powers": lambda x, y: [x**y, x**0, x**1, x**3, x**-2, lax.pow(x, whole(y).clip(-3, 3))],
    "exponentials": lambda x, y: [
        f(x) for f in (lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.logistic)
    ],
    "comparisons": lambda x, y: [x == y, x != y, x < y, x <= y, x > y, x >= y, lax.is_finite(x)],
    "logic": lambda x, y: [
        ~(x < 1),
        (x < 1) & (y < 1),
        (x < 1) | (y < 1),
        (x < 1) ^ (y < 1),
        x.astype(bool),
        jnp.where(x < y, x, 5.0),
        jax.nn.relu(x),
    ],
    "integers": lambda x, y: [
        f(whole(x), whole(y))
        for f in (lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.ge)
    ],
    "casts": lambda x, y: [~whole(x), whole(x).astype(bool), whole(x).astype(jnp.float32)],
    "takes": lambda x, y: [
        jnp.arange(5.0, 14).at[whole(x.max())].get(mode=mode)
        for mode in ("clip", "promise_in_bounds")
    ],
    "reductions": lambda x, y: [
        *(x - f(y) for f in (jnp.sum, jnp.mean, jnp.max, jnp.min)),
        *(f(x < y) for f in (jnp.any, jnp.all)),
        jnp.broadcast_to(y.max(), y.shape).sum(),
    ],
}


def stepper(rule, x, y):
    """A function that runs `rule` on each row of two tables, and gives the table of each result."""
    height, *row_shape = x.shape

    def on_one_row(row_id, gradient, x, y):
        results = map(jnp.asarray, rule(x, y))
        return [each.astype(jnp.int32) if each.dtype == bool else each for each in results]

    operands = [spec(dtype=jnp.int32), spec(*row_shape), x[0], y[0]]
    jaxpr = RowProgram.trace(on_one_row, operands).jaxpr
    writes = tuple(Write(2 + number, adds=False) for number in range(len(jaxpr.outvars)))
    program = RowProgram(jaxpr, (0, 1), writes)

    def step(x, y):
        gradient = IndexedSlices.of(jnp.arange(height), jnp.zeros(x.shape))
        empty = [jnp.zeros((height, *var.aval.shape), var.aval.dtype) for var in jaxpr.outvars]
        update = plan_update(program, (gradient,), height, [x, y, *empty], [])
        return update_rows([update])[0].written

    return step, program


@pytest.mark.parametrize("row_shape", [(), (13,)])
@pytest.mark.parametrize("name", RULES)
def test_an_instruction_gives_what_xla_gives(name, row_shape):
    x, y = PAIRS.reshape(2, -1, *row_shape)
    step, _ = stepper(RULES[name], x, y)
    assert_close(natively(step, x, y), by_xla(step, x, y), rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 100, 600])
def test_reductions_at_any_width(width, rng):
    x, y = rng.integers(-9, 9, (2, 70, width)).astype(np.float32)
    step, _ = stepper(RULES["reductions"], x, y)
    assert_close(natively(step, x, y), by_xla(step, x, y))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_16_bit_float_is_read_and_every_tie_is_rounded_as_in_numpy(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    with np.errstate(all="ignore"):
        exact = x.astype(np.float32)
        ties = (exact + (np.roll(exact, -1) - exact) / 2).astype(np.float32)
        beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        x, y = np.tile(x, (4, 1)), np.concatenate([exact, ties, *beside])
        expected = [x.astype(np.float32), y.astype(dtype), y.astype(dtype).astype(np.float32)]
    rule = lambda x, y: [
        x.astype(jnp.float32),
        y.astype(dtype),
        y.astype(dtype).astype(jnp.float32),
    ]
    with np.errstate(invalid="ignore"):  # Some of the NaNs are signalling ones.
        assert_close(natively(stepper(rule, x, y)[0], x, y), expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_keeps_its_registers_apart(seed):
    """Small integers keep every sum exact, so any mix-up shows."""
    operations = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: jnp.maximum(a, b) - 1,
        lambda a, b: jnp.where(a > b, a, -b),
        lambda a, b: jnp.max(a) + b,
        lambda a, b: jnp.min(a) * jnp.sign(b),
    ]

    def rule(x, y):
        rng = np.random.default_rng(seed)
        values = [x, y, jnp.max(x), jnp.arange(x.size, dtype=x.dtype).reshape(x.shape), 3.0]
        for _ in range(25):
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            values.append(operations[rng.integers(len(operations))](a, b))
        return values[-6:]

    x, y = np.random.default_rng(seed).integers(-5, 5, (2, 150, 2, 5)).astype(np.float32)
    step, _ = stepper(rule, x, y)
    assert_close(natively(step, x, y), by_xla(step, x, y), rtol=0, atol=0)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, y: [jnp.sin(x)],
        lambda x, y: [x.T],
        lambda x, y: [x - x.sum(0)],
        lambda x, y: [lax.reshape(x, x.shape, (1, 0))],
        lambda x, y: [whole(x) // 2],
        lambda x, y: [x.astype(jnp.int8).astype(jnp.float32)],
    ],
)
def test_what_the_core_cannot_run_goes_through_xla(rule, rng):
    x, y = rng.normal(size=(2, 5, 3, 3)).astype(np.float32) * 300
    step, program = stepper(rule, x, y)
    assert translate(program) is None
    assert_close(jax.jit(step)(x, y), jax.vmap(rule)(x, y), rtol=1e-4, atol=1e-3)


def test_every_instruction_is_tested_here():
    x = np.zeros((2, 3), np.float32)
    codes = [translation.translate(stepper(rule, x, x)[1]) for rule in RULES.values()]
    op_numbers = library.loaded().op_numbers
    used = set()
    for code in codes:
        words = assemble(code, 3, op_numbers)
        used.update(words[4 + words[3] :: 14])
    elsewhere = {"gradient", "row_id", "result", "round_to_bfloat16", "round_to_float16"}
    assert used | {op_numbers[op] for op in elsewhere} == set(op_numbers.values())
