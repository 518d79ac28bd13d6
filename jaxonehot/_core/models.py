"""Taking apart the models of frameworks that are never imported here.

If a framework is not loaded, no argument can be one of its objects. An Equinox module is a pytree
that holds settings beside its arrays. A Flax NNX object shares variables with others, and changes
as it runs. Each public function that takes a model asks `split(model)` about these things.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from jaxonehot._core.trees import Combine, is_array, partition


def instance_test(module: str, name: str) -> Callable[[Any], bool]:
    """A test for instances of the class `name` of `module`."""
    kind = getattr(sys.modules.get(module), name, ())
    return lambda x: isinstance(x, kind)


def split(model: Any) -> "ModelParts":
    """The parts of any pytree, which may hold Equinox modules and NNX objects at any depth."""
    return ModelParts(model)


class ModelParts:
    """The parts of a model. Each is found when it is asked for."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def is_equinox(self) -> bool:
        """Whether it holds an Equinox module."""
        return bool(self._instances("equinox", "Module")[0])

    @functools.cached_property
    def is_parameter(self) -> list[bool]:
        """For each leaf, whether it gets a gradient: all if `jax.grad` would take the model.

        Otherwise its float arrays do. Beside an Equinox module, a Python float is a setting.
        """
        leaves = jax.tree.leaves(self._model)
        all_are_floats = all(_is_float_array(x) or isinstance(x, float | complex) for x in leaves)
        if all_are_floats and not self.is_equinox:
            return [True] * len(leaves)
        return list(map(_is_float_array, leaves))

    @property
    def parameters(self) -> Any:
        """The model, with None for each leaf that gets no gradient."""
        others, combine = partition(self._model, [not flag for flag in self.is_parameter])
        return combine([None] * len(others))

    @property
    def settings(self) -> set[KeyPath]:
        """The paths of all that its Equinox modules hold other than arrays, such as a size."""
        is_module = instance_test("equinox", "Module")
        return {
            (*path, *inner)
            for path, node in jax.tree.leaves_with_path(self.state, is_module)
            if is_module(node)
            for inner, leaf in jax.tree.leaves_with_path(node)
            if not is_array(leaf)
        }

    @functools.cached_property
    def state(self) -> Any:
        """The model, with each NNX object as its `nnx.State`. A shared variable appears once."""
        objects, combine = self._nnx_objects
        if not objects:
            return self._model
        states = _nnx().state(objects)
        return combine(states.get(number, {}) for number in range(len(objects)))

    def merge(self, state: Any) -> Any:
        """Another model like this one, from a tree like its `state`."""
        objects, _ = self._nnx_objects
        if not objects:
            return state
        is_object = instance_test("flax.nnx", "Pytree")
        structure: Any
        nodes, structure = jax.tree.flatten(self._model, is_object)
        pairs = list(zip(nodes, structure.flatten_up_to(state), strict=True))
        states = _nnx().State(dict(enumerate(part for node, part in pairs if is_object(node))))
        merged = iter(_nnx().merge(_nnx().graphdef(objects), states))
        return structure.unflatten(next(merged) if is_object(x) else part for x, part in pairs)

    def share(self, copy: Any) -> Any:
        """A `copy` of the model, with the shared variables back that flattening has lost."""
        variables, _ = self._instances("flax.nnx", "Variable")
        first_places: dict[int, int] = {}
        firsts = [first_places.setdefault(id(x), place) for place, x in enumerate(variables)]
        if len(first_places) == len(firsts):
            return copy
        variables, combine = ModelParts(copy)._instances("flax.nnx", "Variable")
        return combine([variables[first] for first in firsts])

    def run_on_copy(self, fun: Callable[[Any], Any]) -> tuple[Any, Any]:
        """`fun(model)` on copies of its NNX objects, and what it changed, for `write_back`."""
        objects, combine = self._nnx_objects
        if not objects:
            return fun(self._model), None
        nnx = _nnx()
        objects = nnx.clone(objects)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(objects))}
        result = fun(combine(objects))

        def changed(path: Any, value: Any) -> bool:
            if path not in before:
                return True
            return list(map(id, jax.tree.leaves(value))) != list(map(id, before[path]))

        after = nnx.to_flat_state(nnx.state(objects))
        return result, nnx.from_flat_state([(path, x) for path, x in after if changed(path, x)])

    def write_back(self, changes: Any) -> None:
        """Bring random streams, batch statistics and the like up to date, as `nnx.grad` does."""
        if changes:
            objects, _ = self._nnx_objects
            for number, state in changes.items():
                _nnx().update(objects[number], state)

    @functools.cached_property
    def _nnx_objects(self) -> tuple[list[Any], Combine]:
        return self._instances("flax.nnx", "Pytree")

    def _instances(self, module: str, name: str) -> tuple[list[Any], Combine]:
        matches = instance_test(module, name)
        return partition(self._model, matches, matches)


def _nnx() -> Any:
    return sys.modules["flax.nnx"]


def _is_float_array(leaf: Any) -> bool:
    has_shape = is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    return has_shape and jnp.issubdtype(leaf.dtype, jnp.inexact)
