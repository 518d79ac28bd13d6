"""Our layers as `(params, apply)`, so that one test serves the three frameworks."""

import equinox as eqx
import jax
from flax import nnx

import jaxonehot.equinox
import jaxonehot.linen
import jaxonehot.nnx
from jaxonehot import OneHot


def from_nnx(name, height, width, **options):
    graph, params = nnx.split(
        getattr(jaxonehot.nnx, name)(height, width, **options, rngs=nnx.Rngs(0))
    )
    return params, lambda params, x: nnx.merge(graph, params)(x)


def from_linen(name, height, width, **options):
    sizes = (width,) if name == "SparseLinear" else (height, width)
    layer = getattr(jaxonehot.linen, name)(*sizes, **options)
    return layer.init(jax.random.key(0), OneHot(0, height)), layer.apply


def from_equinox(name, height, width, **options):
    renamed = {"pretrained": "weight", "param_dtype": "dtype"}
    options = {renamed.get(key, key): value for key, value in options.items()}
    layer = getattr(jaxonehot.equinox, name)(height, width, **options, key=jax.random.key(0))
    return layer, lambda layer, x: eqx.filter_vmap(layer)(x) if x.ndim > 1 else layer(x)


FRAMEWORKS = [from_nnx, from_linen, from_equinox]


def arrays(params):
    """The table, and then the bias if there is one."""
    leaves = jax.tree.leaves(params, is_leaf=lambda leaf: isinstance(leaf, jaxonehot.RowSparse))
    return sorted(leaves, key=lambda leaf: -len(leaf.shape))
