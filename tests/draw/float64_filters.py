"""The textbook filters in float64, in any order. Nothing here comes from the library."""

import numpy as np

SLACK = 2e-5


class CloseCallError(Exception):
    """Rounding could decide whether some token is kept."""


def at_least(values, least):
    """Which log-probabilities reach a limit. The first is kept in any case."""
    if np.isfinite(least) and (np.abs(values[1:] - least) < SLACK * (1 + abs(least))).any():
        raise CloseCallError
    return np.append(True, values[1:] >= least)


def nucleus(p, share):
    before = np.cumsum(p)[:-1]
    if (np.abs(before - share) < SLACK).any():
        raise CloseCallError
    return np.append(True, before < share)


def keeps(name, own, ids, x, log_p):
    """Which of the tokens that are left, likeliest first, a filter keeps. None if it is off."""
    p = np.exp(log_p)
    entropy, is_counted = -(p * log_p).sum(), x[0] - x <= 96
    match name:
        case "top_n_sigma" if own["top_n_sigma"] > 0:
            gaps = np.where(x[0] - x < 2**-60, 0, x[0] - x)
            if not (widest := gaps[is_counted].max()):
                return is_counted
            sigmas = own["top_n_sigma"] * gaps[is_counted].std()
            return at_least(-gaps / widest, -sigmas / widest) & is_counted
        case "min_p" if own["min_p"] > 0:
            return at_least(log_p, np.log(own["min_p"]) + log_p[0])
        case "top_k" if own["top_k"] > 0:
            return np.arange(len(x)) < own["top_k"]
        case "top_p" if own["top_p"] < 1:
            return nucleus(p, own["top_p"])
        case "typical" if own["typical_p"] < 1:
            distances = np.abs(-log_p - entropy)
            nearest = np.lexsort((ids, distances))
            is_kept = nucleus(p[nearest], own["typical_p"])
            last = nearest[is_kept][-1]
            if (np.abs(distances - distances[last])[x != x[last]] < SLACK).any():
                raise CloseCallError
            return np.isin(np.arange(len(x)), nearest[is_kept])
        case "epsilon" if own["epsilon_cutoff"] > 0:
            return at_least(log_p, np.log(min(own["epsilon_cutoff"], 1)))
        case "eta" if own["eta_cutoff"] > 0:
            log_eta = np.log(min(own["eta_cutoff"], 1))
            return at_least(log_p, min(log_eta, log_eta / 2 - entropy))
        case "xtc" if own["xtc_threshold"] <= 0.5:
            least = np.log(own["xtc_threshold"]) if own["xtc_threshold"] else -np.inf
            num_choices = (at_least(log_p, least) & is_counted).sum()
            return (np.arange(len(x)) >= num_choices - 1) | np.isin(ids, own["xtc_spared_ids"])
        case "mirostat":
            return at_least(log_p, -own["mirostat_mu"] * np.log(2))
        case (_, total_power) if limits := own["limits"].get(name):
            rules = {
                "depth": lambda bits: (1 + total_power) * log_p[0] - bits * np.log(2),
                "probability": np.log,
                "past_mean": lambda bits: -entropy - bits * np.log(2),
            }
            return at_least(log_p, min(rules[kind](float(value)) for kind, value in limits.items()))
    return None


def temperature_range(own, x, log_p):
    """The least and the greatest temperature that rounding allows."""
    middle, spread, count = (
        own["temperature"],
        min(own.get("dynatemp_range", 0), 2**60),
        (x[0] - x <= 96).sum(),
    )
    if spread == 0 or count == 1:
        return middle, middle
    ratios = (-(np.exp(log_p) * log_p).sum() / np.log(count) + np.array([-SLACK, SLACK])).clip(0, 1)
    low, high = max(middle - spread, 0), middle + spread
    ends = low + (high - low) * ratios ** own["dynatemp_exponent"] + np.array([-1e-6, 1e-6]) * high
    return ends.clip(2**-60, 2**60)


def kept(logits, own, temperature):
    """The ids that a random row keeps. It checks, and then takes, the `temperature` that a kernel reports."""
    logits = np.float64(logits)
    logits[np.abs(logits) < 2**-126] = 0
    ids = np.lexsort((np.arange(len(logits)), -logits))[: (logits > -np.inf).sum()]
    divisor = 1.0
    for name in own["order"]:
        x = logits[ids]
        scaled = np.where(x[0] - x < 2**-60, 0, x - x[0]) / divisor
        log_p = scaled - np.log(np.exp(scaled).sum())
        if name == "temperature":
            least, greatest = temperature_range(own, x, log_p)
            assert least <= temperature <= greatest, own
            divisor = temperature
        elif (is_kept := keeps(name, own, ids, x, log_p)) is not None:
            ids = ids[is_kept]
    return sorted(ids.tolist())
