"""Drawing classes in proportion to their counts.

One cumulative sum in float32 would not do: among millions of classes, a rare one's share is under
the sum's rounding error, and it is drawn too often or never. So the classes are the leaves of a
tree with 32 branches at each node. A draw walks down from the root, with a fresh random integer at
each node, and a branch has to be resolved only against its own siblings.

A node is a row of `bounds`. With four branches and 16 units, the weights `[1, 0, 5, 2]` would be
the row `[2, 2, 12, 16]`, and an integer under 16 picks the first branch whose bound is above it.
The rows are stored level by level, from the root down. Checkpoints hold this layout.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._core.arrays import padded
from jaxonehot._core.ids import id_dtype, poison, static_count
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.bags import is_concrete
from jaxonehot._encoding.base import show
from jaxonehot._kernels import read_rows_clipped

_BRANCHES = 32
_UNITS = np.uint32(2**31)
"""What the branches of a node share. A bound may equal it, so it cannot be 2**32."""


@jax.tree_util.register_pytree_with_keys_class
class Sampler:
    """Draws ids in proportion to `counts ** power`, as negatives for `sampled_cross_entropy`.

    Build it once, which costs the classes. A draw then costs its samples. It is a pytree, so pass
    it to a jitted step as an argument, beside the parameters and not among them.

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
