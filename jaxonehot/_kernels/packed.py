"""A table whose numbers are stored in 8 or 4 bits. This layout is a stored format.

Each row is one stretch of bytes, so that reading it takes one trip to memory:

    codes     one for each number. At 4 bits, the first half of the row is in the low halves of the
              bytes, and the second half in the high ones
    scale     the top three bytes of a float32, the least significant first
    offset    a float32, in the same order

A number is `(code - 2**(bits - 1)) * scale + offset`. The scale is short enough for that product to
be exact in float32, so every platform reads the same number, with a fused multiply-add or without.
A row of zero bytes reads as zeros. `native/vector/packed.h` reads this layout too.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SCALE_BYTES = 3
_OFFSET_BYTES = 4
_SCALE_MASK = np.uint32(0xFFFFFF00)


class PackedTable:
    """What a kernel needs of a quantized table. Its one subclass is the pytree that users hold."""

    data: Any
    """The bytes of each row."""
    bits: int
    row_shape: tuple[int, ...]

    def __init__(self, data: Any, bits: int, row_shape: tuple[int, ...]) -> None:
        self.data = data
        self.bits = bits
        self.row_shape = row_shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense table."""
        return (*self.data.shape[:-1], *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the rows that are read."""
        return np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def check_bytes(self) -> None:
        """Raise if code that maps over a tree has taken the bytes for numbers."""
        count = _code_bytes(math.prod(self.row_shape), self.bits) + _SCALE_BYTES + _OFFSET_BYTES
        if self.data.dtype != np.uint8 or self.data.shape[-1:] != (count,):
            raise TypeError(
                f"A row of this quantized table is {count} bytes of uint8, but the table holds "
                f"{self.data.dtype} of shape {self.data.shape}. It was probably cast, averaged or "
                "cut by jax.tree.map. Do that to the float table, and quantize the result."
            )

    def unpacked(self, data: Array) -> Array:
        """The numbers in some of this table's rows, whose bytes lie along the last axis."""
        width = math.prod(self.row_shape)
        end = _code_bytes(width, self.bits)
        codes = data[..., :end]
        if self.bits == 4:
            codes = jnp.concatenate([codes & 0xF, codes[..., : width - end] >> 4], axis=-1)
        scale = _float_from(data[..., end : end + _SCALE_BYTES])
        offset = _float_from(data[..., end + _SCALE_BYTES :])
        numbers = (codes.astype(jnp.float32) - 2 ** (self.bits - 1)) * scale + offset
        return numbers.reshape(*data.shape[:-1], *self.row_shape)


Table = Array | PackedTable


def stored_array(table: Table) -> Array:
    """The array that holds the rows of `table`."""
    return table.data if isinstance(table, PackedTable) else table


def pack(rows: Array, bits: int) -> Array:
    """The bytes for a float matrix. A row that they cannot hold will read as NaN."""
    middle = 2 ** (bits - 1)
    last = 2**bits - 1
    # If `rows` were cast once, up here, XLA would store that copy for the steps that share it.
    low = rows.min(axis=1, keepdims=True).astype(jnp.float32)
    high = rows.max(axis=1, keepdims=True).astype(jnp.float32)

    # The difference of the halves cannot overflow. Cutting the scale to three bytes only makes the
    # steps finer. Adding 2 to its bits first keeps a round scale whole, should the division have
    # come out just below it.
    scale = (high / 2 - low / 2) / (last / 2)
    scale = _as_float((lax.bitcast_convert_type(scale, jnp.uint32) + 2) & _SCALE_MASK)
    offset = low + middle * scale
    steps = jnp.where(scale > 0, (rows.astype(jnp.float32) - offset) / scale, 0)
    codes = jnp.clip(jnp.round(steps) + middle, 0, last).astype(jnp.uint8)

    # A reduction may pass over a NaN, so each number is checked.
    is_held = jnp.isfinite(rows).all(axis=1, keepdims=True) & jnp.isfinite(middle * scale)
    scale, offset = (jnp.where(is_held, each, jnp.nan) for each in (scale, offset))
    codes = jnp.where(is_held, codes, 0)
    if bits == 4:
        half = _code_bytes(rows.shape[1], bits)
        second_half = jnp.pad(codes[:, half:], [(0, 0), (0, rows.shape[1] % 2)])
        codes = codes[:, :half] | (second_half << 4)
    parts = [codes, _bytes_of(scale, _SCALE_BYTES), _bytes_of(offset, _OFFSET_BYTES)]
    return jnp.concatenate(parts, axis=1)


def is_nan_row(data: Array) -> Array:
    """Which rows `pack` could not hold."""
    return jnp.isnan(_float_from(data[..., -_OFFSET_BYTES:]))[..., 0]


def _code_bytes(width: int, bits: int) -> int:
    return -(-width * bits // 8)


def _as_float(word: Array) -> Array:
    return lax.bitcast_convert_type(word, jnp.float32)


def _shifts(count: int) -> range:
    """Where the top `count` bytes of a word lie."""
    return range(32 - 8 * count, 32, 8)


def _bytes_of(column: Array, count: int) -> Array:
    word = lax.bitcast_convert_type(column, jnp.uint32)
    return jnp.concatenate([(word >> shift).astype(jnp.uint8) for shift in _shifts(count)], axis=1)


def _float_from(top_bytes: Array) -> Array:
    """The inverse of `_bytes_of`. It keeps the last axis, with a size of 1."""
    shifts = enumerate(_shifts(top_bytes.shape[-1]))
    parts = [top_bytes[..., i : i + 1].astype(jnp.uint32) << shift for i, shift in shifts]
    return _as_float(sum(parts[1:], parts[0]))
