"""What a request asks for. Only this file and _user_list.py know how a batch holds that."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxsample._core.tokens import PAD
from jaxsample._params.config import SamplerConfig
from jaxsample._sampler.batch import Batch, columns_of, secret_of, seeds_of
from jaxsample.reference._arithmetic import floats
from jaxsample.reference._filters import FIELDS
from jaxsample.reference._noise import Key, key_of


class Seed(NamedTuple):
    """The two halves of a request's seed or, unless it `is_given`, the key of its row."""

    words: Key
    is_given: bool
    sample_index: int


@dataclasses.dataclass(frozen=True)
class Asked:
    """One request's own values. Names are those of `SamplingParams`, and floats are float32 values.

    Attributes:
        processors: By the field that turns it on, the class of `jaxsample.processors` that holds a feature's
            values. The reference reads those, and calls none of the class's code.
        end_ids: The ids that would end the output, also in a replay.
        seed: None if the batch has no noise.
        watermark_keys: The secret keys, if the request is marked.
        num_columns: The width of the batch's logprobs, if it has any.
        in_batch: As `processors`, with those that only other rows use. Their states have a place in each row.
    """

    config: SamplerConfig
    is_active: bool = True
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    filter_order: tuple[str, ...] = ()
    processors: dict[str, Any] = dataclasses.field(default_factory=dict)
    penalty_last_n: int | None = None
    has_grammar: bool = False
    end_ids: frozenset[int] = frozenset()
    trace_decode_token_ids: tuple[int, ...] = ()
    seed: Seed | None = None
    watermark_keys: tuple[Key, ...] = ()
    logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()
    num_columns: int | None = None
    in_batch: dict[str, Any] = dataclasses.field(default_factory=dict)


def asked_by(row: Batch) -> Asked:
    """From one row of a batch, with NumPy leaves."""
    in_batch = {field: column.data for field, column in columns_of(row).items()}
    used = {field: column.data for field, column in columns_of(row).items() if column.used}

    def value(field: str, name: str) -> Any:
        return getattr(used[field], name).tolist() if field in used else None

    def ids(field: str, name: str = "ids") -> tuple[int, ...]:
        return tuple(token for token in value(field, name) or () if token != PAD)

    places, seeds = value("filter_order", "places"), seeds_of(row)
    widths = [in_batch["logprobs"].max_count] if "logprobs" in in_batch else []
    widths += [len(in_batch["logprob_token_ids"].ids)] if "logprob_token_ids" in in_batch else []
    return Asked(
        config=row.config,
        is_active=bool(row.active),
        temperature=floats(row.temperature).item(),
        min_p=0.0 if row.min_p is None else floats(row.min_p).item(),
        top_k=0 if row.top_k is None else int(row.top_k),
        top_p=1.0 if row.top_p is None else floats(row.top_p).item(),
        filter_order=tuple(name for _, name in sorted(zip(places, FIELDS, strict=True))) if places else (),
        processors=used,
        penalty_last_n=value("penalty_last_n", "last_n"),
        has_grammar="structured_outputs" in used,
        end_ids=frozenset(ids("stop_token_ids") + ids("trace_decode_token_ids", "end_ids")),
        trace_decode_token_ids=ids("trace_decode_token_ids"),
        seed=None
        if seeds is None
        else Seed(key_of(seeds.words), bool(seeds.seeded), int(seeds.sample_index)),
        watermark_keys=tuple(map(key_of, np.asarray(secret_of(row)))) if "watermarking" in used else (),
        logprobs=value("logprobs", "count"),
        logprob_token_ids=ids("logprob_token_ids"),
        num_columns=1 + max(widths) if widths else None,
        in_batch=in_batch,
    )
