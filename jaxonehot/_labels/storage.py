"""The vocabulary file."""

import json
import math
import os
from pathlib import Path
from typing import Any

FORMAT = 1
_KEYS = ("format", "unknown", "labels")


def write(path: str | os.PathLike[str], labels: tuple[Any, ...], unknown: Any) -> None:
    """Write one label a line. A label that JSON cannot hold raises before the file is opened."""
    for position, label in enumerate(labels):
        if not _is_storable(label):
            raise TypeError(
                f"Label {label!r} at position [{position}] cannot be saved: the file holds "
                "strings, finite numbers, booleans and tuples of them. Convert it to a string."
            )
    dump = json.JSONEncoder(ensure_ascii=False).encode
    lines = ",".join(f"\n    {dump(label)}" for label in labels)
    head = f'  "format": {FORMAT},\n  "unknown": {dump(unknown)},'
    text = f'{{\n{head}\n  "labels": [{lines}\n  ]\n}}\n'
    # Bytes that were not UTF-8 are held as lone surrogates, which this writes as JSON escapes.
    Path(path).write_bytes(text.encode("utf-8", "backslashreplace"))


def read(path: str | os.PathLike[str]) -> tuple[tuple[Any, ...], Any]:
    """The labels and the unknown label in a file."""
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        data = json.loads(Path(path).read_bytes())
    except UnicodeDecodeError as error:
        raise ValueError(f"It is not Unicode text ({error}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON ({error}). Write it with Vocabulary.save.") from None
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError('It has no "format" number. Write it with Vocabulary.save.')
    if data["format"] != FORMAT:
        raise ValueError(
            f"It has format {data['format']!r}, and this release reads format {FORMAT}. "
            "If a later release wrote it, upgrade jaxonehot."
        )
    if not isinstance(data.get("labels"), list) or data.keys() - _KEYS:
        raise ValueError(
            f'It must hold "format", a list of "labels" and optionally "unknown", '
            f"got {data!r:.200}."
        )
    return _tuples(data["labels"]), _tuples(data.get("unknown"))


def _is_storable(label: Any) -> bool:
    if isinstance(label, tuple):
        return all(map(_is_storable, label))
    if isinstance(label, float):
        return math.isfinite(label)
    return label is None or isinstance(label, str | int)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
