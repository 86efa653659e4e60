"""The temperature and the filters, in the exact form that the draw uses."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw import arithmetic
from jaxsample._draw.arithmetic import LOG2_E, SMALLEST_NORMAL, multiply

TINY = np.float32(2.0**-60)
HUGE = np.float32(2.0**60)
MASS_BITS = 40
MASSLESS_DEPTH = np.float32(MASS_BITS + 1)
ALL_MASS = 2**24

# Each filter's value when it is off, in the dtype that it is given in.
FILTERS_OFF = {"min_p": np.float32(0), "top_k": np.int32(0), "top_p": np.float32(1)}

# The same for the settings of the other decoding methods, which docs/methods-spec.md defines.
METHODS_OFF = {
    "top_n_sigma": np.float32(0),
    "dynatemp_range": np.float32(0),
    "dynatemp_exponent": np.float32(1),
    "typical_p": np.float32(1),
    "epsilon_cutoff": np.float32(0),
    "eta_cutoff": np.float32(0),
    "xtc_threshold": np.float32(np.inf),
    "mirostat_mu": np.float32(np.inf),
}
_MAY_BE_NEGATIVE = ("top_n_sigma", "mirostat_mu")

# A greater value counts as this.
_GREATEST = {
    "top_n_sigma": np.float32(2**20),
    "dynatemp_range": HUGE,
    "dynatemp_exponent": HUGE,
    "epsilon_cutoff": np.float32(1),
    "eta_cutoff": np.float32(1),
}

# An integer of up to 2**40, as `high * 2**24 + low`.
Weight = tuple[jax.Array, jax.Array]


@flax.struct.dataclass
class Methods:
    """One float32 for each row, in the order of the stages. A method that no row can use is None.

    The first two methods come before the temperature, and the others after top-p. A greedy row has none.

    Attributes:
        top_n_sigma: Off up to 0.
        dynatemp_range: 0 if it is off.
        dynatemp_exponent: Set if the range is.
        typical_p: int32: the numerator over 2**24; `ALL_MASS` if it is off.
        epsilon_cutoff: 0 if it is off.
        eta_cutoff: 0 if it is off.
        xtc_threshold: Off over 0.5, as it is at a step whose coin says no.
        mirostat_mu: The greatest surprise to keep, in bits; inf if it is off.
    """

    top_n_sigma: jax.Array | None = None
    dynatemp_range: jax.Array | None = None
    dynatemp_exponent: jax.Array | None = None
    typical_p: jax.Array | None = None
    epsilon_cutoff: jax.Array | None = None
    eta_cutoff: jax.Array | None = None
    xtc_threshold: jax.Array | None = None
    mirostat_mu: jax.Array | None = None

    @classmethod
    def of(cls, settings: Mapping[str, jax.Array], is_on: jax.Array) -> Self:
        """From float32 settings, which are valid in the rows where the methods are on."""
        values = {
            name: jnp.where(is_on, arithmetic.flush(value).clip(max=_GREATEST.get(name)), METHODS_OFF[name])
            for name, value in settings.items()
        }
        if (share := values.get("typical_p")) is not None:
            values["typical_p"] = jnp.where(share < 1, _numerator(share), ALL_MASS)
        return cls(**values)


@flax.struct.dataclass
class Filters:
    """One value for each row. A filter that no row can use is None, and adds nothing to the program.

    Attributes:
        is_valid: Whether the values that these were made from have a meaning.
        is_random: False for a greedy row, which is neither scaled nor filtered.
        temperature: 1 for a greedy row.
        scale: `log2(e) / temperature`.
        max_depth: Min-p keeps the tokens that are no deeper. It is inf if that is off.
        top_k: 0 if it is off.
        top_p: The numerator `P` over 2**24; `ALL_MASS` if it is off.
        methods: The other decoding methods.
    """

    is_valid: jax.Array
    is_random: jax.Array
    temperature: jax.Array
    scale: jax.Array
    max_depth: jax.Array | None
    top_k: jax.Array | None
    top_p: jax.Array | None
    methods: Methods | None = None

    @classmethod
    def of(
        cls,
        vocab_size: int,
        temperature: jax.Array,
        min_p: jax.Array | None = None,
        top_k: jax.Array | None = None,
        top_p: jax.Array | None = None,
        max_kept: int | None = None,
    ) -> Self:
        """From float32 and int32 arrays of one shape. A row that could keep over `max_kept` is invalid."""
        temperature, min_p, top_p = jax.lax.stop_gradient((temperature, min_p, top_p))
        is_valid, is_random = temperature <= HUGE, temperature >= TINY
        max_depth = None
        if min_p is not None:
            is_valid &= ~jnp.isnan(min_p)
            is_random &= min_p <= 1  # Past 1 only rank 0 is kept.
            is_on = is_random & (min_p >= SMALLEST_NORMAL)
            max_depth = jnp.where(is_on, -arithmetic.log2(jnp.where(is_on, min_p, np.float32(1))), jnp.inf)
        if top_k is not None:
            top_k = jnp.where(is_random & (top_k > 0) & (top_k < vocab_size), top_k, 0)
        if top_p is not None:
            is_valid &= arithmetic.flush(top_p) >= 0
            top_p = jnp.where(is_random & (top_p < 1), _numerator(top_p), ALL_MASS)
        if max_kept is not None and max_kept < vocab_size:
            is_valid &= ~is_random if top_k is None else ~is_random | ((top_k > 0) & (top_k <= max_kept))
        is_random &= is_valid
        temperature = jnp.where(is_random, temperature, np.float32(1))
        return jax.lax.optimization_barrier(
            cls(is_valid, is_random, temperature, scale_of(temperature), max_depth, top_k, top_p)
        )

    def with_methods(self, settings: Mapping[str, jax.Array]) -> Self:
        """These filters and some methods, whose float32 settings are named as in `METHODS_OFF`."""
        if not settings:
            return self
        settings = jax.lax.stop_gradient(dict(settings))
        is_valid = self.is_valid & _are_valid(settings)
        methods = jax.lax.optimization_barrier(Methods.of(settings, self.is_random & is_valid))
        return dataclasses.replace(self, is_valid=is_valid, methods=methods)

    @property
    def is_dynamic(self) -> bool:
        """Whether some row's temperature may depend on its logits."""
        return self.methods is not None and self.methods.dynatemp_range is not None

    def at_temperature(self, temperature: jax.Array) -> Self:
        temperature, scale = jax.lax.optimization_barrier((temperature, scale_of(temperature)))
        return dataclasses.replace(self, temperature=temperature, scale=scale)

    def unfiltered_where(self, is_off: jax.Array) -> Self:
        """With min-p, top-k and top-p off in some rows."""

        def off(setting: jax.Array | None, value: float) -> jax.Array | None:
            return None if setting is None else jnp.where(is_off, value, setting)

        return dataclasses.replace(
            self,
            max_depth=off(self.max_depth, np.inf),
            top_k=off(self.top_k, 0),
            top_p=off(self.top_p, ALL_MASS),
        )

    @jax.jit
    def depth(self, logits: jax.Array, top: jax.Array) -> jax.Array:
        """How many bits less likely than the `top` logit each one is; inf if min-p cuts it."""
        depth = depth_below(top, logits, self.scale)
        return depth if self.max_depth is None else jnp.where(depth <= self.max_depth, depth, jnp.inf)


