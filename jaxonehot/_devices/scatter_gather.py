"""`scatter` and `gather`: sending the pieces of a batch to devices, and bringing results back.

A sparse array or a named vector counts as one leaf here, and is cut and joined as if it were dense.
"""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, Sharding
from jax.tree_util import keystr

from jaxonehot._components.base import NamedArray
from jaxonehot._components.flat_arrays import require_common_range, would_wrap
from jaxonehot._components.matching import require_alike
from jaxonehot._core.arrays import padded
from jaxonehot._core.ids import PAD, id_dtype
from jaxonehot._core.sharding import explicit_mesh, partitioned
from jaxonehot._core.trees import compacted, is_array, partition
from jaxonehot._encoding import concatenate_encodings
from jaxonehot._encoding.base import Encoding
from jaxonehot._jaxpr.tracers import concrete_value
from jaxonehot._rowsparse import RowSparse

T = TypeVar("T")


def scatter(tree: T, devices: Iterable[Any] | Mesh, *, axis: int = 0) -> list[T]:
    """Split each array of `tree` as `np.array_split` does, and put piece `i` on `devices[i]`.

    With fewer examples than devices there is one piece for each example, so that no device takes
    the mean of nothing. Scalars and leaves that are no arrays go to every piece. It can be
    differentiated. Inside `jax.jit` and `jax.shard_map` it splits, and the compiler places.
    NumPy arrays of text, or of integers that JAX would wrap round, are split and stay on the host.
    A PyTorch tensor, a pandas object or a SciPy matrix is refused, so convert it first.

    Outside `jit`, JAX cannot combine `jax.grad` with `jax.vmap` or `jax.checkpoint` of a function
    that copies one array to several devices. It fails with "Received incompatible devices". Put
    `jax.jit` around the whole, or use `data_parallel`.

    Args:
        tree: Any pytree. A `OneHot`, `MultiHot`, `RowSparse` or `ComponentArray` splits as its
            dense array would, and keeps its type. Classes and names cannot be split.
        devices: A sequence of devices, or a mesh.
        axis: The axis to split, along which all arrays must be equally long.

    >>> pieces = joh.scatter({"x": jnp.arange(5), "mask": None}, jax.devices()[:2])
    >>> [(piece["x"].tolist(), piece["x"].device.id) for piece in pieces]
    [([0, 1, 2], 0), ([3, 4], 1)]
    """
    devices = _checked_devices(devices)
    length = common_length(tree, axis, "tree")
    count = len(devices) if length is None else max(min(length, len(devices)), 1)
    size, longer = divmod(length or 0, count)
    sizes = [size + (number < longer) for number in range(count)]
    arrays, restore = partition(tree, has_axes, is_structured)
    columns = [_split(x, sizes, axis % x.ndim) for x in arrays]
    return [_moved(restore([c[i] for c in columns]), devices[i]) for i in range(count)]


def gather(pieces: Iterable[T], device: Any = None, *, axis: int = 0) -> T:
    """Join pytrees of one structure on one device: stack scalars, and concatenate the rest.

    `n` scalars give shape `(n,)`. A `OneHot`, `MultiHot` or `ComponentArray` without batch axes is
    stacked too. None passes, as does any other object that all pieces agree on. It can be
    differentiated, and each piece's gradient goes back to that piece's device.

    A `RowSparse` is concatenated as its dense array would be. To average the gradients of several
    devices, add them instead: `sum(jax.device_put(grads, device)) / len(grads)`.

    Args:
        pieces: A pytree from each device. Their arrays may differ in length along `axis`.
        device: A device or a sharding. The default is where the first piece is.
        axis: The axis to concatenate along.

    >>> pieces = joh.scatter(jnp.arange(5.0), jax.devices()[:2])
    >>> joh.gather([piece.sum() for piece in pieces]).tolist()
    [3.0, 7.0]
    >>> joh.gather(pieces).tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0]
    """
    pieces = _checked_pieces(pieces)
    if not (device is None or isinstance(device, jax.Device | Sharding)):
        raise TypeError(f"gather needs one device, such as jax.devices()[0], got {device!r}.")
    home = _where_to_join(pieces, device)
    rows = [named_leaves(_moved(x, home), f"pieces[{i}]") for i, x in enumerate(pieces)]
    joined = [_gathered(column, axis) for column in zip(*rows, strict=True)]
    result = jax.tree.unflatten(jax.tree.structure(pieces[0], is_structured), joined)
    return _moved(result, home if device is None else device)


