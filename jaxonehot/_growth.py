"""`grow`, which carries parameters and optimizer state over to larger tables.

It pairs the leaves of the two trees by their names, and copies each old array into the leading part
of its partner. Only the state of `accumulate` needs more than that.
"""

import functools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath, keystr

from jaxonehot._components import ComponentArray, ComponentMatrix
from jaxonehot._core.arrays import on_devices_of
from jaxonehot._core.models import split
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._core.trees import StandIn, is_array, is_tracer
from jaxonehot._losses import Sampler
from jaxonehot._optimizers.accumulate import Accumulator, prepared_to_grow
from jaxonehot._rowsparse import RowSparse

Tree = TypeVar("Tree")

_CANNOT_GROW = (ComponentArray, ComponentMatrix, RowSparse, Sampler)
"""In these, the meaning of an array's entries depends on its size, so a copy would be wrong."""


_Path = tuple[str, ...]

_ACCUMULATOR_FIELDS = ("totals", "ids", "rows")
"""The fields of an `AccumulateState` that are trees like the parameters."""


class _LeafPairs(NamedTuple):
    """The leaves of both trees by their paths, and what a message calls each."""

    old: dict[_Path, Any]
    into: dict[_Path, Any]
    names: Mapping[_Path, str]


def grow(old: Any, into: Tree) -> Tree:
    """`into`, a fresh tree of the same structure, with everything from `old` copied in.

    A leaf is copied whole where the shapes agree, and into the leading part where an axis grew.
    The rest stays as `into` has it. Use it on the parameters and on the optimizer's state. A lazy
    run then goes on as if its tables had been this large from the start, also in the middle of a
    round of `accumulate`. So does a dense run, under `jit` too, except that the steps before now
    have not decayed the new rows.

    The result has the dtypes and the sharding of `into`, which may be on more devices, and the
    settings of its modules. Neither argument is changed, so all three trees are in memory at once.

    For NNX, write `model, optimizer = grow((model, optimizer), (fresh_model, fresh_optimizer))`.
    Shared variables stay shared.

    Args:
        old: Parameters, optimizer state, a Flax or Equinox model, or any pytree of them. It may be
            what Orbax restores, with or without a target.
        into: The same at the new sizes, as an initializer and `tx.init` make it.

    Raises:
        ValueError: If a leaf of `into` is smaller, or only one of the trees has it. Or if a
            `ComponentArray` or a `Sampler` has another size.
        TypeError: If a leaf would lose precision, is a `jax.Ref`, or is an object that holds arrays
            but is no pytree.

    >>> joh.grow({"table": jnp.ones(2)}, {"table": jnp.zeros(3)})["table"].tolist()
    [1.0, 1.0, 0.0]
    """
    fresh = split(into)
    plain_old, plain_into = _current(split(old).state), _current(fresh.state)
    _check_fixed_layouts(plain_old, plain_into)
    leaves = _paired(plain_old, plain_into)
    _prepare_accumulators(leaves)
    for path, leaf in leaves.into.items():
        if _is_numeric(leaf):
            _check_fits(leaves.old[path], leaf, leaves.names[path])

    settings = set(map(_names, fresh.settings))
    grown = [
        _copied_into(leaves.old[path], leaf) if _is_numeric(leaf) and path not in settings else leaf
        for path, leaf in leaves.into.items()
    ]
    return fresh.merge(jax.tree.unflatten(jax.tree.structure(plain_into), grown))


def _current(tree: Any) -> Any:
    """`tree`, with each deferred table as the array that it stands for."""
    is_stand_in = lambda node: isinstance(node, StandIn)
    return jax.tree.map(lambda x: x._array() if is_stand_in(x) else x, tree, is_leaf=is_stand_in)


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, numbers.Number)


def _hides_arrays(leaf: Any) -> bool:
    """Whether `leaf` is no array, and yet stands for one or has some among its attributes."""
    if _is_numeric(leaf) or isinstance(leaf, type | np.dtype):
        return False
    attributes = jax.tree.leaves(list(getattr(leaf, "__dict__", {}).values()))
    return hasattr(leaf, "shape") or any(map(is_array, attributes))


