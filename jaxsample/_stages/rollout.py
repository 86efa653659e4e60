"""What `rollout`, which sees only a batch, must know of each request."""

from typing import Self

import flax.struct
import numpy as np

from jaxsample._core.pytrees import serializable
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import scores_prompt
from jaxsample._stages.arrays import count
from jaxsample._stages.stage import Pin, Stage


@serializable
@flax.struct.dataclass
class ForRollout(Stage):
    """One request's facts. Every request has them, so that they never recompile.

    Attributes:
        max_tokens: The request's limit. The default of 16 does not count as one.
        has_stop_strings: Whether it has stop strings.
        scores_prompt: Whether it asks for logprobs of its prompt.
    """

    max_tokens: np.ndarray
    has_stop_strings: np.ndarray
    scores_prompt: np.ndarray

    field = "stop"
    pin = Pin.EVERY

    @classmethod
    def pack(cls, request: Request) -> Self:
        params = request.params
        limit = params.max_tokens
        if not request.sets_max_tokens:
            limit = len(params.trace_decode_token_ids) if params.trace_decode_token_ids else None
        return cls(
            count(2**31 if limit is None else limit),
            np.array(bool(params.stop)),
            np.array(scores_prompt(params)),
        )

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(count(0), np.array(False), np.array(False))
