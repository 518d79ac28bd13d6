"""The components that a pattern such as `"layer?.*"` matches."""

import bisect
import functools
import re
from collections.abc import Iterator

from jaxonehot._components.layout import Layout

Listing = list[tuple[str, int, int]]
"""Paths in alphabetical order, each with its start and stop."""


class Matcher:
    """Tries a pattern only on the paths that begin as it does, so that many names cost little."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._paths = sorted((_dotted(e.path), e.start, e.stop) for e in layout.entries())

    @functools.cached_property
    def _labels(self) -> Listing:
        return sorted((_dotted(label), i, i + 1) for i, label in enumerate(self._layout.labels()))

    def stretches(self, pattern: str) -> list[tuple[int, int]]:
        """The stretches whose path, or else whose label, matches."""
        stretches = list(_matches(self._paths, _dotted(pattern)))
        if not stretches and "[" in pattern:
            stretches = list(_matches(self._labels, _dotted(pattern)))
        if not stretches:
            raise KeyError(self._layout.unknown(pattern))
        return stretches


def _matches(listing: Listing, pattern: str) -> Iterator[tuple[int, int]]:
    opening = re.split(r"[*?]", pattern)[0]
    glob = re.escape(pattern[len(opening) :]).replace(r"\*", ".*").replace(r"\?", ".")
    rest = re.compile(rf"{glob}(\..*)?", re.DOTALL)
    for place in range(bisect.bisect_left(listing, (opening,)), len(listing)):
        path, start, stop = listing[place]
        if not path.startswith(opening):
            return
        if rest.fullmatch(path, len(opening)):
            yield start, stop


def _dotted(path: str) -> str:
    return path.replace("[", ".").replace("]", "").replace(", ", ",").removeprefix(".")
