"""The arithmetic is accurate, and the compiled code gives the bits that NumPy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._core import arithmetic
from jaxsample._kernels import depth as depths
from jaxsample.reference import _arithmetic as plain

pytestmark = pytest.mark.optimized

COUNT = 2**18


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual).view(np.int32), expected.view(np.int32))


def test_log2_is_accurate_over_all_normal_numbers_and_next_to_one():
    anywhere = np.random.default_rng(0).integers(0x00800000, 0x7F800000, COUNT)
    borders = np.array([0x00800000 + 500, 0x3F3504F3, 0x3F800000, 0x7F800000 - 500])[:, None]
    x = np.append(anywhere, borders + np.arange(-500, 500)).astype(np.int32).view(np.float32)
    assert_same_bits(jax.jit(arithmetic.log2)(x), plain.log2(x))
    np.testing.assert_allclose(plain.log2(x), np.log2(x.astype(np.float64)), rtol=1e-6)


def test_exponentials_are_finite_and_accurate_at_both_ends():
    rng = np.random.default_rng(1)
    bits = rng.integers(2**32, size=COUNT) >> rng.integers(32, size=COUNT)
    borders = np.array([0, 2**31, round(2**32 * (1 - 0.5**0.5))])[:, None] + np.arange(-500, 500)
    bits = np.concatenate([bits, ~bits, borders.ravel()]).astype(np.uint32)
    assert_same_bits(jax.jit(arithmetic.exponential)(bits), plain.exponential(bits))
    np.testing.assert_allclose(plain.exponential(bits), -np.log1p(-(bits + 0.5) / 2**32) / np.log(2), 1e-6)


def test_reciprocal_is_accurate_over_its_range():
    x = np.exp2(np.append(np.random.default_rng(2).uniform(-100, 100, COUNT), [-100, 100])).astype(np.float32)
    assert_same_bits(jax.jit(arithmetic.reciprocal)(x), plain.reciprocal(x))
    np.testing.assert_allclose(plain.reciprocal(x), 1 / x.astype(np.float64), rtol=1e-6)


def test_mass_is_accurate_down_to_one_part_in_two_to_the_forty():
    depth = np.random.default_rng(3).uniform(0, 45, COUNT)
    depth = np.concatenate([depth, np.arange(45), np.arange(1, 45) - 4e-6, [2**-120, 3e38, np.inf]])
    depth = depth.astype(np.float32)
    high, low = (np.asarray(part, np.int64) for part in jax.jit(depths.mass)(depth))
    np.testing.assert_array_equal(high * 2**24 + low, plain.mass(depth))
    np.testing.assert_allclose(plain.mass(depth), np.exp2(40 - depth.astype(np.float64)), rtol=1e-6, atol=1)
    assert plain.mass(np.float32([0, 1, 40, 41])).tolist() == [2**40, 2**39, 1, 0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_16_bit_value_widens_exactly(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    actual, expected = np.asarray(jax.jit(arithmetic.widen)(x)), x.astype(np.float32)
    is_nan = np.isnan(expected)
    assert np.isnan(actual[is_nan]).all()
    assert_same_bits(actual[~is_nan], expected[~is_nan])


def test_negative_zero_and_subnormals_become_zero():
    x = np.float32([-0.0, 1e-45, -1e-40, 2**-126, -(2**-126), -np.inf])
    assert_same_bits(jax.jit(arithmetic.flush)(x), np.float32([0, 0, 0, 2**-126, -(2**-126), -np.inf]))
