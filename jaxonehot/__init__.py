"""One-hot inputs, sparse gradients, exact products and named vectors for JAX."""

from jaxonehot._components import *  # noqa: F403
from jaxonehot._concatenate import concatenate as concatenate
from jaxonehot._devices import *  # noqa: F403
from jaxonehot._encoding import *  # noqa: F403
from jaxonehot._encoding.labels import *  # noqa: F403
from jaxonehot._indices import PAD as PAD
from jaxonehot._optimizers import *  # noqa: F403
from jaxonehot._products import *  # noqa: F403
from jaxonehot._rowsparse import RowSparse as RowSparse
from jaxonehot._rowsparse import todense as todense
from jaxonehot._transforms import *  # noqa: F403
