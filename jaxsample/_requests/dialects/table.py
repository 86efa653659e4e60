"""The form of a dialect's table."""

import dataclasses
import math
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keys:
    """The keys that some program has, beside the names of our own fields.

    Clients mix the keys of several servers, so a body may have those of any table.

    Attributes:
        renamed: For each key that sets a field, the name of that field.
        passed_over: Keys about the prompt, the transport, the response's layout or the server.
        not_offered: For each setting that jaxsample lacks, the values at which it asks for nothing.
        tuning: Keys that only tune one of those settings, and so ask for nothing while it is off.
    """

    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    passed_over: frozenset[str] = frozenset()
    not_offered: Mapping[str, tuple[object, ...]] = dataclasses.field(default_factory=dict)
    tuning: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dialect:
    """What one server makes of a body.

    Attributes:
        keys: Its keys.
        marks: The keys that show a body to be for this server, since no other one has them.
        limits: The keys that limit the tokens. Of those that a body has, the first one wins.
        limits_completions: Whether a completion that sets no limit ends after 16 tokens.
        filter_order: The order of its filters, if that is not ours.
        penalty_last_n: The window of its penalties, if they have one.
        ranges: For some fields, the range into which it moves a value.
        unset: For some keys, the values from `low` up to but not `high` that it reads as left out.
        max_bias: The size to which it lowers a greater bias.
        has_text_biases: Whether a key of `logit_bias` that is no number is text.
        ignore_eos_bans: Whether `ignore_eos` keeps the model from drawing EOS.
        mirostat_runs_alone: Whether mirostat turns off everything but the temperature.
        repeats: Keys that front ends add for other servers, and the key of this one that says the same.
    """

    keys: Keys
    marks: frozenset[str] = frozenset()
    limits: tuple[str, ...]
    limits_completions: bool = False
    filter_order: tuple[str, ...] | None = None
    penalty_last_n: int | None = None
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    unset: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    max_bias: float = math.inf
    has_text_biases: bool = False
    ignore_eos_bans: bool = False
    mirostat_runs_alone: bool = False
    repeats: Mapping[str, str] = dataclasses.field(default_factory=dict)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())
