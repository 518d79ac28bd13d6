"""Pooling a table of 8 or 4 bits on a CPU, beside FBGEMM's kernel and beside float32.

    python -m benchmarks.quantized

FBGEMM's kernel is timed by both of its routes: its own inference layer, and PyTorch's operator.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxonehot as joh
from benchmarks.steps.workloads import Batch, Workload
from benchmarks.timing import interleave, machine
from benchmarks.torch_peer import torch
from jaxonehot import native

WORKLOADS = [
    Workload("Zipf ids, width 64", "none"),
    Workload("Uniform ids, width 64", "none", zipf=False),
    Workload("Ragged Zipf bags, width 64", "none", ragged=True),
    Workload("Zipf ids, width 16", "none", width=16),
    Workload("Zipf ids, width 256", "none", width=256),
]

Pool = Callable[[], Any]
"""Pools the next batch, and waits for the result."""

pool = jax.jit(joh.pool)


def ours(work: Workload, batches: list[Batch], table: Any) -> Pool:
    def bags(batch: Batch) -> joh.MultiHot:
        if work.ragged:
            return joh.MultiHot.from_offsets(batch.ids[0], batch.offsets, len(table))
        return joh.MultiHot(batch.ids[0].reshape(work.batch, -1), len(table))

    data = itertools.cycle(jax.device_put(list(map(bags, batches))))
    return lambda: pool(next(data), table).block_until_ready()


def tensors(batches: list[Batch]) -> "itertools.cycle[list[Any]]":
    """The ids of each batch, and its offsets with the last one."""
    pairs = [(batch.ids[0], np.append(batch.offsets, len(batch.ids[0]))) for batch in batches]
    return itertools.cycle([[torch.tensor(x, dtype=torch.int32) for x in pair] for pair in pairs])


def fbgemm_layer(batches: list[Batch], table: np.ndarray, bits: int) -> Pool:
    with warnings.catch_warnings(action="ignore"):
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as ops

    layer = ops.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("table", *table.shape, ops.SparseType[f"INT{bits}"], ops.EmbeddingLocation.HOST)],
        device="cpu",
        bounds_check_mode=ops.BoundsCheckMode.NONE,
        output_dtype=ops.SparseType.FP32,
    )
    layer.initialize_weights()
    rows = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.tensor(table), bits)
    layer.assign_embedding_weights([(rows[:, :-4], rows[:, -4:])])
    data = tensors(batches)
    return lambda: layer(*next(data))


def pytorch_operator(batches: list[Batch], table: np.ndarray, bits: int) -> Pool:
    prefix = f"embedding_bag_{'byte' if bits == 8 else '4bit'}"
    rows = getattr(torch.ops.quantized, f"{prefix}_prepack")(torch.tensor(table))
    operator = getattr(torch.ops.quantized, f"{prefix}_rowwise_offsets")
    data = tensors(batches)
    return lambda: operator(rows, *next(data), include_last_offset=True)


def check(contenders: dict[str, Pool], bits: int) -> None:
    """Each rounds in its own way, so their first sums agree to within a few steps."""
    sums = {name: np.asarray(call()) for name, call in contenders.items()}
    exact = sums.pop("float32")
    for name, result in sums.items():
        if np.linalg.norm(result - exact) > 2 * np.linalg.norm(exact) / (2**bits - 1):
            raise SystemExit(f"At {bits} bits, {name} disagrees with float32.")


def measure(work: Workload, bits: int) -> list[str]:
    (table,), batches = work.tables(), work.batches(64)
    contenders = {
        "ours": ours(work, batches, joh.quantize(table, bits)),
        "float32": ours(work, batches, jnp.asarray(table)),
        "layer": fbgemm_layer(batches, table, bits),
        "operator": pytorch_operator(batches, table, bits),
    }
    check(contenders, bits)
    times = interleave(contenders, rounds=8, calls=15)
    speeds = [f"{times[peer].median / times['ours'].median:.2f}" for peer in ("layer", "operator")]
    cells = [f"{timing.median * 1e3:.2f}" for timing in times.values()]
    return [work.title, str(bits), *cells, *speeds]


def main() -> None:
    print(f"{machine('torch', 'fbgemm_gpu-cpu')}. Back end: {native.describe()}.")
    print("1,024 bags of 32 ids in 1,000,000 rows. Median ms a call.\n")
    print("| Bags | Bits | Ours | In float32 | Layer | Operator | x layer | x operator |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for work, bits in itertools.product(WORKLOADS, (8, 4)):
        print("|", " | ".join(measure(work, bits)), "|", flush=True)


if __name__ == "__main__":
    main()
