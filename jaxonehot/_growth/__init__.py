"""Carrying parameters and optimizer state over to larger tables.

- `trees.py` is `grow`. It pairs the leaves of two trees by their names.
- `arrays.py` copies one array into the leading part of another, on any devices.
- `states.py` prepares the parts of a state for which that alone would not do.
"""

from jaxonehot._growth.trees import grow

__all__ = ["grow"]
