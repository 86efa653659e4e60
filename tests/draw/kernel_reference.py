"""What a kernel does, in NumPy, one row at a time, from the pieces of `jaxsample.reference`."""

import jax
import numpy as np

from jaxsample._core.status import Status
from jaxsample._kernels.edits import Operation
from jaxsample.reference import _noise
from jaxsample.reference._arithmetic import floats, log2, multiply
from jaxsample.reference._filters import only, order, status_of
from jaxsample.reference._repeats import dry_penalty, longest_repeats
from tests.draw.cut_cases import Reference, each_row

TOLERANCES = {"logprob": 2e-6, "log_total": 2e-6, "entropy": 1e-5, "kept_logmass": 2e-6}


def edited(x, edit, r):
    """A row after one edit."""
    ids = np.concatenate([table[index[r], : length[r]] for table, index, length in edit.ids.segments])
    if edit.window is not None:
        ids = ids[max(len(ids) - int(edit.window[r]), 0) :]
    is_real = (ids >= 0) & (ids < len(x))
    counts = np.bincount(ids[is_real], minlength=len(x))
    listed, amounts = counts > 0, None if edit.amounts is None else edit.amounts[r]
    match edit.operation:
        case Operation.BAN:
            return np.where(listed, -np.inf, x)
        case Operation.BAN_UNLESS_LAST:
            return x if (x[~listed] == -np.inf).all() else np.where(listed, -np.inf, x)
        case Operation.KEEP_ONLY:
            return np.where(listed, x, -np.inf)
        case Operation.FORCE:
            return np.where(x < np.inf, np.where(listed, amounts[0], -np.inf), x)
        case Operation.ADD:
            return np.where(listed, x + amounts[0], x)
        case Operation.ADD_EACH:
            x = x.copy()
            x[ids[is_real]] += amounts[: len(ids)][is_real]
            return x
        case Operation.ADD_PER_OCCURRENCE:
            return np.where(listed, x + multiply(counts.astype(np.float32), amounts[0]), x)
        case Operation.SCALE:
            return np.where(listed, multiply(x, np.where(x > 0, amounts[0], amounts[1])), x)
        case Operation.BAN_REPEATS | Operation.LOWER_REPEATS:
            x, is_ban = x.copy(), edit.operation == Operation.BAN_REPEATS
            for token, excess in excess_lengths(ids.tolist(), edit.repeats, r).items():
                if excess >= 0 and 0 <= token < len(x):
                    x[token] = -np.inf if is_ban else x[token] - dry_penalty(*amounts, excess)
            return x


def excess_lengths(ids, repeats, r):
    """By how much the longest repeat that each id extends exceeds the shortest that counts."""
    breakers, sequences = set(), []
    if repeats.breaker_mask is not None:
        breakers = set(
            np.flatnonzero(np.unpackbits(repeats.breaker_mask[r].view(np.uint8), bitorder="little"))
        )
        sequences = np.split(repeats.breaker_ids[r], np.flatnonzero(repeats.breaker_remaining[r] == 0) + 1)[
            :-1
        ]
    longest = longest_repeats(ids[max(len(ids) - int(repeats.window[r]), 0) :], breakers, sequences)
    return {token: length - int(repeats.shortest[r]) for token, length in longest.items()}


def rows_of(inputs, r):
    """The status, the row after the mask, and the row after the edits."""
    logits = inputs.logits
    raw = floats(logits.values[r, : inputs.vocab_size])
    if inputs.status[r] != Status.OK or not (raw < np.inf).all():
        return inputs.status[r] or Status.INVALID_LOGITS, None, None
    if logits.mask is not None:
        raw[np.unpackbits(logits.mask[r].view(np.uint8), count=len(raw), bitorder="little") == 0] = -np.inf
    row = raw
    for edit in logits.edits:
        with np.errstate(over="ignore", invalid="ignore"):
            row = floats(edited(row, edit, r)) if edit.used[r] else row
    return status_of(row), raw, row


