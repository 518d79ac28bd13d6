"""Pickles look for `Vocabulary` here. Nothing else may import this module."""

from jaxonehot._labels.vocabulary import Vocabulary

__all__ = ["Vocabulary"]
