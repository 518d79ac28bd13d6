"""Losses whose targets are ids, and the best classes of a large table.

- `cross_entropy.py`, `linear.py`, `sampled.py`, `sampler.py` and `top_k.py` hold the public names.
- `arguments.py` checks what they are given, and `weighting.py` weighs and averages losses.
  `ruled_out.py` keeps the classes at `-inf` out of their sums.
- `blocks.py` scores a table one block of rows at a time, and `spreading.py` runs such a pass on a
  mesh and under `vmap`. `softmax.py` is the pass of `linear.py`, with its derivatives, and
  `search.py` that of `top_k.py`.
"""

from jaxonehot._losses.cross_entropy import cross_entropy
from jaxonehot._losses.linear import linear_cross_entropy
from jaxonehot._losses.sampled import sampled_cross_entropy
from jaxonehot._losses.sampler import Sampler
from jaxonehot._losses.top_k import top_k

__all__ = ["Sampler", "cross_entropy", "linear_cross_entropy", "sampled_cross_entropy", "top_k"]
