"""The training step in PyTorch and in FBGEMM. `start` takes the next batch."""

import importlib.util
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.steps.workloads import EPSILON, LEARNING_RATE, Batch, Workload
from benchmarks.torch_peer import TorchQueue, device

DEVICE = torch.device(device())
TORCH: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adam": lambda params: torch.optim.SparseAdam(params, LEARNING_RATE, eps=EPSILON),
    "adagrad": lambda params: torch.optim.Adagrad(params, LEARNING_RATE, eps=EPSILON),
    "sgd": lambda params: torch.optim.SGD(params, LEARNING_RATE),
}
FBGEMM = {"adagrad": "EXACT_ADAGRAD", "rowwise": "EXACT_ROWWISE_ADAGRAD"}

torch.set_flush_denormal(True)  # XLA does so too, and it only makes PyTorch faster.


def _tensor(array: np.ndarray | None, dtype: torch.dtype | None = None) -> Any:
    return None if array is None else torch.as_tensor(array, dtype=dtype, device=DEVICE)


def _backward(rows: torch.Tensor, target: torch.Tensor) -> None:
    (torch.nn.functional.mse_loss(rows.float(), target, reduction="sum") / 2).backward()


class PyTorch(TorchQueue):
    """`Embedding` or `EmbeddingBag` with `sparse=True`, and the optimizer's sparse path."""

    @staticmethod
    def supports(work: Workload) -> bool:
        return work.optimizer in TORCH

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

    def start(self) -> None:
        ids, bags, target = next(self._data)
        self._optimizer.zero_grad(set_to_none=True)
        first, *rest = (layer(i, *bags) for layer, i in zip(self._layers, ids, strict=True))
        _backward(sum(rest, first), target)
        self._optimizer.step()

    def tables(self) -> list[np.ndarray]:
        return [layer.weight.detach().float().cpu().numpy().copy() for layer in self._layers]


class Fbgemm(TorchQueue):
    """One fused kernel for all tables, with exact Adagrad and no bounds checks."""

    @staticmethod
    def supports(work: Workload) -> bool:
        """Its CPU kernel has neither Adam nor bfloat16 tables, and needs a width that 4 divides."""
        fits = work.optimizer in FBGEMM and work.dtype == "float32" and work.width % 4 == 0
        return fits and importlib.util.find_spec("fbgemm_gpu") is not None

    def __init__(self, work: Workload, batches: list[Batch]):
        with warnings.catch_warnings(action="ignore"):
            from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        if DEVICE.type == "cuda":
            place = ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA
        self._layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(height, work.width, *place) for height in work.heights],
            optimizer=ops.OptimType[FBGEMM[work.optimizer]],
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

    def start(self) -> None:
        ids, offsets, target = next(self._data)
        rows = self._layer(ids, offsets)
        _backward(rows if self._shape[1] == 1 else rows.view(self._shape).sum(1), target)

    def tables(self) -> list[np.ndarray]:
        return [weight.cpu().numpy().copy() for weight in self._layer.split_embedding_weights()]
