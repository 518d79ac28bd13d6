"""The same training step in each library. Calling one takes the next batch and waits for it."""

import importlib.util
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxonehot as joh
from benchmarks.steps.workloads import LEARNING_RATE, Batch, Workload

ON_GPU = jax.default_backend() == "gpu"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

# The libraries put epsilon in different places, so it is small enough not to matter.
EPSILON = 1e-12
OPTAX = {
    "adam": optax.adam(LEARNING_RATE, eps=EPSILON),
    "adagrad": optax.adagrad(LEARNING_RATE, initial_accumulator_value=0.0, eps=EPSILON**2),
    "sgd": optax.sgd(LEARNING_RATE),
}
TORCH: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adam": lambda params: torch.optim.SparseAdam(params, LEARNING_RATE, eps=EPSILON),
    "adagrad": lambda params: torch.optim.Adagrad(params, LEARNING_RATE, eps=EPSILON),
    "sgd": lambda params: torch.optim.SGD(params, LEARNING_RATE),
}

torch.set_flush_denormal(True)  # XLA does so too, and it only makes PyTorch faster.
torch.sparse.check_sparse_tensor_invariants.disable()


class Jax:
    """`form` is "step", "update" or "dense". All three share the loss, and donate their state."""

    def __init__(self, work: Workload, batches: list[Batch], form: str, in_scan: bool = False):
        tx = OPTAX[work.optimizer] if form == "dense" else joh.lazy(OPTAX[work.optimizer])
        value_and_grad = jax.value_and_grad if form == "dense" else joh.value_and_grad

        def loss_fn(tables: Any, inputs: Any, target: Any) -> Any:
            pairs = zip(inputs, tables, strict=True)
            rows = [table[x] if work.bag == 1 else x @ table for x, table in pairs]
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
        scanned = lambda carry, stack: jax.lax.scan(step, carry, stack)
        self._step = jax.jit(scanned if in_scan else step, donate_argnums=0)
        jax.block_until_ready((self._carry, data))

    @staticmethod
    def _inputs(work: Workload, batch: Batch) -> list[Any]:
        pairs = list(zip(batch.ids, work.heights, strict=True))
        if work.ragged:
            return [joh.MultiHot.from_offsets(ids, batch.offsets, height) for ids, height in pairs]
        if work.bag == 1:
            return [jnp.asarray(ids) for ids in batch.ids]
        values = None if batch.values is None else batch.values.reshape(work.batch, -1)
        return [joh.MultiHot(ids.reshape(work.batch, -1), n, values) for ids, n in pairs]

    def __call__(self) -> None:
        self._carry, loss = self._step(self._carry, next(self._data))
        self._carry[0][-1].block_until_ready()
        loss.block_until_ready()

    def tables(self) -> list[np.ndarray]:
        return [np.array(table, np.float32) for table in self._carry[0]]


def _tensor(array: np.ndarray | None, dtype: torch.dtype | None = None) -> Any:
    return None if array is None else torch.as_tensor(array, dtype=dtype, device=DEVICE)


def _backward(rows: torch.Tensor, target: torch.Tensor) -> None:
    (torch.nn.functional.mse_loss(rows.float(), target, reduction="sum") / 2).backward()


def _wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


class PyTorch:
    """`Embedding` or `EmbeddingBag` with `sparse=True`, and the optimizer's sparse path."""

    def __init__(self, work: Workload, batches: list[Batch]):
        layer, options = torch.nn.Embedding, {}
        if work.bag > 1:
            layer, options = torch.nn.EmbeddingBag, {"mode": "sum"}
        self._layers = [
            layer.from_pretrained(
                _tensor(t, getattr(torch, work.dtype)), False, sparse=True, **options
            )
            for t in work.tables()
        ]
        self._optimizer = TORCH[work.optimizer]([layer.weight for layer in self._layers])
        self._data = itertools.cycle(
            [
                (
                    [_tensor(ids, torch.int64) for ids in batch.ids],
                    (_tensor(batch.offsets), _tensor(batch.values)) if work.bag > 1 else (),
                    _tensor(batch.target),
                )
                for batch in batches
            ]
        )

    def __call__(self) -> None:
        ids, bags, target = next(self._data)
        self._optimizer.zero_grad(set_to_none=True)
        first, *rest = (layer(i, *bags) for layer, i in zip(self._layers, ids, strict=True))
        _backward(sum(rest, first), target)
        self._optimizer.step()
        _wait()

    def tables(self) -> list[np.ndarray]:
        return [layer.weight.detach().float().cpu().numpy().copy() for layer in self._layers]


class Fbgemm:
    """One fused kernel for all tables, with exact Adagrad and no bounds checks."""

    @staticmethod
    def supports(work: Workload) -> bool:
        """Its CPU kernel has neither Adam nor bfloat16 tables, and needs a width that 4 divides."""
        fits = work.optimizer == "adagrad" and work.dtype == "float32" and work.width % 4 == 0
        return fits and importlib.util.find_spec("fbgemm_gpu") is not None

    def __init__(self, work: Workload, batches: list[Batch]):
        with warnings.catch_warnings(action="ignore"):
            from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        if ON_GPU:
            place = ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA
        self._layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(height, work.width, *place) for height in work.heights],
            optimizer=ops.OptimType.EXACT_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=EPSILON,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
            device=DEVICE,
        )
        for weight, table in zip(self._layer.split_embedding_weights(), work.tables(), strict=True):
            weight.copy_(_tensor(table))
        self._shape = work.batch, len(work.heights), work.width
        self._data = itertools.cycle([self._inputs(batch) for batch in batches])

    @staticmethod
    def _inputs(batch: Batch) -> tuple[Any, ...]:
        size, count = len(batch.ids[0]), len(batch.ids)
        offsets = np.append([batch.offsets + size * t for t in range(count)], size * count)
        return (
            _tensor(np.concatenate(batch.ids), torch.int64),
            _tensor(offsets),
            _tensor(batch.target),
        )

    def __call__(self) -> None:
        ids, offsets, target = next(self._data)
        rows = self._layer(ids, offsets)
        _backward(rows if self._shape[1] == 1 else rows.view(self._shape).sum(1), target)
        _wait()

    def tables(self) -> list[np.ndarray]:
        return [weight.cpu().numpy().copy() for weight in self._layer.split_embedding_weights()]
