"""Keys, and the three noises. A noise maps token ids to their exponentials `E`."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsample.reference._arithmetic import Floats, exponential, log2, multiply

Key = tuple[int, int]
Noise = Callable[[np.ndarray], Floats]


class Tag(enum.IntEnum):
    """The first counter word of each use of Threefry, as docs/draw.md and docs/methods-spec.md list them."""

    BLOCK = 0x6A730001
    TOKEN = 0x6A730002
    ROW = 0x6A730003
    SEEDED = 0x6A730004
    UNSEEDED = 0x6A730005
    POSITION = 0x6A730006
    WORD = 0x6A730009
    PROCESSOR = 0x6A73000A
    XTC = 0x6A73000B


def _words(*values: Any) -> list[np.ndarray]:
    """Integers modulo 2**32, as arrays, whose arithmetic wraps."""
    return [np.array(value, np.int64, ndmin=1).astype(np.uint32) for value in values]


def _rotate(x: np.ndarray, places: int) -> np.ndarray:
    return (x << places) | (x >> (32 - places))


def threefry(key: Key, first: Any, second: Any) -> tuple[np.ndarray, np.ndarray]:
    """Threefry-2x32 with 20 rounds, of the counter `(first, second)`."""
    keys = _words(key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA)
    x, y = _words(first, second)
    x, y = x + keys[0], y + keys[1]
    for done in range(20):
        x = x + y
        y = _rotate(y, (13, 15, 26, 6, 17, 29, 16, 24)[done % 8]) ^ x
        if done % 4 == 3:
            group = done // 4 + 1
            x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x, y


def derive(key: Key, tag: Tag, counter: int) -> Key:
    x, y = threefry(key, tag, counter)
    return x.item(), y.item()


def key_of(words: Sequence[int] | np.ndarray) -> Key:
    """The first two words of a JAX key, with any others hashed in."""
    key = int(words[0]), int(words[1])
    for word in words[2:]:
        key = derive(key, Tag.WORD, int(word))
    return key


def step_key(key: Key, is_seeded: bool, sample_index: int, position: int) -> Key:
    stream = derive(key, Tag.SEEDED if is_seeded else Tag.UNSEEDED, sample_index)
    return derive(stream, Tag.POSITION, position)


def uniform(key: Key, tag: Tag) -> float:
    """A number in [0, 1), on a grid of 2**-24."""
    return (derive(key, tag, 0)[0] >> 8) / 2**24


def block_noise(key: Key) -> Noise:
    def noise(ids: np.ndarray) -> Floats:
        blocks = ids // 128
        bits, holders = threefry(key, Tag.BLOCK, np.arange(blocks.max() + 1))
        least = multiply(exponential(bits), 1 / 128)[blocks]
        own = exponential(threefry(key, Tag.TOKEN, ids)[0])
        return np.where(ids % 128 == holders[blocks] % 128, least, least + own)

    return noise


def murmur3(*words: Any) -> np.ndarray:
    """MurmurHash3 (x86, 32 bits, seed 0) of some little-endian words."""
    (state,) = _words(0)
    for word in _words(*words):
        state = _rotate(state ^ _rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state = state ^ 4 * len(words)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return state


def vllm_noise(seed: int, place: int) -> Noise:
    return lambda ids: exponential(murmur3(seed % 2**32, seed >> 32, place, ids))


def philox(counter: Sequence[Any], key: Key) -> list[np.ndarray]:
    """Philox4x32 with 10 rounds."""
    a, b, c, d = _words(*counter)
    for done in range(10):
        k0, k1 = _words(key[0] + done * 0x9E3779B9, key[1] + done * 0xBB67AE85)
        p, q = a.astype(np.uint64) * 0xD2511F53, c.astype(np.uint64) * 0xCD9E8D57
        a, b, c, d = (x.astype(np.uint32) for x in (q >> 32 ^ b ^ k0, q, p >> 32 ^ d ^ k1, p))
    return [a, b, c, d]


def watermark_uniforms(key: Key, context: Sequence[int], ids: np.ndarray) -> Floats:
    state = _words(0x574D4358, len(context), 0, 0)
    for offset in range(0, len(context), 4):
        lanes = list(context[offset : offset + 4])
        lanes += [0xFFFFFFFF - lane for lane in range(len(lanes), 4)]
        counter = [word ^ lane for word, lane in zip(state, _words(*lanes), strict=True)]
        state = philox(counter, (key[0] ^ offset, key[1]))
    words = philox([ids // 4, *state[:3]], (key[0] ^ state[3].item(), key[1] ^ 0x574D544B))
    return (((np.choose(ids % 4, words) >> 8) + 1) / (2**24 + 1)).astype(np.float32)


def watermark_noise(key: Key, context: Sequence[int]) -> Noise:
    return lambda ids: -log2(watermark_uniforms(key, context, ids))
