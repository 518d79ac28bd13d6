"""Read-only tables of 8 or 4 bits, for serving."""

import functools
import math
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaxonehot._core.ids import canonical_ids, static_count
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._core.trees import is_tracer
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._kernels import packed
from jaxonehot._kernels.packed import PackedTable

Format = tuple[int, tuple[int, ...]]
"""The bits of a number, and the shape of a row."""


@jax.tree_util.register_pytree_with_keys_class
class QuantizedTable(PackedTable):
    """What `quantize` returns."""

    # Without this NumPy would take `array @ table` for itself.
    __array_ufunc__ = None

    @property
    def nbytes(self) -> int:
        """The bytes that are stored."""
        return math.prod(self.data.shape)

    def todense(self) -> Array:
        """The whole table, in float32."""
        self.check_bytes()
        return _unpack(self)

    def __getitem__(self, ids: Any) -> Any:
        """The rows at `ids` or in a slice, in float32. `PAD` gives zeros."""
        if ids is Ellipsis:
            return self  # This is how an NNX variable is read.
        if isinstance(ids, tuple):
            raise TypeError(
                f"A quantized table is indexed by its rows alone, got {len(ids)} indices. "
                "Write table[ids][..., columns]."
            )
        if isinstance(ids, slice):
            ids = np.arange(*ids.indices(len(self)))
        ids = canonical_ids(ids, len(self), what="A quantized table")
        return OneHot(ids, len(self), check=False) @ self

    def __iter__(self) -> NoReturn:
        self.__array__()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A quantized table never goes dense by itself. It serves as the table of table[ids], "
            "pool, top_k and x @ table for an encoding x. For anything else, call .todense()."
        )

    def __rmatmul__(self, _: Any) -> NoReturn:
        self.__array__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.data, self.bits, self.row_shape)

    def __repr__(self) -> str:
        if not hasattr(self.data, "shape"):
            return f"QuantizedTable(bits={self.bits}, data={self.data!r})"
        return f"QuantizedTable(bits={self.bits}, shape={self.shape})"

    def tree_flatten(self) -> tuple[tuple[Any], Format]:
        return (self.data,), (self.bits, self.row_shape)

    def tree_flatten_with_keys(self) -> tuple[list[Any], Format]:
        # A checkpoint holds only bytes. This name keeps it from being restored as another format.
        name = "_".join(map(str, [f"packed{self.bits}", *self.row_shape]))
        return [(GetAttrKey(name), self.data)], (self.bits, self.row_shape)

    @classmethod
    def tree_unflatten(cls, static: Format, leaves: Any) -> Self:
        (data,) = leaves
        return cls(data, *static)


def _unpickle(data: Any, bits: int, row_shape: tuple[int, ...]) -> QuantizedTable:
    """Pickles name this function."""
    return QuantizedTable(data, bits, row_shape)


