"""The CUDA kernels against NumPy, dense Optax and XLA's own kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from jaxonehot._kernels import IndexedSlices, RowProgram, Write, cuda, reference
from jaxonehot._kernels.cuda import update as fused
from jaxonehot._kernels.indexed_slices import Unmerged
from tests.helpers import assert_close, no_core, spec
from tests.kernels.cases import Case, random_contribution, runs_with_nan, small_numbers, table_of
from tests.kernels.cuda_on_a_cpu import cuda_kernels
from tests.kernels.test_backends import assert_is_merged, with_nan_for_no_row
from tests.kernels.test_update import make_update, momentum_program, outcome, sgd_program
from tests.native.test_instructions import PAIRS, RULES, stepper


def fused_and_not(fun, *args):
    with cuda_kernels() as launches:
        ours = jax.block_until_ready(jax.jit(fun)(*args))
    assert launches
    with no_core():
        return ours, jax.jit(fun)(*args)


@pytest.mark.parametrize("row_shape", [(), (13,)])
@pytest.mark.parametrize("name", RULES)
def test_an_instruction_gives_what_xla_gives(name, row_shape):
    x, y = PAIRS.reshape(2, -1, *row_shape)
    assert_close(*fused_and_not(stepper(RULES[name], x, y)[0], x, y), rtol=2e-6, atol=0)


@pytest.mark.parametrize("width", [2, 16, 36, 33, 600, 1024])
def test_a_row_of_any_width_is_reduced(width, rng):
    x, y = rng.integers(-9, 9, (2, 70, width)).astype(np.float32)
    assert_close(*fused_and_not(stepper(RULES["reductions"], x, y)[0], x, y))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_16_bit_float_is_read_and_every_tie_is_rounded_as_in_numpy(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    rule = lambda x, y: [x.astype(jnp.float32), y.astype(dtype)]
    with np.errstate(all="ignore"):
        exact = x.astype(np.float32)
        ties = exact + (np.roll(exact, -1) - exact) / 2
        ours, _ = fused_and_not(stepper(rule, x, ties)[0], x, ties)
        assert_close(ours, [exact, ties.astype(dtype)], rtol=0, atol=0)


def test_runs_of_any_length_are_summed_and_nan_stays_in_its_own(rng):
    count, height = 140_000, 2**20
    merge = jax.jit(lambda part: cuda.BACKEND.merge((part,), height, 64, True))
    at_the_edges = [31, 1, 32, 33, 31, 992, 1024, 1025, 1023, 28_000, 32_768, 66_000]
    with cuda_kernels() as launches:
        for lengths in [count], at_the_edges, rng.integers(1, 4000, 40):
            ids, rows = runs_with_nan(rng, lengths, count, height)
            order = rng.permutation(count)
            merged = merge(IndexedSlices.of(ids[order], rows[order]))
            sums = np.add.reduceat(rows[: sum(lengths)], np.cumsum([0, *lengths[:-1]]))
            np.testing.assert_array_equal(merged.ids[: len(lengths)], np.arange(len(lengths)))
            np.testing.assert_array_equal(merged.rows[: len(lengths)], sums)
            assert not merged.rows[len(lengths) :].any()
    assert [each.name for each in launches] == 3 * ["jaxonehot_sums"] + ["jaxonehot_update"]


def test_tables_share_the_launches_and_are_merged_as_if_alone(rng):
    case = Case(1000, 5, 3, (2, 3))
    cases = [
        case._replace(height=3, num_bags=1500),
        case,
        case._replace(height=10**6, num_bags=70, is_ragged=True),
        case._replace(height=2**31 - 1, num_bags=30),
    ]
    gradients = []
    for number, each in enumerate(cases):
        parts = [with_nan_for_no_row(random_contribution(rng, each, True), each.height)]
        parts += [random_contribution(rng, each, weighted=False)] * (number % 2)
        parts[0].ids.flat[0] = each.height
        size = min(sum(part.ids.size for part in parts), each.height)
        gradients.append(Unmerged(tuple(parts), each.height, size, packed=True))
    with cuda_kernels() as launches:
        all_merged = jax.jit(cuda.BACKEND.merge_together)(gradients)
    assert len(launches) == 3
    for each, merged in zip(gradients, all_merged, strict=True):
        assert_is_merged(merged, each.parts, each.height, packed=True)


def test_a_gradient_is_added_to_a_table(rng):
    case = Case(300, 128, 3, (12,))
    table, part = small_numbers(rng, 300, 12), random_contribution(rng, case, weighted=False)
    ours, _ = fused_and_not(cuda.BACKEND.add_to_table, table, (part,))
    np.testing.assert_array_equal(ours, table + table_of(part, case))


def program_for_xla(width):
    operands = [spec(dtype=jnp.int32), spec(width), spec()]
    return RowProgram.trace(lambda _, row, rate: [jnp.sin(row)], operands, [], [Write(0, True)])


@pytest.mark.parametrize("most_pointers, num_launches", [(480, 4), (20, 6)])
def test_updates_equal_the_reference(most_pointers, num_launches, rng, monkeypatch):
    monkeypatch.setattr(fused, "_MOST_POINTERS", most_pointers)
    updates = [
        make_update(rng, momentum_program, 9, 2, 10),
        make_update(rng, sgd_program, 9, 2, 4),
        make_update(rng, momentum_program, 70, 2, 40),
        make_update(rng, momentum_program, 1000, 2, 40, is_merged=True),
        make_update(rng, momentum_program, 30, 3, 4),
        make_update(rng, program_for_xla, 30, 3, 4),
    ]
    jax.clear_caches()
    with cuda_kernels() as launches:
        ours = outcome(cuda.BACKEND, updates)
    assert len(launches) == num_launches
    assert_close(ours, outcome(reference.BACKEND, updates), 1e-5, 1e-5)


def dense_step(tx):
    def loss_fn(tables, ids):
        return sum(jnp.sin(table[ids].sum(1).astype(jnp.float32)).sum() for table in tables)

    def step(tables, state, ids):
        updates, state = tx.update(jax.grad(loss_fn)(tables, ids), state, tables)
        return optax.apply_updates(tables, updates), state

    return step


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(optax.cosine_decay_schedule(0.01, 20), weight_decay=0.1),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
        joh.rowwise_adagrad(0.1),
    ],
    ids=["AdamW", "clipped Adagrad", "row-wise Adagrad"],
)
def test_a_run_under_jit_is_the_dense_run(tx, rng):
    tables = [jnp.asarray(rng.normal(size=(height, 24)), jnp.float32) for height in (200, 300)]
    batches = rng.integers(0, 200, (12, 30, 3)).astype(np.int32)

    def run(step):
        carry = jax.tree.map(jnp.copy, (tables, tx.init(tables)))
        for ids in batches:
            carry = step(*carry, ids)
        return joh.todense(carry)

    with cuda_kernels() as launches:
        ours = jax.block_until_ready(
            run(joh.jit(dense_step(tx), donate_argnums=(0, 1), sparse=True))
        )
    assert any("LoadRow<Word>(table" in each.source for each in launches)
    assert_close(ours, run(jax.jit(dense_step(tx))), 1e-4, 1e-5)


def test_derivatives_and_vmap_go_through_xla(rng):
    case = Case(300, 128, 3, (12,))
    table, part = small_numbers(rng, 300, 12), random_contribution(rng, case, weighted=False)
    add = lambda rows: cuda.BACKEND.add_to_table(jnp.array(table), (part._replace(rows=rows),))
    with cuda_kernels():
        _, tangent = jax.jit(lambda rows: jax.jvp(add, (rows,), (rows,)))(part.rows)
        both = jax.jit(jax.vmap(add))(np.stack([part.rows, -part.rows]))
    dense = table_of(part, case)
    np.testing.assert_array_equal(tangent, dense)
    np.testing.assert_array_equal(both, [table + dense, table - dense])
