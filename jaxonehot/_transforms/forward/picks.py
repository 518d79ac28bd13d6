"""Which operations pick entries of an operand by ids, and how far back such a pick can be followed.

In `(A @ B)[ids]` the gather picks along axis 0 of the product. That axis comes from `A`, so rows of
`A` are picked, and none of `B`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.axes import axis_pairs
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._kernels import pool_p
from jaxonehot._transforms.forward.origins import Origin
from jaxonehot._transforms.windows import any_windows, is_lookup, row_windows


class Pick(NamedTuple):
    """Some entries of a value are chosen, and the others get no gradient from that use."""

    axes: frozenset[int]
    """The axes along which the choice is made. A fixed choice has none, and is not followed far."""
    is_direct: bool
    """Whether a lookup reads all of this value, perhaps transformed but no more and no less.

    Under `sparse=True` a dense gradient is then an error. For any other pick it is a warning.
    """
    is_behind_custom_rule: bool = False
    """Whether someone's own rule gives its derivative, which then need not pick anything."""


def picks_made_by(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """The picks that `eqn` makes itself, by the position of the operand."""
    rule = _PICKERS.get(eqn.primitive.name)
    return rule(eqn, origins) if rule else {}


def reads_only_what_it_picks(eqn: Eqn) -> bool:
    """A product with a one-hot reads all entries, since some of its zeros may have been changed."""
    return eqn.primitive.name in ("gather", "dynamic_slice", pool_p.name)


def followed(pick: Pick, eqn: Eqn, operand: int, result: int, is_swept: bool) -> Pick | None:
    """What a pick from a result of `eqn` picks from an operand, if anything.

    `is_swept` says whether the loss also depends on the entries that the pick passes over.
    """
    name = eqn.primitive.name
    before = eqn.invars[operand].aval
    after = eqn.outvars[result].aval
    pairs = [pair for pair in axis_pairs(eqn, operand, result) if pair[1] in pick.axes]
    axes = _long_axes(before.shape, (source for source, _ in pairs))

    keeps_size = before.size == after.size and name != "dot_general"
    if pick.is_direct and (keeps_size or name == "concatenate"):
        return pick._replace(axes=axes)

    # A classifier picks each example's label from scores that it also normalises. That does not
    # make a table of its kernel or its bias.
    mixes_in_data = name in (*compat.ELEMENTWISE, "dot_general", "conv_general_dilated")
    loses_an_axis = mixes_in_data and pick.axes != {target for _, target in pairs}
    picks_scores = name == "dot_general" and len(pick.axes) == after.ndim
    if not axes or (is_swept and (loses_an_axis or picks_scores)):
        return None
    return Pick(axes, is_direct=False)


def _long_axes(shape: tuple[int, ...], axes: Iterable[int]) -> frozenset[int]:
    return frozenset(int(axis) for axis in axes if shape[axis] > 1)


def _pick(eqn: Eqn, operand: int, axes: Iterable[int], is_direct: bool) -> dict[int, Pick]:
    return {operand: Pick(_long_axes(eqn.invars[operand].aval.shape, axes), is_direct)}


def _read(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    windows = any_windows(eqn)
    assert windows is not None
    reads_a_diagonal = origins[-1].is_fixed and len(windows.picked_axes) > 1
    if reads_a_diagonal and eqn.primitive.name == "gather":
        return _pick(eqn, 0, [], True)
    return _pick(eqn, 0, [*windows.picked_axes, *windows.numbers.operand_batching_dims], True)


def _slice(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    windows = row_windows(eqn)
    return _pick(eqn, 0, [], True) if windows and is_lookup(eqn, windows) else {}


def _by_value(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """JAX differentiates a sort as a lookup by the order that it found."""
    return _pick(eqn, 0, [], True)


def _pool(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    return _pick(eqn, 0, range(eqn.params["mapped"] + 1), True)


def _dot(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """A product that sums over the classes of one operand picks from the other."""
    contracted, batched = eqn.params["dimension_numbers"]
    picks: dict[int, Pick] = {}
    for matrix, table in ((0, 1), (1, 0)):
        if origins[matrix].class_axes.intersection(contracted[matrix]):
            picks |= _pick(eqn, table, [*contracted[table], *batched[table]], False)
    return picks


def _ragged_dot(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    contracted, _ = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    sums_over_classes = origins[0].class_axes.intersection(contracted[0])
    return _pick(eqn, 1, contracted[1], False) if sums_over_classes else {}


def _convolution(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    image, kernel, _ = eqn.params["dimension_numbers"]
    channels_are_classes = image[1] in origins[0].class_axes
    return _pick(eqn, 1, [kernel[1]], False) if channels_are_classes else {}


def _mask(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """`one_hot * scores` and `where(one_hot, scores, 0)`: the choice varies as the mask does."""
    picks: dict[int, Pick] = {}
    masks = [0] if eqn.primitive.name == "select_n" else [0, 1]
    for mask in masks:
        for table, var in enumerate(eqn.invars):
            if table == mask or not (origins[mask].class_axes and var.aval.ndim):
                continue
            mask_axes = _long_axes(eqn.invars[mask].aval.shape, range(var.aval.ndim))
            if _long_axes(var.aval.shape, origins[mask].class_axes):
                picks |= _pick(eqn, table, mask_axes, False)
    return picks


def _sparse_product(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """The dense operand of a product of `jax.experimental.sparse` comes last."""
    axes = [0]
    if "dimension_numbers" in eqn.params:
        (_, axes), _ = eqn.params["dimension_numbers"]
    return _pick(eqn, len(eqn.invars) - 1, axes, False)


def _sparse_entries(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """`bcoo * table` takes the entries of the table at which the other has any."""
    return _pick(eqn, 1, range(eqn.invars[1].aval.ndim), False)


def _sampled_product(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """Only some entries of the product are computed, each from a row of either operand."""
    picks: dict[int, Pick] = {}
    for position, summed in enumerate(eqn.params["dimension_numbers"][0]):
        axes = [axis for axis in range(eqn.invars[position].aval.ndim) if axis not in summed]
        picks |= _pick(eqn, position, axes, False)
    return picks


def _read_of_ref(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    has_ids = len(eqn.invars) > 1
    return _pick(eqn, 0, [0], False) if has_ids else {}


def _foreign(eqn: Eqn, origins: list[Origin]) -> dict[int, Pick]:
    """A kernel that cannot be read is taken for a lookup if it is given an array of integers."""
    arrays = {position: var.aval for position, var in enumerate(eqn.invars) if var.aval.ndim}
    if not any(jnp.issubdtype(aval.dtype, jnp.integer) for aval in arrays.values()):
        return {}
    return {position: _pick(eqn, position, [0], False)[position] for position in arrays}


_SPARSE_PRODUCTS = [
    *("bcoo_dot_general", "bcsr_dot_general"),
    *("coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat"),
]

_PICKERS: dict[str, Callable[[Eqn, list[Origin]], dict[int, Pick]]] = {
    "gather": _read,
    "dynamic_slice": _read,
    "slice": _slice,
    **dict.fromkeys(["sort", "top_k"], _by_value),
    pool_p.name: _pool,
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
    **dict.fromkeys(["mul", "select_n"], _mask),
    **dict.fromkeys(_SPARSE_PRODUCTS, _sparse_product),
    "bcoo_extract": _sparse_entries,
    "bcoo_dot_general_sampled": _sampled_product,
    "get": _read_of_ref,
    **dict.fromkeys(["pure_callback", "ffi_call", "pallas_call"], _foreign),
}
