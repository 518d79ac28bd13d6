"""An output layer, `vectors @ table.T + bias`, whose scores are too many to store.

A *pass* loops over the table one block of rows at a time, and folds each block's scores into a
small result: a running maximum and sum for a softmax, or the best so far for `top_k`.

    def step(best, start, size):
        return jnp.maximum(best, block_scores(vectors, layer, start, size).max(1))

    best = fold_blocks(step, lowest, height=len(layer.table), size=4096)

Left to XLA's partitioner, such a loop would gather a sharded table. So a `MeshSplit` gives some
mesh axes to the classes and the others to the examples, and each device runs the pass on its part.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import id_dtype, static_count
from jaxonehot._core.sharding import Axes, device_count, spec_of, vary_like
from jaxonehot._encoding.base import Encoding, check_is_one_table
from jaxonehot._kernels.packed import PackedTable, Table

SCORES_IN_A_BLOCK = 2**22
"""Few enough to stay in a large cache, and enough to make the cost of a loop's turn negligible."""

_FEWEST_ROWS = 512
"""Each block reads all the vectors again, which would be most of the work for a thinner one."""

_UNPACKED_NUMBERS = 2**19
"""How many numbers of a quantized table are unpacked at a time."""

_LIKELY_VECTORS = 256
"""What blocks are sized for if the program is exported for batches of any size."""


class OutputLayer(NamedTuple):
    """A row of `table` for each class, and a `bias` for each or None."""

    table: Any
    bias: Any


def as_factors(vectors: Any, table: Any, name: str, what: str) -> tuple[Array, Array]:
    """The two sides of `vectors @ table.T`. Errors call the first `name`, and the caller `what`."""
    vectors, table = as_factors_to_read(vectors, table, name, what)
    if isinstance(table, PackedTable):
        raise TypeError(f"{what} cannot train a quantized table. Pass the float one.")
    return vectors, table


def as_factors_to_read(vectors: Any, table: Any, name: str, what: str) -> tuple[Array, Table]:
    """`as_factors`, where the table may be quantized."""
    if isinstance(vectors, Encoding) or isinstance(table, Encoding):
        raise TypeError(
            f"{what} needs arrays as {name} and table, got {type(vectors).__name__} and "
            f"{type(table).__name__}. They are its first two arguments."
        )
    vectors = jnp.asarray(vectors)
    if isinstance(table, PackedTable):
        check_is_one_table(table)
    else:
        table = jnp.asarray(table)
    if table.ndim != 2 or not len(table) or vectors.shape[-1:] != table.shape[1:]:
        raise ValueError(
            f"{what} needs {name} of shape (..., width) and a table of shape (num_classes, width) "
            f"with at least one class, got {vectors.shape} and {table.shape}. "
            "For a kernel of shape (width, num_classes), pass kernel.T."
        )
    if jnp.iscomplexobj(vectors) or table.dtype.kind == "c":
        raise TypeError(f"{what} needs real arrays, got {vectors.dtype} and {table.dtype}.")
    return vectors, table


def for_each_class(values: Any, num_classes: int, name: str, noun: str = "number") -> Array | None:
    """The argument called `name` as a vector over the classes, if it was given."""
    if values is None:
        return None
    values = jnp.asarray(values)
    if values.shape != (num_classes,):
        raise ValueError(
            f"{name} needs one {noun} for each of the {num_classes} classes, "
            f"got shape {values.shape}."
        )
    return values


def is_ruled_out(bias: Array) -> Array:
    """Where a bias or logit is `-inf`. Such a class counts for nothing, whatever its row holds."""
    return jnp.isneginf(bias)


def allowed_rows(table: Array, bias: Array | None) -> Array:
    """`table`, with zeros for the classes that are ruled out."""
    return table if bias is None else jnp.where(is_ruled_out(bias)[:, None], 0, table)


def both_sums(first: Array, second: Array, axis: int) -> list[Array]:
    """Two sums in one pass. On a CPU, XLA would store the masked terms of a sum that is alone."""

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [left[0] + right[0], left[1] + right[1]]

    zero = vary_like(jnp.zeros((), first.dtype), first)
    return lax.reduce([first, second], [zero, zero], add, [axis])


# One block of rows at a time.


def read_block(table: Table, start: Array, size: int) -> Array:
    """`table[start : start + size]`. Passes read their table through this function alone."""
    if isinstance(table, PackedTable):
        return table.unpacked(read_block(table.data, start, size))
    return lax.dynamic_slice_in_dim(table, start, size, allow_negative_indices=False)


def row_scores(vectors: Array, rows: Array) -> Array:
    """`vectors @ rows.T`, multiplied in the dtype of the vectors and added in the wide one."""
    rows = rows.astype(vectors.dtype)
    return jnp.inner(vectors, rows, preferred_element_type=wide_dtype(vectors.dtype))


def block_scores(vectors: Array, layer: OutputLayer, start: Array, size: int) -> Array:
    """`size` columns of `vectors @ table.T + bias`, in the wide dtype."""
    scores = row_scores(vectors, read_block(layer.table, start, size))
    if layer.bias is None:
        return scores
    bias = read_block(layer.bias, start, size)[None]
    # A plain sum would let a row of NaN, or an infinite score, overrule a bias of -inf.
    return jnp.where(is_ruled_out(bias), bias, scores + bias)


def allowed_block(layer: OutputLayer, start: Array, size: int) -> Array:
    """`size` rows of `allowed_rows`."""
    return allowed_rows(*jax.tree.map(lambda part: read_block(part, start, size), layer))


