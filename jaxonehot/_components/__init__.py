"""One flat vector with names."""

from jaxonehot._components._array import ComponentArray
from jaxonehot._components._concatenate import concatenate_components as concatenate_components
from jaxonehot._components._jacobian import hessian, jacobian

__all__ = ["ComponentArray", "hessian", "jacobian"]
