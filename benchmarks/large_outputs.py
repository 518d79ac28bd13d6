"""`linear_cross_entropy` and `top_k`, beside their plain forms and PyTorch.

Run `python -m benchmarks.large_outputs`. The plain forms need about 8 GB of memory.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxonehot as joh
from benchmarks.timing import interleave, machine
from benchmarks.torch_peer import TorchQueue, has_torch, tensor, torch

# Examples, classes and width. The matmuls are a small part of the first, and most of the second.
LOSS_SHAPES = [(2048, 250_000, 64), (2048, 32_768, 512)]
SEARCH_SHAPE = 1024, 250_000, 64
MEMORY_SHAPE = 8192, 250_000, 1024

LOSSES = {
    "jaxonehot": functools.partial(joh.linear_cross_entropy, reduction="mean"),
    "Plain JAX": lambda h, table, ids: joh.cross_entropy(h @ table.T, ids, reduction="mean"),
}
SEARCHES = {
    "jaxonehot": joh.top_k,
    "Plain JAX": lambda queries, table, k: jax.lax.top_k(queries @ table.T, k),
}


def random_layer(examples, classes, width):
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((examples, width), np.float32)
    table = rng.standard_normal((classes, width), np.float32) / width**0.5
    return hidden, table, rng.integers(classes, size=examples)


def jax_call(fun, *arrays):
    fun, arrays = jax.jit(fun), list(map(jnp.asarray, arrays))
    return lambda: jax.block_until_ready(fun(*arrays))


def torch_loss(hidden, table, ids, options):
    layer, ids = [tensor(array).requires_grad_() for array in (hidden, table)], tensor(ids)

    def call():
        loss = torch.nn.functional.linear_cross_entropy(*layer, ids, options=options)
        gradients = torch.autograd.grad(loss, layer)
        TorchQueue().wait()
        return loss.detach(), gradients

    return call


def torch_search(queries, table, k):
    queries, table = tensor(queries), tensor(table)

    def call():
        best = tuple(torch.topk(queries @ table.T, k))
        TorchQueue().wait()
        return best

    return call


def loss_contenders(shape):
    layer = random_layer(*shape)
    calls = {name: jax_call(jax.value_and_grad(f, (0, 1)), *layer) for name, f in LOSSES.items()}
    if has_torch():
        # PyTorch would choose chunks of a few examples here. These have our bound on memory.
        chunks = {"batch_chunk_size": shape[0] // 16, "chunking_method": None}
        calls["PyTorch"] = torch_loss(*layer, None)
        calls["PyTorch, 16 chunks"] = torch_loss(
            *layer, torch.nn.LinearCrossEntropyOptions(**chunks)
        )
    return calls


def search_contenders(k):
    layer = random_layer(*SEARCH_SHAPE)[:2]
    calls = {name: jax_call(functools.partial(f, k=k), *layer) for name, f in SEARCHES.items()}
    if has_torch():
        calls["PyTorch"] = torch_search(*layer, k)
    return calls


def float_results(call):
    """Ids are left out, since rounding may swap two that nearly tie."""
    leaves = [leaf.cpu() if hasattr(leaf, "cpu") else leaf for leaf in jax.tree.leaves(call())]
    return [array for array in map(np.asarray, leaves) if array.dtype.kind == "f"]


def report(task, contenders):
    ours, *others = map(float_results, contenders.values())
    for theirs in others:
        for got, expected in zip(ours, theirs, strict=True):
            assert np.linalg.norm(got - expected) < 5e-3 * np.linalg.norm(expected)
    timings = interleave(contenders, rounds=2, calls=2)
    for name, timing in timings.items():
        print(f"| {task} | {name} | {timing} | {timing.median / timings['jaxonehot'].median:.2f} |")


def report_memory():
    examples, classes, width = MEMORY_SHAPE
    layer = [jax.ShapeDtypeStruct((count, width), jnp.float32) for count in (examples, classes)]
    ids = jax.ShapeDtypeStruct((examples,), jnp.int32)
    print(f"\nTemporaries in MB for {describe(MEMORY_SHAPE)}, as compiled:")
    for name in LOSSES:
        loss = jax.jit(jax.value_and_grad(LOSSES[name], (0, 1))).lower(*layer, ids)
        search = jax.jit(SEARCHES[name], static_argnums=2).lower(*layer, 100)
        sizes = [each.compile().memory_analysis().temp_size_in_bytes for each in (loss, search)]
        print(f"{name}: loss and gradients {sizes[0] / 1e6:,.0f}, top 100 {sizes[1] / 1e6:,.0f}")


def describe(shape):
    return "{:,} x {:,}, width {:,}".format(*shape)


def main():
    print(f"All in float32. {machine('torch')}\n")
    print("| Task | Form | ms, median (quartiles) | Over ours |\n|---|---|---|---|")
    for shape in LOSS_SHAPES:
        report(f"Loss and gradients, {describe(shape)}", loss_contenders(shape))
    for k in (10, 100):
        report(f"Top {k}, {describe(SEARCH_SHAPE)}", search_contenders(k))
    report_memory()


if __name__ == "__main__":
    main()