def _checked_devices(devices: Any) -> list[Any]:
    given = devices.devices.flat if isinstance(devices, Mesh) else devices
    given = list(given) if isinstance(given, Iterable) else [given]
    if not given:
        raise ValueError("scatter got no devices. Pass at least one, as in jax.devices().")
    for device in given:
        if not isinstance(device, jax.Device | Sharding):
            raise TypeError(f"scatter needs devices, as in jax.devices()[:2], got {device!r}.")
    return given


def _checked_pieces(pieces: Any) -> list[Any]:
    if has_axes(pieces) or isinstance(pieces, dict) or not isinstance(pieces, Iterable):
        raise TypeError(
            f"gather needs a list with a piece from each device, got a {type(pieces).__name__}. "
            "To move one array or pytree, use jax.device_put."
        )
    pieces = list(pieces)
    if not pieces:
        raise ValueError("gather got no pieces. Pass at least one.")
    structures = [jax.tree.structure(piece, is_structured) for piece in pieces]
    for number, structure in enumerate(structures):
        if structure != structures[0]:  # type: ignore[operator]
            raise ValueError(
                f"gather needs pieces of one structure, but pieces[0] is {structures[0]} and "
                f"pieces[{number}] is {structure}. Return the same keys from every device."
            )
    return pieces


def _where_to_join(pieces: list[Any], device: Any) -> Any:
    """Where the pieces are joined. Under `jax.set_mesh`, JAX computes on that mesh only."""
    if not jax.sharding.get_abstract_mesh().empty:
        return jax.P()
    places = map(placement_of, jax.tree.leaves(compacted(pieces)))
    place = device or next(filter(None, places), None) or jax.local_devices()[0]
    return place.update(spec=jax.P()) if isinstance(place, jax.NamedSharding) else place


def _moved(tree: Any, place: Any) -> Any:
    """`tree` with its arrays at `place`, unless a traced program's mesh settles that."""
    arrays, restore = partition(tree, lambda x: is_array(x) and not _stays_on_host(x))
    mesh = jax.sharding.get_abstract_mesh()
    tracers = [x for x in arrays if isinstance(x, jax.core.Tracer)]
    # An Explicit mesh is part of a traced array's type, so the array cannot leave it.
    is_bound = tracers and (not mesh.empty or explicit_mesh(tracers))
    if mesh.manual_axes or (is_bound and not isinstance(place, jax.NamedSharding)):
        return tree
    return restore(jax.device_put(arrays, place))


def _gathered(column: Sequence[tuple[str, Any]], axis: int) -> Any:
    """One leaf of the result, from that leaf of each piece and its name."""
    (name, first), leaves = column[0], [leaf for _, leaf in column]
    if not _is_value(first):
        _require_alike(column, lambda x: not _is_value(x) and x == first, "equal")
        return first
    _require_alike(column, lambda x: _kind(x) == _kind(first), "of one kind and rank")
    # A leaf with no batch axis is stacked, which -1 stands for.
    axis = _checked_axis(first, axis, name) if _batch_rank(first) else -1
    others = lambda x: [n for a, n in enumerate(getattr(x, "shape", ())) if a != axis]
    _require_alike(
        column, lambda x: others(x) == others(first), "of one shape, but for their length"
    )
    return _join(leaves, axis) if axis >= 0 else _join(list(map(_one_example, leaves)), 0)


def _is_value(leaf: Any) -> bool:
    return is_structured(leaf) or is_array(leaf) or isinstance(leaf, numbers.Number)


def _kind(leaf: Any) -> Any:
    """What the leaves of all pieces must share: a family of types, a rank and a batch rank."""
    if not _is_value(leaf):
        return None
    family = type(leaf) if is_structured(leaf) else None
    if isinstance(leaf, Encoding):  # A OneHot can be joined to a MultiHot.
        family = Encoding
    return family, getattr(leaf, "ndim", 0), len(getattr(leaf, "_batch", ()))


