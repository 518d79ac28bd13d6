"""The training step in JAX, sparse or dense. `start` takes the next batch."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh
from benchmarks.steps.workloads import EPSILON, LEARNING_RATE, Batch, Workload
from jaxonehot import native

OPTAX = {
    "adam": optax.adam(LEARNING_RATE, eps=EPSILON),
    "adagrad": optax.adagrad(LEARNING_RATE, initial_accumulator_value=0.0, eps=EPSILON**2),
    "sgd": optax.sgd(LEARNING_RATE),
    "yogi": optax.yogi(LEARNING_RATE),
    "rowwise": joh.rowwise_adagrad(LEARNING_RATE, eps=EPSILON),
}
OPTAX["clipped"] = optax.chain(optax.clip_by_global_norm(1.0), OPTAX["adagrad"])


class Jax:
    """`form` is "step", "update", "dense" or "jit", which is the dense step under `joh.jit`.

    All four share the loss, and donate their state.
    """

    def __init__(self, work: Workload, batches: list[Batch], form: str, in_scan: bool = False):
        is_dense = form in ("dense", "jit")
        tx = OPTAX[work.optimizer] if is_dense else joh.lazy(OPTAX[work.optimizer])
        sparsely = functools.partial(joh.value_and_grad, sparse=True)
        value_and_grad = jax.value_and_grad if is_dense else sparsely

        def look_up(x: Any, table: Any) -> Any:
            if work.bag == 1:
                return table[x]
            if work.form == "stock":
                return table[x].sum(1)
            if work.form == "inside":
                ids, values = x
                return joh.MultiHot(ids, len(table), values) @ table
            return x @ table

        def loss_fn(tables: Any, inputs: Any, target: Any) -> Any:
            rows = [look_up(*pair) for pair in zip(inputs, tables, strict=True)]
            return ((sum(rows).astype(jnp.float32) - target) ** 2).sum() / 2

        def step(carry: Any, batch: Any) -> Any:
            tables, state = carry
            loss, grads = value_and_grad(loss_fn)(tables, *batch)
            if form == "step":
                return tx.step(grads, state, tables), loss
            updates, state = tx.update(grads, state, tables)
            return (optax.apply_updates(tables, updates), state), loss

        data = [(self._inputs(work, batch), jnp.asarray(batch.target)) for batch in batches]
        if in_scan:
            data = [jax.tree.map(lambda *xs: jnp.asarray(np.stack(xs)), *data)]
        tables = [jnp.asarray(table, work.dtype) for table in work.tables()]
        self._carry, self._data = (tables, tx.init(tables)), itertools.cycle(data)
        self._first_batch = data[0]
        scanned = lambda carry, stack: jax.lax.scan(step, carry, stack)
        jit = joh.jit if form == "jit" else jax.jit
        self.step = jit(scanned if in_scan else step, donate_argnums=0)
        jax.block_until_ready((self._carry, data))

    @staticmethod
    def _inputs(work: Workload, batch: Batch) -> list[Any]:
        pairs = list(zip(batch.ids, work.heights, strict=True))
        if work.ragged:
            bags = [joh.MultiHot.from_offsets(ids, batch.offsets, height) for ids, height in pairs]
            return jax.device_put(bags)
        if work.bag == 1:
            return [jnp.asarray(ids) for ids in batch.ids]
        if work.form == "stock":
            return [jnp.asarray(ids.reshape(work.batch, -1)) for ids in batch.ids]
        values = None if batch.values is None else batch.values.reshape(work.batch, -1)
        if work.form == "inside":
            return jax.device_put([(ids.reshape(work.batch, -1), values) for ids in batch.ids])
        bags = [joh.MultiHot(ids.reshape(work.batch, -1), n, values) for ids, n in pairs]
        return jax.device_put(bags)

    def arguments(self) -> tuple[Any, ...]:
        return self._carry, next(self._data)

    def without_the_core(self) -> "Jax":
        """Compile the step now, through XLA alone. It clears what JAX has compiled so far."""
        native.set_enabled(False)
        self.step = self.step.lower(self._carry, self._first_batch).compile()
        native.set_enabled(True)
        return self

    def start(self) -> None:
        self._carry, self._loss = self.step(*self.arguments())

    def wait(self) -> None:
        self._carry[0][-1].block_until_ready()
        self._loss.block_until_ready()

    def tables(self) -> list[np.ndarray]:
        return [np.array(table, np.float32) for table in self._carry[0]]
