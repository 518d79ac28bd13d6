"""A softmax over each example's target and a few sampled classes, and a sampler for those."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import padded, wide_dtype
from jaxonehot._core.ids import PAD, canonical_ids, id_dtype, is_bad, is_class, poison, static_count
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.bags import is_concrete
from jaxonehot._encoding.base import Encoding, show
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._kernels import read_rows_clipped
from jaxonehot._losses.cross_entropy import (
    LossReduction,
    as_target,
    check_reduction,
    reduced,
    reduced_spec,
)
from jaxonehot._losses.output_layer import (
    OutputLayer,
    allowed_rows,
    as_factors,
    for_each_class,
)

_NAME = "sampled_cross_entropy"


def sampled_cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    target: Any,
    negatives: Any,
    *,
    bias: ArrayLike | None = None,
    log_q: ArrayLike | None = None,
    reduction: LossReduction = "none",
    padding: int = PAD,
    check: bool = True,
) -> Array:
    """The cross-entropy of a softmax over each example's target and the shared `negatives`.

    The logit of a class is `hidden @ table[class] + bias[class] - log_q[class]`. Only those rows
    are read, so `grad` gives a `RowSparse` for the table and the bias. It is a loss to train
    with, and lower than the exact one: score a model with `linear_cross_entropy`.

    This is the formula of TensorFlow's `sampled_softmax_loss`, with accidental hits removed and
    draws made with replacement. To take the negatives from the batch, pass the flattened targets,
    with the log of their frequencies as `log_q`. To give each example its own, `vmap` the loss.

    Args:
        hidden: A vector for each example, of shape `(..., width)`.
        table: A row for each class, of shape `(num_classes, width)`.
        target: Integer ids of shape `(...)`, or a `OneHot`. A padded example has loss and
            gradient 0, and does not count in the mean.
        negatives: A vector of ids, as from `Sampler.sample`. One that is padding, equals an
            example's target, or has a `bias` or a `log_q` of `-inf` is left out. One that is
            repeated counts each time. A bad traced one gives NaN for all examples but padded ones.
        bias: A number for each class.
        log_q: Each class's log probability of being drawn, as in `Sampler.log_q`. Leave it out
            only if all are equal. It gets no gradient. A target at `-inf` has a loss of 0, which
            counts in the mean, and is never learned.
        reduction: "none", "sum" or "mean". The mean of nothing is 0.
        padding: An integer id that, like `PAD`, marks a target or a negative to leave out.
        check: Whether `checkify` can report a traced id that is out of range.

    >>> loss = lambda table: joh.sampled_cross_entropy(jnp.ones(2), table, 7, [3, 7, joh.PAD])
    >>> value, gradient = joh.value_and_grad(loss)(jnp.zeros((1000, 2)))
    >>> round(float(value), 4), gradient
    (0.6931, RowSparse(float32[1000, 2], 4 ids))
    """
    hidden, table = as_factors(hidden, table, "hidden", _NAME)
    check_reduction(reduction)
    num_classes = len(table)
    ids = _as_ids(target, hidden.shape, num_classes, padding, check)
    negatives = _as_negatives(negatives, num_classes, padding, check)
    layer = OutputLayer(table, for_each_class(bias, num_classes, "bias"))
    log_q = for_each_class(log_q, num_classes, "log_q")
    return _loss(hidden, layer, ids, negatives, log_q, reduction)


def _as_ids(
    target: Any, hidden_shape: tuple[int, ...], num_classes: int, padding: int, check: bool
) -> Array:
    batch = hidden_shape[:-1]
    if isinstance(target, OneHot):
        bags, _ = as_target(target, (*batch, num_classes), padding, check, _NAME)
        return bags.ids[..., 0]
    if isinstance(target, Encoding):
        raise TypeError(
            f"{_NAME} needs one target for each example, as ids or a OneHot, got a "
            f"{type(target).__name__}. Repeat the example for each target, or use "
            "linear_cross_entropy."
        )
    ids = canonical_ids(target, num_classes, padding=padding, what=_NAME, check=check)
    if ids.shape != batch:
        raise ValueError(
            f"For hidden of shape {hidden_shape}, {_NAME} needs target ids of shape {batch}, "
            f"got shape {ids.shape}."
        )
    return ids


def _as_negatives(negatives: Any, num_classes: int, padding: int, check: bool) -> Array:
    if isinstance(negatives, Encoding):
        raise TypeError(
            f"negatives must be a vector of ids, got a {type(negatives).__name__}. "
            "Pass its indices."
        )
    what = f"{_NAME}, among its negatives,"
    ids = canonical_ids(negatives, num_classes, padding=padding, what=what, check=check)
    if ids.ndim != 1:
        raise ValueError(
            f"negatives must be one vector of ids that all examples share, got shape {ids.shape}. "
            "To give each example its own, use jax.vmap."
        )
    return ids


@jax.jit(static_argnums=5)
def _loss(
    hidden: Array, layer: OutputLayer, ids: Array, negatives: Array, log_q: Any, reduction: str
) -> Array:
    dtype = jnp.result_type(hidden, *jax.tree.leaves(layer), float)
    num_classes = len(layer.table)

    def run(hidden: Array, layer: OutputLayer, ids: Array, negatives: Array, log_q: Any) -> Array:
        # Bad ids are read as padding and marked last, so that their NaN reaches no row.
        targets, sampled = (
            OneHot(jnp.where(is_class(each, num_classes), each, PAD), num_classes, check=False)
            for each in (ids, negatives)
        )
        losses = _losses(hidden, layer, targets, sampled, log_q, wide_dtype(dtype))
        kept = ids != PAD
        is_spoiled = is_bad(ids, num_classes) | (kept & is_bad(negatives, num_classes).any())
        return reduced(poison(losses, is_spoiled), kept, reduction)

    specs = lambda: reduced_spec(hidden, reduction)
    return partitioned(run, hidden, layer, ids, negatives, log_q, out_specs=specs).astype(dtype)


def _losses(
    hidden: Array, layer: OutputLayer, targets: OneHot, sampled: OneHot, log_q: Any, dtype: Any
) -> Array:
    def at(chosen: OneHot, vector: Array | None) -> Array:
        if vector is None:
            return jnp.zeros(chosen.shape[:-1], dtype)
        return (chosen @ vector).astype(dtype)

    # A negative that is never drawn becomes padding, or its logit would be infinite.
    drawn = jnp.where(jnp.isneginf(at(sampled, log_q)), PAD, sampled.indices)
    sampled = OneHot(drawn, sampled.num_classes, check=False)

    target_log_q, sampled_log_q = lax.stop_gradient((at(targets, log_q), at(sampled, log_q)))
    # A target that is never drawn has an infinite logit, and so nothing to learn.
    has_loss = (targets.indices != PAD) & ~jnp.isneginf(target_log_q)
    hidden = jnp.where(has_loss[..., None], hidden, 0)
    for_all_examples = lambda vector: lax.broadcast_to_rank(vector, hidden.ndim)

    # `own` is the logit of each example's target, and `others` are those of the negatives.
    own = (hidden.astype(dtype) * (targets @ layer.table).astype(dtype)).sum(-1)
    own = jnp.where(has_loss, own + at(targets, layer.bias) - target_log_q, 0)
    biases = at(sampled, layer.bias)
    rows = allowed_rows(sampled @ layer.table, biases)
    others = jnp.inner(hidden, rows, preferred_element_type=dtype)
    others += for_all_examples(biases - sampled_log_q)
    negatives = for_all_examples(sampled.indices)
    competes = has_loss[..., None] & (negatives != PAD) & (negatives != targets.indices[..., None])
    others = jnp.where(competes, others, -jnp.inf)

    top = lax.stop_gradient(jnp.maximum(own, others.max(-1, initial=-jnp.inf)))
    total = jnp.exp(own - top) + jnp.exp(others - top[..., None]).sum(-1)
    return jnp.log(total) - (own - top)


# The sampler. One cumulative sum in float32 would not do: among millions of classes, a rare one's
# share is under the sum's rounding error, and it is drawn too often or never. So the classes are
# the leaves of a tree with 32 branches at each node. A draw walks down from the root, with a fresh
# random integer at each node, and a branch has to be resolved only against its own siblings.
#
# A node is a row of `bounds`. With four branches and 16 units, the weights `[1, 0, 5, 2]` would be
# the row `[2, 2, 12, 16]`, and an integer under 16 picks the first branch whose bound is above it.
# The rows are stored level by level, from the root down. Checkpoints hold this layout.


_BRANCHES = 32
_UNITS = np.uint32(2**31)
"""What the branches of a node share. A bound may equal it, so it cannot be 2**32."""


@jax.tree_util.register_pytree_with_keys_class
class Sampler:
    """Draws ids in proportion to `counts ** power`, as negatives for `sampled_cross_entropy`.

    Build it once, which takes time and 8 bytes for each class. A draw then walks down a tree with
    32 branches at each node, which is four reads for a million classes. A branch's share of its
    node is a multiple of `2**-31`, and never 0 if it has any weight, so rare classes are drawn too.

    It is a pytree, and can be pickled or checkpointed. Pass it to a jitted step as an argument.
    Keep it out of the parameters, where weight decay would change its `log_q`.

    Args:
        counts: A number for each class, 0 or more, such as how often it is the target. Unusable
            ones raise; if they are traced, `log_q` is NaN and every draw is a bad id.
        power: 1 follows the counts, 0 is uniform, and word2vec uses 0.75.

    >>> sampler = joh.Sampler([9, 0, 1], power=0.5)
    >>> np.exp(sampler.log_q).round(2)
    array([0.75, 0.  , 0.25], dtype=float32)
    >>> sorted(set(sampler.sample(jax.random.key(0), 100).tolist()))
    [0, 2]
    """

    log_q: Array
    """Each class's log probability, in float32. It is `-inf` for one that is never drawn."""

    _bounds: Array

    def __init__(self, counts: Any, power: Any = 1.0) -> None:
        self.log_q, self._bounds = _build(_log_weights(counts, power))

    def sample(self, key: Array, n: int) -> Array:
        """A vector of `n` ids, drawn with replacement."""
        if self.log_q.ndim != 1:
            raise ValueError(
                f"This is a stack of samplers, with log_q of shape {self.log_q.shape}. "
                "Draw from it under jax.vmap."
            )
        return _draw(self._bounds, key, len(self.log_q), static_count(n, "n"))

    def __repr__(self) -> str:
        return f"Sampler(log_q={show(self.log_q)})"

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        key = jax.tree_util.GetAttrKey
        return [(key("log_q"), self.log_q), (key("_bounds"), self._bounds)], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> Self:
        self = object.__new__(cls)
        self.log_q, self._bounds = leaves
        return self