def _one_example(leaf: Any) -> Any:
    """`leaf` as a batch of one."""
    if isinstance(leaf, NamedArray):
        return leaf._like(leaf._checked()[None])
    if is_structured(leaf):
        return leaf[None]
    return (np if _stays_on_host(leaf) else jnp).asarray(leaf)[None]


def _require_alike(column: Sequence[tuple[str, Any]], holds: Any, alike: str) -> None:
    def show(name: str, x: Any) -> str:
        kind = type(x).__name__ if is_structured(x) else "array"
        return f"{name} is " + (f"{kind}{list(x.shape)}" if hasattr(x, "shape") else repr(x))

    for name, leaf in column[1:]:
        if not holds(leaf):
            raise ValueError(
                f"{show(*column[0])}, but {show(name, leaf)}. To be gathered they must be {alike}."
            )


def placement_of(leaf: Any) -> Sharding | None:
    """Where `leaf` is, if it is a JAX array whose value is known, as under a bare `jax.grad`."""
    value = concrete_value(leaf)
    return value.sharding if isinstance(value, jax.Array) else None


def is_structured(leaf: Any) -> bool:
    """The `is_leaf` that keeps our array types whole."""
    return isinstance(leaf, Encoding | RowSparse | NamedArray)


def has_axes(leaf: Any) -> bool:
    """Whether `leaf` is an array of any kind, and no scalar."""
    return is_structured(leaf) or (is_array(leaf) and leaf.ndim > 0)


def _batch_rank(leaf: Any) -> int:
    """How many leading axes can be cut and joined: all but those of classes and names."""
    if isinstance(leaf, NamedArray):
        return leaf._checked().ndim - len(leaf._layouts)
    return getattr(leaf, "ndim", 0) - isinstance(leaf, Encoding)


def named_leaves(tree: Any, name: str) -> list[tuple[str, Any]]:
    """Each leaf of `tree`, after the expression that reads it from the variable `name`."""
    return [(name + keystr(path), x) for path, x in jax.tree.leaves_with_path(tree, is_structured)]


def _checked_axis(leaf: Any, axis: int, name: str) -> int:
    """`axis` of `leaf`, counted from the front."""
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(f"{name} has shape {leaf.shape}, and so no axis {axis}.")
    if axis % leaf.ndim >= _batch_rank(leaf):
        held, plain = (
            ("names", ".data") if isinstance(leaf, NamedArray) else ("classes", ".todense()")
        )
        raise ValueError(
            f"Axis {axis} of {name}, a {type(leaf).__name__} of shape {leaf.shape}, holds its "
            f"{held} and is no batch axis. Choose a batch axis, pass {name}{plain}, or copy it "
            "whole with jax.device_put."
        )
    return axis % leaf.ndim


def common_length(tree: Any, axis: int, name: str) -> int | None:
    """The length that all leaves of `tree` have along `axis`; None if all are scalars."""
    leaves = named_leaves(tree, name)
    for path, x in leaves:
        _refuse_foreign_array(x, path)
    lengths = [(path, x.shape[_checked_axis(x, axis, path)]) for path, x in leaves if has_axes(x)]
    for path, length in lengths:
        if length != lengths[0][1]:
            raise ValueError(
                f"{lengths[0][0]} has length {lengths[0][1]} along axis {axis}, but {path} has "
                f"length {length}. Give every array one entry for each example, and keep what "
                f"the examples share out of {name}."
            )
    return lengths[0][1] if lengths else None


def _refuse_foreign_array(leaf: Any, name: str) -> None:
    """A tensor or a data frame would pass for a constant, and go whole to every device."""
    shape = getattr(leaf, "shape", None)
    if isinstance(shape, tuple) and shape and not has_axes(leaf):
        raise TypeError(
            f"{name} is a {type(leaf).__name__} of shape {tuple(shape)}, which cannot be split. "
            "Convert it with np.asarray, or a SciPy sparse matrix with MultiHot.from_scipy."
        )


def _stays_on_host(x: Any) -> bool:
    """Whether `x` is NumPy's and no device can hold it: text, dates, objects or large integers."""
    if not isinstance(x, np.ndarray | np.generic):
        return False
    return x.dtype.kind in "OSUTMm" or would_wrap(x)


