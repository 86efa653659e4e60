"""Explaining one token."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.status import Status
from jaxsample._generation.inputs import read_count
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._streams.detokenizer import Detokenizer
from jaxsample._tokenizer.tokenizer import AnyTokenizer, backend_of
from jaxsample.plot._explanation import Explanation, Method
from jaxsample.plot._records import Candidate, Stage, gumbel_terms
from jaxsample.plot._step import Snapshot, Step, check_params, run_step
from jaxsample.reference._arithmetic import Floats, log2
from jaxsample.reference._filters import Filters, order

_MAX_TOP = 50


def explain(
    logits: ArrayLike,
    params: SamplingParams,
    config: SamplerConfig | None = None,
    prompt_ids: Sequence[int] = (),
    output_ids: Sequence[int] = (),
    *,
    key: jax.Array | None = None,
    tokenizer: AnyTokenizer | None = None,
    grammar_mask: ArrayLike | None = None,
    top: int = 8,
    processor_state: ProcessorState | None = None,
) -> Explanation:
    """Shows how a request gets its next token: what each stage keeps and cuts, and why the winner wins.

    The token is the one that `sample` returns. It is computed in NumPy, so no sampler is compiled.

    Args:
        logits: One row, `[V]`.
        params: The request, with `n=1`.
        config: By default, one that has only the logits' `vocab_size`.
        prompt_ids: The prompt.
        output_ids: The tokens generated so far. Their count is the position.
        key: For an unseeded request, as `compile_params` takes it for one row. A key `[1]` is used as it is.
        tokenizer: For the tokens' text, for `bad_words`, and for DRY's string breakers.
        grammar_mask: This row's packed mask, int32 `[ceil(V / 32)]`.
        top: How many of the likeliest tokens to show after each stage. The winner, the runner-up and the
            likeliest token that each stage cuts are shown too.
        processor_state: As `sample` takes it for one row. Mirostat needs it after its first token.

    Returns:
        The `token`, the `reason`, the `stages` and the `candidates`; and `figure()` to draw them.

    Examples:
        >>> draw = explain(np.log([0.5, 0.3, 0.2]), SamplingParams(top_k=2, seed=3))
        >>> [candidate.cut_by for candidate in draw.candidates]
        [None, None, 'top_k']
        >>> draw.winner.score < draw.runner_up.score
        True
    """
    check_params(params)
    top = read_count("top", top, 1, _MAX_TOP)
    backend = None if tokenizer is None else backend_of(tokenizer)
    step = run_step(
        logits,
        params,
        config,
        prompt_ids,
        output_ids,
        key=key,
        tokenizer=tokenizer,
        grammar_mask=grammar_mask,
        processor_state=processor_state,
    )
    history, snapshots = step.request.history, step.snapshots
    detokenizer = None if backend is None else Detokenizer(backend, history.prompt + history.output)
    method = _method(step, params)
    scores = _scores(step, method)
    log_total = math.log(np.nansum(np.exp2(-scores[0].astype(np.float64)))) if method else 0.0
    leaders = _leaders(step, method, scores)

    ranks = np.argsort(order(snapshots[0].logits)) + 1
    probabilities = [snapshot.probabilities() for snapshot in snapshots]

    def candidate(token: int) -> Candidate:
        is_in = [snapshot.logits[token] != -np.inf for snapshot in snapshots]
        chances = (p[token].item() if kept else None for p, kept in zip(probabilities, is_in, strict=True))
        cut_by = None if is_in[-1] else _last_cut(snapshots, is_in)
        depth, noise, score = (None if np.isnan(x) else x.item() for x in scores[:, token])
        text = detokenizer.peek(token) if detokenizer else None
        logprob = None if depth is None else -depth * math.log(2) - log_total
        return Candidate(token, text, int(ranks[token]), tuple(chances), cut_by, depth, noise, score, logprob)

    shown = sorted({*leaders, *_notable(snapshots, top)}, key=lambda token: ranks[token])
    candidates = {token: candidate(token) for token in shown}
    winner, runner_up = [*map(candidates.get, leaders), None, None][:2]
    stages = tuple(_stage(snapshot, step, params) for snapshot in snapshots)
    return Explanation(
        token=winner.token if winner else 0,
        status=step.status,
        method=method,
        reason=_reason(method, winner, runner_up, stages)
        if winner
        else f"There is no token: {step.failure()}",
        winner=winner,
        runner_up=runner_up,
        stages=stages,
        candidates=tuple(candidates.values()),
    )


def _method(step: Step, params: SamplingParams) -> Method | None:
    if step.status != Status.OK:
        return None
    if step.request.history.position < len(params.trace_decode_token_ids or ()):
        return "replay"
    if step.request.filters.is_greedy:
        return "greedy"
    return "race" if step.request.watermark_noise() is None else "watermark"


def _scores(step: Step, method: Method | None) -> Floats:
    """`[3, V]`: each token's depth, noise and score; NaN where it has none."""
    request, logits = step.request, step.snapshots[-1].logits
    depth, noise, score = scores = np.full((3, len(logits)), np.nan, np.float32)
    if method is not None:
        ids = np.flatnonzero(logits > -np.inf)
        depth[ids] = Filters(step.snapshots[-1].temperature).depth(logits[ids])
    if method in ("race", "watermark"):
        noise[ids] = log2(request.noise()(ids))
        score[:] = depth + noise
    return scores