def quantize(table: ArrayLike, bits: int = 8) -> QuantizedTable:
    """`table` in 8 or 4 bits a number, with 7 more bytes a row for its scale and offset.

    Each row's range is cut into `2**bits - 1` equal steps, and each number is kept to within half
    a step. A constant row is exact. The result is a read-only pytree with `.shape`, `.nbytes`,
    `.bits`, `.todense()` and `q[ids]`, where `PAD` gives a row of zeros. It serves as the table of
    `x @ q`, `pool`, `top_k` and our layers, which read its rows as float32. With one or two numbers
    a row, float32 is smaller.

    It has no gradient. What lies around it can be trained, and so can a straight-through estimator
    on `quantize(lax.stop_gradient(table))`.

    `jax.eval_shape(lambda t: quantize(t, 4), shape)` makes a target to restore a checkpoint into.
    Orbax refuses a target with other bits or another width, but a library that goes by shapes alone
    cannot tell. Keep it out of `jax.tree.map` arithmetic: its one leaf is bytes. If they become
    another dtype, reading the table raises, but a result that is uint8 again cannot be noticed.

    `q.data` is a uint8 matrix with a row for each id, and each row holds, in this order:

    1. The codes. At 8 bits that is a byte for each of the `width` numbers, and a row with several
       axes is flattened in C order. At 4 bits it is `ceil(width / 2)` bytes, with that many first
       codes in their low four bits, and the rest in their high four.
    2. The scale, in 3 bytes: a little-endian float32 without its first byte, which is 0.
    3. The offset, in 4 bytes: a little-endian float32.

    A number is `(code - 2**(bits - 1)) * scale + offset` in float32. The product is exact, so every
    platform reads the same number.

    Args:
        table: A float array whose rows lie along axis 0. It is read as float32.
        bits: 8 or 4.

    Raises:
        ValueError: If `table` holds NaN or an infinity. If it is traced, that row reads as NaN.

    >>> q = joh.quantize(jnp.array([[0.0, 7.4, 15.0], [0.3, 0.3, 0.3]]), bits=4)
    >>> q[0].tolist(), q.nbytes
    ([0.0, 7.0, 15.0], 18)
    >>> row = np.asarray(q.data[0])
    >>> codes = np.concatenate([row[:2] & 15, row[:2] >> 4])[:3]
    >>> scale, offset = np.frombuffer(bytes(1) + row[2:].tobytes(), "<f4")
    >>> ((np.float32(codes) - 8) * scale + offset).tolist()
    [0.0, 7.0, 15.0]
    """
    if static_count(bits, "bits") not in (8, 4):
        raise ValueError(f"quantize stores 8 or 4 bits a number, got bits={bits}.")
    if isinstance(table, QuantizedTable):
        raise TypeError(f"{table!r} is quantized already. Quantize the table that it came from.")
    if not (hasattr(table, "__array__") or isinstance(table, list | tuple | float)):
        raise TypeError(
            f"quantize needs one array, got a {type(table).__name__}. Call it on each table of a "
            "model, and on param[...] for an NNX variable."
        )
    table = jnp.asarray(table)
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"quantize needs real floats, got {table.dtype}. Cast it to float32.")
    if not table.ndim or 0 in table.shape[1:]:
        raise ValueError(f"quantize needs rows of one number or more, got shape {table.shape}.")

    data = _pack(table, int(bits))
    if not is_tracer(data):
        _check_rows(table, data)
    return QuantizedTable(data, int(bits), table.shape[1:])


def no_gradient(name: str) -> TypeError:
    """The error for differentiating the quantized table called `name`."""
    return TypeError(
        f"{name} is quantized, and has no gradient. Train the float table and quantize it "
        "afterwards. To train what lies around a quantized one, pass it as another argument."
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@jax.jit(static_argnums=1)
def _pack(table: Array, bits: int) -> Array:
    def run(table: Array) -> Array:
        rows = table.reshape(len(table), math.prod(table.shape[1:]))
        return packed.pack(rows, bits)

    return partitioned(run, table, out_specs=lambda: jax.P(spec_of(table)[0]))


@_pack.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    """Bytes have no tangent, so the gradient of the float table would silently be zero."""
    raise TypeError(
        "quantize has no gradient. To use its result as a constant, as a straight-through "
        "estimator or a metric does, write quantize(lax.stop_gradient(table))."
    )


@jax.jit
def _unpack(table: QuantizedTable) -> Array:
    specs = lambda: jax.P(*spec_of(table.data)[:-1])
    return partitioned(table.unpacked, table.data, out_specs=specs)


@jax.jit
def _nan_rows(data: Array) -> Array:
    return partitioned(packed.is_nan_row, data, out_specs=lambda: jax.P(*spec_of(data)[:1]))


def _check_rows(table: Array, data: Array) -> None:
    is_nan = _nan_rows(data)
    if not is_nan.any():
        return
    row = int(is_nan.argmax())
    values = np.asarray(OneHot(row, len(table)) @ table, np.float64)
    worst = values.flat[np.abs(values).argmax()]  # A NaN counts as the greatest.
    raise ValueError(
        f"quantize cannot hold row {row}, which has the value {worst}: each number must be finite, "
        f"and within 3e38 of zero. {int(is_nan.sum()):,} of {len(table):,} rows are like it. "
        "Find where they went wrong, or replace such values with jnp.nan_to_num(table, posinf=0, "
        "neginf=0)."
    )
