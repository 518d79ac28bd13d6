"""All that exists only to open what earlier releases stored.

A pickle names the module of each class and loader in it. So when one of those moves, its old path
gets a line in `MOVED`, and the fixtures under `tests/` fail to open until it has. The code that
reads and writes a current format stays with its type.
"""

import importlib
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MOVED = {
    "_components._array.ComponentArray": "_components.array.ComponentArray",
    "_components._base._Misplaced": "_components.base._Misplaced",
    "_components._layout.Layout": "_components.layout.Layout",
    "_components._matrix.ComponentMatrix": "_components.matrix.ComponentMatrix",
    "_components._storage.load": "_components.storage.load",
    "_components._trees.Container": "_components.trees.Container",
    "_encoding.labels.vocabulary.Vocabulary": "_labels.vocabulary.Vocabulary",
    "_losses.sampler.Sampler": "_losses.sampled.Sampler",
    "_optimizers.deferred.state.DeferredState": "_compat.DeferredState",
    "_rowsparse.advice._refuse": "_rowsparse.opaque._refuse",
    "_rowsparse.bags.Bags": "_compat.KeyedTerm",
    "_rowsparse.layout.Layout": "_rowsparse.layout.RowLayout",
    "_rowsparse.opaque.Hidden": "_compat.ScaledTerm",
    # Functions are no stored format, but a fixture holds these beside its data.
    "_components._jacobian.hessian": "_components.derivatives.hessian",
    "_components._jacobian.jacobian": "_components.derivatives.jacobian",
    "_devices.parallel.data_parallel": "_devices.meshes.data_parallel",
    "_devices.tables.shard_rows": "_devices.meshes.shard_rows",
    "_devices.transfer.gather": "_devices.scatter_gather.gather",
    "_devices.transfer.scatter": "_devices.scatter_gather.scatter",
}
"""For each path in the package that pickles name, the path that it has now."""


def add_old_paths() -> None:
    """Make each path of `MOVED` importable.

    Unpickling imports the package before any module in it, so this is in time in a new process.
    """
    for old_path, new_path in MOVED.items():
        old_module, _, old_name = old_path.rpartition(".")
        new_module, _, new_name = new_path.rpartition(".")
        value = getattr(importlib.import_module(f"jaxonehot.{new_module}"), new_name)
        setattr(_module(f"jaxonehot.{old_module}"), old_name, value)


def _module(name: str) -> types.ModuleType:
    """The module `name`, or an empty one in its place if it is gone."""
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = types.ModuleType(name)
    return sys.modules[name]


class DeferredState(NamedTuple):
    """The state of `deferred` in a029431, which `upgrade_deferred` opens."""

    inner_state: Any
    stamps: Any
    clocks: Any
    histories: Any


class KeyedTerm(NamedTuple):
    """A term of a `RowSparse` in 533e06e: in its pickles, and with keys for ids in its leaves."""

    ids: Array
    rows: Array
    weights: Array | None = None


class ScaledTerm(NamedTuple):
    """A term in the leaves of a `RowSparse` in a029431. Its weights are `weights / unit`."""

    ids: Array
    rows: Array
    weights: Array | None
    unit: Array | None
    segments: Array | None
    claim: Array | None


Term = KeyedTerm | ScaledTerm


def row_sparse_fields(
    static: Any, terms: Sequence[KeyedTerm | ScaledTerm], marker: Array
) -> tuple[Any, ...]:
    """What a pickle of a `RowSparse` holds, from old leaves that were pickled with their structure.

    That its ids were distinct is forgotten, which costs no more than a merge.
    """
    if isinstance(terms[0], KeyedTerm):
        (shape, _), axes = static, (0,)
    elif hasattr(static, "axes"):
        shape, axes = static
    else:
        shape, axes = static, (0,)
    return [_plain_term(term) for term in terms], marker, shape, False, axes


def _plain_term(term: Term) -> tuple[Any, ...]:
    # A key holds its id plus one, in one word or two.
    words = jax.random.key_data(term.ids)
    if words.shape[-1] == 1:
        ids = lax.bitcast_convert_type(words[..., 0], jnp.int32) - 1
    else:
        ids = lax.bitcast_convert_type(words, jnp.int64) - 1
    if isinstance(term, KeyedTerm):
        return ids, term.rows, term.weights
    weights = term.weights
    if weights is not None and term.unit is not None:
        # After scaling by zero the weights are zero too, and any divisor will do.
        weights = weights / jnp.where(term.unit == 0, 1, term.unit)
    return ids, term.rows, weights, term.segments


def times_as_counts(values: Any) -> Any:
    """`values`, with integers for the few times that `hash_features` takes as their counts.

    Times have no hash of their own. But tables have been trained on the counts of nanoseconds in
    records and masked arrays, and on the ordinals of periods in Arrow, so those ids must stay.
    """
    if getattr(getattr(values, "type", None), "extension_name", None) == "pandas.period":
        return values.cast(values.type.storage_type)
    if isinstance(values, list) and values and isinstance(values[0], np.void):
        return [value.item() if isinstance(value, np.void) else value for value in values]
    if isinstance(values, np.ndarray | np.void) and values.dtype.names:
        return np.asanyarray(values).astype(object)
    if np.ma.isMaskedArray(values) and values.dtype.kind in "mM":
        return values.astype(object)
    return values
