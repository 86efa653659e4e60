"""llguidance's messages, made fit to show."""

import textwrap


def reason(message: str) -> str:
    """llguidance's message, which quotes the user's grammar, as one short printable line."""
    message = (
        message[:4000].replace("<non-verbose/>", "").replace("NoExtensionBias", "no token can come next")
    )
    words = "".join(character if character.isprintable() else " " for character in message).split()
    return textwrap.shorten(" ".join(word[:80] for word in words), 400, placeholder=" ...").rstrip(".")


def is_over_work_limit(message: str) -> bool:
    """Whether the parser or the lexer has met one of the limits that `max_grammar_work` sets."""
    return message.startswith(
        ("parser error: Too many items", "Parser Error: Current row", "lexer error: too many")
    )
