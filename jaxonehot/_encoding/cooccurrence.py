"""`x.T @ y` for two encodings: each pair of entries that share an example adds to one cell.

An example with the entries `{0: 2.0, 3: 1.0}` in `x` and `{1: 5.0}` in `y` adds 10 to the cell
`[0, 1]` and 5 to the cell `[3, 1]`.

Narrow padded bags list their pairs at once. Other bags have too many for that, or a number that
only the compiled program knows, so a loop takes a few at a time. JAX cannot transpose such a loop.
But the sum of `x_weight * y_weight * cell` over the pairs is linear in each of its three factors,
so one primitive, which sums any two of them into the third, is its own derivative and transpose.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonehot._core.ids import PAD, is_bad, is_class, past_the_end, poison
from jaxonehot._core.sharding import partitioned, vary_like
from jaxonehot._encoding.bags import Bags, Padded
from jaxonehot._encoding.flat import Flat
from jaxonehot._kernels import Backend, register_lowering, warn_if_slow_to_collide

Shape = tuple[int, int]

# Pairs are listed at once while they are at most this many times the entries.
_FEW_PAIRS = 4
_PAIRS_A_STEP = 2**17
_WIDEST_TILE = 8
# The three factors, in the order in which the primitive takes them.
_X, _Y, _CELLS = range(3)

pairs_p = Primitive("jaxonehot_pairs")
"""Takes the `_Runs` of x and of y, and the two factors that are not `wanted`."""


class _Runs(NamedTuple):
    """Entries without padding. Those of bag `i` are the `lengths[i]` that begin at `starts[i]`."""

    ids: Array
    starts: Array
    lengths: Array


@jax.jit(static_argnums=(2, 3))
def cross_product(x: Bags, y: Bags, shape: Shape, dtype: np.dtype) -> Array:
    """`x.T @ y` in the wide `dtype`, for bags of one batch shape. A bad id makes it all NaN."""

    def run(x: Bags, y: Bags) -> Array:
        is_spoiled = _has_bad_id(x, shape[0]) | _has_bad_id(y, shape[1])
        add = _add_at_once
        if not _has_few_pairs(x, y):
            add = _add_in_steps
            x, y = _condensed(x, shape[0], dtype), _condensed(y, shape[1], dtype)
        # Ones are counted as integers, since a float32 counter stops at 2**24.
        is_count = x.weights is None and y.weights is None
        sums = add(x, y, shape, np.dtype(np.int32) if is_count else dtype).astype(dtype)
        if jnp.issubdtype(dtype, jnp.integer):
            return poison(sums, is_spoiled)
        return sums + poison(jnp.zeros((), dtype), is_spoiled)

    return partitioned(run, x, y, out_specs=jax.P)


def _has_few_pairs(x: Bags, y: Bags) -> bool:
    if not (isinstance(x, Padded) and isinstance(y, Padded)):
        return False
    widths = x.ids.shape[-1], y.ids.shape[-1]
    return math.prod(widths) <= _FEW_PAIRS * sum(widths)


def _condensed(bags: Bags, num_classes: int, dtype: np.dtype) -> Bags:
    """Bags that are wider than the classes, with repeated ids added up to make fewer pairs."""
    num_bags = bags.num_rows if isinstance(bags, Flat) else math.prod(bags.shape)
    if not 0 < num_bags * num_classes < bags.ids.size:
        return bags
    dense = lambda weights: dataclasses.replace(bags, weights=weights).dense(num_classes)  # type: ignore[type-var]
    is_present = dense(None) > 0
    classes = lax.broadcasted_iota(bags.ids.dtype, is_present.shape, is_present.ndim - 1)
    return Padded(jnp.where(is_present, classes, PAD), dense(_weights(bags, dtype)))


def _has_bad_id(bags: Bags, num_classes: int) -> Array:
    ids = bags.selected_ids() if isinstance(bags, Flat) else bags.ids
    return is_bad(ids, num_classes).any()


def _weights(bags: Bags, dtype: np.dtype) -> Array:
    if bags.weights is None:
        return jnp.ones_like(bags.ids, dtype)
    return jnp.where(bags.ids == PAD, 0, bags.weights.astype(dtype))


def _add_at_once(x: Bags, y: Bags, shape: Shape, dtype: np.dtype) -> Array:
    rows = past_the_end(x.ids, shape[0])[..., :, None]
    columns = past_the_end(y.ids, shape[1])[..., None, :]
    terms = _weights(x, dtype)[..., :, None] * _weights(y, dtype)[..., None, :]
    return _add(jnp.zeros(shape, dtype), (rows, columns), terms)


def _add(sums: Array, places: Any, terms: Array) -> Array:
    warn_if_slow_to_collide(terms)
    return sums.at[places].add(terms, mode="drop", wrap_negative_indices=False)


def _add_in_steps(x: Bags, y: Bags, shape: Shape, dtype: np.dtype) -> Array:
    if not (x.ids.size and y.ids.size and math.prod(x.shape) and math.prod(shape)):
        return jnp.zeros(shape, dtype)
    x_runs, x_weights = _packed(x, shape[0], dtype)
    y_runs, y_weights = _packed(y, shape[1], dtype)
    operands = (*x_runs, *y_runs, x_weights, y_weights)
    tile = _tile_width(x), _tile_width(y)
    return pairs_p.bind(*vary_like(operands, operands), wanted=_CELLS, shape=shape, tile=tile)


def _packed(bags: Bags, num_classes: int, dtype: np.dtype) -> tuple[_Runs, Array]:
    """The entries and their weights, without padding, of which `batches` puts much in one bag."""
    is_live = is_class(bags.ids, num_classes)
    size = is_live.size
    lengths = bags.reduce("sum", is_live.astype(jnp.int32))
    starts = jnp.cumsum(lengths, dtype=jnp.int32).reshape(lengths.shape) - lengths
    places = jnp.where(is_live.ravel(), jnp.cumsum(is_live, dtype=jnp.int32) - 1, size)

    def pack(entries: Array) -> Array:
        return jnp.zeros(size, entries.dtype).at[places].add(entries.ravel(), mode="drop")

    runs = _Runs(pack(bags.ids), bags.arrange(starts).ravel(), bags.arrange(lengths).ravel())
    if bags.weights is None:
        return runs, jnp.ones(size, dtype)
    return runs, pack(bags.weights.astype(dtype))


def _tile_width(bags: Bags) -> int:
    """How many entries of a bag to take together. Wide tiles are quick to find, but half empty."""
    if isinstance(bags, Flat):
        return int(np.clip(bags.size // max(2 * bags.num_rows, 1), 1, _WIDEST_TILE))
    return min(bags.ids.shape[-1], _WIDEST_TILE)


def _sum_over_pairs(*operands: Array, wanted: int, shape: Shape, tile: Shape) -> Array:
    """The loop behind `pairs_p`.

    The pairs of one example form a rectangle, with its entries of x down and those of y across. The
    rectangles are cut into tiles of one shape, and all tiles are numbered in order. Each step takes
    the next `step_size` tiles, so it has a static shape whatever the lengths of the bags.
    """
    x, y, factors = _unpacked(operands, wanted)
    tiles_down = -(-x.lengths // tile[0])
    tiles_across = -(-y.lengths // tile[1])
    counts = tiles_down.astype(np.int64) * tiles_across
    step_size = min(_PAIRS_A_STEP // math.prod(tile), x.ids.size * y.ids.size)
    ends = jnp.cumsum(counts)
    spare_ends = jnp.pad(ends, (0, step_size), mode="edge")

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first_bag, first_tile, sums = carry
        # A step ends after `step_size` tiles, or after as many bags if some of those are empty.
        near_ends = lax.dynamic_slice_in_dim(spare_ends, first_bag, step_size)
        stop = jnp.minimum(first_tile + step_size, near_ends[-1])
        # Counting the bags that end at or before each tile gives the bag that the tile is in.
        opened = jnp.zeros(step_size, np.int32).at[near_ends - first_tile].add(1, mode="drop")
        bags = first_bag + jnp.cumsum(opened, dtype=np.int32)
        tiles = first_tile + jnp.arange(step_size)

        within_bag = tiles - _read(ends - counts, bags)
        across = jnp.maximum(_read(tiles_across, bags), 1).astype(np.int64)
        x_places, x_live = _tile(x, bags, lax.div(within_bag, across), tile[0])
        y_places, y_live = _tile(y, bags, lax.rem(within_bag, across), tile[1])
        x_places, y_places = x_places[:, :, None], y_places[:, None, :]
        is_live = (tiles < stop)[:, None, None] & x_live[:, :, None] & y_live[:, None, :]

        places = [x_places, y_places, (_read(x.ids, x_places), _read(y.ids, y_places))]
        first, second = (_read(factor, places[i]) for i, factor in factors.items())
        terms = jnp.where(is_live, first * second, 0)
        # An entry of x meets a row of the tile, and an entry of y a column.
        terms = terms.sum([(2,), (1,), ()][wanted], terms.dtype, keepdims=True)
        sums = _add(sums, places[wanted], terms)
        return first_bag + (near_ends <= stop).sum(), stop, sums

    zeros = jnp.zeros(_shapes(x, y, shape)[wanted], operands[-1].dtype)
    start = vary_like((jnp.int64(0), jnp.int64(0), zeros), operands)
    return lax.while_loop(lambda carry: carry[1] < ends[-1], step, start)[-1]


def _tile(runs: _Runs, bags: Array, numbers: Array, width: int) -> tuple[Array, Array]:
    """The places of the entries in one tile of each bag, and which of them lie within the bag."""
    offsets = numbers.astype(np.int32)[:, None] * width + jnp.arange(width, dtype=np.int32)[None]
    return _read(runs.starts, bags)[:, None] + offsets, offsets < _read(runs.lengths, bags)[:, None]


def _read(array: Array, places: Any) -> Array:
    return array.at[places].get(mode="clip", wrap_negative_indices=False)


def _unpacked(operands: Sequence[Any], wanted: int) -> tuple[_Runs, _Runs, dict[int, Any]]:
    given = [factor for factor in (_X, _Y, _CELLS) if factor != wanted]
    return _Runs(*operands[:3]), _Runs(*operands[3:6]), dict(zip(given, operands[6:], strict=True))


def _shapes(x: _Runs, y: _Runs, shape: Shape) -> list[tuple[int, ...]]:
    return [x.ids.shape, y.ids.shape, shape]


def _result_type(*operands: Any, wanted: int, shape: Shape, tile: Shape) -> Any:
    x, y, _ = _unpacked(operands, wanted)
    shape_wanted = _shapes(x, y, shape)[wanted]
    sharding = operands[-1].sharding.update(spec=jax.P(*[None] * len(shape_wanted)))
    return operands[-1].update(shape=shape_wanted, sharding=sharding, weak_type=False)


def _jvp(slot: int, tangent: Array, *operands: Array, **params: Any) -> Array:
    return pairs_p.bind(*operands[:slot], tangent, *operands[slot + 1 :], **params)


def _transpose(cotangent: Any, *operands: Any, wanted: int, **params: Any) -> list[Any]:
    x, y, factors = _unpacked(operands, wanted)
    (linear,) = (i for i, factor in factors.items() if ad.is_undefined_primal(factor))
    known = factors | {wanted: ad.instantiate_zeros(cotangent)}
    others = [known[i] for i in sorted(known) if i != linear]
    result = pairs_p.bind(*x, *y, *others, wanted=linear, **params)
    return [None] * 6 + [result if i == linear else None for i in factors]


def _batch(operands: Any, axes: Any, *, wanted: int, shape: Shape, tile: Shape) -> tuple[Any, int]:
    """A batch of products is one product with more bags, whose results are stacked by rows."""
    count = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    stacks = [batching.bdim_at_front(*pair, count) for pair in zip(operands, axes, strict=True)]
    x, y, factors = _unpacked(stacks, wanted)
    one_result = [x.ids.shape[1:], y.ids.shape[1:], shape][wanted]
    if not count:
        return jnp.zeros((0, *one_result), stacks[-1].dtype), 0
    problem = np.arange(count, dtype=np.int32)[:, None]
    x = _Runs(x.ids + problem * shape[0], x.starts + problem * x.ids.shape[1], x.lengths)
    y = y._replace(starts=y.starts + problem * y.ids.shape[1])
    joined = [lax.collapse(stack, 0, 2) for stack in (*x, *y, *factors.values())]
    result = pairs_p.bind(*joined, wanted=wanted, shape=(count * shape[0], shape[1]), tile=tile)
    return result.reshape(count, *one_result), 0


def _lower(_: Backend, ctx: Any, *operands: Any, **params: Any) -> Any:
    # Pairs are numbered in 64 bits, since a few million entries can make more than 2**31 of them.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(_sum_over_pairs, multiple_results=False)(ctx, *operands, **params)


pairs_p.def_abstract_eval(_result_type)
ad.defjvp(pairs_p, *[None] * 6, functools.partial(_jvp, 6), functools.partial(_jvp, 7))
ad.primitive_transposes[pairs_p] = _transpose
batching.primitive_batchers[pairs_p] = _batch
register_lowering(pairs_p, _lower)
