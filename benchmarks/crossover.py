"""Whether `joh.jit` picks the cheaper way, for tables on both sides of the crossover.

    python -m benchmarks.crossover

Each figure is a speed over that of the same step under `jax.jit`. `sparse=True` shows what going by
rows would give. The default should be near 1 where that is less, and near that where it is more.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh
from benchmarks.timing import interleave_queues, machine, steps_per_wait

RULES = {
    "SGD": optax.sgd(0.1),
    "Adagrad": optax.adagrad(0.1),
    "Momentum": optax.sgd(0.1, 0.9),
    "AdamW": optax.adamw(optax.cosine_decay_schedule(1e-3, 100_000)),
}


class Case(NamedTuple):
    rule: str
    shape: tuple[int, ...]
    """With three axes it is a hash grid, whose ids are shared out among its levels."""
    ids: int


CASES = [
    *(Case("AdamW", (rows, 64), 4096) for rows in (3000, 20_000, 45_000)),
    *(Case("AdamW", (rows, 16), 64) for rows in (3000, 20_000)),
    *(Case("AdamW", (16, 2**17, 2), ids) for ids in (131_072, 16_384)),
    *(Case("Momentum", (rows, 256), 1024) for rows in (5000, 8500)),
    *(Case("Momentum", (rows, 1), 16_384) for rows in (2_000_000, 4_000_000)),
    *(Case("Adagrad", (rows, 64), 4096) for rows in (3000, 20_000)),
    *(Case("Adagrad", (16, 2**17, 2), ids) for ids in (131_072, 65_536)),
    *(Case("SGD", (rows, 16), 32_768) for rows in (50_000, 200_000)),
]
"""Each line has cases on both sides of the default's crossover."""


def loss_fn(table: jax.Array, ids: jax.Array) -> jax.Array:
    rows = table[ids] if table.ndim == 2 else jax.vmap(lambda level, i: level[i])(table, ids)
    return ((rows - 1) ** 2).mean()


class Trainer:
    def __init__(self, jit: Callable[..., Any], case: Case) -> None:
        tx = RULES[case.rule]

        @jit(donate_argnums=(0, 1))
        def step(table: jax.Array, state: Any, ids: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(table, ids)
            updates, state = tx.update(grads, state, table)
            return optax.apply_updates(table, updates), state, loss

        *levels, height, _ = case.shape
        ids = np.random.default_rng(0).integers(height, size=(16, case.ids), dtype=np.int32)
        self.batches = itertools.cycle([jnp.asarray(each.reshape(*levels, -1)) for each in ids])
        self.step = step
        self.table = jnp.zeros(case.shape)
        self.state = tx.init(self.table)

    def start(self) -> None:
        self.table, self.state, _ = self.step(self.table, self.state, next(self.batches))

    def wait(self) -> None:
        self.table.block_until_ready()

    def goes_by_rows(self) -> bool:
        lines = self.step.explain(self.table, self.state, next(self.batches))
        return any(line.ids for line in lines)


def row_of_table(case: Case) -> list[str]:
    jits = {"dense": jax.jit, "rows": functools.partial(joh.jit, sparse=True), "default": joh.jit}
    trainers = {name: Trainer(jit, case) for name, jit in jits.items()}
    times = interleave_queues(trainers, steps_per_wait(is_rehearsal=False), rounds=25, calls=12)
    speeds = [f"{times['dense'].median / times[name].median:.2f}" for name in ("rows", "default")]
    size = " x ".join(f"{size:,}" for size in case.shape)
    way = "by rows" if trainers["default"].goes_by_rows() else "whole"
    return [case.rule, size, f"{case.ids:,}", f"{times['dense'].median * 1e3:.2f}", *speeds, way]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crossover", description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    rules = parser.parse_args().rules
    print("| Rule | Table | Uniform ids | `jax.jit`, ms | `sparse=True` | Default | It runs |")
    print("|---|---|--:|--:|--:|--:|---|")
    for case in CASES:
        if case.rule in rules:
            print("|", " | ".join(row_of_table(case)), "|", flush=True)
    print(f"\n{machine('optax')}")


if __name__ == "__main__":
    main()
