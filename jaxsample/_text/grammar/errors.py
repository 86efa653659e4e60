"""llguidance's messages, made fit to show."""

import textwrap


def reason(message: str) -> str:
    """llguidance's message, which quotes the user's grammar, as one short printable line."""
    message = (
        message[:4000].replace("<non-verbose/>", "").replace("NoExtensionBias", "no token can come next")
    )
    words = "".join(character if character.isprintable() else " " for character in message).split()
    return textwrap.shorten(" ".join(word[:80] for word in words), 400, placeholder=" ...").rstrip(".")


def is_lexer_error(message: str) -> bool:
    """Whether the lexer has met a limit, which spoils it for every matcher that shares it."""
    return message.startswith("lexer error")


def is_over_work_limit(message: str) -> bool:
    """Whether a step needed more work than `max_grammar_work` allows."""
    return message.startswith(("parser error: Too many items", "lexer error: too many expressions"))
