"""What the calls return."""

import flax.struct
import jax
import jax.numpy as jnp

from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.seam import Ranking, Stats
from jaxsample._pytrees import serializable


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


@jax.named_scope("logprobs")
def logprobs_of(ranking: Ranking, normalize: bool, temperature: jax.Array | None = None) -> Logprobs:
    """A ranking's columns, with logits over the temperature `[R]` or, if it is to `normalize`, logprobs."""
    values = ranking.logits - ranking.top[:, None] if normalize else ranking.logits
    if temperature is not None:
        values = values / jnp.expand_dims(temperature, 1)
    return Logprobs(ranking.ids, values - ranking.log_total[:, None], ranking.ranks)
