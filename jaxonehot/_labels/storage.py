"""The vocabulary file."""

import collections
import errno
import json
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

FORMAT = 1
_KEYS = ("format", "unknown", "labels")
# How a folder refuses a new file, and how a file that is mounted on its own refuses a rename.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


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
    content = text.encode("utf-8", "backslashreplace")
    try:
        _store(Path(path), content)
    except OSError as error:
        # It may name the draft, which the caller has never heard of.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def read(path: str | os.PathLike[str]) -> tuple[tuple[Any, ...], Any]:
    """The labels and the unknown label in a file."""
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        data = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise ValueError(f"It is not Unicode text ({error}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON ({error}). Write it with Vocabulary.save.") from None
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError('It has no "format" number. Write it with Vocabulary.save.')
    if type(data["format"]) not in (int, float):
        raise ValueError(f'Its "format" must be a bare number, got {data["format"]!r:.80}.')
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
    labels = _tuples(data["labels"])
    unknown = _tuples(data.get("unknown"))
    if unknown is not None and unknown not in labels:
        raise ValueError(
            f'Its "unknown" is {unknown!r:.80}, which is not among its "labels". '
            "Spell that label alike in both places, or add it at the end of the labels."
        )
    return labels, unknown


def _store(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device, which must stay what it is.
        path.write_bytes(content)
        return
    try:
        _replace(path.resolve(), content)  # A link stays a link, and its target changes.
    except OSError as error:
        if error.errno not in _CANNOT_REPLACE or not path.exists():
            raise
        _overwrite(path, content)


def _replace(path: Path, content: bytes) -> None:
    """Make `path` hold `content`, so that it holds the old or the new at every moment."""
    # A rename is one step only within a file system, so the draft lies beside the file.
    with tempfile.TemporaryDirectory(prefix=".jaxonehot-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # A full disk may show only now.
        if path.exists():
            path.open("ab").close()  # A rename would also replace a file that is read-only.
            shutil.copymode(path, draft)
        draft.replace(path)


def _overwrite(path: Path, content: bytes) -> None:
    """Write in place. The room is claimed first, so that a full disk spares the old content."""
    old_size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(b" " * (len(content) - old_size))
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        os.truncate(path, old_size)
        raise
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left to itself, `json` keeps the last value of a key that repeats."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'It gives "{key}" {count} times. Keep the right one.')
    return dict(pairs)


def _is_storable(label: Any) -> bool:
    if isinstance(label, tuple):
        return all(map(_is_storable, label))
    if isinstance(label, float):
        return math.isfinite(label)
    return label is None or isinstance(label, str | int)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
