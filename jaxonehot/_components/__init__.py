"""One flat vector with names."""

from jaxonehot._components.array import ComponentArray
from jaxonehot._components.concatenate import concatenate_components as concatenate_components
from jaxonehot._components.concatenate import require_one_order as require_one_order
from jaxonehot._components.derivatives import hessian, jacobian
from jaxonehot._components.matrix import ComponentMatrix

__all__ = ["ComponentArray", "ComponentMatrix", "hessian", "jacobian"]
