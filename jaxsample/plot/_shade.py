"""Generated text as HTML, shaded by logprob."""

import dataclasses
import html
import math
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import TypeVar

from jaxsample._core.errors import ParameterError
from jaxsample._streams.logprobs import Position
from jaxsample._streams.outputs import CompletionOutput, RequestOutput
from jaxsample.plot._labels import escape, percent, table, token_label

_DARKEST = math.log(0.001)
_LEGEND = (1, 0.5, 0.1, 0.01, 0.001)
_MAX_ALTERNATIVES = 20
# Unicode's embeddings, overrides and isolates would change the direction of the text around them.
_DIRECTION_CONTROLS = frozenset(["LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"])
# MathJax, which would typeset `$x$`, passes over these classes, and over `pre`.
_BLOCK = '<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;line-height:1.6">{}</pre>'

Caption = TypeVar("Caption")
Scored = list[tuple[int, Position]]
Outputs = RequestOutput | CompletionOutput | Sequence[RequestOutput | CompletionOutput]


@dataclasses.dataclass(frozen=True, repr=False)
class ShadedText:
    """What `shade` returns. A notebook shows it as shaded text, and it prints as a table of tokens."""

    _outputs: list[tuple[str, Scored]]  # Each with its caption: a whole line, or nothing.

    def html(self) -> str:
        """An HTML fragment to put in any page. It is ASCII, and needs no script or style sheet."""
        blocks = [
            (caption and f"<b>{html.escape(caption)}</b>") + "".join(starmap(_token_span, output))
            for caption, output in self._outputs
        ]
        legend = " ".join(_span(f" {100 * p:g}% ", math.log(p), "") for p in _LEGEND)
        blocks.append(f"<small>probability: {legend}  (hover for the alternatives)</small>")
        return "".join(map(_BLOCK.format, blocks)).encode("ascii", "xmlcharrefreplace").decode()

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        heading = ["token", "rank", "probability"]
        return "\n\n".join(
            caption + table([heading, *starmap(_cells, out)]) for caption, out in self._outputs
        )


def shade(outputs: Outputs | Mapping[Caption, Outputs]) -> ShadedText:
    """Shows generated text with its less likely tokens darker, and each token's alternatives on hover.

    Args:
        outputs: What `generate` returns, a result of a stream, or one output of either; or a dict of those,
            whose keys are captions. They must hold logprobs, rather than the logits of a `logprobs_mode`.

    Returns:
        An object that a notebook shows as HTML. `html()` gives that as a string.

    Examples:
        >>> import jaxsample as js
        >>> config = js.SamplerConfig(vocab_size=2)
        >>> params = js.SamplingParams(temperature=0, logprobs=1, detokenize=False)
        >>> out = js.reference.sample(np.log([[0.8, 0.2]]), js.compile_params([params], config))
        >>> shade(js.RequestStream(params, config, [0]).push(out.tokens, out.logprobs))
        token  rank  probability
        #0        1        80.0%
    """
    groups = outputs.items() if isinstance(outputs, Mapping) else [("", outputs)]
    return ShadedText([(_caption(key), _scored(out)) for key, group in groups for out in _completions(group)])


def _caption(key: object) -> str:
    return str(key) and f"{_visible(str(key))}\n"


def _completions(outputs: object) -> list[CompletionOutput]:
    match outputs:
        case CompletionOutput():
            return [outputs]
        case RequestOutput():
            return outputs.outputs
        case list() | tuple():
            return [completion for output in outputs for completion in _completions(output)]
    raise ParameterError("outputs", outputs, "is not a result. Pass what generate or a stream returns.")


def _scored(output: CompletionOutput) -> Scored:
    if output.logprobs is None:
        raise ParameterError("logprobs", None, "leaves nothing to shade by. Generate with logprobs=5, say.")
    scored = list(zip(output.token_ids, output.logprobs, strict=True))
    if any(entry.logprob > 1e-3 for _, position in scored for entry in position.values()):
        rule = 'gave logits, which are no probabilities. Use "raw_logprobs" or "processed_logprobs".'
        raise ParameterError("logprobs_mode", ..., rule)
    return scored


def _cells(token: int, position: Position) -> list[str]:
    entry = position[token]
    return [token_label(token, entry.decoded_token), str(entry.rank or ""), percent(math.exp(entry.logprob))]


def _token_span(token: int, position: Position) -> str:
    likeliest = sorted(position, key=lambda other: -position[other].logprob)[:_MAX_ALTERNATIVES]
    lines = []
    for other in dict.fromkeys([*likeliest, token]):
        label, rank, chance = _cells(other, position)
        lines.append(f"{rank}. {label} {chance}" + " \N{LEFTWARDS ARROW}" * (other == token))
    text = position[token].decoded_token
    return _span(f"#{token} " if text is None else _visible(text), position[token].logprob, "\n".join(lines))


def _visible(text: str) -> str:
    """Text with its controls spelled out. A newline or part of a character gets a mark to hover over."""

    def show(character: str) -> str:
        if character == "\n":
            return "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}\n"
        is_control = unicodedata.category(character) in ("Cc", "Cs") and character != "\t"
        changes_direction = unicodedata.bidirectional(character) in _DIRECTION_CONTROLS
        return escape(character) if is_control or changes_direction else character

    return "".join(map(show, text)) or "\N{DOTTED CIRCLE}"


def _span(text: str, logprob: float, title: str) -> str:
    # A translucent colour suits light and dark themes alike.
    style = f"background:rgba(240,110,0,{0.8 * min(abs(logprob / _DARKEST), 1):.2f})"
    return f'<span style="{style}" title="{html.escape(title)}">{html.escape(text)}</span>'
