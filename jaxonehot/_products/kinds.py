"""The three products, each with the ways to compute it and its derivatives."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._products import running, tally, wide

# Below this many factors, the ways through float64 are not worth compiling.
_LARGE = 2**14


class Request(NamedTuple):
    """A derivative along all of `tangents`, or with a `cotangent` the gradient of that."""

    x: Array
    ids: Any
    tangents: list[Array]
    cotangent: Array | None
    is_sequential: bool
    """Whether one device runs it, step after step, as a CPU does."""

    @property
    def is_plain(self) -> bool:
        """Whether this asks for a real value or first derivative."""
        order = len(self.tangents) + (self.cotangent is not None)
        return order <= 1 and not jnp.iscomplexobj(self.x)

    @property
    def can_widen(self) -> bool:
        large = self.x.size >= _LARGE
        return self.is_plain and self.is_sequential and self.x.dtype == np.float32 and large

    def scan(self, arrange: Any, cotangent: Array | None, ends: Array | None = None) -> Array:
        """The same request of running products, once `arrange` has put the factors on axis 0."""
        x, *tangents = map(arrange, (self.x, *self.tangents))
        if cotangent is None:
            return running.push(x, tangents, ends, self.is_sequential)
        return running.pull(x, tangents, cotangent, ends, self.is_sequential)


@dataclass(frozen=True)
class Prod:
    """The product over `axes`, which stay with length 1."""

    axes: tuple[int, ...]

    def resized_axes(self) -> dict[int, int]:
        return dict.fromkeys(self.axes, 1)

    def length(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def of_integers(self, x: Array, _: None) -> Array:
        return jnp.prod(x, self.axes, x.dtype, keepdims=True)

    def of_floats(self, request: Request) -> Array:
        if not request.is_plain:
            return self._by_scan(request)
        x, _, tangents, cotangent, _ = request
        short = len(self.axes) == 1 and self.length(x.shape) <= wide.SHORT
        if short and request.can_widen and not tangents:
            return wide.short_product(x, cotangent, self.axes[0])
        total = tally.over_axes(x, self.axes)
        if cotangent is not None:
            return total.gradient(x, cotangent)
        if tangents:
            return total.others(x, tangents[0]).sum(self.axes, keepdims=True)
        return total.value()

    def _by_scan(self, request: Request) -> Array:
        shape, front = request.x.shape, tuple(range(len(self.axes)))
        kept = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)

        def arrange(x: Array) -> Array:
            return jnp.moveaxis(x, self.axes, front).reshape(-1, *kept)

        if request.cotangent is None:
            return jnp.expand_dims(request.scan(arrange, None)[-1], self.axes)
        before = [(self.length(shape) - 1, 0)] + [(0, 0)] * len(kept)
        gradient = request.scan(arrange, jnp.pad(arrange(request.cotangent), before))
        gradient = gradient.reshape(tuple(shape[axis] for axis in self.axes) + kept)
        return jnp.moveaxis(gradient, front, self.axes)


@dataclass(frozen=True)
class Cumprod:
    """The running product along `axis`."""

    axis: int
    reverse: bool

    def resized_axes(self) -> dict[int, int]:
        return {}

    def length(self, shape: tuple[int, ...]) -> int:
        return shape[self.axis]

    def of_integers(self, x: Array, _: None) -> Array:
        return jax.lax.cumprod(x, self.axis, self.reverse)

    def of_floats(self, request: Request) -> Array:
        x, _, tangents, cotangent, _ = request
        by_scan = functools.partial(self._by_scan, request)
        if not request.can_widen:
            return by_scan()
        weight = tangents[0] if tangents else cotangent
        return wide.if_in_range(x, weight, self.axis, self.reverse, cotangent is not None, by_scan)

    def _by_scan(self, request: Request) -> Array:
        step = -1 if self.reverse else 1

        def arrange(x: Array) -> Array:
            return jnp.moveaxis(x, self.axis, 0)[::step]

        cotangent = jax.tree.map(arrange, request.cotangent)
        return jnp.moveaxis(request.scan(arrange, cotangent)[::step], 0, self.axis)


@dataclass(frozen=True)
class SegmentProd:
    """The product of each of `count` segments of axis 0. Rows with id `count` are in none."""

    count: int

    def resized_axes(self) -> dict[int, int]:
        return {0: self.count}

    def length(self, shape: tuple[int, ...]) -> int:
        return shape[0]

    def of_integers(self, x: Array, ids: Array) -> Array:
        return self._filled(x, 1).at[ids].multiply(x, mode="drop")

    def of_floats(self, request: Request) -> Array:
        x, ids, tangents, cotangent, is_sequential = request
        # Sorting is slow on a CPU, and scatter-adds that collide are slow on a GPU.
        if not (is_sequential and request.is_plain and len(x) < 2**31):
            return self._by_sort(request)
        total = tally.over_segments(x, ids, self.count)
        if cotangent is None and not tangents:
            return total.value()
        if cotangent is not None and self.count <= len(x) and x.dtype == np.float32:
            return total.segment_gradient(x, ids, cotangent)
        own = jax.tree.map(lambda table: jnp.take(table, ids, axis=0, mode="clip"), total)
        if cotangent is not None:
            return own.others(x, jnp.take(cotangent, ids, axis=0, fill_value=0))
        return self._filled(x, 0).at[ids].add(own.others(x, tangents[0]), mode="drop")

    def _by_sort(self, request: Request) -> Array:
        x, order = request.x, jnp.argsort(request.ids)
        ids = request.ids[order]
        ends = jnp.append(ids[:-1] != ids[1:], True)
        targets = jnp.where(ends, ids, self.count)
        ends = ends.reshape(-1, *[1] * (x.ndim - 1))
        if request.cotangent is None:
            products = request.scan(lambda x: x[order], None, ends)
            return self._filled(x, int(not request.tangents)).at[targets].set(products, mode="drop")
        cotangent = request.cotangent.at[targets].get(mode="fill", fill_value=0)
        gradient = request.scan(lambda x: x[order], cotangent, ends)
        return jnp.zeros_like(x).at[order].set(gradient, unique_indices=True)

    def _filled(self, x: Array, value: int) -> Array:
        return jnp.full((self.count, *x.shape[1:]), value, x.dtype)


Kind = Prod | Cumprod | SegmentProd
