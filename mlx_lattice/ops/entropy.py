"""Entropy coding of one symbol per row, on the ``constriction`` package (extra ``entropy``).

A stream is a version byte, a coder byte, two zero bytes, the CRC-32 of its symbols as little-endian
int32, and the coder's little-endian 32-bit words.
"""

import struct
import zlib
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np

from ..core.extras import from_extra
from ..core.types import ArrayLike, host, host_integers
from ..kernels import Array, int32

_TOTAL = 65536
_VERSION = 1
_HEADER = struct.Struct("<BcxxI")
_RANGE, _RANS = b"R", b"A"


def _library() -> Any:
    return from_extra("constriction", "entropy", "entropy coding").stream


def normalized_cdf(prob: ArrayLike) -> mx.array:
    """``(N, A)`` probabilities as ``(N, A + 1)`` 16-bit cumulative counts, held in int16.

    Every symbol gets at least one count. The last entry, 65536, is stored as 0.
    """
    chances = host(prob, "prob")
    if chances.ndim != 2 or not 2 <= chances.shape[1] < _TOTAL or chances.dtype.kind != "f":
        raise ValueError(
            f"prob must be floats of shape (N, A), 2 <= A < 65536, got {chances.shape}"
        )
    if np.isnan(chances).any():
        raise ValueError("prob holds NaN")
    rows, symbols = chances.shape
    spare = _TOTAL - symbols
    sums = np.cumsum(np.clip(chances[:, :-1], 0, 1), axis=1, dtype=np.float32)
    cdf = np.zeros((rows, symbols + 1), np.uint16)
    cdf[:, 1:-1] = np.minimum(np.rint(sums * np.float32(spare)), spare) + np.arange(1, symbols)
    return mx.array(cdf.view(np.int16))


def _chances(cdf: ArrayLike) -> Array:
    table = host(cdf, "cdf")
    if table.ndim != 2 or table.shape[1] < 3 or table.dtype not in (np.int16, np.uint16):
        raise ValueError(f"cdf must be int16 of shape (N, A + 1), got {table.dtype} {table.shape}")
    counts: Array = np.diff(table[:, :-1].astype(np.uint16).astype(np.int32), append=_TOTAL)
    if table[:, 0].any() or (counts <= 0).any():
        raise ValueError("each row of cdf must start at 0 and rise strictly; see normalized_cdf")
    return counts / _TOTAL


def _encode(coder: bytes, cdf: ArrayLike, symbols: ArrayLike) -> bytes:
    stream, chances = _library(), _chances(cdf)
    message = host_integers(symbols, "symbols", 0, chances.shape[1] - 1)
    if len(message) != len(chances):
        raise ValueError(f"expected {len(chances)} symbols, one per row, got {len(message)}")
    encoder = stream.queue.RangeEncoder() if coder == _RANGE else stream.stack.AnsCoder()
    if len(message):
        encode = encoder.encode if coder == _RANGE else encoder.encode_reverse
        encode(message, stream.model.Categorical(perfect=False), chances)
    header = _HEADER.pack(_VERSION, coder, zlib.crc32(message.astype("<i4").tobytes()))
    return header + bytes(encoder.get_compressed().astype("<u4").tobytes())


def _decode(coder: bytes, cdf: ArrayLike, data: bytes) -> mx.array:
    stream, chances = _library(), _chances(cdf)
    if len(data) < _HEADER.size or len(data) % 4:
        raise ValueError(f"the stream is truncated: it has {len(data)} bytes")
    version, written_by, checksum = _HEADER.unpack_from(data)
    if (version, written_by) != (_VERSION, coder):
        raise ValueError("the stream was written by another coder or a later version")
    words = np.frombuffer(data, "<u4", offset=_HEADER.size).astype(np.uint32)
    # The first release read a column-major table's memory as if it were in row order.
    for table in (chances, chances.ravel("F").reshape(chances.shape)):
        message = np.zeros(0, np.int32)
        with suppress(AssertionError, ValueError):
            decoder = (stream.queue.RangeDecoder if coder == _RANGE else stream.stack.AnsCoder)(
                words
            )
            if len(table):
                message = decoder.decode(stream.model.Categorical(perfect=False), table)
            if zlib.crc32(message.astype("<i4").tobytes()) == checksum:
                return int32(message)
    raise ValueError("the stream is damaged, or was encoded with other probabilities")


def range_encode(cdf: ArrayLike, symbols: ArrayLike) -> bytes:
    """Range-code one symbol per row of a ``normalized_cdf``.

    Args:
        cdf: ``(N, A + 1)``, from ``normalized_cdf``.
        symbols: ``(N,)`` integers from 0 to A - 1.
    """
    return _encode(_RANGE, cdf, symbols)


def range_decode(cdf: ArrayLike, stream: bytes) -> mx.array:
    """The symbols of ``range_encode``. A damaged stream or another ``cdf`` is an error.

    Args:
        cdf: ``(N, A + 1)``, from ``normalized_cdf``.
        stream: The bytes that encoding gave.
    """
    return _decode(_RANGE, cdf, stream)


def range_encode_from_prob(prob: ArrayLike, symbols: ArrayLike) -> bytes:
    """Range-code symbols into bytes, each by its own chances.

    Args:
        prob: ``(N, A)``: for each of N symbols, the chances of its A values.
        symbols: ``(N,)`` integers from 0 to A - 1.
    """
    return _encode(_RANGE, normalized_cdf(prob), symbols)


def range_decode_from_prob(prob: ArrayLike, stream: bytes) -> mx.array:
    """The symbols of ``range_encode_from_prob``.

    A damaged stream or other chances are a ValueError.

    Args:
        prob: ``(N, A)``: for each of N symbols, the chances of its A values.
        stream: The bytes that encoding gave.
    """
    return _decode(_RANGE, normalized_cdf(prob), stream)


def rans_encode_from_prob(prob: ArrayLike, symbols: ArrayLike) -> bytes:
    """Code symbols into bytes with an asymmetric numeral system, each by its own chances.

    Args:
        prob: ``(N, A)``: for each of N symbols, the chances of its A values.
        symbols: ``(N,)`` integers from 0 to A - 1.
    """
    return _encode(_RANS, normalized_cdf(prob), symbols)


def rans_decode_from_prob(prob: ArrayLike, stream: bytes) -> mx.array:
    """The symbols of ``rans_encode_from_prob``.

    Args:
        prob: ``(N, A)``: for each of N symbols, the chances of its A values.
        stream: The bytes that encoding gave.
    """
    return _decode(_RANS, normalized_cdf(prob), stream)
