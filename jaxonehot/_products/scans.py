"""Exclusive scans along axis 0, in linear time, in a form for CPUs and a form for the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._kernels import scan

_BLOCK = 32
_LONGEST_LOOP = 256


class Monoid(NamedTuple):
    """What a scan computes. Inputs and states are pytrees of arrays of one length."""

    lift: Callable[[Any], Any]  # Inputs to a state.
    combine: Callable[[Any, Any], Any]  # An earlier and a later state to one.
    identity: Callable[[Any], Any]  # A state to the identity of its shape.
    emit: Callable[[Any, Any], Any]  # The state before an input, and that input, to its output.


def exclusive_scan(monoid: Monoid, inputs: Any, *, reverse: bool, is_sequential: bool) -> Any:
    """Each input's output. Only a CPU gets loops, and none of over 256 steps."""
    return (_by_blocks if is_sequential else _by_tree)(monoid, inputs, reverse)


def _by_tree(monoid: Monoid, inputs: Any, reverse: bool) -> Any:
    before = scan(monoid.lift(inputs), monoid.combine, monoid.identity, reverse)
    return monoid.emit(before, inputs)


def _by_blocks(monoid: Monoid, inputs: Any, reverse: bool) -> Any:
    """Total each block, scan the totals, then sweep all blocks at once from their own starts."""
    length = len(jax.tree.leaves(inputs)[0])
    if length <= _LONGEST_LOOP:
        return _sweep(monoid, None, inputs, reverse)[1]
    # The padding comes last in the scan's order, so it reaches no real output.
    extra = -length % _BLOCK
    before = extra if reverse else 0

    def to_blocks(leaf: Array) -> Array:
        leaf = jnp.pad(leaf, [(before, extra - before)] + [(0, 0)] * (leaf.ndim - 1))
        return leaf.reshape(-1, _BLOCK, *leaf.shape[1:]).swapaxes(0, 1)

    def from_blocks(leaf: Array) -> Array:
        return leaf.swapaxes(0, 1).reshape(-1, *leaf.shape[2:])[before : before + length]

    blocks = jax.tree.map(to_blocks, inputs)
    totals, _ = _sweep(monoid._replace(emit=lambda *_: None), None, blocks, reverse)
    of_states = monoid._replace(lift=lambda state: state, emit=lambda state, _: state)
    starts = _by_blocks(of_states, totals, reverse)
    return jax.tree.map(from_blocks, _sweep(monoid, starts, blocks, reverse)[1])


def _sweep(monoid: Monoid, start: Any, inputs: Any, reverse: bool) -> tuple[Any, Any]:
    if start is None:
        start = monoid.identity(monoid.lift(jax.tree.map(lambda leaf: leaf[0], inputs)))

    def step(state: Any, item: Any) -> tuple[Any, Any]:
        return monoid.combine(state, monoid.lift(item)), monoid.emit(state, item)

    return lax.scan(step, start, inputs, reverse=reverse)