def _slices(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate([0, *sizes]))))


@singledispatch
def _split(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    """Consecutive pieces of `x`, of `sizes` along `axis`."""
    return list(partitioned(lambda x: lax.split(x, sizes, axis), x, out_specs=jax.P))


@_split.register(np.ndarray)
@_split.register(Encoding)
def _split_by_indexing(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    return [x[(slice(None),) * axis + (piece,)] for piece in _slices(sizes)]


@_split.register
def _split_named(x: NamedArray, sizes: Sequence[int], axis: int) -> list[Any]:
    return [x._like(piece) for piece in _split(x._checked(), sizes, axis)]


@_split.register
def _split_rows(x: RowSparse, sizes: Sequence[int], axis: int) -> list[Any]:
    _require_plain_rows(x)
    ids, rows, batch = x.indices, x.rows, len(x._batch)
    if axis == batch:
        # Shapes cannot depend on values, so each piece keeps a place for every id.
        inside = lambda s: jnp.where((s.start <= ids) & (ids < s.stop), ids - s.start, PAD)
        return [_row_sparse(inside(s), rows, s.stop - s.start) for s in _slices(sizes)]
    all_ids = _split(ids, sizes, axis) if axis < batch else [ids] * len(sizes)
    pairs = zip(all_ids, _split(rows, sizes, axis), strict=True)
    return [_row_sparse(*pair, x.shape[batch]) for pair in pairs]


def _require_plain_rows(x: RowSparse) -> None:
    if x.index_axes != (0,):
        raise ValueError(
            f"Only a RowSparse along axis 0 is cut into pieces or joined from them, got {x!r}. "
            "Average gradients across devices with jaxonehot.pmean, or call .todense() first."
        )


def _row_sparse(ids: Array, rows: Array, height: int) -> RowSparse:
    """From a vector of ids, or from a batch of such vectors."""
    if ids.ndim > 1:
        return jax.vmap(lambda *one: _row_sparse(*one, height))(ids, rows)  # type: ignore[call-arg]
    return RowSparse(ids, rows, (height, *rows.shape[1:]))


def _join(pieces: Sequence[Any], axis: int) -> Any:
    """The inverse of `_split`."""
    return _join_like(pieces[0], pieces, axis)


@singledispatch
def _join_like(first: Any, pieces: Sequence[Any], axis: int) -> Any:
    if any(map(_stays_on_host, pieces)):
        return np.concatenate(pieces, axis)
    require_common_range(pieces, "A piece")
    return jnp.concatenate(pieces, axis)


@_join_like.register
def _join_encodings(first: Encoding, pieces: Sequence[Any], axis: int) -> Any:
    return concatenate_encodings(pieces, axis)


@_join_like.register
def _join_named(first: NamedArray, pieces: Sequence[Any], axis: int) -> Any:
    for piece in pieces:
        for mine, theirs in zip(first._layouts, piece._layouts, strict=True):
            require_alike(mine, theirs)
    return first._like(_join([piece._checked() for piece in pieces], axis))


@_join_like.register
def _join_rows(first: RowSparse, pieces: Sequence[Any], axis: int) -> Any:
    for piece in pieces:
        _require_plain_rows(piece)
    batch = len(first._batch)
    ids, rows = [x.indices for x in pieces], [x.rows for x in pieces]
    places, height = _slices([x.shape[axis] for x in pieces]), first.shape[batch]
    if axis < batch:  # Along a batch axis, all pieces need room for equally many ids.
        most = max(x.shape[batch] for x in ids)
        ids = [padded(x, batch, most, PAD) for x in ids]
        rows = [padded(x, batch, most, 0) for x in rows]
    elif axis == batch:  # Along the rows, each piece's ids start after the rows before it.
        height = places[-1].stop
        shifted = lambda x, s: jnp.where(x == PAD, PAD, x.astype(id_dtype(height)) + s.start)
        ids = list(map(shifted, ids, places))
    else:  # Along the columns, each piece's rows are zero outside its own.
        width = places[-1].stop
        rows = [padded(x, axis, width, 0, s.start) for x, s in zip(rows, places, strict=True)]
    return _row_sparse(_join(ids, min(axis, batch)), _join(rows, min(axis, batch)), height)
