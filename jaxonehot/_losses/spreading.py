"""Running a pass over a table's blocks on a mesh, and under `vmap`.

A pass takes `examples`, whose arrays have a row for each example, and `Classes`. Left to XLA's
partitioner, a loop over the blocks of a sharded table would gather the table. So some mesh axes
split the classes, the others split the examples, and each device runs the pass on its own part.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import device_count, spec_of, vary_like
from jaxonehot._losses.blocks import Classes

Axes = tuple[Any, ...]


class Split(NamedTuple):
    """The mesh axes that split the examples, and those that split the classes."""

    mesh: Any
    examples: Axes
    classes: Axes

    def run(
        self, fun: Callable[..., Any], out_specs: Any, examples: Any, classes: Any, *shared: Any
    ) -> Any:
        """`fun(first, examples, classes, *shared)` on each device. `first` is its first class."""
        height = jax.tree.leaves(classes)[0].shape[0]
        part = height // device_count(self.mesh, self.classes)
        # XLA cannot always partition `lax.axis_index`, so each device is told where it starts.
        operands = jnp.arange(0, height, part, id_dtype(height)), examples, classes, shared

        def on_device(*operands: Any) -> Any:
            firsts, examples, classes, shared = vary_like(operands, operands)
            return fun(firsts[0], examples, classes, *shared)

        if not self.examples and not self.classes:
            return on_device(*operands)
        by_class = jax.P(self.classes)
        on_devices = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(by_class, jax.P(self.examples), by_class, jax.P()),
            out_specs=out_specs,
            axis_names=set(self.mesh.auto_axes),
        )
        return on_devices(*operands)


class Layout(NamedTuple):
    """What the types of a call's arguments say about its table. `partitioned` hides it later."""

    mesh: Any
    """The mesh, as it is inside `partitioned`."""
    row_axes: Axes
    """The Explicit axes that split the table's rows."""
    auto_axes: Axes
    """The axes that may split them too, for all that a trace can tell."""

    @classmethod
    def of(cls, table: Array, others: Any) -> "Layout":
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((table, others))]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        if jax.sharding.get_abstract_mesh().manual_axes:
            mesh = jax.sharding.get_abstract_mesh()
        row_axes = tuple(jax.tree.leaves(spec_of(table)[0]))
        as_auto = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
        return cls(mesh.update_axis_types(as_auto), row_axes, mesh.auto_axes)

    def split(self, num_examples: int, num_classes: int) -> Split:
        """Where the table's layout is not known, the smaller side is the one that may be copied."""
        classes = self.row_axes
        if jax.export.is_symbolic_dim(num_examples) or num_classes >= num_examples:
            classes = self._dividing(num_classes, classes, self.auto_axes)
        others = tuple(axis for axis in self.mesh.auto_axes if axis not in classes)
        return Split(self.mesh, self._dividing(num_examples, (), others), classes)

    def _dividing(self, count: int, axes: Axes, candidates: Axes) -> Axes:
        """`axes`, and each of the `candidates` with which they still split `count` evenly."""
        for axis in candidates:
            devices = device_count(self.mesh, (*axes, axis))
            if self.mesh.shape[axis] > 1 and count != 0 and count % devices == 0:
                axes = (*axes, axis)
        return axes


def mapped(fun: Callable[..., Any], size: int, is_mapped: Any, *operands: Any) -> Any:
    """`vmap` for `fun(examples, *others)`. Arrays that `is_mapped` marks have the axis in front.

    More examples for one table make one larger pass. A plain `vmap` would keep the blocks that were
    chosen for a single example, and would hold a gradient of the table for each.
    """
    examples, *others = operands
    if any(jax.tree.leaves(is_mapped[1:])):
        return _one_at_a_time(fun, is_mapped, operands)

    def joined(leaf: Array, has_axis: bool) -> Array:
        return lax.collapse(leaf if has_axis else lax.broadcast(leaf, (size,)), 0, 2)

    leaf, has_axis = jax.tree.leaves(examples)[0], jax.tree.leaves(is_mapped[0])[0]
    count = leaf.shape[int(has_axis)]
    results = fun(jax.tree.map(joined, examples, is_mapped[0]), *others)
    return jax.tree.map(lambda result: result.reshape(size, count, *result.shape[1:]), results)


def _one_at_a_time(fun: Callable[..., Any], is_mapped: Any, operands: Any) -> Any:
    leaves, structure = jax.tree.flatten(operands)
    stacks = {i: leaves[i] for i, has_axis in enumerate(jax.tree.leaves(is_mapped)) if has_axis}

    def of_member(member: dict[int, Array]) -> Any:
        own = [member.get(i, leaf) for i, leaf in enumerate(leaves)]
        return fun(*jax.tree.unflatten(structure, own))

    return lax.map(of_member, stacks)


def as_one_pass(fun: Callable[..., Any], examples: Any, classes: Classes, *shared: Any) -> Any:
    """`fun` of the other arguments, which `vmap` treats as `mapped` does. It has no gradient."""
    call = jax.custom_batching.custom_vmap(fun)

    @call.def_vmap
    def rule(size: int, is_mapped: Any, *operands: Any) -> Any:
        results = mapped(functools.partial(as_one_pass, fun), size, is_mapped, *operands)
        return results, jax.tree.map(lambda _: True, results)

    return call(examples, classes, *shared)
