"""Counter-based random numbers in plain MLX. The native and Metal kernels draw the same ones."""

import mlx.core as mx

from ..operands import Dropping
from ..tables import RandomStreams


def _scramble(h: mx.array) -> mx.array:
    h = (h ^ (h >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    h = (h ^ (h >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return h ^ (h >> 16)


def draw(seed: mx.array, streams: mx.array, counters: mx.array) -> mx.array:
    """A uint32 for each stream and counter, which are uint32 too and broadcast together."""
    first_key = _scramble(_scramble(streams) ^ seed[0])
    second_key = _scramble(streams * mx.array(0x9E3779B9, mx.uint32) + seed[1])
    return _scramble(_scramble(counters + first_key) ^ second_key)


def level_draws(streams: RandomStreams, ids: mx.array, positions: mx.array) -> mx.array:
    """Which of 2^16 weights the connections at these positions of these streams have."""
    seed = mx.array([word ^ 0xFFFFFFFF for word in streams.seed_words], mx.uint32)
    return draw(seed, ids.astype(mx.uint32), positions.astype(mx.uint32)) >> 16


def dropped(x: mx.array, by: Dropping, streams: mx.array, counters: mx.array) -> mx.array:
    draws = draw(by.seed, streams.astype(mx.uint32), counters.astype(mx.uint32))
    return mx.where(draws < mx.array(by.threshold, mx.uint32), 0, x * by.gain)
