"""Time the workload for which NVIDIA's recsys-examples publishes FBGEMM's times on an H100 80GB.

Ten tables of 1,677,721 x 128 float32 are read by 1,048,570 ids a step, with no pooling. As in that
benchmark there is no loss: a step writes out the rows that it read, and is handed their gradient.

With Adam a contender holds 26 GB, so they run one after another instead of taking turns.
"""

import argparse
import dataclasses
import functools
import gc
import itertools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh
from benchmarks.steps.contenders import OPTAX
from benchmarks.steps.workloads import ZIPF_EXPONENT
from benchmarks.timing import interleave_queues, machine, run, steps_per_wait
from benchmarks.torch_peer import TorchQueue, has_torch, tensor, torch

PUBLISHED_MS = {"forward": 0.35, "sgd": 0.96, "adam": 1.35}
BATCHES = 16
# The contenders are compared on the rows of this many ids of each table.
CHECKED_IDS = 4096


@dataclasses.dataclass(frozen=True)
class Data:
    table: np.ndarray  # Every table starts as a copy of it.
    ids: np.ndarray  # By batch, table and position.
    cotangent: np.ndarray  # Every table's rows get a copy of it as their gradient.

    @property
    def checked_ids(self) -> np.ndarray:
        return self.ids[0, :, :CHECKED_IDS]


def make_data(tables: int, rows: int, ids_per_table: int, width: int = 128) -> Data:
    rng = np.random.default_rng(0)
    # The ids are a continuous power law on [1, rows), rounded down, so frequent ids are neighbours.
    power = 1 - ZIPF_EXPONENT
    uniform = rng.random((BATCHES, tables, ids_per_table))
    ids = (1 + uniform * (rows**power - 1)) ** (1 / power)
    return Data(
        rng.random((rows, width), np.float32),
        ids.astype(np.int32),
        rng.standard_normal((ids_per_table, width), np.float32),
    )


def workload(is_rehearsal: bool) -> Data:
    if is_rehearsal:
        return make_data(2, 2000, 500)
    return make_data(10, 1_677_721, 104_857)


def look_up(tables: list[jax.Array], ids: list[jax.Array]) -> list[jax.Array]:
    return [table[some] for table, some in zip(tables, ids, strict=True)]


def weighted_sum(tables: list[jax.Array], ids: list[jax.Array], cotangents: list[jax.Array]):
    """Its gradient with respect to the rows is `cotangents`. Its value is never computed."""
    rows = look_up(tables, ids)
    return sum((a * b).sum() for a, b in zip(rows, cotangents, strict=True)), rows


class Jax:
    def __init__(self, data: Data, task: str, is_dense: bool):
        tables = [jnp.array(data.table) for _ in data.checked_ids]
        self._cotangents = [jnp.array(data.cotangent) for _ in tables]
        self._batches = itertools.cycle(jax.device_put([list(batch) for batch in data.ids]))
        if task == "forward":
            self._carry = tables, None
            step = lambda carry, ids, _: (carry, look_up(carry[0], ids))
        elif is_dense:
            self._carry = tables, OPTAX[task].init(tables)
            step = functools.partial(self._dense_step, OPTAX[task])
        else:
            tx = joh.lazy(OPTAX[task])
            self._carry = tables, tx.init(tables)
            step = functools.partial(self._sparse_step, tx)

        # Each step writes its rows over the last one's. Otherwise the steps that are waiting in
        # the queue would hold half a gigabyte each.
        def overwriting(carry, _rows, ids, cotangents):
            return step(carry, ids, cotangents)

        self._rows = [jnp.zeros_like(cotangent) for cotangent in self._cotangents]
        self.step = jax.jit(overwriting, donate_argnums=(0, 1), keep_unused=True)

    @staticmethod
    def _sparse_step(tx, carry, ids, cotangents):
        tables, state = carry
        grads, rows = joh.grad(weighted_sum, has_aux=True, sparse=True)(tables, ids, cotangents)
        return tx.step(grads, state, tables), rows

    @staticmethod
    def _dense_step(tx, carry, ids, cotangents):
        tables, state = carry
        grads, rows = jax.grad(weighted_sum, has_aux=True)(tables, ids, cotangents)
        updates, state = tx.update(grads, state, tables)
        return (optax.apply_updates(tables, updates), state), rows

    def arguments(self) -> tuple:
        return self._carry, self._rows, next(self._batches), self._cotangents

    def start(self) -> None:
        self._carry, self._rows = self.step(*self.arguments())

    def wait(self) -> None:
        jax.block_until_ready((self._carry, self._rows))

    def read(self, ids: np.ndarray) -> np.ndarray:
        return np.stack(look_up(self._carry[0], list(ids)))


