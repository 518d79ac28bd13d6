"""Sending the pieces of a batch to devices, and bringing results back."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding

from jaxonehot._components.base import Named
from jaxonehot._core.sharding import explicit_mesh
from jaxonehot._core.trees import compacted, is_array, partition
from jaxonehot._devices.leaves import (
    checked_axis,
    common_length,
    free_axes,
    has_axes,
    is_structured,
    named_leaves,
)
from jaxonehot._devices.meshes import placement_of
from jaxonehot._devices.pieces import join, split, stays_on_host
from jaxonehot._encoding.base import Encoding

T = TypeVar("T")


def scatter(tree: T, devices: Iterable[Any] | Mesh, *, axis: int = 0) -> list[T]:
    """Split each array of `tree` as `np.array_split` does, and put piece `i` on `devices[i]`.

    With fewer examples than devices there is one piece for each example, so that no device takes
    the mean of nothing. Scalars and leaves that are no arrays go to every piece. It can be
    differentiated. Inside `jax.jit` and `jax.shard_map` it splits, and the compiler places.
    NumPy arrays of text, or of integers that JAX would wrap round, are split and stay on the host.

    Args:
        tree: Any pytree. A `OneHot`, `MultiHot`, `RowSparse` or `ComponentArray` splits as its
            dense array would, and keeps its type.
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
    columns = [split(x, sizes, axis % x.ndim) for x in arrays]
    return [_moved(restore([c[i] for c in columns]), devices[i]) for i in range(count)]


def gather(pieces: Iterable[T], device: Any = None, *, axis: int = 0) -> T:
    """Join pytrees of one structure on one device: stack scalars, and concatenate the rest.

    `n` scalars give shape `(n,)`. A `OneHot`, `MultiHot` or `ComponentArray` without batch axes is
    stacked too. None passes, as does any other object that all pieces agree on. It can be
    differentiated, and each piece's gradient goes back to that piece's device.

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
    home = _meeting_place(pieces, device)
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


def _meeting_place(pieces: list[Any], device: Any) -> Any:
    """Where the pieces are joined. Under `jax.set_mesh`, JAX computes on that mesh only."""
    if not jax.sharding.get_abstract_mesh().empty:
        return jax.P()
    places = map(placement_of, jax.tree.leaves(compacted(pieces)))
    place = device or next(filter(None, places), None) or jax.local_devices()[0]
    return place.update(spec=jax.P()) if isinstance(place, jax.NamedSharding) else place


def _moved(tree: Any, place: Any) -> Any:
    """`tree` with its arrays at `place`, unless a traced program's mesh settles that."""
    arrays, restore = partition(tree, lambda x: is_array(x) and not stays_on_host(x))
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
        _require(column, lambda x: not _is_value(x) and x == first, "equal")
        return first
    _require(column, lambda x: _kind(x) == _kind(first), "of one kind and rank")
    axis = checked_axis(first, axis, name) if free_axes(first) else -1
    others = lambda x: [n for a, n in enumerate(getattr(x, "shape", ())) if a != axis]
    _require(column, lambda x: others(x) == others(first), "of one shape, but for their length")
    return join(leaves, axis) if axis >= 0 else join(list(map(_one_example, leaves)), 0)


def _is_value(leaf: Any) -> bool:
    return is_structured(leaf) or is_array(leaf) or isinstance(leaf, numbers.Number)


def _kind(leaf: Any) -> Any:
    if not _is_value(leaf):
        return None
    family = Encoding if isinstance(leaf, Encoding) else is_structured(leaf) and type(leaf)
    return family, getattr(leaf, "ndim", 0), len(getattr(leaf, "_batch", ()))


def _one_example(leaf: Any) -> Any:
    if isinstance(leaf, Named):
        return leaf._like(leaf._checked()[None])
    if is_structured(leaf):
        return leaf[None]
    return (np if stays_on_host(leaf) else jnp).asarray(leaf)[None]


def _require(column: Sequence[tuple[str, Any]], holds: Any, alike: str) -> None:
    def show(name: str, x: Any) -> str:
        kind = type(x).__name__ if is_structured(x) else "array"
        return f"{name} is " + (f"{kind}{list(x.shape)}" if hasattr(x, "shape") else repr(x))

    for name, leaf in column[1:]:
        if not holds(leaf):
            raise ValueError(
                f"{show(*column[0])}, but {show(name, leaf)}. To be gathered they must be {alike}."
            )
