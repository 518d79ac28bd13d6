"""Running products along axis 0 and their derivatives of any order, with no division.

The derivative along tangents `v1 ... vk` is the coefficient of `e1 * ... * ek` in the product of
the factors `x + e1 * v1 + ... + ek * vk`, where each `ei**2` is 0. Such a polynomial is a *jet*:
a list of `2**k` scaled coefficients, indexed by the bit mask of the `ei` that they multiply.

`ends`, where given, marks the last factor of each run; the product starts afresh after it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._products import scaled
from jaxonehot._products.scaled import Scaled
from jaxonehot._products.scans import Monoid, exclusive_scan

Jet = list[Scaled]


def push(x: Array, tangents: Sequence[Array], ends: Array | None, is_sequential: bool) -> Array:
    """The running products' derivative along all of `tangents`; with none, their values."""
    before = _products_before(x, tangents, ends, is_sequential)
    return scaled.join(_multiply(before, _factor(x, tangents))[-1])


def pull(
    x: Array, tangents: Sequence[Array], cotangent: Array, ends: Array | None, is_sequential: bool
) -> Array:
    """The gradient of `sum(cotangent * push(x, tangents))` with respect to `x`.

    Entry `i` is the product before `i`, times `s[i] = cotangent[i] + x[i + 1] * s[i + 1]`. That
    recurrence is a scan over the affine maps `s -> slope * s + offset`.
    """

    def lift(item: Any) -> Any:
        x, tangents, cotangent, _ = item
        slope, weight = _factor(x, tangents), scaled.split_weight(cotangent)
        return slope, [scaled.multiply_weights(term, weight) for term in slope]

    def combine(first: Any, second: Any) -> Any:
        carried = _multiply(first[1], second[0], weighted=True)
        return _multiply(first[0], second[0]), list(map(scaled.add_weights, carried, second[1]))

    def identity(state: Any) -> Any:
        return _one(state[0]), [scaled.absent_like(term.mantissa) for term in state[1]]

    def emit(state: Any, item: Any) -> Array:
        (constant, *rest), (_, _, cotangent, before) = state[1], item
        after = [scaled.add_weights(constant, scaled.split_weight(cotangent)), *rest]
        return scaled.join(_multiply(before, after, weighted=True)[-1])

    inputs = x, tangents, cotangent, _products_before(x, tangents, ends, is_sequential)
    starts = None if ends is None else jnp.roll(ends, 1, axis=0)
    return _scan_runs(Monoid(lift, combine, identity, emit), inputs, starts, True, is_sequential)


def _products_before(
    x: Array, tangents: Sequence[Array], ends: Array | None, is_sequential: bool
) -> Jet:
    monoid = Monoid(lambda item: _factor(*item), _multiply, _one, lambda state, _: state)
    return _scan_runs(monoid, (x, tangents), ends, False, is_sequential)


def _scan_runs(
    monoid: Monoid, inputs: Any, last: Array | None, reverse: bool, is_sequential: bool
) -> Any:
    """A scan that returns to the identity after each input that `last` marks."""
    if last is None:
        return exclusive_scan(monoid, inputs, reverse=reverse, is_sequential=is_sequential)

    def choose(flag: Array) -> Callable[[Any, Any], Any]:
        return functools.partial(jax.tree.map, functools.partial(jnp.where, flag))

    def lift(item: Any) -> Any:
        state = monoid.lift(item[0])
        return choose(item[1])(monoid.identity(state), state), item[1]

    def combine(first: Any, second: Any) -> Any:
        state = choose(second[1])(second[0], monoid.combine(first[0], second[0]))
        return state, first[1] | second[1]

    def identity(state: Any) -> Any:
        return monoid.identity(state[0]), jnp.zeros_like(state[1])

    flagged = Monoid(lift, combine, identity, lambda state, item: monoid.emit(state[0], item[0]))
    return exclusive_scan(flagged, (inputs, last), reverse=reverse, is_sequential=is_sequential)


def _factor(x: Array, tangents: Sequence[Array]) -> Jet:
    terms = {0: scaled.split(x)} | {1 << i: scaled.split_weight(v) for i, v in enumerate(tangents)}
    return [terms.get(mask) or scaled.absent_like(x) for mask in range(1 << len(tangents))]


def _one(like: Jet) -> Jet:
    x = like[0].mantissa
    return [scaled.one_like(x)] + [scaled.absent_like(x) for _ in like[1:]]


@functools.partial(jax.jit, static_argnames="weighted")
def _multiply(a: Jet, b: Jet, weighted: bool = False) -> Jet:
    """The product of two jets. Their constant terms can be absent only if `weighted`."""

    def coefficient(mask: int) -> Scaled:
        times = scaled.multiply_weights if mask or weighted else scaled.multiply
        parts = [part for part in range(mask + 1) if part & mask == part]
        return functools.reduce(scaled.add_weights, (times(a[i], b[mask ^ i]) for i in parts))

    return [coefficient(mask) for mask in range(len(a))]