class PyTorch(TorchQueue):
    def __init__(self, data: Data, task: str):
        from benchmarks.steps.peers import TORCH

        is_training = task != "forward"
        self._tables = [tensor(data.table).requires_grad_(is_training) for _ in data.checked_ids]
        self._cotangents = [tensor(data.cotangent) for _ in self._tables]
        self._batches = itertools.cycle([list(tensor(batch).long()) for batch in data.ids])
        self._optimizer = TORCH[task](self._tables) if is_training else None

    def _look_up(self, ids: list) -> list:
        pairs = zip(ids, self._tables, strict=True)
        return [torch.nn.functional.embedding(some, table, sparse=True) for some, table in pairs]

    def start(self) -> None:
        rows = self._look_up(next(self._batches))
        if self._optimizer:
            self._optimizer.zero_grad(set_to_none=True)
            torch.autograd.backward(rows, self._cotangents)
            self._optimizer.step()

    def read(self, ids: np.ndarray) -> np.ndarray:
        return torch.stack(self._look_up(list(tensor(ids)))).detach().cpu().numpy()


def measure(data: Data, task: str, name: str, steps: int) -> np.ndarray:
    """Print one contender's time, and return some of its rows after its first step."""
    if name == "PyTorch":
        contender = PyTorch(data, task)
    else:
        contender = Jax(data, task, is_dense=name == "dense Optax")
    run(contender)
    rows = contender.read(data.checked_ids)
    timing = interleave_queues({name: contender}, steps, rounds=1, calls=7)[name]
    print(f"| {task} | {name} | {timing} | {PUBLISHED_MS[task]} |", flush=True)
    return rows


def check_agreement(data: Data, rows: dict[tuple[str, str], np.ndarray]) -> None:
    start = data.table[data.checked_ids]
    for (task, name), theirs in rows.items():
        ours = rows[task, "jaxonehot"]
        if not np.linalg.norm(theirs - ours) <= 0.01 * np.linalg.norm(ours - start):
            sys.exit(f"{name} and jaxonehot disagree after one step of {task}.")
    print("\nThe contenders agree on their first step.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"some of {', '.join(PUBLISHED_MS)}")
    parser.add_argument("--rehearse", action="store_true", help="run on two small tables")
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(PUBLISHED_MS):
        parser.error(f"no task is called {', '.join(unknown)}")
    tasks = args.tasks or list(PUBLISHED_MS)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() == "cpu" and not args.rehearse:
        parser.error("this workload is for a GPU of 80 GB; on a CPU, pass --rehearse")
    data = workload(args.rehearse)
    steps = steps_per_wait(args.rehearse)
    distinct = sum(len(np.unique(ids)) for ids in data.ids[0])
    print(f"{machine('optax', 'torch')}. Steps between waits: {steps}.")
    print(f"{data.ids[0].size:,} ids a step, of which {distinct:,} are distinct.")
    if args.rehearse:
        print("A rehearsal, whose times do not compare with the published ones.")
    use_torch = has_torch()
    print("\n| Task | Contender | ms a step | FBGEMM on an H100, as published |")
    print("|---|---|---|---|")

    rows = {}
    # PyTorch goes first, since it can hand its memory back to the card and JAX cannot.
    if use_torch:
        for task in tasks:
            rows[task, "PyTorch"] = measure(data, task, "PyTorch", steps)
            gc.collect()
            torch.cuda.empty_cache()
    for name in "jaxonehot", "dense Optax":
        for task in tasks:
            if (name, task) != ("dense Optax", "forward"):
                rows[task, name] = measure(data, task, name, steps)
                gc.collect()
    check_agreement(data, rows)


if __name__ == "__main__":
    main()
