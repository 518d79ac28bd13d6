"""Losses whose targets are ids."""

from jaxonehot._losses.cross_entropy import cross_entropy

__all__ = ["cross_entropy"]
