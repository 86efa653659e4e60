"""Distributions and their gradients in float64 NumPy, from the textbook. No code of the library is used."""

import numpy as np
import scipy.special


def kept(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The ids that one row's filters keep, likeliest first."""
    logits = np.asarray(logits, np.float64)
    ids = np.argsort(-logits, kind="stable")[: (logits > -np.inf).sum()]
    if temperature == 0:
        return ids[:1]
    weights = np.exp((logits[ids] - logits.max()) / temperature)
    weights = weights[weights >= min_p][: top_k or None]
    before = (np.cumsum(weights) - weights) / weights.sum()
    return ids[: len(weights) if top_p >= 1 else max((before < top_p).sum(), 1)]


def logprobs(logits, temperature, ids):
    """One row's logprobs, with -inf outside `ids`."""
    logits, result = np.asarray(logits, np.float64), np.full(len(logits), -np.inf)
    ids = np.array([i for i in sorted(set(np.asarray(ids).tolist())) if i >= 0 and logits[i] > -np.inf], int)
    if len(ids) and temperature == 0:
        result[ids[logits[ids].argmax()]] = 0
    elif len(ids):
        result[ids] = scipy.special.log_softmax(logits[ids] / np.float64(temperature))
    return result


def entropy_of(logprobs):
    return scipy.special.entr(np.exp(logprobs)).sum()


def scores(logits, tokens, temperature=1.0, kept_ids=None):
    """Each row's logprob or, with no tokens, entropy; and its gradients for logits and temperature."""
    logits = np.asarray(logits, np.float64)
    shape = logits.shape[:-1]
    values, d_logits, d_temperature = np.zeros(shape), np.zeros(logits.shape), np.zeros(shape)
    for row in np.ndindex(shape):
        if tokens is not None and tokens[row] < 0:
            continue
        t = np.float64(np.broadcast_to(temperature, shape)[row])
        own = logprobs(logits[row], t, range(logits.shape[-1]) if kept_ids is None else kept_ids[row])
        p = np.exp(own)
        values[row] = entropy_of(own) if tokens is None else own[tokens[row]]
        if t == 0 or values[row] == -np.inf:
            continue
        if tokens is None:
            d_scaled = -p * (np.where(p > 0, own, 0) + values[row])
        else:
            d_scaled = (np.arange(len(p)) == tokens[row]) - p
        d_logits[row] = d_scaled / t
        d_temperature[row] = -(d_scaled * np.where(d_scaled != 0, logits[row], 0)).sum() / t**2
    return values, d_logits, d_temperature


def assert_stats(stats, logits, token, given=None, **settings):
    """Checks one row's statistics. `given` are its logits before any mask or processor, if those differ."""
    ids = kept(logits, **settings)
    own = logprobs(logits, settings.get("temperature", 1.0), ids)
    assert stats.num_kept == len(ids)
    np.testing.assert_allclose([stats.logprob, stats.entropy], [own[token], entropy_of(own)], 1e-6, 1e-5)
    if stats.kept_ids is None:
        assert stats.kept_logmass is None
    elif len(ids) <= len(stats.kept_ids):
        assert stats.kept_ids.tolist() == ids.tolist() + [-1] * (len(stats.kept_ids) - len(ids))
        assert stats.kept_logmass == 0
    else:
        scaled = np.float64(logits if given is None else given) / settings.get("temperature", 1.0)
        logmass = np.logaddexp.reduce(scaled[ids]) - np.logaddexp.reduce(scaled)
        assert set(stats.kept_ids) == {-2}
        np.testing.assert_allclose(stats.kept_logmass, logmass, 1e-6, 1e-5)


def row_scores(logits, ids, temperature, kept_ids, kept_logmass, weights):
    """One row's logprobs of `ids`, its entropy, and its likeliest ids with their logprobs.

    Then come the gradients of their sum under `weights`, for the logits and the temperature. The weights are
    those of the logprobs, of the entropy and of the likeliest ids' logprobs.
    """
    does_not_fit = kept_ids is not None and kept_ids[0] == -2
    among = range(len(logits)) if kept_ids is None or does_not_fit else kept_ids[kept_ids < len(logits)]
    own, shift = logprobs(logits, temperature, among), kept_logmass if does_not_fit else 0
    p, entropy = np.exp(own), entropy_of(own)
    top = np.argsort(-own, kind="stable")[: len(weights[2])]
    top = np.where(own[top] > -np.inf, top, -1)

    d_scaled = -weights[1] * p * (np.where(p > 0, own, 0) + entropy)
    for token, weight in [*zip(ids, weights[0], strict=True), *zip(top, weights[2], strict=True)]:
        if 0 <= token < len(own) and own[token] > -np.inf:
            d_scaled += weight * ((np.arange(len(p)) == token) - p)
    d_logits = d_scaled / temperature if temperature else np.zeros(len(p))
    d_temperature = -(d_logits * np.where(d_logits != 0, logits, 0)).sum() / (temperature or 1)

    values = [0 if token < 0 else own[token] - shift if token < len(own) else -np.inf for token in ids]
    return values, entropy, top, np.where(top < 0, -np.inf, own[top] - shift), d_logits, d_temperature
