"""Which keys a request body may have, and the one refusal that lists all those that it may not."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxsample._core.errors import ParameterError, quote_name
from jaxsample._params.validated import suggestion
from jaxsample._requests.dialects import NOT_OFFERED, PASSED_OVER, TUNING
from jaxsample._requests.values import is_one_of

_MOST_LISTED = 100
_FOR_BEAM_SEARCH = "asks for a beam search. Build a BeamSearchParams instead."
# Keys with a way out of their own: the values at which they ask for nothing, and the rule for any other.
ONLY_NEUTRAL: dict[str, tuple[tuple[object, ...], str]] = {
    "best_of": ((1,), "asks to rank outputs, which is not offered. Use n, and compare cumulative_logprob."),
    "use_beam_search": ((False,), _FOR_BEAM_SEARCH),
    "length_penalty": (NOT_OFFERED["length_penalty"], _FOR_BEAM_SEARCH),
    "num_beams": (NOT_OFFERED["num_beams"], _FOR_BEAM_SEARCH),
    "do_sample": ((True,), "asks for greedy decoding. Use a temperature of 0 instead."),
    "extra_body": (({},), "is an argument of OpenAI's client, not a key. Move its entries to the top level."),
    "version": ((), "marks stored parameters, which are not a request. Read them with from_json."),
}


def check_keys(
    given: Mapping[str, Any], understood: Collection[str], faults: Sequence[ParameterError]
) -> None:
    """Refuses every key that would change sampling and cannot be applied, in one message.

    Args:
        given: The keys that the body sets.
        understood: The keys that have been read.
        faults: The refusals of some of those.
    """
    keys = [key for key in given if key not in understood and not _asks_for_nothing(key, given)]
    if keys or faults:
        first = _refusal(keys[0], given[keys[0]], understood) if keys else faults[0]
        _, *others = dict.fromkeys([*keys, *(fault.parameter for fault in faults)])
        if not others:
            raise first
        listed = ", ".join(quote_name(str(key)) for key in others[:_MOST_LISTED])
        rest = f", and {len(others) - _MOST_LISTED} more" if len(others) > _MOST_LISTED else ""
        also = f" These keys cannot be applied either: {listed}{rest}."
        first.args, first.rule = (f"{first}{also}",), first.rule + also
        raise first


def _asks_for_nothing(key: str, given: Mapping[str, Any]) -> bool:
    if key == "best_of":
        return is_one_of(given[key], [1, given.get("n")])
    neutral = ONLY_NEUTRAL[key][0] if key in ONLY_NEUTRAL else NOT_OFFERED.get(key, ())
    return key in PASSED_OVER or key in TUNING or is_one_of(given[key], neutral)


def _refusal(key: str, value: object, understood: Collection[str]) -> ParameterError:
    if key in ONLY_NEUTRAL:
        return ParameterError(key, value, ONLY_NEUTRAL[key][1])
    if key in NOT_OFFERED:
        or_else = f", or set it to {json.dumps(NOT_OFFERED[key][0])}" if NOT_OFFERED[key] else ""
        return ParameterError(key, value, f"asks for something that is not offered. Remove it{or_else}.")
    way_out = suggestion(str(key), {*understood, *PASSED_OVER})
    return ParameterError(str(key), ..., f"is not a known request key. {way_out}")
