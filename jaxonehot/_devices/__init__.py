"""Data, losses and tables on several devices.

meshes.py            `data_parallel` and `shard_rows`
scatter_gather.py    `scatter` and `gather`
"""

from jaxonehot._devices.meshes import data_parallel, shard_rows
from jaxonehot._devices.scatter_gather import gather, scatter

__all__ = ["data_parallel", "gather", "scatter", "shard_rows"]
