"""From ragged rows or offsets to the flat form, and from that to the padded form."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify

from jaxonehot._core import containers, dataframes
from jaxonehot._core.arrays import is_on_host
from jaxonehot._core.ids import PAD, canonical_ids, checked, host_ids
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.bags import Padded, is_concrete
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat
from jaxonehot._kernels import read_rows

_BAD_OFFSETS = (
    "Offsets must start at 0, never go down, and stay within the {size} ids, "
    "but offsets[{place}] is {value}. Each offset is where a row starts; for row lengths, "
    "pass their running sum after a leading 0, with include_last_offset=True."
)


def as_weights(values: Any, shape: tuple[int, ...]) -> Any:
    """`values` as an array with one weight for each id. Host data stays on the host."""
    if values is None:
        return None
    try:
        values = _as_numbers(_unpacked(values))
    except ValueError as error:
        raise ValueError(
            f"MultiHot needs one value for each id, in an array of shape {shape}. "
            "For rows of unequal length use MultiHot.from_rows."
        ) from error
    if values.shape != shape:
        raise ValueError(
            f"MultiHot needs one value for each id, got values of shape {values.shape} for ids "
            f"of shape {shape}. Leave values out to give each id the weight 1."
        )
    return values.astype(jnp.float32) if values.dtype == jnp.bool_ else values


def _as_numbers(values: Any) -> Any:
    """`jnp.asarray`, except that numbers on the host become a NumPy array of their own."""
    if not is_on_host(values) or np.ma.isMaskedArray(values):
        return jnp.asarray(values)
    array = np.asarray(values)
    if array.dtype.kind not in "biu" and not jnp.issubdtype(array.dtype, jnp.inexact):
        return jnp.asarray(values)  # It says what is wrong with them.
    numbers = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if array.dtype.kind in "iu" and (numbers != array).any():
        raise OverflowError(
            f"The value {array[numbers != array][0]} does not fit in {numbers.dtype}. "
            "Give the values as floats."
        )
    return numbers


def from_rows(rows: Any, num_classes: int, values: Any, padding: int, check: bool) -> Flat:
    """See `MultiHot.from_rows`."""
    ids, lengths = _flatten_rows(rows, "ids")
    values = _unpacked(values)
    if values is not None and not _is_vector(values):
        values, counts = _flatten_rows(values, "values")
        _check_same_lengths(lengths, counts)
    row_numbers = np.repeat(np.arange(lengths.size, dtype=np.int32), lengths)
    try:
        ids = canonical_ids(ids, num_classes, padding=padding, what="MultiHot", check=check)
    except ValueError:
        _raise_with_row(ids, row_numbers, num_classes, padding)
        raise
    weights = as_weights(values, ids.shape)
    return Flat(ids, weights, row_numbers, None, lengths.size, ids.size)


def _unpacked(values: Any) -> Any:
    """A library's column or table as a NumPy array, or as a list if it holds Python objects."""
    if not dataframes.is_container(values):
        return values
    array = containers.to_numpy(values)
    return array.tolist() if array.dtype == object else array