def _log_weights(counts: Any, power: Any) -> Any:
    """`log(counts ** power)` in float32, less its greatest. All are NaN if any is unusable."""
    # On the host, counts keep their 64 bits.
    is_known = is_concrete((counts, power))
    xp: Any = np if is_known else jnp
    counts = np.ma.filled(counts, 0) if is_concrete(counts) else jnp.asarray(counts)
    if counts.ndim != 1 or not counts.size or np.ndim(power):
        raise ValueError(
            f"Sampler needs a vector with a count for each class, and one power, got shapes "
            f"{counts.shape} and {np.shape(power)}. From ids, count with np.bincount."
        )
    if not any(jnp.issubdtype(counts.dtype, kind) for kind in (bool, jnp.integer, jnp.floating)):
        raise TypeError(f"Sampler needs real numbers as counts, got {counts.dtype}.")
    counts = counts.astype(float)
    with np.errstate(all="ignore"):
        logs = xp.where(power == 0, 0, power * xp.log(counts))
        is_usable = xp.isfinite(counts) & (counts >= 0) & (logs < np.inf)
        if is_known:
            _raise_if_unusable(counts, power, logs, is_usable)
        return xp.where(is_usable.all(), logs - logs.max(), np.nan).astype(np.float32)


def _raise_if_unusable(counts: Any, power: Any, logs: Any, is_usable: Any) -> None:
    if not is_usable.all():
        place = is_usable.argmin()
        raise ValueError(
            f"Sampler needs counts of 0 or more for which counts ** power is finite, got "
            f"{counts[place]} at position {place}, with power={power}."
        )
    if logs.max() == -np.inf:
        raise ValueError(
            f"Sampler has nothing to draw: all {len(counts)} counts are 0. "
            "For equal chances, pass counts of 1."
        )


