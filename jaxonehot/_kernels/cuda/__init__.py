"""The back end for NVIDIA's GPUs, which merges and updates rows by CUDA kernels of its own.

They are written for each row program when a step is compiled. On any other platform, and wherever
`native/replacing.py` says, each kernel of this back end is that of `gpu.py`.

- `kernels.py` says which operands they take, and `update.py` puts the launches together.
- `source.py` writes each kernel, around the text of `rows.cu`.
"""

from jaxonehot._kernels import gpu
from jaxonehot._kernels.cuda import kernels

_MERGING = gpu.with_merging(gpu.BACKEND, kernels.merge_together, kernels.add_to_table)
BACKEND = _MERGING._replace(update_rows=kernels.update_rows)
