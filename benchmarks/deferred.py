"""A training step under AdamW with a schedule: dense, `lazy` and `deferred`.

    python -m benchmarks.deferred

Each contender first trains for a while, so that the rows which are timed have steps to pay.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh
from benchmarks.timing import interleave_queues, machine, run, steps_per_wait

ADAMW = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, 100, 100_000), weight_decay=0.1)
WIDTH = 64
LOOKUPS = 4096


def loss_fn(table, ids):
    return jnp.mean(jnp.tanh(table[ids]) ** 2)


def by_update(tx, grads, state, table):
    updates, state = tx.update(grads, state, table)
    return optax.apply_updates(table, updates), state


def by_step(tx, grads, state, table):
    return tx.step(grads, state, table)


class Trainer:
    def __init__(self, tx, apply, rows, batches):
        value_and_grad = jax.value_and_grad if tx is ADAMW else joh.value_and_grad

        def step(table, state, ids):
            if isinstance(tx, joh.DeferredTransformation):
                table, state = tx.catch_up(table, state, loss_fn, ids)
            loss, grads = value_and_grad(loss_fn)(table, ids)
            return *apply(tx, grads, state, table), loss

        self.step = jax.jit(step, donate_argnums=(0, 1))
        self.table = jax.random.normal(jax.random.key(0), (rows, WIDTH))
        self.state = tx.init(self.table)
        self.batches = itertools.cycle(batches)

    def start(self):
        self.table, self.state, _ = self.step(self.table, self.state, next(self.batches))

    def wait(self):
        jax.block_until_ready(self.table)


def make_batches(kind, rows, count):
    rng = np.random.default_rng(0)
    if kind == "uniform":
        ids = rng.integers(rows, size=(count, LOOKUPS))
    else:
        ranks = (rows ** rng.random((count, LOOKUPS))).astype(int) - 1
        ids = rng.permutation(rows)[ranks]
    return [jnp.asarray(batch, jnp.int32) for batch in ids]


def rows_of_table(kind, rows, warm_up):
    batches = make_batches(kind, rows, 2 * warm_up)
    for name, apply in {"`update`": by_update, "`step`": by_step}.items():
        trainers = {
            "lazy": Trainer(joh.lazy(ADAMW), apply, rows, batches),
            "deferred": Trainer(joh.deferred(ADAMW), apply, rows, batches),
        }
        for trainer in trainers.values():
            run(trainer, warm_up)
        trainers["dense"] = Trainer(ADAMW, by_update, rows, batches)
        times = interleave_queues(trainers, steps_per_wait(is_rehearsal=False))
        dense, lazy, deferred = times["dense"], times["lazy"], times["deferred"]
        ratios = f"{dense.median / deferred.median:.0f}", f"{lazy.median / deferred.median:.2f}"
        yield kind, name, str(dense), str(lazy), str(deferred), *ratios


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deferred", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--warm-up", type=int, default=1000, help="steps before the timed ones")
    arguments = parser.parse_args()

    print(machine("optax"))
    print(f"{LOOKUPS:,} lookups in {arguments.rows:,} x {WIDTH}. Median ms a step (quartiles).\n")
    print("| Ids | By | Dense | `lazy` | `deferred` | Times dense's speed | Share of `lazy`'s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for kind in "uniform", "Zipf":
        for row in rows_of_table(kind, arguments.rows, arguments.warm_up):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
