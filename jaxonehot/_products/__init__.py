"""Products whose derivatives are exact at zeros."""

from jaxonehot._products.api import cumprod, prod, segment_prod

__all__ = ["cumprod", "prod", "segment_prod"]
