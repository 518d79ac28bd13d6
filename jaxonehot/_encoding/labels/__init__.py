"""From raw labels to ids, and back."""

from jaxonehot._encoding.labels.convert import onecold, onehot
from jaxonehot._encoding.labels.hashing import hash_features
from jaxonehot._encoding.labels.vocabulary import Vocabulary

__all__ = ["Vocabulary", "hash_features", "onecold", "onehot"]
