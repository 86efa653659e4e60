"""What the decoding methods ask of a row's filters. The library's classes serve only to hold their values."""

import math
from typing import Any

from jaxsample import processors
from jaxsample.reference._arithmetic import Floats, floats
from jaxsample.reference._noise import Key, Tag, uniform

# The request's fields that turn on a method with no state.
METHODS = (
    "top_n_sigma",
    "dynatemp_range",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "top_a",
    "xtc_probability",
)


def method_settings(method: Any, key: Key | None = None) -> dict[str, Any]:
    """Fields of `Filters`. Only XTC needs a key."""

    def field(name: str) -> float:
        return floats(getattr(method, name)).item()

    match method:
        case processors.TopNSigma():
            return {"top_n_sigma": field("n")}
        case processors.DynamicTemperature():
            return {"dynatemp_range": field("range"), "dynatemp_exponent": field("exponent")}
        case processors.Typical():
            return {"typical_p": field("typical_p")}
        case processors.Epsilon():
            return {"epsilon_cutoff": field("cutoff")}
        case processors.Eta():
            return {"eta_cutoff": field("cutoff")}
        case processors.TopA():
            return {"top_a": field("top_a")}
        case processors.XTC() if key is not None:
            probability, threshold = field("probability"), field("threshold")
            if not (probability >= 0 and threshold >= 0):
                return {"xtc_threshold": math.nan}
            return {"xtc_threshold": threshold if uniform(key, Tag.XTC) < probability else math.inf}
    raise TypeError(f"The reference has no rule for {type(method).__name__}.")


def first_mu(mirostat: processors.Mirostat) -> Floats:
    return floats(2 * floats(mirostat.tau).item())
