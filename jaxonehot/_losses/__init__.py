"""Losses whose targets are ids, and the best classes of a large table.

- `output_layer.py` scores a table one block of rows at a time, on a mesh and under `vmap` too.
- `cross_entropy.py` is the loss of stored logits, and the targets and reductions of all losses.
- `linear.py` is `linear_cross_entropy`, with the derivatives of its blockwise softmax.
- `sampled.py` is `sampled_cross_entropy` and `Sampler`.
- `top_k.py` is `top_k`.
"""

from jaxonehot._losses.cross_entropy import cross_entropy
from jaxonehot._losses.linear import linear_cross_entropy
from jaxonehot._losses.sampled import Sampler, sampled_cross_entropy
from jaxonehot._losses.top_k import top_k

__all__ = ["Sampler", "cross_entropy", "linear_cross_entropy", "sampled_cross_entropy", "top_k"]
