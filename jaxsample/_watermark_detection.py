"""Telling whether a text carries a watermark."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import jax
import numpy as np
from pydantic import Field

from jaxsample._core import saved_text
from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import PAD, token_array
from jaxsample._kernels.watermark_noise import WatermarkNoise, secret_words
from jaxsample._params.fields import Bool, Float
from jaxsample._params.validated import Validated, field, flag
from jaxsample._params.watermark import WatermarkConfig
from jaxsample._tokenizer.tokenizer import AnyTokenizer, backend_of, encode

_CHUNK = 1024  # Tokens are scored this many at a time, so one program serves texts of any length.


@dataclasses.dataclass(frozen=True)
class WatermarkDetection:
    """What `detect_watermark` found. All are Python scalars.

    Attributes:
        score: The evidence. An unmarked token adds 1 on average, and a marked one more.
        p_value: The chance that text written without the key would score as high.
        num_scored_tokens: How many tokens the score sums over.
        is_watermarked: Whether `p_value` is at most the threshold.
    """

    score: float
    p_value: float
    num_scored_tokens: int
    is_watermarked: bool


class _Options(Validated):
    threshold: Annotated[Float, Field(gt=0, lt=1)] = field(
        "must be a number in (0, 1): the share of unmarked texts that may be flagged, such as 0.01."
    )
    deduplicate_contexts: Bool = flag(default=True)


def detect_watermark(
    ids_or_text: Sequence[int] | str,
    watermark_config: WatermarkConfig,
    *,
    tokenizer: AnyTokenizer | None = None,
    threshold: float = 0.01,
    deduplicate_contexts: bool = True,
) -> WatermarkDetection:
    """Tests one output for a watermark. It needs neither the model nor the prompt.

    Args:
        ids_or_text: The output's `[T]` ids, or its text.
        watermark_config: The settings that it would have been marked with.
        tokenizer: The model's tokenizer. Needed only for text.
        threshold: The false-positive rate to accept.
        deduplicate_contexts: Whether to skip a token whose context came before. Without that, repeated
            phrases count again, and the p-value of repetitive text is not to be trusted.

    Examples:
        >>> detect_watermark([], WatermarkConfig(key=42))
        WatermarkDetection(score=0.0, p_value=1.0, num_scored_tokens=0, is_watermarked=False)
    """
    from scipy.special import gammaincc  # Slow to import, and needed only here.

    if not isinstance(watermark_config, WatermarkConfig):  # The value may be the key, so it is not shown.
        rule = "is not a WatermarkConfig. Pass WatermarkConfig(key=...), or the sampler config's `watermark`."
        raise ParameterError("watermark_config", ..., rule)
    options = _Options(threshold=threshold, deduplicate_contexts=deduplicate_contexts)
    ids = _read_ids(ids_or_text, tokenizer)
    if not len(ids):
        return WatermarkDetection(score=0.0, p_value=1.0, num_scored_tokens=0, is_watermarked=False)

    # Each row is a context, and then the token that followed it.
    width = watermark_config.context_width
    rows = np.lib.stride_tricks.sliding_window_view(np.pad(ids, (width, 0), constant_values=PAD), width + 1)
    if options.deduplicate_contexts:
        rows = rows[np.unique(rows[:, :-1], axis=0, return_index=True)[1]]

    keys, alpha = secret_words(watermark_config), watermark_config.alpha
    weights = np.array([1.0] if len(keys) == 1 else [1 - alpha, alpha])
    score = weights @ [_score(key, rows) for key in keys]
    # Unmarked, a key's score is a sum of unit exponentials. A mix is read as the gamma of equal variance.
    variance = weights @ weights
    p_value = float(gammaincc(len(rows) / variance, score / variance))
    return WatermarkDetection(float(score), p_value, len(rows), p_value <= options.threshold)


def _read_ids(ids_or_text: Sequence[int] | str, tokenizer: AnyTokenizer | None) -> np.ndarray:
    if not isinstance(ids_or_text, str):
        return token_array("ids_or_text", ids_or_text)
    if tokenizer is None:
        raise ParameterError(
            "tokenizer", None, "is needed to read text. Pass the model's, or give token ids."
        )
    text = saved_text.decode(ids_or_text).replace("\r\n", "\n")  # What saving on Windows adds.
    return np.array(encode(backend_of(tokenizer), text, add_special_tokens=False), np.int32)


def _score(key: np.ndarray, rows: np.ndarray) -> float:
    chunks = np.pad(rows, [(0, -len(rows) % _CHUNK), (0, 0)]).reshape(-1, _CHUNK, rows.shape[1])
    uniforms = np.concatenate([_uniforms(key, chunk) for chunk in chunks], dtype=np.float64)
    return -np.log1p(-uniforms[: len(rows)]).sum()


@jax.jit
def _uniforms(key: jax.Array, rows: jax.Array) -> jax.Array:
    return jax.vmap(lambda row: WatermarkNoise.of(key, row[:-1]).uniforms(row[-1]))(rows)