def _level_sizes(num_classes: int) -> list[int]:
    """How many nodes each level has, from the root down."""
    sizes = [-(-num_classes // _BRANCHES)]
    while sizes[0] > 1:
        sizes.insert(0, -(-sizes[0] // _BRANCHES))
    return sizes


@jax.jit
def _build(log_weights: Array) -> tuple[Array, Array]:
    def run(log_weights: Array) -> tuple[Array, Array]:
        levels: list[Array] = []
        below = log_weights
        for size in reversed(_level_sizes(len(log_weights))):
            nodes = padded(below, 0, size * _BRANCHES, -np.inf).reshape(size, _BRANCHES)
            levels.insert(0, _bounds_of(nodes))
            below = jax.nn.logsumexp(nodes, 1)
        # Bounds of 0 say that the counts were unusable.
        return log_weights - below, jnp.where(jnp.isnan(below[0]), 0, jnp.concatenate(levels))

    return partitioned(run, log_weights, out_specs=jax.P)


def _bounds_of(log_weights: Array) -> Array:
    """Share the units of each node between its branches. Any with weight gets one at least."""
    has_weight = log_weights > -np.inf
    units = jnp.round(jax.nn.softmax(log_weights, 1) * float(_UNITS))
    units = jnp.where(has_weight, jnp.maximum(units, 1), 0).astype(jnp.uint32)
    # The heaviest branch makes up for the rounding, since it changes that one least.
    is_heaviest = log_weights.argmax(1)[:, None] == jnp.arange(_BRANCHES)[None]
    units = jnp.where(is_heaviest, 0, units)
    rest = _UNITS - units.sum(1, jnp.uint32, keepdims=True)
    return jnp.where(is_heaviest, rest, units).cumsum(1, jnp.uint32)


@jax.jit(static_argnums=(2, 3))
def _draw(bounds: Array, key: Array, num_classes: int, n: int) -> Array:
    sizes = _level_sizes(num_classes)

    def run(bounds: Array, key: Array) -> Array:
        integers = jax.random.bits(key, (len(sizes), n), jnp.uint32) % _UNITS
        places = jnp.zeros(n, id_dtype(num_classes))
        for level, drawn in enumerate(integers):
            nodes = read_rows_clipped(bounds, sum(sizes[:level]) + places)
            places = _BRANCHES * places + (nodes <= drawn[:, None]).sum(1, places.dtype)
        return poison(places, bounds[0, -1] == 0)

    return partitioned(run, bounds, key, out_specs=jax.P)
