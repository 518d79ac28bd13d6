"""One flat vector with names."""

import sys

from jaxonehot._components import array, base, derivatives, layout, matrix, storage, trees
from jaxonehot._components.array import ComponentArray
from jaxonehot._components.concatenate import concatenate_components as concatenate_components
from jaxonehot._components.concatenate import require_one_order as require_one_order
from jaxonehot._components.derivatives import hessian, jacobian
from jaxonehot._components.matrix import ComponentMatrix

__all__ = ["ComponentArray", "ComponentMatrix", "hessian", "jacobian"]

# Pickles name these paths. A value names its loader, a tree structure names the modules of its
# classes, and a function names its own.
_PICKLED_MODULES = {
    "_array": array,
    "_base": base,
    "_jacobian": derivatives,
    "_layout": layout,
    "_matrix": matrix,
    "_storage": storage,
    "_trees": trees,
}
globals().update(_PICKLED_MODULES)
sys.modules.update({f"{__name__}.{name}": module for name, module in _PICKLED_MODULES.items()})
