"""Optimizer state for a stack of tables, as it was first stored, still resumes its run."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close

STORED = Path(__file__).with_name("stacks_format_1.pickle")
"""For each optimizer, the stack and the state after the first three batches."""

STACK = np.linspace(-1, 1, 3 * 100 * 2, dtype=np.float32).reshape(3, 100, 2)
BATCHES = np.int32([[1, 5, 99], [1, 7, 98], [2, 5, 99], [3, 7, 90], [1, 5, 98], [2, 8, 99]])
ADAMW = optax.adamw(0.1, weight_decay=0.1)
OPTIMIZERS = {
    "deferred": joh.deferred(ADAMW),
    "accumulate": joh.accumulate(joh.deferred(ADAMW), 2),
    "rowwise_adagrad": joh.rowwise_adagrad(0.1),
}


def loss_fn(stack, ids):
    return jnp.sin(stack[jnp.arange(3), ids]).sum()


grad = joh.grad(loss_fn, sparse=True)


def start(tx):
    return STACK, tx.init(STACK, jax.eval_shape(grad, STACK, BATCHES[0]))


@jax.jit(static_argnums=0)
def train(tx, carry, batches):
    def step(carry, ids):
        if isinstance(tx, joh.DeferredTransformation):
            carry = tx.catch_up(*carry, loss_fn, ids)
        stack, state = carry
        return tx.step(grad(stack, ids), state, stack), None

    return jax.lax.scan(step, carry, batches)[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stored_run_goes_on_as_one_that_never_stopped(name):
    tx = OPTIMIZERS[name]
    stored = pickle.loads(STORED.read_bytes())[name]
    unbroken = train(tx, train(tx, start(tx), BATCHES[:3]), BATCHES[3:])
    resumed = train(tx, stored, BATCHES[3:])
    if isinstance(tx, joh.DeferredTransformation):
        catch_up = jax.jit(tx.catch_up)
        resumed, unbroken = catch_up(*resumed), catch_up(*unbroken)
    assert_close(resumed[0], unbroken[0], atol=1e-5)
