"""Whole training steps: jaxonehot beside dense Optax, PyTorch and FBGEMM."""
