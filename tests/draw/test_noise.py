"""The generators match their published answers, and the noise is what the race assumes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._core import keys
from jaxsample._kernels import noise, vllm_noise, watermark_noise
from jaxsample.reference import _arithmetic, _noise
from tests import conformance

pytestmark = pytest.mark.optimized

ONES = 0xFFFFFFFF


# The known answers of Random123 (Salmon et al., 2011).
@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((ONES, ONES), (ONES, ONES), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_its_published_answers(key, counter, answer):
    assert tuple(map(int, keys.threefry(jnp.array(np.uint32(key)), *counter))) == answer
    assert _noise.derive(key, *counter) == answer


@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [
        ((0, 0), (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES, ONES), (ONES,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0xA4093822, 0x299F31D0),
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_its_published_answers(key, counter, answer):
    assert tuple(map(int, jax.jit(watermark_noise.philox)(np.uint32(counter), *np.uint32(key)))) == answer
    assert tuple(word.item() for word in _noise.philox(counter, key)) == answer


@pytest.mark.parametrize(("word", "answer"), [(0, 0x2362F9DE), (ONES, 0x76293B50), (0x87654321, 0xF55B516B)])
def test_murmur3_gives_its_published_answers(word, answer):
    assert jax.jit(vllm_noise.murmur3)(np.uint32(word)).item() == _noise.murmur3(word).item() == answer


def test_the_references_watermark_uniforms_are_vllms():
    for case in conformance.load("watermark")["prf"]:
        key = divmod(int(case["key"]), 2**32)[::-1]
        uniforms = _noise.watermark_uniforms(key, case["context"], np.array(case["token_ids"]))
        np.testing.assert_array_equal(uniforms, np.float32(case["uniforms"]), case["id"])


def test_each_use_of_threefry_has_a_tag_that_jax_does_not_count_up_to():
    assert len({tag.value for tag in keys.Tag}) == len(keys.Tag.__members__)
    assert min(keys.Tag) > 2**30


def test_seeds_children_and_positions_never_share_a_key():
    seeds = np.array([*range(30), *range(2**32, 2**32 + 30), -2, 2**32 - 2, -(2**63), 2**63 - 1])
    words = jax.random.key_data(keys.request_key(seeds[:, None, None], np.arange(30)[:, None], np.arange(30)))
    assert len(np.unique(words.reshape(-1, 2), axis=0)) == len(seeds) * 30 * 30
    assert tuple(words[-4, 5, 3].tolist()) == _noise.step_key((2**32 - 2, ONES), True, 3, 5)
    assert _noise.step_key((7, 0), True, 0, 0) != _noise.step_key((7, 0), False, 0, 0)


@jax.jit
def noise_and_floor(key):
    blocks = jnp.arange(2048, dtype=jnp.int32)
    block_noise = noise.BlockNoise(key)
    return block_noise.log2(blocks[:, None], jnp.arange(128, dtype=jnp.int32)[None]), block_noise.floor(
        blocks
    )


def test_the_noise_has_the_references_bits_and_stays_above_its_floor():
    for key in [(0, 0), (1, ONES), (ONES, 7)]:
        values, floor = map(np.asarray, noise_and_floor(np.uint32(key)))
        expected = _arithmetic.log2(_noise.block_noise(key)(np.arange(values.size)))
        np.testing.assert_array_equal(values.ravel(), expected)
        assert (values.min(1) > floor).all()


def test_the_floor_holds_and_the_noise_is_finite_whatever_the_bits(monkeypatch):
    rng = np.random.default_rng(0)
    powers = 2 ** np.arange(33)[:, None] + np.arange(-130, 130)
    bits = np.append(rng.integers(2**32, size=2**16) >> rng.integers(32, size=2**16), powers)
    bits = jnp.asarray(bits.astype(np.uint32))

    def forced(key, tag, counter):
        words = bits[counter] if tag == keys.Tag.BLOCK else jnp.where(counter % 2, np.uint32(ONES), 0)
        return words, jnp.zeros_like(words)

    monkeypatch.setattr(noise, "threefry", forced)
    block_noise, blocks = noise.BlockNoise(None), jnp.arange(len(bits), dtype=jnp.int32)
    values, floor = jax.jit(
        lambda: (block_noise.log2(blocks[:, None], jnp.arange(3)[None]), block_noise.floor(blocks))
    )()
    assert np.isfinite(values).all()
    assert (np.min(values, axis=1) > floor + 0.01).all()


def test_the_noises_of_a_block_are_independent_exponentials():
    values = _noise.block_noise((3, 4))(np.arange(2**20)).astype(np.float64)
    uniforms = -np.expm1(-values * np.log(2))
    count = len(uniforms)
    assert np.abs(np.sort(uniforms) - np.arange(count) / count).max() < 2 / count**0.5  # Kolmogorov-Smirnov
    blocks = uniforms.reshape(-1, 128)
    assert np.abs(np.corrcoef(blocks.T) - np.eye(128)).max() < 5 / len(blocks) ** 0.5
    holders = np.bincount(blocks.argmin(1), minlength=128)
    assert ((holders - holders.mean()) ** 2 / holders.mean()).sum() < 127 + 4 * 254**0.5