def _are_valid(settings: Mapping[str, jax.Array]) -> jax.Array:
    lowest = {name: -np.inf if name in _MAY_BE_NEGATIVE else 0 for name in settings}
    return jnp.stack([arithmetic.flush(value) >= lowest[name] for name, value in settings.items()]).all(0)


def _numerator(share: jax.Array) -> jax.Array:
    return jnp.maximum(arithmetic.fixed_point(share) - 1, 0)


def scale_of(temperature: jax.Array) -> jax.Array:
    return multiply(arithmetic.reciprocal(temperature), LOG2_E)


def depth_below(top: jax.Array, logits: jax.Array, scale: jax.Array) -> jax.Array:
    gap = top - logits
    return multiply(jnp.where(gap < TINY, np.float32(0), gap), scale)


def weight(depth: jax.Array) -> jax.Array:
    """`2**-depth` as a float, for a depth from 0 to `MASSLESS_DEPTH`."""
    whole = depth.astype(jnp.int32)
    mantissa = arithmetic.exp2_of_negated(depth - whole.astype(jnp.float32))
    return arithmetic.from_bits(arithmetic.to_bits(mantissa) - (whole << 23))


@jax.jit
def mass(depth: jax.Array) -> Weight:
    """`2**-depth` as an integer, of which rank 0 has 2**40."""
    depth = jnp.minimum(depth, MASSLESS_DEPTH)
    whole = depth.astype(jnp.int32)
    mantissa = arithmetic.fixed_point(arithmetic.exp2_of_negated(depth - whole.astype(jnp.float32)))
    left = MASS_BITS - 24 - whole
    low = jnp.where(left > 0, mantissa << jnp.maximum(left, 0), mantissa >> jnp.maximum(-left, 0))
    return mantissa >> jnp.minimum(24 - left, 31), low & 0xFFFFFF


def is_uniform(uniform: jax.Array) -> jax.Array:
    """Whether a number can serve a draw by inverse CDF."""
    return (arithmetic.flush(uniform) >= 0) & (uniform <= 1)
