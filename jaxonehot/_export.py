"""How our types are written as the arguments and results of a program that `jax.export` saves.

JAX stores the leaves' shapes, and asks each kind of node for its static part. Here that is JSON, so
loading a program runs no code from the file. The names and the JSON are a stored format.
"""

import json
from collections.abc import Callable
from typing import Any

import jax

from jaxonehot._components import ComponentArray, ComponentMatrix
from jaxonehot._components.storage import layouts_as_json, layouts_from_json
from jaxonehot._encoding import MultiHot, OneHot
from jaxonehot._encoding.base import Transposed
from jaxonehot._encoding.flat import Flat
from jaxonehot._encoding.quantized import QuantizedTable
from jaxonehot._losses import Sampler
from jaxonehot._optimizers.accumulate import AccumulateState
from jaxonehot._optimizers.rounding import RoundingState
from jaxonehot._optimizers.rules import FtrlState, RowwiseAdagradState


def register_types() -> None:
    for kind in OneHot, MultiHot, Flat, QuantizedTable, Sampler:
        _register(kind, kind.tree_unflatten)
    _register(Transposed, lambda _, children: Transposed(*children))
    for named in ComponentArray, ComponentMatrix:
        _register(named, named._unflatten, layouts_as_json, layouts_from_json)
    for state in AccumulateState, FtrlState, RoundingState, RowwiseAdagradState:
        jax.export.register_namedtuple_serialization(state, serialized_name=_name(state))


def _name(kind: type) -> str:
    return f"jaxonehot.{kind.__name__}"


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _register(
    kind: type,
    unflatten: Callable[..., Any],
    as_json: Callable[[Any], Any] = lambda static: static,
    from_json: Callable[[Any], Any] = _with_tuples,
) -> None:
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=_name(kind),
        serialize_auxdata=lambda static: json.dumps(as_json(static)).encode(),
        deserialize_auxdata=lambda text: from_json(json.loads(text)),
        from_children=unflatten,
    )
