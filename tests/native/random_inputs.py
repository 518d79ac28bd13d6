"""Calls the core's handlers directly on seeded inputs, with no Python check in between.

Ids and segments may be anything, and are compared with NumPy. Damaged settings must give an error
or some result. `make test-sanitized` runs this file under AddressSanitizer and UBSan. It prints a
digest of the results, which must not depend on the threads or the instruction set.
"""

import contextlib
import functools
import hashlib
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxonehot as joh
from jaxonehot._kernels import Entries, IndexedSlices, RowProgram, Write
from jaxonehot._kernels.native import calls, library
from jaxonehot._kernels.native.translation import translate
from jaxonehot._kernels.row_program import TableUpdate

EXTREMES = [-(2**31), -1, 2**31 - 1]


def numbers_below(rng, limit, shape):
    """Mostly below `limit`, with the low ones repeated, and some far outside."""
    numbers = (limit * rng.random(shape) ** 3).astype(np.int32)
    outside = rng.choice([*EXTREMES, limit, limit + 1], shape).astype(np.int32)
    return np.where(rng.random(shape) < 0.1, outside, numbers)


def random_bags(rng, height, num_bags, bag_size):
    """The entries, and the bag and weight of each id."""
    ids = numbers_below(rng, height, (num_bags, bag_size))
    bags = np.arange(num_bags).repeat(bag_size)
    segments = None
    if rng.random() < 0.5:
        ids = ids.ravel()
        segments = numbers_below(rng, num_bags, ids.size)
        bags = segments = np.sort(segments) if rng.random() < 0.7 else segments
    weights = rng.normal(size=ids.shape).astype(np.float32) if rng.random() < 0.5 else None
    factors = np.ones(ids.size, np.float32) if weights is None else weights.ravel()
    counts = (ids.ravel() >= 0) & (ids.ravel() < height) & (bags >= 0) & (bags < num_bags)
    return Entries(ids, weights, segments), ids.ravel()[counts], bags[counts], factors[counts, None]


def rule(row_id, gradient, old, rate):
    """It uses whole rows, a number for each row, a shared row, and a result."""
    moved = old.astype(jnp.float32) - rate * gradient
    return [moved.astype(old.dtype), jnp.max(gradient), gradient]


def check_one(rng, is_large):
    """Sums are taken in the order of the ids, so NumPy's are equal bit for bit."""
    core = library.loaded()
    width = int(rng.choice([1, 3, 16, 37, 64, 130] if is_large else [1, 2, 15, 64, 81, 700]))
    height = int(rng.choice([300, 70_000] if is_large else [1, 2, 9, 5000]))
    num_bags, bag_size = (4000, 20) if is_large else rng.integers(1, 14, 2).tolist()
    dtype = [jnp.float32, jnp.bfloat16, jnp.float16][rng.integers(3)]
    table = rng.standard_normal((height, width), np.float32).astype(dtype)
    rows = rng.standard_normal((num_bags, width), np.float32)
    rate = rng.standard_normal(width, np.float32)
    entries, ids, bags, factors = random_bags(rng, height, num_bags, bag_size)
    row_ids = rng.permutation(np.unique(entries.ids))
    new_rows = rng.standard_normal((len(row_ids), width), np.float32).astype(dtype)

    writes = [Write(0, adds=False), Write(1, adds=True)]
    program = RowProgram.trace(rule, [np.int32(0), rows[0], table[0], rate], [0], writes)
    places = min(entries.ids.size, height)

    @jax.jit
    def run(table, entries, rows, row_ids, new_rows):
        gradient = (IndexedSlices(entries.ids, rows, entries.weights, entries.segments),)
        tables = [table, jnp.zeros(height)]
        update = TableUpdate(program, height, gradient, tables, [rate], None, False, places, 0)
        return (
            calls.pool(core, table, entries, (num_bags,)),
            calls.read_rows(core, table, row_ids),
            calls.write_rows(core, table, row_ids, new_rows),
            *jax.tree.leaves(calls.update_rows(core, update, translate(program))),
        )

    pooled = np.zeros((num_bags, width), np.float32)
    np.add.at(pooled, bags, factors * table[ids].astype(np.float32))
    is_row = (row_ids >= 0) & (row_ids < height)
    read = np.where(is_row[:, None], table[row_ids.clip(0, height - 1)], dtype(0))
    written = table.copy()
    written[row_ids[is_row]] = new_rows[is_row]
    gradient = np.zeros((height + 1, width), np.float32)
    np.add.at(gradient, ids, factors * rows[bags])
    stepped = (table.astype(np.float32) - rate * gradient[:-1]).astype(dtype)
    distinct = np.append(np.unique(ids), [height] * places)[:places].astype(np.int32)

    results = jax.device_get(run(table, entries, rows, row_ids, new_rows))
    expected = pooled, read, written, stepped, gradient[:-1].max(1), distinct, gradient[distinct]
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.float64(result), np.float64(right))
    return results


