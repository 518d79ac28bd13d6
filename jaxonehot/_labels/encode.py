"""`onehot`, `multihot` and `onecold`.

Their labels are a `Vocabulary`, or a count `n` that stands for `range(n)` and is never listed.
Either kind has one path for values on the host, and one for traced numbers.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._core.ids import PAD, id_dtype, past_the_end, poison, static_count
from jaxonehot._core.trees import is_tracer
from jaxonehot._encoding.multihot import MultiHot
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._labels.columns import LabelCodes, Locate, first_position, read_column, read_lists
from jaxonehot._labels.matching import canonical, explain_retyping, parsed
from jaxonehot._labels.vocabulary import Vocabulary, fallback_id


def onehot(values: Any, labels: int | Iterable[Any], *, default: Any = ...) -> OneHot:
    """Encode labels. The dense equivalent is `values[..., None] == labels`.

    A missing value (`None`, NaN) gives a row of zeros. An unknown one is a `ValueError`, or NaN
    in its output if it is traced. Only numbers can be traced. `Vocabulary` says what counts as a
    label.

    Args:
        values: One label or labels of any shape, as lists, arrays, or a column or table of
            pandas, Arrow or Polars.
        labels: A `Vocabulary`, a sequence of distinct labels, or a count `n` for the labels
            `0` to `n - 1`.
        default: The label that unknown values get. With `None` they count as missing.

    >>> joh.onehot(["dog", None, "eel"], ["cat", "dog"], default="cat").todense().tolist()
    [[0.0, 1.0], [0.0, 0.0], [1.0, 0.0]]
    """
    if isinstance(values, list | tuple) and values and is_tracer(values[0]):
        values = jnp.asarray(values)
    labels = _count_or_vocabulary(labels)
    if isinstance(labels, int):
        return OneHot(_ids_in_range(values, labels, default), labels)
    if is_tracer(values):
        return OneHot(_encode_traced(values, labels, default), len(labels))
    return OneHot(labels.encode(values, default=default), len(labels))


def multihot(rows: Any, labels: int | Iterable[Any], *, default: Any = ...) -> MultiHot:
    """Encode a column of lists. Each row of the result is the sum of its labels' `onehot`s.

    The result is ragged, with an id for each label in order. So a label that repeats counts twice,
    and a missing one is `PAD`. To count it once, as scikit-learn's `MultiLabelBinarizer` does, pass
    sets. A missing row is an empty bag. A row that is text, as from a CSV file, is an error: split
    it first. Of all these inputs, only a matrix of numbers can be traced.

    Args:
        rows: A list, tuple, set or array of labels for each row, in a list or in a column of
            pandas, Arrow or Polars. Or a matrix or table, each of whose rows is one bag.
        labels: As for `onehot`. `Vocabulary.fit` takes a column of lists or sets too, but reads a
            tuple as one label.
        default: The label that unknown values get. With `None` they count as missing.

    >>> joh.multihot([["war", "epic"], None, ["epic"]], ["epic", "war"]).todense().tolist()
    [[1.0, 1.0], [0.0, 0.0], [1.0, 0.0]]
    """
    if is_tracer(rows) and rows.ndim == 2:
        x = onehot(rows, labels, default=default)
        return MultiHot(x.indices, x.num_classes, check=False)
    labels = _count_or_vocabulary(labels)
    lists = read_lists(rows)
    locate = lambda flags: lists.position(int(flags.argmax()))
    if isinstance(labels, int):
        count = labels
        fallback = _fallback_number(count, default)
        ids = _host_ids_in_range(lists.items, count, fallback, locate, "multihot")
    else:
        count = len(labels)
        _check_rows_are_not_labels(lists.hashable_rows, labels)
        ids = labels._encode_column(lists.items, fallback_id(labels, default), locate)
    return MultiHot.from_offsets(ids, lists.offsets, count, include_last_offset=True)


def _check_rows_are_not_labels(rows: Sequence[Any], vocabulary: Vocabulary) -> None:
    """Raise if the vocabulary was fitted on these tuples, and so knows none of their items."""
    if not rows or not any(kinds.row_of_item for kinds in vocabulary._keys_by_type()):
        return
    for row in rows:
        if row in vocabulary and not all(label in vocabulary for label in row):
            raise ValueError(
                f"multihot reads {row!r:.80} as a bag, but the vocabulary holds it as one label, "
                "as fit and extend read it. Give those lists: [list(row) for row in rows]."
            )


def onecold(scores: Any, labels: int | Iterable[Any] | None = None) -> Any:
    """The label with the highest score: `labels[argmax(scores, -1)]`, and the inverse of `onehot`.

    The first of equal scores wins, so a dense row of zeros gives class 0. An empty row of a
    `OneHot` or `MultiHot` gives `PAD`, whose label is `None`. A NaN score is a `ValueError`.

    Traced, a NaN score gives the most negative integer as its id. With labels, such a row or an
    empty one then gives NaN for float labels, and the most negative integer for integer ones.

    Args:
        scores: An array with the class axis last, a `OneHot` or a `MultiHot`.
        labels: One label for each class, as for `onehot`.

    Returns:
        Without labels, or with a count, a JAX array of ids. Otherwise what `Vocabulary.decode`
        gives. Under `jax.jit` the labels must be numbers.

    >>> joh.onecold([[0.1, 0.9], [0.8, 0.2]], ["cat", "dog"]).tolist()
    ['dog', 'cat']
    """
    if not isinstance(scores, OneHot | MultiHot | jax.Array):
        traced = isinstance(scores, list | tuple) and any(map(is_tracer, jax.tree.leaves(scores)))
        scores = jnp.asarray(scores) if traced else np.asarray(scores)
    if not scores.shape or not scores.shape[-1]:
        raise ValueError(
            f"onecold needs scores whose last axis has the classes, got shape {scores.shape}. "
            "To turn ids into labels, use Vocabulary.decode."
        )
    labels = scores.shape[-1] if labels is None else _count_or_vocabulary(labels)
    count = labels if isinstance(labels, int) else len(labels)
    if count != scores.shape[-1]:
        raise ValueError(
            f"onecold got {count} labels for {scores.shape[-1]} classes (the last axis of shape "
            f"{scores.shape}). Give one label for each class. For ids, use Vocabulary.decode."
        )
    ids = _best_class(scores)
    if isinstance(labels, int):
        return jnp.asarray(ids, id_dtype(count))
    return _decode_traced(labels, ids) if is_tracer(ids) else labels.decode(ids)


def _count_or_vocabulary(labels: Any) -> int | Vocabulary:
    if isinstance(labels, Vocabulary):
        return labels
    if is_tracer(labels) and labels.ndim:
        raise TypeError("labels cannot be traced. Under jax.jit, close over a list or Vocabulary.")
    return Vocabulary(labels) if np.iterable(labels) else static_count(labels, "A class count")


def _whole_number(label: Any) -> int | None:
    """The integer that `label` equals, `PAD` if it is missing, and None if it is anything else."""
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    return PAD if label is None else None


def _fallback_number(count: int, default: Any) -> int | None:
    """`fallback_id` for the labels `range(count)`."""
    if default is ...:
        return None
    fallback = _whole_number(canonical(default))
    if fallback is None or not PAD <= fallback < count:
        raise ValueError(
            f"default must be an id below {count}, or None for a row of zeros, got {default!r}."
        )
    return fallback


def _ids_in_range(values: Any, count: int, default: Any) -> Any:
    """Ids for the labels `range(count)`, which are never listed. `OneHot` checks their range."""
    fallback = _fallback_number(count, default)
    if (
        fallback is None
        and isinstance(values, np.ndarray | jax.Array)
        and values.dtype.kind in "iu"
    ):
        return values
    if is_tracer(values):
        return _traced_ids_in_range(values, count, count if fallback is None else fallback)
    return _host_ids_in_range(read_column(values), count, fallback, first_position, "onehot")


def _host_ids_in_range(
    column: LabelCodes, count: int, fallback: int | None, locate: Locate, what: str
) -> np.ndarray:
    numbers = map(_whole_number, column.labels)
    # Until the end, `count` marks a label that is no id.
    known = [n if n is not None and PAD <= n < count else count for n in numbers]
    ids = np.asarray(np.array(known, np.int64)[column.codes])
    for code in np.unique(column.codes[ids == count]).tolist():
        label = column.labels[code]
        number = _whole_number(parsed(label))
        if number is not None and 0 <= number < count:
            raise ValueError(
                f"{what} got {label!r} at position {list(locate(column.codes == code))}, which is "
                f"not in range({count}). {explain_retyping(label, number)}"
            )
    if fallback is not None:
        return np.where(ids == count, fallback, ids)
    if (ids == count).any():
        label = column.labels[column.codes[first_position(ids == count)]]
        raise ValueError(
            f"{what} got {label!r} at position {list(locate(ids == count))}, "
            f"which is not an id in the range 0 <= id < {count}. Ids are 0-based. For other "
            "labels, list them in place of the count; to accept unknown ones, pass default=."
        )
    return ids


def _traced_ids_in_range(values: Array, count: int, fallback: int) -> Array:
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = jnp.where(jnp.isnan(values), PAD, values)
    ids = values.astype(id_dtype(count))
    # The cast may have cut off a fraction, or wrapped a large number around.
    exact = (ids.astype(values.dtype) == values) & ((ids < 0) == (values < 0))
    return jnp.where(exact & (ids >= PAD) & (ids < count), ids, fallback)


def _encode_traced(values: Array, vocabulary: Vocabulary, default: Any) -> Array:
    """`vocabulary.encode` for traced numbers. An unknown one gets a bad id."""
    fallback = fallback_id(vocabulary, default)
    missed = len(vocabulary) if fallback is None else fallback
    if not any(isinstance(label, int | float) for label in vocabulary):
        raise TypeError(
            f"Traced values are numbers, and {vocabulary!r} has none. Encode labels before "
            "jax.jit. If the values are ids already, use OneHot(values, len(labels))."
        )
    # A label that the values' dtype cannot hold exactly equals none of them.
    pairs = sorted((x, i) for i, x in enumerate(vocabulary) if _holds(values.dtype, x))
    ids = jnp.full_like(values, missed, np.int32)
    if pairs:
        keys = jnp.asarray(np.array([key for key, _ in pairs], values.dtype))
        found = jnp.minimum(jnp.searchsorted(keys, values, method="scan_unrolled"), len(keys) - 1)
        ids = jnp.where(keys[found] == values, jnp.array([i for _, i in pairs])[found], ids)
    return jnp.where(jnp.isnan(values), PAD, ids)


def _holds(dtype: np.dtype, label: Any) -> bool:
    """Whether `label` is a number that `dtype` holds exactly."""
    try:
        with np.errstate(all="ignore"):
            return isinstance(label, int | float) and np.array(label, dtype).item() == label
    except (OverflowError, TypeError):
        return False


def _best_class(scores: Any) -> Any:
    if isinstance(scores, OneHot):
        return scores.indices
    if isinstance(scores, MultiHot):
        ids, nan = _best_in_bags(scores)
    elif scores.dtype.kind in "OSUT":
        raise TypeError(f"onecold needs numeric scores, got {scores.dtype}. For labels use onehot.")
    else:
        ids, nan = scores.argmax(-1), (scores != scores).any(-1)
    if is_tracer(ids):
        return poison(ids, nan)
    if nan.any():
        raise ValueError(
            f"onecold got a NaN score in row {list(first_position(np.asarray(nan)))}, so no class "
            "is the best. To rule a class out, give it a score of -inf."
        )
    return ids


@jax.jit
def _best_in_bags(x: MultiHot) -> tuple[Array, Array]:
    """The best class of each bag, `PAD` if it is all zeros, and where a bag holds a NaN."""
    weights = jnp.ones_like(x.indices, np.float32) if x.values is None else x.values
    nonzeros = x.with_values(jnp.where(jnp.isnan(weights), np.nan, weights != 0)).sum(-1)
    return jnp.where(nonzeros == 0, PAD, x.argmax(-1)), jnp.isnan(nonzeros)


def _decode_traced(vocabulary: Vocabulary, ids: Array) -> Array:
    """`vocabulary.decode` for traced ids."""
    if all(isinstance(label, int | float) for label in vocabulary):
        # Never bool, which has no value to spare for a padded row or a NaN score.
        dtype = jnp.result_type(int, *set(map(type, vocabulary)))
        if all(isinstance(label, float) or _holds(dtype, label) for label in vocabulary):
            labels = np.array(vocabulary.labels, dtype)
            return jnp.take(labels, past_the_end(ids, len(labels)), mode="fill")
    raise TypeError(
        f"A JAX array cannot hold the labels of {vocabulary!r}. Under jax.jit call "
        "onecold(scores), then turn its ids into labels with Vocabulary.decode."
    )
