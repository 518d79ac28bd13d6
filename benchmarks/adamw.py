"""A training step under AdamW with a schedule: under `jax.jit`, under `joh.jit`, and by `lazy`.

    python -m benchmarks.adamw

Each contender first trains for a while, so that the rows which are timed have steps pending.
The lazy step keeps no average, since that would cost it the table.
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


def dense_step(table, state, ids):
    loss, grads = jax.value_and_grad(loss_fn)(table, ids)
    updates, state = ADAMW.update(grads, state, table)
    return optax.apply_updates(table, updates), state, loss


def averaged_step(table, state, ids):
    table, moments, loss = dense_step(table, state[0], ids)
    return table, (moments, optax.incremental_update(table, state[1], 1e-3)), loss


def lazy_step(table, state, ids):
    loss, grads = joh.value_and_grad(loss_fn)(table, ids)
    return *joh.lazy(ADAMW).step(grads, state, table), loss


class Trainer:
    def __init__(self, jit, step, rows, batches):
        self.step = jit(step, donate_argnums=(0, 1))
        self.table = jax.random.normal(jax.random.key(0), (rows, WIDTH))
        self.state = ADAMW.init(self.table)
        if step is averaged_step:
            self.state = self.state, self.table.copy()
        self.batches = itertools.cycle(batches)

    def start(self):
        self.table, self.state, _ = self.step(self.table, self.state, next(self.batches))

    def wait(self):
        # Unlike `jax.block_until_ready`, the method does not bring a deferred table up to date.
        self.table.block_until_ready()


def make_batches(kind, rows, count):
    rng = np.random.default_rng(0)
    if kind == "uniform":
        ids = rng.integers(rows, size=(count, LOOKUPS))
    else:
        ranks = (rows ** rng.random((count, LOOKUPS))).astype(int) - 1
        ids = rng.permutation(rows)[ranks]
    return [jnp.asarray(batch, jnp.int32) for batch in ids]


def row_of_table(step, kind, rows, warm_up):
    batches = make_batches(kind, rows, 2 * warm_up)
    trainers = {
        "lazy": Trainer(jax.jit, lazy_step, rows, batches),
        "ours": Trainer(joh.jit, step, rows, batches),
    }
    for trainer in trainers.values():
        run(trainer, warm_up)
    trainers["dense"] = Trainer(jax.jit, step, rows, batches)
    times = interleave_queues(trainers, steps_per_wait(is_rehearsal=False))
    dense, lazy, ours = times["dense"], times["lazy"], times["ours"]
    ratios = f"{dense.median / ours.median:.0f}", f"{lazy.median / ours.median:.2f}"
    return kind, str(dense), str(lazy), str(ours), *ratios


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adamw", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--warm-up", type=int, default=1000, help="steps before the timed ones")
    arguments = parser.parse_args()

    print(machine("optax"))
    print(f"{LOOKUPS:,} lookups in {arguments.rows:,} x {WIDTH}. Median ms a step (quartiles).\n")
    print(
        "| Step | Ids | `jax.jit` | `lazy` | `joh.jit` | Times dense's speed | Share of `lazy`'s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, step in ("AdamW", dense_step), ("With an average", averaged_step):
        for kind in "uniform", "Zipf":
            row = row_of_table(step, kind, arguments.rows, arguments.warm_up)
            print(f"| {name} |", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