def check_packed(rng):
    """A wrong width must be refused, and never read past a row."""
    width, height = int(rng.choice([1, 2, 15, 33, 64, 129])), int(rng.choice([1, 9, 5000]))
    num_bags, bag_size = rng.choice([1, 13, 300], 2).tolist()
    table = joh.quantize(rng.standard_normal((height, width), np.float32), int(rng.choice([8, 4])))
    entries, ids, bags, factors = random_bags(rng, height, num_bags, bag_size)
    pool = jax.jit(lambda table, entries: calls.pool(library.loaded(), table, entries, (num_bags,)))

    expected = np.zeros((num_bags, width))
    np.add.at(expected, bags, factors * np.float64(table.todense())[ids])
    result = np.asarray(pool(table, entries))
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())

    too_wide = type(table)(table.data, table.bits, (width + 2,))
    with np.testing.assert_raises_regex((jax.errors.JaxRuntimeError, ValueError), "do not fit"):
        pool(too_wide, entries).block_until_ready()
    return result


def check_computed_rows(rng):
    """Each id leads to its own row of the short table, or past its end."""
    width, height = int(rng.choice([1, 3, 16, 37, 130])), int(rng.choice([1, 9, 5000]))
    table = rng.standard_normal((height, width), np.float32)
    scales = rng.standard_normal(height, np.float32)
    ids = numbers_below(rng, height, rng.choice([1, 13, 300], 2))
    rule = lambda row_id, gradient, row, scale: [row * scale]
    program = RowProgram.trace(rule, [np.int32(0), table[0], table[0], scales[0]], [0, 1])
    run = functools.partial(calls.compute_rows, library.loaded(), translate(program), table[0])
    rows, places = jax.device_get(jax.jit(run)([table, scales], ids, []))

    is_row = (ids >= 0) & (ids < height)
    np.testing.assert_array_equal(places[~is_row], ids.size)
    np.testing.assert_array_equal(rows[places[is_row]], (table * scales[:, None])[ids[is_row]])
    return places


def call_with_damage(rng):
    """An update with random instructions, whose settings or operands are sometimes wrong."""
    core = library.loaded()
    width = int(rng.choice([1, 5, 48]))
    code = np.zeros((12, 14), np.int32)
    code[:, 0] = rng.integers(0, len(core.op_numbers), 12)
    code[::2, 0] = rng.integers(0, core.op_numbers["add"], 6)
    code[:, [2, 4, 5]] = rng.integers(0, 2, (12, 3))
    code[:, 3] = rng.integers(0, np.arange(13, 1, -1))
    code[:, 6::2] = rng.choice([0, 7, 299], (12, 4))
    code[:, 7::2] = rng.choice([0, -1, 21], (12, 4))
    header = [1, 300, rng.choice([1, 7, 128]), 2, 0, 299]
    settings = {
        "height": np.int64(90),
        "forms": np.int32([3]),
        "written": np.int32([0]),
        "assembly": np.int32([*header, *code.ravel()]),
        "num_tables": np.int32(1),
    }
    ids, segments = numbers_below(rng, 90, 200), numbers_below(rng, 7, 200)
    floats = lambda *shape: np.ones(shape, np.float32)
    operands = [
        floats(90, width),
        floats(7, width),
        ids,
        floats(200),
        segments,
        floats(9),
        floats(),
        floats(width),
    ]
    results = [floats(90, width), np.zeros(90, np.int32), floats(90, width)]

    kind = rng.integers(4)
    if kind == 1:
        name = rng.choice(list(settings))
        damaged = np.array(settings[name])
        damaged.flat[int(damaged.size ** rng.random()) - 1] = rng.choice(
            [*EXTREMES, 0, 1, 2, 4, 91]
        )
        settings[name] = damaged[()]
    elif kind > 1:
        arrays = operands if kind == 2 else results
        position = rng.integers(1, len(arrays))
        shape = rng.choice([0, 1, 3, 90], rng.integers(3))
        arrays[position] = np.ones(shape, rng.choice([np.float32, np.int32, np.int8]))

    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    call = jax.ffi.ffi_call("jaxonehot_update_rows", types, input_output_aliases={0: 0})
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        jax.block_until_ready(call(*operands, **settings))
        return True
    return False


def main(count):
    digest = hashlib.sha256()
    rng = np.random.default_rng(0)
    for number in range(count):
        for result in check_one(rng, is_large=number % 4 == 0):
            digest.update(result.tobytes())
        digest.update(check_packed(rng).tobytes())
        digest.update(check_computed_rows(rng).tobytes())
    accepted = [call_with_damage(rng) for _ in range(3 * count)]
    assert any(accepted) and not all(accepted)
    print(library.loaded().instruction_set, digest.hexdigest())


if __name__ == "__main__":
    main(int(sys.argv[1]))