def _names(path: KeyPath) -> _Path:
    """`path` as plain names, which are the same in a live tree and in its checkpoint.

    A checkpoint has keys in place of fields, and may add a last key "value" for an NNX variable.
    """
    names = tuple(keystr((key,), simple=True) for key in path)
    return names[:-1] if names[-1:] == ("value",) else names


def _paired(old: Any, into: Any) -> _LeafPairs:
    """Pair the leaves by name. The treedefs differ, since a layer keeps its size in its own."""
    of_old, of_into = jax.tree.leaves_with_path(old), jax.tree.leaves_with_path(into)
    names = {_names(path): keystr(path) or "the array" for path, _ in [*of_old, *of_into]}
    by_names = lambda pairs: {_names(path): leaf for path, leaf in pairs}
    leaves = _LeafPairs(by_names(of_old), by_names(of_into), names)

    for path, name in names.items():
        has_old, has_new = (_is_numeric(tree.get(path)) for tree in leaves[:2])
        if isinstance(leaves.into.get(path), jax.ShapeDtypeStruct):
            raise TypeError(f"grow needs values for the new rows, but {name} is only a shape.")
        if _hides_arrays(leaves.old.get(path)) and leaves.old[path] is not leaves.into.get(path):
            raise TypeError(
                f"grow cannot reach the arrays in {name}, a {type(leaves.old[path]).__name__}. "
                "Register a class of your own as a pytree, and read a jax.Ref with [...]. For NNX, "
                "pass nnx.with_vars(model, ref=False, hijax=False)."
            )
        if has_old != has_new:
            has, lacks = ("old", "fresh") if has_old else ("fresh", "old")
            raise ValueError(
                f"grow needs trees with the same leaves, but the {has} one has {name} and the "
                f"{lacks} one lacks it. Make both with the same model and the same optimizer."
            )
    return leaves


def _check_fixed_layouts(old: Any, into: Any) -> None:
    is_node = lambda node: isinstance(node, _CANNOT_GROW)
    layout = lambda node: (jax.tree.structure(node), list(map(np.shape, jax.tree.leaves(node))))
    fresh = {_names(path): node for path, node in jax.tree.leaves_with_path(into, is_node)}
    for path, node in jax.tree.leaves_with_path(old, is_node):
        other = fresh.get(_names(path))
        if is_node(node) and is_node(other) and layout(node) != layout(other):
            raise ValueError(
                f"grow cannot change the layout of {keystr(path) or 'the tree'}, which is a "
                f"{type(node).__name__}. Build that anew, from arrays that have been grown."
            )


# The state of `accumulate` does not simply have a row for each row of a table. It is found by the
# names of its fields, since NNX and Orbax turn named tuples into mappings.


def _prepare_accumulators(leaves: _LeafPairs) -> None:
    """Change the leaves of both trees, so that copying one into the other is right."""
    old, into, names = leaves
    for paths, inner_paths in _accumulator_paths(into):
        prepared = prepared_to_grow(
            old=Accumulator(*(old[path] for path in paths)),
            into=Accumulator(*(into[path] for path in paths)),
            inner_shapes=[(np.shape(old[path]), np.shape(into[path])) for path in inner_paths],
            name=names[paths[1]],
        )
        for tree, accumulator in zip((old, into), prepared, strict=True):
            tree.update(zip(paths, accumulator, strict=True))


def _accumulator_paths(leaves: Mapping[_Path, Any]) -> Iterator[tuple[list[_Path], list[_Path]]]:
    """For each parameter that is accumulated, the paths of its accumulator and inner state."""
    states = [path[:-1] for path in leaves if path[-1:] == ("mini_step",)]
    for state in states:
        if (*state, "gradient_step") not in leaves:
            continue
        parameters = _under(leaves, (*state, "totals"))
        inner_paths: dict[_Path | None, list[_Path]] = {}
        for path in _under(leaves, (*state, "inner_opt_state")):
            # A leaf of the inner state belongs to the parameter whose path ends its own.
            endings = (path[start:] for start in range(len(path) + 1))
            parameter = next((ending for ending in endings if ending in parameters), None)
            inner_paths.setdefault(parameter, []).append((*state, "inner_opt_state", *path))
        for parameter in parameters:
            paths = [(*state, field, *parameter) for field in _ACCUMULATOR_FIELDS]
            if all(path in leaves for path in paths):
                yield paths, inner_paths.get(parameter, [])


