"""What `deferred` cannot do right, it says."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh

TABLE = jnp.ones((1000, 2))
GRADS = joh.RowSparse([900], jnp.ones((1, 2)), TABLE.shape)


def trace_a_step(tx, **extra):
    return jax.eval_shape(lambda: tx.step(GRADS, tx.init(TABLE), TABLE, **extra))


def by_row(update, param):
    return update * jnp.linspace(0, 1, len(update))[:, None]


REFUSED = {
    "scale_by_lion.*`sign`": optax.lion(0.1),
    "scale_by_adamax": optax.adamax(0.1),
    "scale_by_amsgrad": optax.amsgrad(0.1),
    "scale_by_adam.*decouple it": optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)),
    "scale_by_adam.*eps_root must be": optax.adam(0.1, eps_root=1e-8),
    "scale_by_adam.*static_args": optax.inject_hyperparams(optax.adam)(0.1),
    "known only as it runs.*static_args": optax.inject_hyperparams(optax.adam, "eps_root")(0.1),
    "b1=0.99 and b2=0.9,": optax.adam(0.1, 0.99, 0.9),
    r"state\[1\].ema is not linear": optax.chain(optax.adam(0.1), optax.ema(0.9)),
    "stateless": optax.chain(optax.sgd(0.1, 0.9), optax.stateless(by_row)),
    "the table is not linear": optax.stateless(lambda update, _: update + 0.1),
    "scale_by_trust_ratio": optax.lamb(0.1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_rule_with_no_closed_form_is_refused_with_the_way_out(message):
    with pytest.raises(ValueError, match=f"{message}.*sparse=False"):
        trace_a_step(joh.deferred(REFUSED[message]))


def test_another_leaf_may_have_a_rule_that_would_be_refused():
    tx = optax.partition(
        {0: optax.sgd(1.0, 0.5), 1: optax.lamb(0.1), 2: optax.lion(0.1)}, [0, 1, 2]
    )
    tx, params = joh.deferred(tx), [TABLE] * 3

    @jax.jit
    def run(params):
        params, state = tx.step([GRADS, TABLE, TABLE], tx.init(params), params)
        params, state = tx.step([0 * GRADS, TABLE, TABLE], state, params)
        return tx.catch_up(params, state)[0]

    assert run(params)[0][900].tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("wrap", [joh.lazy, lambda tx: joh.accumulate(tx, 2)])
def test_deferred_must_be_outermost(wrap):
    with pytest.raises(ValueError, match="Put deferred outermost"):
        trace_a_step(wrap(optax.chain(joh.deferred(optax.adam(0.1)))))


def test_accumulate_must_be_outside():
    with pytest.raises(ValueError, match="outside any other wrapper"):
        trace_a_step(joh.deferred(joh.accumulate(optax.adam(0.1), 2)))


def test_a_keyword_needs_an_example():
    tx = optax.chain(optax.sgd(0.1, 0.9), optax.contrib.reduce_on_plateau())
    with pytest.raises(TypeError, match="extra_args="):
        trace_a_step(joh.deferred(tx), value=1.0)


def test_a_keyword_that_changes_the_idle_steps_needs_one_too():
    def update(grads, state, params, decay=0.0):
        return grads - decay * params, state

    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    with pytest.raises(ValueError, match=r"depend on the keywords.*\['decay'\]"):
        trace_a_step(joh.deferred(tx), decay=0.1)
    trace_a_step(joh.deferred(tx, extra_args={"decay": 0.0}), decay=0.1)


def test_a_state_that_does_not_fit():
    tx = joh.deferred(optax.adam(0.1))
    with pytest.raises(ValueError, match=r"_replace\(inner_state=state\)"):
        tx.update(GRADS, optax.adam(0.1).init(TABLE))
    with pytest.raises(ValueError, match="another height"):
        tx.catch_up(TABLE, tx.init(TABLE[:500]))
    with pytest.raises(ValueError, match="which the parameters lack"):
        tx.catch_up({"a": TABLE}, tx.init({"b": TABLE}))
    with pytest.raises(ValueError, match=r"init\(params\) without grads"):
        tx.update(GRADS, tx.init(TABLE, TABLE))


def test_catch_up_needs_a_function():
    tx = joh.deferred(optax.adam(0.1))
    with pytest.raises(TypeError, match="loss_fn, batch"):
        tx.catch_up(TABLE, tx.init(TABLE), jnp.array([1, 2]))


def test_steps_that_another_optimizer_left_are_never_misread():
    adam, adamw = (joh.deferred(optax.adamw(0.1, weight_decay=decay)) for decay in (0.0, 0.1))
    table, state = jax.jit(adam.step)(GRADS, adam.init(TABLE), TABLE)
    with pytest.raises(ValueError, match="owes steps of another optimizer"):
        adamw.catch_up(table, state)
    catch_up = jax.jit(adamw.catch_up)
    assert np.isnan(catch_up(table, state)[0][900]).all()
    assert np.isfinite(catch_up(*jax.jit(adam.catch_up)(table, state))[0]).all()


def test_an_optimizer_with_no_idle_steps_does_not_drop_those_that_are_owed():
    decaying, plain = (
        joh.deferred(optax.chain(optax.add_decayed_weights(decay), optax.sgd(1.0)))
        for decay in (0.5, 0.0)
    )
    table, state = jax.jit(decaying.step)(GRADS, decaying.init(TABLE), TABLE)
    step = jax.jit(plain.step)
    assert np.isnan(step(GRADS, state, table)[0][900]).all()
    table, state = jax.jit(decaying.catch_up)(table, state)
    assert step(GRADS, state, table)[0][900].tolist() == [-1.5, -1.5]


@pytest.mark.usefixtures("small_ledgers")
def test_a_curve_that_leaves_its_bound_turns_to_nan():
    """No schedule of the rate can do this, but an `eps` that jumps while steps are owed does."""
    eps = lambda count: jnp.where(count < 3, 1e-8, 1e-3)
    inject = optax.inject_hyperparams(optax.adam, static_args=("b1", "b2", "eps_root"))
    tx = joh.deferred(inject(0.1, eps=eps))

    @jax.jit
    def run(steps):
        def step(number, carry):
            grads = joh.RowSparse(900 + number[None], jnp.ones((1, 2)), TABLE.shape)
            return tx.step(grads, carry[1], carry[0])

        return tx.catch_up(*lax.fori_loop(0, steps, step, (TABLE, tx.init(TABLE))))[0][900]

    assert np.isfinite(run(3)).all()
    assert np.isnan(run(6)).all()