def watermark_noise(words):
    k0, k1, s0, s1, s2, s3 = words.tolist()

    def noise(ids):
        bits = np.choose(ids % 4, _noise.philox([ids // 4, s0, s1, s2], (k0 ^ s3, k1 ^ 0x574D544B)))
        return -log2((((bits >> 8) + 1) / (2**24 + 1)).astype(np.float32))

    return noise


def token_of(inputs, r, settings, row):
    source = inputs.randomness
    if inputs.forced is not None and inputs.forced[r] >= 0:
        return inputs.forced[r]
    if source.watermark_words is not None and source.is_marked[r]:
        return settings.race(row, watermark_noise(source.watermark_words[r]))
    if source.key is not None:
        return settings.race(row, _noise.block_noise(_noise.key_of(source.key[r])))
    if source.vllm_words is not None:
        low, high, place = source.vllm_words[r].tolist()
        return settings.race(row, _noise.vllm_noise(low + (high << 32), place))
    if source.uniform is not None:
        return settings.invert(row, source.uniform[r].item())
    return settings.last_stage(row).ids[0]


def scaled(row, temperature):
    return (row.astype(np.float64) - row.max()) / temperature


def padded(values, size, filler):
    return np.array([*values[:size], *[filler] * (size - len(values))])


def ranking_of(query, r, token, row, temperature):
    ids, top, log_total, ranks, logits = [], 0, 0, [], []
    if row is not None and query.count[r] >= 0:
        ranked = order(row)
        listed = [] if query.listed is None else query.listed[r][query.listed[r] >= 0]
        ids = [token, *ranked[row[ranked] > -np.inf][: query.count[r]], *listed]
        top, ranks, logits = row.max(), np.argsort(ranked)[ids] + 1, row[ids]
        if query.normalize:
            log_total = np.log(np.exp(scaled(row, temperature)).sum()) if top > -np.inf else -np.inf
    size = query.num_columns
    columns = {"ids": padded(ids, size, -1), "logits": padded(logits, size, -np.inf)}
    return columns | {"ranks": padded(ranks, size, 0), "top": top, "log_total": log_total}


def stats_of(max_kept, token, given, row, temperature):
    logprob, entropy, ids = 0, 0, []
    if row is not None:
        ids = order(row)[: (row > -np.inf).sum()]
        logprobs = scaled(row, temperature) - np.log(np.exp(scaled(row, temperature)).sum())
        logprob, entropy = logprobs[token], -(np.exp(logprobs[ids]) * logprobs[ids]).sum()
    stats = {"logprob": logprob, "entropy": entropy, "num_kept": len(ids)}
    if max_kept is None:
        return stats
    if len(ids) <= max_kept:
        return stats | {"kept_ids": padded(ids, max_kept, -1), "kept_logmass": 0}
    logmass = -np.inf
    if given.max() > -np.inf:
        logits = scaled(given, temperature)
        logmass = np.logaddexp.reduce(logits[ids]) - np.logaddexp.reduce(logits)
    return stats | {"kept_ids": np.full(max_kept, -2), "kept_logmass": logmass}


def draw_row(inputs, r, settings):
    """Row `r` of each output, by the name of its field. `inputs` has NumPy leaves."""
    status, raw, row = rows_of(inputs, r)
    token, kept, drawn_from = 0, None, None
    if status == Status.OK:
        token, kept = token_of(inputs, r, settings, row), only(row, settings.kept(row))
        drawn_from = only(row, row.argmax()) if settings.is_greedy else kept
    temperature = inputs.filters.temperature[r] if kept is None else settings.last_stage(row).temperature
    outputs = {"tokens": token, "status": status}
    if inputs.filters.is_dynamic:
        outputs["temperature"] = temperature
    if inputs.wants_surprise is not None:
        is_wanted = kept is not None and inputs.wants_surprise[r]
        outputs["surprise"] = settings.surprise(row, token) if is_wanted else 0
    if (query := inputs.ranking) is not None:
        ranked = (kept, temperature) if query.processed or kept is None else (raw, 1)
        outputs |= ranking_of(query, r, token, *ranked)
    if inputs.with_stats:
        given = floats(inputs.logits.values[r, : inputs.vocab_size])
        outputs |= stats_of(inputs.max_kept, token, given, drawn_from, temperature)
    if inputs.with_kept:
        outputs["kept"] = padded([] if kept is None else kept > -np.inf, inputs.logits.values.shape[1], False)
    return outputs


def named(outputs):
    """The outputs, by the names of their fields."""
    return {path[-1].name: np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(outputs)}


def assert_as_the_reference(inputs, settings, results, tolerances=TOLERANCES):
    """`results` has the named outputs of each way to draw."""
    expected = [draw_row(inputs, r, Reference(**own)) for r, own in enumerate(each_row(settings))]
    for way, outputs in results.items():
        assert outputs.keys() == expected[0].keys()
        for name, actual in outputs.items():
            with np.errstate(over="ignore"):
                wanted = np.array([row[name] for row in expected]).astype(actual.dtype)
            if name in tolerances:
                np.testing.assert_allclose(actual, wanted, 1.2e-7, tolerances[name], err_msg=f"{name}, {way}")
            else:
                np.testing.assert_array_equal(actual, wanted, err_msg=f"{name}, {way}")