def _is_vector(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return bool(values) and all(map(jnp.isscalar, values))
    return getattr(values, "ndim", None) == 1 and getattr(values.dtype, "kind", None) != "O"


def _flatten_rows(rows: Any, what: str) -> tuple[Any, np.ndarray]:
    """All of `rows` in one vector, and the length of each."""
    if dataframes.is_container(rows):
        contents = dataframes.read(rows)
        if (
            isinstance(contents, dataframes.ListColumn)
            and (contents.lengths != dataframes.NULL).all()
        ):
            items = dataframes.to_array(contents.items)
            if items.ndim == 1 and items.dtype.kind in "biuf" and items.size:
                return items, contents.lengths  # No row needs to be made.
        rows = dataframes.to_array(contents)
        if rows.dtype == object:
            rows = rows.tolist()  # A table's cells may be lists, which the checks below refuse.
    if isinstance(rows, np.ndarray | jax.Array) and rows.ndim == 2:
        return rows.ravel(), np.full(len(rows), rows.shape[1])
    rows = _as_list_of_rows(rows, what)
    try:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    except TypeError:
        place = next(i for i, row in enumerate(rows) if not np.iterable(row) or iter(row) is row)
        raise TypeError(
            f"MultiHot.from_rows needs a sequence of {what} for each row, but row {place} is "
            f"{rows[place]!r}. Write an empty row as [], and a single example as [row]."
        ) from None
    # An empty list has a float dtype, which must not spread to the others.
    filled = list(itertools.compress(rows, lengths))
    if not filled:
        return np.zeros(0, np.int32 if what == "ids" else np.float32), lengths
    try:
        joined = _concatenate_rows(filled)
        if what == "ids" and joined.dtype.kind == "f" and is_concrete(joined):
            # NumPy also makes floats of signed integers beside a uint64.
            joined = containers.to_numpy(list(itertools.chain.from_iterable(filled)))
    except ValueError:
        joined = None
    if joined is None or joined.ndim != 1:
        raise ValueError(
            f"MultiHot.from_rows needs each row to be a flat sequence of {what}, got nested ones. "
            "Give weights apart, as values=. For more batch axes, reshape the result."
        )
    return joined, lengths


def _as_list_of_rows(rows: Any, what: str) -> list[Any]:
    needs = f"MultiHot.from_rows needs a sequence of {what} for each row"
    if hasattr(rows, "tocsr"):
        raise TypeError(f"{needs}, got a SciPy sparse matrix. Use MultiHot.from_scipy.")
    rows = list(rows)
    kinds = set(map(type, rows))
    if any(issubclass(kind, Mapping) for kind in kinds):
        raise TypeError(
            f"{needs}, got a mapping. "
            "Pass [row.keys() for row in rows], and values=[row.values() for row in rows]."
        )
    if any(issubclass(kind, Encoding) for kind in kinds):
        raise TypeError(f"{needs}, got a OneHot or a MultiHot. Pass [row.indices for row in rows].")
    if any(map(dataframes.needs_reading, kinds)):
        return [_read_row(row, what) for row in rows]
    return rows


def _read_row(row: Any, what: str) -> Any:
    if what == "ids" and np.ma.isMaskedArray(row):
        return np.ma.filled(row.astype(object), PAD).tolist()  # Joining would drop the mask.
    return _unpacked(row)


def _concatenate_rows(rows: list[Any]) -> Any:
    try:
        if all(hasattr(row, "dtype") for row in rows):
            return np.concatenate(rows)
        return np.array(list(itertools.chain.from_iterable(rows)))
    except jax.errors.TracerArrayConversionError:
        return jnp.concatenate([jnp.asarray(row) for row in rows])


def _check_same_lengths(ids: np.ndarray, values: np.ndarray) -> None:
    if ids.size != values.size:
        problem = f"{ids.size} rows of ids and {values.size} rows of values"
    elif (ids != values).any():
        row = (ids != values).argmax()
        problem = f"{ids[row]} ids and {values[row]} values in row {row}"
    else:
        return
    raise ValueError(
        f"MultiHot.from_rows needs one value for each id, got {problem}. "
        "Leave values out to give each id the weight 1."
    )


def _raise_with_row(ids: Any, rows: np.ndarray, num_classes: int, padding: int) -> None:
    """Report the first bad id by its row, which is where the caller will look for it."""
    ids = np.asarray(ids)
    bad = ((ids < PAD) | (ids >= num_classes)) & (ids != padding)
    if bad.any():
        row = rows[bad.argmax()]
        try:
            host_ids(ids[rows == row], num_classes, padding=padding, what=f"Row {row} of MultiHot")
        except ValueError as error:
            raise error from None


def from_offsets(
    ids: Array, offsets: Any, num_classes: int, values: Any, has_last_offset: bool, check: bool
) -> Flat:
    """See `MultiHot.from_offsets`. The ids are canonical."""
    offsets = np.asarray(_unpacked(offsets)) if is_concrete(offsets) else jnp.asarray(offsets)
    if offsets.size and not jnp.issubdtype(offsets.dtype, jnp.integer):
        raise TypeError(f"Offsets must be integers, got {offsets.dtype}.")
    if ids.ndim != 1 or offsets.ndim != 1:
        raise ValueError(
            f"MultiHot.from_offsets needs a vector of ids and a vector of offsets, got shapes "
            f"{ids.shape} and {offsets.shape}. For bags of equal width use MultiHot(ids, n)."
        )
    num_rows = offsets.size - has_last_offset
    if num_rows < 0 or (ids.size and not num_rows):
        raise ValueError(
            f"{offsets.size} offsets leave no row for the {ids.size} ids. Give one offset for "
            "each row, starting at 0, and one more with include_last_offset=True."
        )
    if isinstance(offsets, np.ndarray):
        rows = _host_row_numbers(offsets, ids.size, has_last_offset)
    else:
        run = lambda ids, offsets: _traced_row_numbers(
            ids, offsets, num_classes, has_last_offset, check
        )
        ids, rows = partitioned(run, ids, offsets, out_specs=jax.P)
    return Flat(ids, as_weights(values, ids.shape), rows, None, num_rows, ids.size)


def _misplaced(offsets: Any, size: int, xp: Any) -> Any:
    """Where an offset goes down, lies past the `size` ids, or is the first and is not 0."""
    before = xp.concatenate([offsets[:1], offsets[:-1]])
    return (offsets < before) | (offsets > size) | ((xp.arange(offsets.size) == 0) & (offsets != 0))


def _host_row_numbers(offsets: np.ndarray, size: int, has_last_offset: bool) -> np.ndarray:
    misplaced = _misplaced(offsets, size, np)
    if misplaced.any():
        place = misplaced.argmax()
        raise ValueError(_BAD_OFFSETS.format(size=size, place=place, value=offsets[place]))
    if has_last_offset and offsets[-1] != size:
        raise ValueError(
            f"With include_last_offset=True the last offset must be the number of ids, {size}, "
            f"got {offsets[-1]}. If it is where the last row starts, leave that keyword out."
        )
    bounds = np.append(offsets[: offsets.size - has_last_offset].astype(np.int64), size)
    lengths = bounds[1:] - bounds[:-1]
    return np.repeat(np.arange(lengths.size, dtype=np.int32), lengths)


def _traced_row_numbers(
    ids: Array, offsets: Array, num_classes: int, has_last_offset: bool, check: bool
) -> tuple[Array, Array]:
    if not offsets.size:
        return ids, jnp.zeros(0, jnp.int32)
    offsets = offsets if offsets.dtype.itemsize >= 4 else offsets.astype(jnp.int32)

    def find_misplaced(offsets: Array) -> Array:
        misplaced = _misplaced(offsets, ids.size, jnp)
        if has_last_offset:
            return misplaced.at[-1].max(offsets[-1] != ids.size)
        return misplaced

    def report(offsets: Array) -> None:
        misplaced = find_misplaced(offsets)
        place = misplaced.argmax()
        message = _BAD_OFFSETS.format(size=ids.size, place="{}", value="{}")
        checkify.debug_check(~misplaced.any(), message, place, offsets[place])

    if check:
        offsets = checked(offsets, report)
    # An entry's row is the number of offsets, after the first, that lie at or before it.
    starts = jnp.zeros(ids.size, jnp.int32).at[offsets[1 : offsets.size - has_last_offset]]
    rows = jnp.cumsum(starts.add(1, mode="drop"), dtype=jnp.int32)
    # Wrong offsets make every id bad, so that they show as NaN.
    return jnp.where(find_misplaced(offsets).any(), num_classes, ids), rows


def to_padded(flat: Flat, num_classes: int, width: int | None) -> Padded:
    """See `MultiHot.padded`."""
    if is_concrete((flat.ids, flat.rows, flat.select)):
        live = np.asarray(flat.rows)[np.asarray(flat.ids) != PAD]
        lengths = np.bincount(live, minlength=flat.num_rows)[np.asarray(flat.selection())]
        longest = int(lengths.max(initial=0))
        if width is not None and width < longest:
            row = list(map(int, np.unravel_index(lengths.argmax(), lengths.shape)))
            raise ValueError(
                f"The bag at {row} has {longest} ids, which do not fit in width={width}. "
                "Give a larger width, or none."
            )
        width = longest if width is None else width
    elif width is None:
        raise ValueError(
            "The longest row of a traced MultiHot is not known. "
            "Call x.padded(width) with a bound, or x.padded() outside the transform."
        )
    if is_on_host(flat):
        return _pad_on_host(flat, width)
    return _pad(flat, num_classes, width)


def _pad_on_host(flat: Flat, width: int) -> Padded:
    entries: Any = flat.compacted(np.ravel(flat.selection()))
    lengths = np.bincount(entries.rows, minlength=entries.num_rows).reshape(*flat.shape, 1)
    is_entry = np.arange(width) < lengths

    def spread(values: np.ndarray | None, fill: int) -> np.ndarray | None:
        if values is None:
            return None
        result = np.full(is_entry.shape, fill, values.dtype)
        result[is_entry] = values
        return result

    return Padded(spread(entries.ids, PAD), spread(entries.weights, 0))


@jax.jit(static_argnums=(1, 2))
def _pad(flat: Flat, num_classes: int, width: int) -> Padded:
    def run(flat: Flat) -> Padded:
        live = (flat.ids != PAD).astype(jnp.int32)
        lengths = flat.reduce("sum", live)
        starts = flat.arrange(jnp.cumsum(lengths) - lengths)[..., None]
        lengths = flat.arrange(lengths)[..., None]
        columns = lax.broadcast_to_rank(jnp.arange(width), lengths.ndim)
        places = read_rows(jnp.nonzero(live, size=flat.size)[0], starts + columns)
        ids = jnp.where(columns < lengths, read_rows(flat.ids, places), PAD)
        read = lambda weights: jnp.where(columns < lengths, read_rows(weights, places), 0)
        # A row that does not fit gets bad ids, and so NaN, rather than lose entries unseen.
        return Padded(
            jnp.where(lengths > width, num_classes, ids), jax.tree.map(read, flat.weights)
        )

    return partitioned(run, flat, out_specs=lambda: jax.P(*flat.spec))
