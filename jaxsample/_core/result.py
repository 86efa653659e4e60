"""What the calls return."""

import flax.struct
import jax

from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.pytrees import serializable

# Fills the row of `Stats.kept_ids` whose set has more ids than `max_kept`.
DOES_NOT_FIT = -2


@serializable
@flax.struct.dataclass
class Logprobs:
    """Each row's chosen token, then its top `N` tokens or its `logprob_token_ids`.

    A column that the row did not ask for, or that no token with any mass is left to fill, has id -1,
    value -inf and rank 0.

    Attributes:
        token_ids: int32 `[..., 1 + N]`.
        values: float32 `[..., 1 + N]`: logprobs or logits, as the config's `logprobs_mode` says.
        ranks: int32 `[..., 1 + N]`: each token's place from 1, by falling logit and then rising id.
    """

    token_ids: jax.Array
    values: jax.Array
    ranks: jax.Array


@serializable
@flax.struct.dataclass
class Stats:
    """The distribution that each token was drawn from: after all processors, the temperature and the filters.

    A greedy row has logprob 0, entropy 0 and one kept id. A failed row has zeros, and ids of -1.

    Attributes:
        logprob: float32 `[...]`: the token's, in nats. A replayed token that is not kept has -inf.
        entropy: float32 `[...]`, in nats.
        num_kept: int32 `[...]`: how many tokens could have been drawn.
        kept_ids: int32 `[..., max_kept]`: those tokens, likeliest first and padded with -1. A set that does
            not fit is a row of -2, and is never cut short. None without `max_kept`.
        kept_logmass: float32 `[...]`. For a set that does not fit, the log of the probability that the given
            logits put on it at the row's temperature, before any mask or processor. It is 0 for a set that
            fits, and None without `max_kept`.
    """

    logprob: jax.Array
    entropy: jax.Array
    num_kept: jax.Array
    kept_ids: jax.Array | None = None
    kept_logmass: jax.Array | None = None


@serializable
@flax.struct.dataclass
class Result:
    """What `draw`, `sample`, `step` and `verify` return.

    Attributes:
        tokens: int32 `[B]`; with drafts `[B, K + 1]`, padded with -1.
        status: int32 `[B]`, each a `Status`.
        logprobs: None unless some request, or the pin, asks for them.
        finished: bool `[B]`, from `step` and `verify`: whether these tokens end the request.
        stats: The statistics of each token's draw. None unless `stats=True` asks for them.
        processor_state: The processors' states after these tokens, to pass to the next call. None unless some
            request, or the pin, has a stateful processor.
    """

    tokens: jax.Array
    status: jax.Array
    logprobs: Logprobs | None = None
    finished: jax.Array | None = None
    stats: Stats | None = None
    processor_state: ProcessorState | None = None
