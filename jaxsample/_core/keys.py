"""Threefry, and the keys that are derived with it. A key is uint32 `[..., 2]`."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.arithmetic import from_bits, to_bits
from jaxsample._core.errors import ParameterError

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


class Tag(enum.IntEnum):
    """The first counter word of each use of Threefry, far from those of `split` and `fold_in`. Frozen."""

    BLOCK = 0x6A730001
    TOKEN = 0x6A730002
    ROW = 0x6A730003
    SEEDED = 0x6A730004
    UNSEEDED = 0x6A730005
    POSITION = 0x6A730006
    ACCEPT = 0x6A730007
    RECOVER = 0x6A730008
    WORD = 0x6A730009
    PROCESSOR = 0x6A73000A
    XTC = 0x6A73000B


def unsigned(x: ArrayLike) -> jax.Array:
    return jnp.asarray(np.uint32(x) if isinstance(x, int) else x).astype(jnp.uint32)


def rotate(x: jax.Array, places: int) -> jax.Array:
    return (x << places) | (x >> (32 - places))


@jax.jit
def _rounds(k0: jax.Array, k1: jax.Array, x0: jax.Array, x1: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Written out, since JAX's own primitive becomes a loop on CPU and cannot be fused.
    schedule = (k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA))
    x0, x1 = x0 + k0, x1 + k1
    for group in range(5):
        for places in _ROTATIONS[group % 2]:
            x0 = x0 + x1
            x1 = rotate(x1, places) ^ x0
        x0 = x0 + schedule[(group + 1) % 3]
        x1 = x1 + (schedule[(group + 2) % 3] + np.uint32(group + 1))
    return x0, x1


def threefry(key: jax.Array, tag: ArrayLike, counter: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The two words of Threefry-2x32 with 20 rounds. The arguments' batch shapes broadcast."""
    return _rounds(*jnp.broadcast_arrays(key[..., 0], key[..., 1], unsigned(tag), unsigned(counter)))


def derive(key: jax.Array, tag: ArrayLike, counter: ArrayLike = 0) -> jax.Array:
    """An independent key."""
    # Without the barrier, XLA repeats a chain of derivations inside everything that uses its result.
    return jax.lax.optimization_barrier(jnp.stack(threefry(key, tag, counter), axis=-1))


def key_words(key: Any) -> jax.Array:
    """Typed or raw keys of any implementation as two words each. Further words are hashed in."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    elif dtype != jnp.uint32 or key.ndim == 0 or key.shape[-1] < 2:
        raise ParameterError("key", key, "is not a PRNG key. Make one with jax.random.key(seed).")
    words = jnp.asarray(key[..., :2])
    for index in range(2, key.shape[-1]):
        words = derive(words, Tag.WORD, key[..., index])
    return words


def typed_key(words: jax.Array) -> jax.Array:
    """The JAX key whose `key_words` are `words`, whatever the default implementation is."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def seed_words(seed: Any) -> np.ndarray:
    """The low and the high half of int64 seeds. They are split on the host, where all 64 bits exist."""
    seeds = np.asarray(seed)
    if seeds.dtype.kind not in "iu" or (seeds == -1).any() or (seeds > 2**63 - 1).any():
        rule = "must be a Python or NumPy integer that fits int64, and not -1, which means unseeded."
        raise ParameterError("seed", seed, rule)
    seeds = seeds.astype(np.int64)
    return np.stack([seeds, seeds >> 32], axis=-1).astype(np.uint32)


def step_key(key: jax.Array, seeded: ArrayLike, sample_index: ArrayLike, position: ArrayLike) -> jax.Array:
    """The key of one draw, from a request's seed words or, if it has no seed, the key of its row."""
    tag = jnp.where(seeded, np.uint32(Tag.SEEDED), np.uint32(Tag.UNSEEDED))
    return derive(derive(key, tag, sample_index), Tag.POSITION, position)


def uniform(key: jax.Array, tag: Tag) -> jax.Array:
    """A float32 in [0, 1), on a grid of 2**-24."""
    steps = (threefry(key, tag, 0)[0] >> 8).astype(jnp.float32)
    return jnp.where(steps == 0, steps, from_bits(to_bits(steps) - (24 << 23)))


def request_key(seed: Any, position: ArrayLike, index: ArrayLike = 0) -> jax.Array:
    """The key with which a seeded request draws one token: `draw` with it gives the token of `sample`.

    Args:
        seed: The request's seed, or a NumPy array of seeds `[...]`. It cannot be traced.
        position: How many tokens the request has generated, a scalar or `[...]`.
        index: The request's `sample_index`, a scalar or `[...]`.

    Returns:
        Typed Threefry keys, in the shape that the arguments broadcast to.

    Examples:
        >>> request_key(7, position=np.arange(4)).shape
        (4,)
    """
    counters = _counter("index", index), _counter("position", position)
    return typed_key(step_key(jnp.asarray(seed_words(seed)), True, *counters))


def _counter(name: str, value: ArrayLike) -> ArrayLike:
    array = value if isinstance(value, jax.Array) else np.array(value)
    if array.dtype.kind not in "iu" or (isinstance(array, np.ndarray) and (array >> 31).any()):
        raise ParameterError(name, value, "must be an integer in [0, 2**31), or an array of them.")
    return array