def as_block_size(block_size: Any) -> int | None:
    """The argument of that name, checked."""
    if block_size is None:
        return None
    if not static_count(block_size, "block_size"):
        raise ValueError("block_size must be 1 or more, got 0. Pass None to have it chosen.")
    return int(block_size)


def rows_in_a_block(num_vectors: int, block_size: int | None) -> int:
    """`block_size` if it was given, and else a power of two that suits this many vectors."""
    if block_size is not None:
        return block_size
    if jax.export.is_symbolic_dim(num_vectors):
        num_vectors = _LIKELY_VECTORS
    return max(SCORES_IN_A_BLOCK >> (num_vectors - 1).bit_length(), _FEWEST_ROWS)


def most_rows_at_once(table: Table) -> int:
    """How many rows a block may have. Those of a quantized table are all unpacked at once."""
    if isinstance(table, PackedTable):
        return max(_UNPACKED_NUMBERS // table.shape[1], _FEWEST_ROWS)
    return SCORES_IN_A_BLOCK


def fold_blocks(
    step: Callable[[Any, Array, int], Any], carry: Any, height: int, size: int, least: int = 1
) -> Any:
    """Run `carry = step(carry, start, size)` over `height` rows, in order.

    The first block takes the rows that are left over, since padding would copy the table. It is
    outside the loop, so the first `carry` may have any type. No block has under `least` rows.
    """
    size = max(size, least)
    head = least + (height - least) % size
    dtype = id_dtype(height)
    carry = step(carry, jnp.zeros((), dtype), head)
    if head == height:
        return carry
    starts = jnp.arange(head, height, size, dtype)
    return lax.scan(lambda carry, start: (step(carry, start, size), None), carry, starts)[0]


# Running a pass on a mesh, and under `vmap`.


class MeshSplit(NamedTuple):
    """The mesh axes that split the examples, and those that split the classes."""

    mesh: Any
    example_axes: Axes
    class_axes: Axes

    def run(
        self, fun: Callable[..., Any], out_specs: Any, examples: Any, layer: Any, *shared: Any
    ) -> Any:
        """`fun(first, examples, layer, *shared)` on each device. `first` is its first class."""
        height = jax.tree.leaves(layer)[0].shape[0]
        part = height // device_count(self.mesh, self.class_axes)
        # XLA cannot always partition `lax.axis_index`, so each device is told where it starts.
        operands = jnp.arange(0, height, part, id_dtype(height)), examples, layer, shared

        def on_device(*operands: Any) -> Any:
            firsts, examples, layer, shared = vary_like(operands, operands)
            return fun(firsts[0], examples, layer, *shared)

        if not self.example_axes and not self.class_axes:
            return on_device(*operands)
        by_class = jax.P(self.class_axes)
        on_devices = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(by_class, jax.P(self.example_axes), by_class, jax.P()),
            out_specs=out_specs,
            axis_names=set(self.mesh.auto_axes),
        )
        return on_devices(*operands)


class TableSharding(NamedTuple):
    """How a table is split between devices, as far as the types of a call's arguments tell.

    It must be read before `partitioned`, inside which all mesh axes are Auto.
    """

    mesh: Any
    """The mesh, as it is inside `partitioned`."""
    row_axes: Axes
    """The Explicit axes that split the table's rows."""
    auto_axes: Axes
    """The axes that may split them too, for all that a trace can tell."""

    @classmethod
    def of(cls, table: Array, others: Any) -> "TableSharding":
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((table, others))]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        if jax.sharding.get_abstract_mesh().manual_axes:
            mesh = jax.sharding.get_abstract_mesh()
        row_axes = tuple(jax.tree.leaves(spec_of(table)[0]))
        as_auto = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
        return cls(mesh.update_axis_types(as_auto), row_axes, mesh.auto_axes)

    def split(self, num_examples: int, num_classes: int) -> MeshSplit:
        """Share the mesh's axes between the examples and the classes.

        Where the table's sharding is not known, the larger side gets the Auto axes, so that the
        side which may have to be copied is the smaller one.
        """
        class_axes = self.row_axes
        if jax.export.is_symbolic_dim(num_examples) or num_classes >= num_examples:
            class_axes = self._dividing(num_classes, class_axes, self.auto_axes)
        others = tuple(axis for axis in self.mesh.auto_axes if axis not in class_axes)
        return MeshSplit(self.mesh, self._dividing(num_examples, (), others), class_axes)

    def _dividing(self, count: int, axes: Axes, candidates: Axes) -> Axes:
        """`axes`, and each of the `candidates` with which they still split `count` evenly."""
        for axis in candidates:
            devices = device_count(self.mesh, (*axes, axis))
            if self.mesh.shape[axis] > 1 and count != 0 and count % devices == 0:
                axes = (*axes, axis)
        return axes


def vmap_pass(fun: Callable[..., Any], size: int, is_mapped: Any, *operands: Any) -> Any:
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


def as_one_pass(fun: Callable[..., Any], examples: Any, layer: OutputLayer, *shared: Any) -> Any:
    """`fun(examples, layer, *shared)`, with `vmap_pass` as its rule for `vmap`, and no gradient."""
    call = jax.custom_batching.custom_vmap(fun)

    @call.def_vmap
    def rule(size: int, is_mapped: Any, *operands: Any) -> Any:
        results = vmap_pass(functools.partial(as_one_pass, fun), size, is_mapped, *operands)
        return results, jax.tree.map(lambda _: True, results)

    return call(examples, layer, *shared)
