"""A primitive that swaps the results of XLA's kernel for those of the native one.

A native kernel is traced as XLA's kernel, followed by this primitive:

    by_xla = pool_by_xla(table, ids)
    sums = jaxonehot_native(by_xla, table, ids)

When it is compiled for one device of its platform, the primitive calls the core or launches CUDA,
and XLA drops `by_xla` as unused. Everywhere else it is the identity on `by_xla`: under a
derivative, `vmap` or a partitioner, in an exported program, and if the core or NVRTC cannot be
loaded. So each of those works as it does through XLA alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonehot._jaxpr.compat import is_exported, is_partitioned
from jaxonehot._kernels.native import library, nvrtc
from jaxonehot._kernels.platforms import warn_if_widened

T = TypeVar("T")

_LIBRARIES = {"cpu": library, "cuda": nvrtc}
"""For each platform, the module whose `loaded()` gives what its kernels are called through."""

native_p = Primitive("jaxonehot_native")
native_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class NativeCall:
    """How to compute some results natively."""

    name: str
    platform: str
    run: Callable[[Any, Sequence[Array]], list[Array]] = dataclasses.field(repr=False)
    """From the primitive's last operands, all of its results."""


def replace(by_xla: T, kernel: Callable[..., T], *operands: Any, platform: str = "cpu") -> T:
    """`by_xla`, or where it can run, `kernel(library, *operands)`. They must be alike."""
    results, result_tree = jax.tree.flatten(by_xla)
    arrays, operand_tree = jax.tree.flatten(operands)

    def run(core: Any, arrays: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves(kernel(core, *jax.tree.unflatten(operand_tree, arrays)))

    call = NativeCall(kernel.__name__, platform, run)
    results = native_p.bind(*results, *arrays, count=len(results), call=call)
    return jax.tree.unflatten(result_tree, results)


def _by_xla(*operands: Any, count: int, call: NativeCall) -> list[Any]:
    return list(operands[:count])


def _warn_of_xla(call: NativeCall, results: Sequence[Any]) -> None:
    """The kernel was traced for the core, so nothing has warned yet of what XLA's costs."""
    if call.platform == "cpu" and call.name in ("write_rows", "update_rows"):
        for result in results:
            warn_if_widened(result)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, count: int, call: NativeCall) -> Any:
    _warn_of_xla(call, operands[:count])
    return list(operands[:count]), list(tangents[:count])


def _transpose(
    cotangents: Sequence[Any], *operands: Any, count: int, call: NativeCall
) -> list[Any]:
    pairs = zip(cotangents, operands[:count], strict=True)
    of_results = [each if ad.is_undefined_primal(result) else None for each, result in pairs]
    return of_results + [None] * (len(operands) - count)


def _batch(
    _: Any, operands: Sequence[Any], axes: Sequence[Any], *, count: int, call: NativeCall
) -> Any:
    if all(axis is None for axis in axes):
        return native_p.bind(*operands, count=count, call=call), [None] * count
    _warn_of_xla(call, operands[:count])
    return list(operands[:count]), list(axes[:count])


def _lower_by_xla(context: Any, *operands: Any, count: int, call: NativeCall) -> list[Any]:
    return list(operands[:count])


def _lower_natively(
    platform: str, context: Any, *operands: Any, count: int, call: NativeCall
) -> Any:
    if platform != call.platform:
        return list(operands[:count])
    # The partitioner would gather a whole table for a call that it cannot see into.
    if is_partitioned(context) or is_exported(context):
        _warn_of_xla(call, context.avals_out)
        return list(operands[:count])
    core = _LIBRARIES[platform].loaded()
    if core is None:
        return list(operands[:count])

    def run(*arrays: Array) -> list[Array]:
        results = call.run(core, arrays[count:])
        types = lambda arrays: [(array.shape, array.dtype) for array in arrays]
        assert types(results) == types(arrays[:count])
        return results

    # Here each device runs alone, so it does not matter which values differ between devices.
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    context = context.replace(avals_in=plain, avals_out=plain[:count])
    with jax.enable_x64(any(aval.dtype.itemsize >= 8 for aval in plain)):
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)


native_p.def_impl(_by_xla)
native_p.def_abstract_eval(_by_xla)
ad.primitive_jvps[native_p] = _jvp
ad.primitive_transposes[native_p] = _transpose
batching.fancy_primitive_batchers[native_p] = _batch
mlir.register_lowering(native_p, _lower_by_xla)
for _platform in _LIBRARIES:
    mlir.register_lowering(native_p, functools.partial(_lower_natively, _platform), _platform)
