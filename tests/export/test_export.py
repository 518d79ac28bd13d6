"""What serves can be saved, for batches of any size, and run in another process.

`format_1.exported` holds the identity of `arguments()`, as `jax.export` wrote it. Its structure
must open for ever: never write it again. How long the program in it can run is for JAX to say.
"""

import collections
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.helpers import assert_close, spec

FORMAT_1 = Path(__file__).with_name("format_1.exported")
TABLE = np.float32(np.random.default_rng(0).normal(size=(700, 4)))
BIAS = np.where(np.arange(700) % 3, TABLE[:, 0], -np.inf)
(BATCH,) = jax.export.symbolic_shape("batch")


def saved_and_loaded(fun, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(fun))(*arguments).serialize())


def loss(hidden, ids):
    options = {"bias": BIAS, "label_smoothing": 0.1, "reduction": "mean", "block_size": 256}
    return joh.linear_cross_entropy(hidden, TABLE, 3 * ids[:, 0] + 1, **options)


SERVED = {
    "top_k": lambda queries, ids: joh.top_k(queries, TABLE, 3),
    "top_k of a quantized table": lambda queries, ids: joh.top_k(
        queries, joh.quantize(TABLE), 2, bias=BIAS, exclude=joh.MultiHot(ids, 700), block_size=99
    ),
    "top_k of sequences": lambda queries, ids: joh.top_k(jnp.stack([queries] * 2, 1), TABLE, 1),
    "loss": lambda hidden, ids: joh.linear_cross_entropy(hidden, TABLE, ids[:, 0]),
    "loss of bags": lambda hidden, ids: joh.linear_cross_entropy(
        hidden, TABLE, joh.MultiHot(ids, 700)
    ),
    "loss and its gradient": jax.value_and_grad(loss),
    "sampled loss": lambda hidden, ids: joh.sampled_cross_entropy(hidden, TABLE, ids[:, 0], [5, 9]),
    "cross_entropy": lambda logits, ids: joh.cross_entropy(logits, ids[:, 0] % 4),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_batch_of_any_size(name, rng):
    loaded = saved_and_loaded(SERVED[name], spec(BATCH, 4), spec(BATCH, 2, dtype=jnp.int32))
    for size in 1, 5:
        batch = np.float32(rng.normal(size=(size, 4))), np.int32(rng.integers(0, 200, (size, 2)))
        assert_close(loaded.call(*batch), jax.jit(SERVED[name])(*batch), atol=1e-5)


def named():
    return joh.ComponentArray(rate=0.5, layers=[{"w": np.ones((2, 2))}, (np.ones(1), np.ones(2))])


def arguments():
    ragged, ones = joh.MultiHot.from_rows([[4, 1], [], [0]], 5, [[1.0, 2.0], [], [3.0]]), np.ones(3)
    rounding = joh.lazy(joh.rowwise_adagrad(0.1), stochastic_rounding=jax.random.key(0))
    return {
        "one-hot": joh.OneHot([4, 1], 5),
        "padded": joh.MultiHot([[4, 1]], 5),
        "ragged": ragged,
        "transposed": ragged.reshape(3, 1, 5).T,
        "quantized": joh.quantize(TABLE[:3].reshape(3, 2, 2), 4),
        "sampler": joh.Sampler([1, 2, 3]),
        "vector": named(),
        "matrix": joh.ComponentMatrix(np.ones((8, 1)), named(), joh.ComponentArray(a=1.0)),
        "states": [tx.init(ones) for tx in (rounding, joh.accumulate(joh.ftrl(0.1), 2))],
    }


def test_our_types_are_arguments_and_results():
    loaded = saved_and_loaded(lambda tree: tree, arguments())
    assert_close(loaded.call(arguments()), arguments(), 0, 0)
    with pytest.raises(ValueError, match="same pytree structure"):
        loaded.call(arguments() | {"one-hot": joh.OneHot([4, 1], 6)})


def test_encodings_and_a_quantized_table_with_a_batch_of_any_size():
    def serve(table, x, seen):
        return joh.top_k(joh.pool(x, table, "mean"), table, 2, exclude=seen)

    batch = joh.MultiHot([[1, 5], [699, joh.PAD]], 700), joh.OneHot([5, 699], 700)
    shapes = jax.tree.map(lambda leaf: spec(BATCH, *leaf.shape[1:], dtype=leaf.dtype), batch)
    table = joh.quantize(TABLE)
    assert_close(saved_and_loaded(serve, table, *shapes).call(table, *batch), serve(table, *batch))


def test_names_from_a_class_are_refused_with_the_way_out():
    Point = collections.namedtuple("Point", "x y")
    p = joh.ComponentArray.from_tree(Point(np.ones(1), np.ones(2)))
    with pytest.raises(ValueError, match=r"came from a Point.*with_data"):
        saved_and_loaded(lambda p: p.x, p)


def test_format_1_opens():
    stored = jax.export.deserialize(bytearray(FORMAT_1.read_bytes()))
    assert stored.out_tree == jax.tree.structure(arguments())


COMPILE = """
arguments = joh.MultiHot(np.arange(600).reshape(6, 100), 700), np.ones((700, 4), np.float32)
compiled = jax.jit(lambda x, table: x @ table).lower(*arguments).compile()
assert ("jaxonehot_pool" in compiled.as_text()) == native.is_active()
pickle.dump((serialize_executable.serialize(compiled), arguments), sys.stdout.buffer)
"""

LOAD_AND_RUN = """
jax.config.update("jax_num_cpu_devices", 1)  # It raises once a back end has started.
saved, arguments = pickle.load(sys.stdin.buffer)
print(serialize_executable.deserialize_and_load(*saved)(*arguments).sum())
"""

IMPORTS = """
import pickle
import sys

import jax
import numpy as np
from jax.experimental import serialize_executable

import jaxonehot as joh
from jaxonehot import native
"""


def run(script, given=b""):
    # JAX cannot serialize a program that came from its cache.
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command, root = [sys.executable, "-c", IMPORTS + script], Path(__file__).parents[2]
    return subprocess.check_output(command, input=given, cwd=root, env=os.environ | settings)


def test_a_compiled_program_runs_in_a_process_that_has_only_imported_the_package():
    assert run(LOAD_AND_RUN, run(COMPILE)).strip() == b"2400.0"
