"""State that does not fit its optimizer or its table gets an error that names the cause."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close

TABLE = jnp.ones((4, 2))
GRAD = joh.RowSparse([3], jnp.ones((1, 2)), (4, 2))
SGD = optax.sgd(1.0)
ADAM = optax.adam(0.1)


def after_one_step(tx, shape, convert=lambda grad: grad):
    grad = joh.RowSparse([shape[0] - 1], jnp.ones((1, *shape[1:])), shape)
    return tx.step(convert(grad), tx.init(jnp.ones(shape)), jnp.ones(shape))[1]


MISFITS = {
    "taller table": (ADAM, lambda: ADAM.init(jnp.ones((6, 2))), r"mu has shape \(6, 2\).*\(4, 2\)"),
    "rows that broadcast": (ADAM, lambda: ADAM.init(jnp.ones((4, 1))), r"mu has shape \(4, 1\)"),
    "one row": (ADAM, lambda: ADAM.init(jnp.ones((1, 2))), r"mu has shape \(1, 2\)"),
    "an ensemble's": (ADAM, lambda: ADAM.init(jnp.ones((1, 4, 2))), r"mu has shape \(1, 4, 2\)"),
    "another tree": (ADAM, lambda: ADAM.init({"w": TABLE}), r"lacks state\[0\].mu"),
    "less state": (ADAM, lambda: SGD.init(TABLE), r"lacks state\[0\].count"),
    "more state": (SGD, lambda: ADAM.init(TABLE), r"holds state\[0\].count"),
    "fields in common": (
        optax.scale_by_lion(),
        lambda: optax.scale_by_adam().init(TABLE),
        "holds state.nu",
    ),
    "ours": (joh.ftrl(), lambda: joh.rowwise_adagrad().init(TABLE), "sum_of_squares has shape"),
    "not accumulate's": (joh.accumulate(ADAM, 2), lambda: ADAM.init(TABLE), "it is a tuple"),
    "accumulate's inner state": (
        joh.accumulate(ADAM, 2),
        lambda: joh.accumulate(SGD, 2).init(TABLE),
        "lacks state",
    ),
    "accumulated for another tree": (
        joh.accumulate(SGD, 2),
        lambda: joh.accumulate(SGD, 2).init({"w": TABLE}),
        "another tree",
    ),
    "accumulated rows": (
        joh.accumulate(SGD, 2),
        lambda: after_one_step(joh.accumulate(SGD, 2), (4, 1)),
        r"state.rows has shape \(2, 1, 1\)",
    ),
    "accumulated total": (
        joh.accumulate(SGD, 2),
        lambda: after_one_step(joh.accumulate(SGD, 2), (6, 2), joh.todense),
        r"state.totals has shape \(6, 2\)",
    ),
    "shorter round": (
        joh.accumulate(SGD, 2),
        lambda: after_one_step(joh.accumulate(SGD, 3), (4, 2)),
        "made with every=3, but every is 2",
    ),
}


@pytest.mark.parametrize("grad", [GRAD, GRAD.todense()], ids=["sparse", "dense"])
@pytest.mark.parametrize("name", MISFITS)
def test_misfit_is_named(name, grad):
    tx, make_state, cause = MISFITS[name]
    with pytest.raises(ValueError, match=f"does not fit the optimizer or its parameters.*{cause}"):
        jax.jit(joh.lazy(tx).step)(grad, make_state(), TABLE)


def test_state_that_is_wider_than_its_table():
    tx = joh.lazy(ADAM)
    with pytest.raises(ValueError, match=r"mu has shape \(4, 2\), but they need \(4, 1\)"):
        tx.update(joh.RowSparse([3], jnp.ones((1, 1)), (4, 1)), tx.init(TABLE))


def test_restoring_into_a_longer_round_loses_no_gradient_in_silence():
    from flax import serialization

    short = joh.accumulate(SGD, 2)
    long = joh.accumulate(SGD, 4)
    state = short.step(GRAD, after_one_step(short, (4, 2)), TABLE)[1]
    restored = serialization.from_bytes(long.init(TABLE), serialization.to_bytes(state))
    with pytest.raises(ValueError, match="made with every=2, but every is 4"):
        long.step(GRAD, restored, TABLE)


def test_accumulated_id_past_the_end_of_the_table():
    tx = joh.accumulate(SGD, 2)
    with pytest.raises(ValueError, match="holds id 5, but the table has 4 rows"):
        tx.step(GRAD, after_one_step(tx, (6, 2)), TABLE)


def test_accumulated_gradient_is_not_left_behind_by_a_leaf_that_is_frozen():
    tx = joh.accumulate(SGD, 2)
    params = {"a": TABLE, "b": TABLE}
    _, state = tx.step({"a": GRAD, "b": GRAD}, tx.init(params), params)
    with pytest.raises(ValueError, match=r"gradients for \['b'\], whose gradient is None"):
        tx.step({"a": GRAD, "b": None}, state, params)


def test_accumulated_state_with_ids_or_a_count_that_cannot_be():
    tx = joh.accumulate(SGD, 2)
    state = after_one_step(tx, (4, 2))
    with pytest.raises(ValueError, match="ids has dtype bfloat16"):
        tx.step(GRAD, optax.tree.cast(state, jnp.bfloat16), TABLE)
    with pytest.raises(ValueError, match="-1 gradients into a round"):
        tx.step(GRAD, state._replace(mini_step=jnp.int32(-1)), TABLE)


def test_dense_round_that_is_already_too_long():
    table = jnp.zeros(1)
    long = joh.accumulate(SGD, 4)
    state = long.init(table)
    for value in 1.0, 2.0, 3.0:
        _, state = long.step(jnp.full(1, value), state, table)

    short = joh.accumulate(SGD, 2)
    with pytest.raises(ValueError, match="3 gradients into a round, but every is 2"):
        short.step(jnp.full(1, 6.0), state, table)
    table, state = jax.jit(short.step)(jnp.full(1, 6.0), state, table)
    assert (table.tolist(), state.mini_step) == ([-3], 0)


def test_state_made_by_hand_may_differ_from_init():
    tx = joh.lazy(optax.inject_hyperparams(optax.sgd)(learning_rate=1.0))
    state = tx.init(TABLE)
    state.hyperparams["learning_rate"] = jnp.array([0.5, 0.25])
    assert tx.step(GRAD, state, TABLE)[0][3].tolist() == [0.5, 0.75]


def test_state_for_a_leaf_without_a_gradient_is_named_if_the_rule_fails_on_it():
    params = {"trained": TABLE, "frozen": TABLE}
    step = lambda tx: tx.step({"trained": GRAD, "frozen": None}, tx.init(params), params)[0]
    expected = {"trained": TABLE.at[3].set(0.5), "frozen": TABLE}
    assert_close(step(joh.lazy(optax.sgd(0.5, momentum=0.9))), expected)
    with pytest.raises(ValueError, match=r"mu\['frozen'\], for a leaf whose gradient is None"):
        step(joh.lazy(ADAM))


def test_other_errors_of_a_rule_come_through():
    with pytest.raises(ValueError, match="requires the current value of parameters"):
        joh.lazy(optax.adamw(0.1)).update(GRAD, optax.adamw(0.1).init(TABLE))
