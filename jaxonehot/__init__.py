"""One-hot inputs, sparse gradients, exact products and named vectors for JAX."""

from jaxonehot._indices import PAD as PAD
