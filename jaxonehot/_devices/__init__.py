"""Data, losses and tables on several devices."""

from jaxonehot._devices.parallel import data_parallel
from jaxonehot._devices.tables import shard_rows
from jaxonehot._devices.transfer import gather, scatter

__all__ = ["data_parallel", "gather", "scatter", "shard_rows"]