def _leaders(step: Step, method: Method | None, scores: Floats) -> list[int]:
    """The winner and the runner-up, as far as they exist."""
    if method is None:
        return []
    winner, logits = step.request.token(step.row), step.snapshots[-1].logits
    ranked = order(logits if method == "greedy" else -scores[2])
    others = ranked[(ranked != winner) & (logits[ranked] > -np.inf)]
    return [winner] if method == "replay" else [winner, *others[:1].tolist()]


def _notable(snapshots: list[Snapshot], top: int) -> Iterator[int]:
    """The first tokens after each stage, the first NaN, and the first token that each stage cuts."""
    orders = [order(snapshot.logits) for snapshot in snapshots]
    for logits, ranked in zip((snapshot.logits for snapshot in snapshots), orders, strict=True):
        yield from ranked[logits[ranked] > -np.inf][:top].tolist()
        yield from np.flatnonzero(np.isnan(logits))[:1].tolist()
    for (before, after), ranked in zip(itertools.pairwise(snapshots), orders, strict=False):
        is_cut = (before.logits > -np.inf) & (after.logits == -np.inf)
        yield from ranked[is_cut[ranked]][:1].tolist()


def _last_cut(snapshots: list[Snapshot], is_in: list[bool]) -> str:
    """A stage may bring a token back, so the cut that counts is the one after which it stays out."""
    return next(snapshot.stage for index, snapshot in enumerate(snapshots) if not any(is_in[index:]))


def _stage(snapshot: Snapshot, step: Step, params: SamplingParams) -> Stage:
    kept, settings = int((snapshot.logits != -np.inf).sum()), snapshot.settings(params)
    if snapshot.processor is not None:
        return Stage(snapshot.stage, None, kept, settings)
    value = settings.get(snapshot.stage)
    return Stage(
        snapshot.stage, None if isinstance(value, str) else value, kept, settings, _note(snapshot, step)
    )


def _note(snapshot: Snapshot, step: Step) -> str:
    """What a method decided at this step, which its settings alone do not show."""
    match snapshot.stage:
        case "dynatemp_range":
            return f"chose temperature {snapshot.temperature:.3g}"
        case "xtc_probability":
            return "off at this step" if step.request.filters.xtc_threshold == math.inf else "on at this step"
        case "mirostat":
            return f"cuts at {step.request.filters.mirostat_mu:.3g} bits"
    return ""


def _reason(
    method: Method | None, winner: Candidate, other: Candidate | None, stages: Sequence[Stage]
) -> str:
    if method == "replay":
        despite = f", though {winner.cut_by} cut it" if winner.cut_by else ""
        return f"{winner.label} is replayed from trace_decode_token_ids{despite}."
    if other is None:
        last = next(s for index, s in enumerate(stages) if all(s.kept == 1 for s in stages[index:]))
        return f"{winner.label} is the only token that {last.name} keeps."
    if method == "greedy":
        lead = f"is {other.depth:.3g} bits likelier than" if other.depth else "has a lower id than its equal,"
        return f"{winner.label} is the greedy choice: it {lead} {other.label}."
    noise = "watermark noise" if method == "watermark" else "noise"
    return (
        f"{winner.label} wins by the Gumbel-max trick. "
        f"Its logprob plus {noise} is {_sum(winner)}, against {_sum(other)} for {other.label}."
    )


def _sum(candidate: Candidate) -> str:
    terms = gumbel_terms(candidate)
    assert terms is not None
    logprob, gumbel, total = terms
    return f"{logprob:.2f} {'-' if gumbel < 0 else '+'} {abs(gumbel):.2f} = {total:.2f}"
