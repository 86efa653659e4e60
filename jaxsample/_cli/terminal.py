"""Writing results and messages, so that no text of a model or a user can control the terminal."""

import sys
from collections.abc import Sequence

from jaxsample._streams.logprobs import Logprob, Position
from jaxsample._streams.outputs import CompletionOutput, RequestOutput

_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0))}
_CONTROLS_BUT_LAYOUT = {code: shown for code, shown in _CONTROLS.items() if chr(code) not in "\n\t"}


def write(text: str) -> None:
    """Prints at once, with control characters other than newline and tab spelled out."""
    print(text.translate(_CONTROLS_BUT_LAYOUT), end="", flush=True)


def say(message: object) -> None:
    """Prints one line on standard error."""
    if sys.stderr is not None:  # If it is closed, `print` would write to standard output.
        print(f"jaxsample: {message}".translate(_CONTROLS), file=sys.stderr, flush=True)


def write_result(result: RequestOutput, *, streamed: bool, as_ids: bool) -> None:
    """Prints each output's text, unless it was `streamed`, and whatever scores were asked for."""
    for output in result.outputs:
        if len(result.outputs) > 1:
            write(_heading(output))
        if not streamed:
            write(" ".join(map(str, output.token_ids)) if as_ids else output.text)
        write("\n")
        if output.logprobs:
            write(_table("logprobs", output.logprobs))
    if result.prompt_logprobs:
        write(_table("prompt logprobs", result.prompt_logprobs))
    if result.prompt_token_id_logprobs is not None:
        rows = (" ".join(f"{value:.4f}" for value in row) for row in result.prompt_token_id_logprobs)
        write("\n".join(["--- prompt token id logprobs", *rows, ""]))


def _heading(output: CompletionOutput) -> str:
    total = "" if output.cumulative_logprob is None else f", logprob {output.cumulative_logprob:.4f}"
    return f"--- output {output.index} ({output.finish_reason}{total})\n"


def _table(title: str, positions: Sequence[Position | None]) -> str:
    """One line for each scored position: its own token, then the alternatives."""
    lines = (" | ".join(map(_entry, position, position.values())) for position in positions if position)
    return "\n".join([f"--- {title}", *lines, ""])


def _entry(token: int, entry: Logprob) -> str:
    return f"{token if entry.decoded_token is None else entry.decoded_token!r} {entry.logprob:.4f}"
