import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.optimizers.training import assert_untouched, make_grads, make_params, stepper

BATCHES = [[0], [1, 1, 5], [2, 3, 4, 0, 0], [5, 4], [3, 2, 1], [0]]
RULE = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(1, 0, 4)))


def test_each_row_of_each_micro_batch_is_stepped_once():
    tx, table = joh.accumulate(optax.adam(0.1), 2), jnp.ones(3)
    state, tables = tx.init(table), []
    for row in 0, 1:
        table, state = tx.step(joh.RowSparse([row], jnp.ones(1), (3,)), state, table)
        tables.append(table)
    assert_close(tables, [jnp.ones(3), jnp.array([0.9, 0.9, 1.0])])


@pytest.mark.parametrize(
    "wrap, mean, fused", [(joh.lazy, True, True), (lambda tx: tx, False, False)]
)
def test_batches_of_unequal_size_match_multi_steps(wrap, mean, fused):
    ours = joh.accumulate(wrap(RULE), 3, use_grad_mean=mean)
    theirs = optax.MultiSteps(RULE, 3, use_grad_mean=mean)
    our_step, their_step = jax.jit(ours.step if fused else stepper(ours)), jax.jit(stepper(theirs))
    a = b = make_params()
    our_state, their_state = ours.init(a), theirs.init(b)
    for seed, ids in enumerate(BATCHES):
        grads = make_grads(ids, seed)
        a, our_state = our_step(grads, our_state, a)
        b, their_state = their_step(joh.todense(grads), their_state, b)
        assert_close((a, our_state.inner_opt_state), (b, their_state.inner_opt_state), atol=1e-5)
    assert (our_state.mini_step, our_state.gradient_step) == (0, 2)


def test_rows_of_an_earlier_step_are_not_touched_again():
    tx, params = joh.accumulate(RULE, 2), make_params()
    state, step = tx.init(params, make_grads([0, 0])), jax.jit(tx.step)
    for number, ids in enumerate([[0, 1], [2, 3], [4, 4], [4, 5]]):
        if number == 2:
            before = params, state.inner_opt_state
        params, state = step(make_grads(ids), state, params)
    assert_untouched((params, state.inner_opt_state), before, [0, 1, 2, 3])


def test_leaf_may_be_sparse_in_one_micro_batch_and_dense_in_the_next():
    tx, table = joh.accumulate(optax.sgd(1.0), 2), jnp.zeros(2)
    sparse, state = joh.RowSparse([0], jnp.full(1, 4.0), (2,)), tx.init(table)
    for grad in sparse, jnp.ones(2), jnp.ones(2), sparse:
        table, state = tx.step(grad, state, table)
    assert table.tolist() == [-5, -1]


def test_state_sized_beforehand_is_a_scan_carry():
    tx, table = joh.accumulate(optax.sgd(1.0), 2), jnp.zeros(4)
    grad, ids = joh.grad(lambda W, i: W[i].sum()), jnp.array([[0, 0], [1, 0], [2, 2]])
    state = tx.init(table, jax.eval_shape(grad, table, ids[0]))
    step = lambda carry, i: (tx.step(grad(carry[0], i), carry[1], carry[0]), None)
    assert lax.scan(step, (table, state), ids)[0][0].tolist() == [-1.5, -0.5, 0, 0]


def test_nnx_optimizer():
    from flax import nnx

    model = nnx.Embed(4, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, joh.accumulate(optax.sgd(1.0), 2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, ids):
        optimizer.update(model, joh.grad(lambda model: model(ids).sum())(model))

    for ids in [0], [1, 1]:
        step(model, optimizer, jnp.array(ids))
    assert model.embedding[:, 0].tolist() == [-0.5, -1, 0, 0]


def large_step(sized=True):
    tx, table, ids = joh.accumulate(RULE, 4), spec(10**6, 64), spec(1024, dtype=jnp.int32)
    grad = joh.grad(lambda W, ids: (W[ids] ** 2).sum())
    step = lambda table, state, ids: stepper(tx)(grad(table, ids), state, table)
    state = jax.eval_shape(lambda W, i: tx.init(W, grad(W, i) if sized else None), table, ids)
    return step, table, state, ids


@pytest.mark.parametrize("sized", [False, True])
def test_memory_follows_the_ids(sized):
    step = large_step(sized)
    assert temp_bytes(*step, donate_argnums=(0, 1)) < 16 * MB
    assert sum(4 * x.size for x in jax.tree.leaves(jax.eval_shape(*step)[1][3:])) < 2 * MB


@pytest.mark.parametrize("every, error", [(0, ValueError), (2.0, TypeError), (abs, TypeError)])
def test_bad_count(every, error):
    with pytest.raises(error, match="every must be"):
        joh.accumulate(RULE, every)


def test_fresh_state_can_be_donated():
    tx, params = joh.accumulate(optax.sgd(1.0), 1), jax.tree.map(jnp.asarray, make_params())
    grads = make_grads([1, 1])
    expected = jax.tree.map(jnp.subtract, make_params(), joh.todense(grads))
    assert_close(
        jax.jit(tx.step, donate_argnums=(1, 2))(grads, tx.init(params), params)[0], expected
    )


def test_one_accumulate_cannot_wrap_another():
    with pytest.raises(ValueError, match="Multiply the two"):
        joh.accumulate(joh.accumulate(RULE, 2), 3)


def own_accumulator(form):
    """SGD on the sum of every two gradients, as a user might write it."""

    def update(grads, state, params=None):
        count, total = state
        is_due = count % 2 == 1
        if form == "cleared before":
            total = (count % 2 != 0) * total + grads
            return -(is_due * total), (count + 1, total)
        total = total + grads
        if form == "where":
            step, total = jnp.where(is_due, total, 0), jnp.where(is_due, 0, total)
        elif form == "product":
            step, total = is_due * total, (1.0 - is_due) * total
        else:
            step, total = lax.cond(is_due, lambda: (total, 0 * total), lambda: (0 * total, total))
        return -step, (count + 1, total)

    return optax.GradientTransformation(lambda p: (jnp.int32(0), jnp.zeros_like(p)), update)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("form", ["where", "product", "cond", "cleared before"])
def test_an_accumulator_of_ones_own_gets_a_warning_since_it_misses_rows(form, fused):
    rule, table = own_accumulator(form), jnp.zeros(3)
    tx = joh.lazy(rule)
    lazy_step, dense_step = jax.jit(tx.step if fused else stepper(tx)), jax.jit(stepper(rule))
    first, second = (joh.RowSparse([row], jnp.ones(1), (3,)) for row in (0, 1))

    dense, state = dense_step(first.todense(), rule.init(table), table)
    assert dense_step(second.todense(), state, dense)[0].tolist() == [-1, -1, 0]
    with pytest.warns(UserWarning, match="seems to save the gradients of the table.*accumulate"):
        table, state = lazy_step(first, tx.init(table), table)
    assert lazy_step(second, state, table)[0].tolist() == [0, -1, 0]


def test_a_rule_that_only_holds_its_step_back_gets_no_warning():
    adam, is_due = optax.adam(0.1), lambda step: step % 2 == 1
    params = make_params()
    for rule in (
        optax.conditionally_mask(adam, is_due),
        optax.chain(adam, optax.conditionally_mask(optax.identity(), is_due)),
        optax.apply_if_finite(optax.adan(0.1), 3),
    ):
        for tx in joh.lazy(rule), joh.accumulate(rule, 2):
            jax.eval_shape(lambda tx=tx: tx.step(make_grads([0]), tx.init(params), params))