def _under(leaves: Mapping[_Path, Any], start: _Path) -> list[_Path]:
    """The rest of each path that has this `start`."""
    return [path[len(start) :] for path in leaves if path[: len(start)] == start]


# Copying one array into another, whose dtype and devices it takes.


def _check_fits(old: Any, into: Any, name: str) -> None:
    """Raise unless `into` can hold all of `old`."""
    old_shape, new_shape = np.shape(old), np.shape(into)
    if len(old_shape) != len(new_shape) or np.greater(old_shape, new_shape).any():
        raise ValueError(
            f"grow cannot put {name}, of shape {old_shape}, into one of shape {new_shape}: no axis "
            "may shrink, come or go. The old tree is the first argument."
        )
    if hasattr(into, "dtype") and not _holds(into, old):
        dtype = getattr(old, "dtype", type(old).__name__)
        raise TypeError(
            f"grow cannot put {name}, of dtype {dtype}, into one of dtype {into.dtype} without "
            "changing its values. Make the fresh tree in that dtype, or cast the old one first."
        )


def _holds(into: Any, old: Any) -> bool:
    """Whether the dtype of `into` holds the values of `old` exactly."""
    if isinstance(old, int | float | complex):
        if jnp.issubdtype(into.dtype, jnp.inexact):
            return not isinstance(old, complex) or jnp.iscomplexobj(into)
        old = np.asarray(old)
    if old.dtype == into.dtype:
        return True
    both_are = lambda kind: jnp.issubdtype(old.dtype, kind) and jnp.issubdtype(into.dtype, kind)
    if both_are(jnp.integer):
        is_on_host = not isinstance(old, jax.Array)
        return np.can_cast(old.dtype, into.dtype) or (
            is_on_host and np.array_equal(old.astype(into.dtype), old)
        )
    if both_are(jnp.floating) or both_are(jnp.complexfloating):
        # JAX reads NumPy's float64 as float32 everywhere, unless it has 64 bits.
        dtype = jnp.result_type(old) if isinstance(into, jax.Array) else old.dtype
        return jnp.finfo(dtype).bits < jnp.finfo(into.dtype).bits or dtype == into.dtype
    return both_are(np.character) and np.can_cast(old.dtype, into.dtype)


def _copied_into(old: Any, into: Any) -> Any:
    """`into`, with `old` in its leading part. It shares no memory with either."""
    if not hasattr(into, "dtype"):
        return jnp.copy(old) if isinstance(old, jax.Array) else old
    if not isinstance(into, jax.Array) and not is_tracer(old):
        result = np.array(into)
        result[tuple(slice(size) for size in np.shape(old))] = old
        return result

    old = on_devices_of(old, into)
    if is_tracer(old) or is_tracer(into) or not into.committed:
        return _with_leading_part(old, into)
    return _compiled_copy(into.sharding)(old, into)


@functools.lru_cache
def _compiled_copy(sharding: jax.sharding.Sharding) -> Any:
    return jax.jit(_with_leading_part, out_shardings=sharding)


@jax.jit(keep_unused=True)
def _with_leading_part(old: Array, into: Array) -> Array:
    def run(old: Array, into: Array) -> Array:
        old = old.astype(into.dtype) if old.dtype != into.dtype else old
        if old.shape == into.shape:
            return jnp.copy(old)
        if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
            return lax.dynamic_update_slice(into, old, [0] * old.ndim)
        # For an update of a slice, XLA would gather a sharded `old` onto every device.
        widths = [(0, new - size) for size, new in zip(old.shape, into.shape, strict=True)]
        is_old = jnp.pad(jnp.ones(old.shape, bool), widths)
        return jnp.where(is_old, jnp.pad(old, widths), into)

    return partitioned(run, old, into, out_specs=lambda: jax.P(*spec_of(into)))
