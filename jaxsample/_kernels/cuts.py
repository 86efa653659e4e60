"""The temperature and the filters, as an ordered list of cuts that a kernel makes.

A cut takes away some of the tokens that the cuts before it left, and never all of them. It measures depths
from the greatest logit that is left. docs/methods-spec.md defines `depth`, `total` and `mean_depth`.
"""

import enum
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxsample._core.pytrees import pytree_dataclass, static_field
from jaxsample._kernels.depth import HUGE, TINY, scale_of


class Form(enum.IntEnum):
    """The number by which the native kernel knows each class of cut."""

    RESCALE = 0
    KEEP_DEPTH = 1
    KEEP_COUNT = 2
    KEEP_MASS = 3
    KEEP_TYPICAL = 4
    KEEP_SIGMAS = 5
    DROP_HEAD = 6


@pytree_dataclass
class Rescale:
    """The place in the list from which the temperature applies. The cuts before it see a temperature of 1.

    Attributes:
        used: bool `[R]`: the rows whose temperature is dynamic. None, as are the others, if no row's can be.
        spread: float32 `[R]`, positive: how far a dynamic temperature can move from the row's own.
        exponent: float32 `[R]`, from 0.
    """

    form: ClassVar[Form] = Form.RESCALE

    used: jax.Array | None = None
    spread: jax.Array | None = None
    exponent: jax.Array | None = None


@pytree_dataclass
class KeepDepth:
    """Keeps the first token, and those that are no deeper than the greatest of the limits that are given.

    Attributes:
        used: bool `[R]`: the rows that it applies to. In the others, a cut's fields may hold anything.
        depth: float32 `[R]`: a limit of `depth + total_power * log2(total)`.
        probability: float32 `[R]`, a positive normal number: a limit at the depth that has this probability.
        past_mean: float32 `[R]`, guarded: a limit of `past_mean + mean_depth`.
        total_power: -1, 0 or 1. Static.
    """

    form: ClassVar[Form] = Form.KEEP_DEPTH

    used: jax.Array
    depth: jax.Array | None = None
    probability: jax.Array | None = None
    past_mean: jax.Array | None = None
    total_power: int = static_field(default=0)


@pytree_dataclass
class KeepCount:
    """Keeps the first `count` tokens, int32 `[R]` and at least 1."""

    form: ClassVar[Form] = Form.KEEP_COUNT

    used: jax.Array
    count: jax.Array


@pytree_dataclass
class KeepMass:
    """Keeps the fewest first tokens that have a share of the mass: `numerator / 2**24`, int32 and under 1."""

    form: ClassVar[Form] = Form.KEEP_MASS

    used: jax.Array
    numerator: jax.Array


@pytree_dataclass
class KeepTypical:
    """As `KeepMass`, with the tokens in another order: by rising distance from the mean depth, then by id."""

    form: ClassVar[Form] = Form.KEEP_TYPICAL

    used: jax.Array
    numerator: jax.Array


@pytree_dataclass
class KeepSigmas:
    """Keeps the logits within `sigmas` standard deviations of the greatest: float32 `[R]`, in (0, 2**20]."""

    form: ClassVar[Form] = Form.KEEP_SIGMAS

    used: jax.Array
    sigmas: jax.Array


@pytree_dataclass
class DropHead:
    """Takes away the tokens that reach a probability, all but the last of them.

    Attributes:
        used: bool `[R]`.
        probability: float32 `[R]`: 0 or a normal number, at most 0.5.
        spared_ids: int32 `[R, n]`, padded with -1: ids that stay.
    """

    form: ClassVar[Form] = Form.DROP_HEAD

    used: jax.Array
    probability: jax.Array
    spared_ids: jax.Array | None = None


Cut = Rescale | KeepDepth | KeepCount | KeepMass | KeepTypical | KeepSigmas | DropHead


@pytree_dataclass
class Filters:
    """All that shapes each row's distribution, after its edits.

    Attributes:
        is_random: bool `[R]`. False for a greedy row, which is neither scaled nor cut, whatever `used` says.
        temperature: float32 `[R]`; 1 for a greedy row.
        scale: float32 `[R]`: `log2(e) / temperature`.
        cuts: Exactly one of them is a `Rescale`. A cut that no row can use is left out.
        order: int32 `[R, len(cuts)]`: each row's own order, as a permutation of the cuts' places. If it is
            None, all rows make the cuts as they are listed.
    """

    is_random: jax.Array
    temperature: jax.Array
    scale: jax.Array
    cuts: tuple[Cut, ...] = (Rescale(),)
    order: jax.Array | None = None

    @classmethod
    def of(
        cls, temperature: jax.Array, cuts: tuple[Cut, ...] = (Rescale(),), order: jax.Array | None = None
    ) -> Self:
        """A row is greedy unless its temperature, float32 `[R]`, is from 2**-60 to 2**60."""
        temperature, cuts = jax.lax.stop_gradient((temperature, cuts))
        is_random = (temperature >= TINY) & (temperature <= HUGE)
        temperature = jnp.where(is_random, temperature, jnp.float32(1))
        return cls(is_random, temperature, scale_of(temperature), cuts, order)

    @property
    def is_dynamic(self) -> bool:
        """Whether some row's temperature may depend on its logits."""
        return any(isinstance(cut, Rescale) and cut.used is not None for cut in self.cuts)
