"""Quoting another library's error, or a value from a user's file, in a message."""

_LONGEST = 160


def one_line(value: object) -> str:
    """The start of `str(value)`, as one short line without control characters or a final full stop."""
    start = str(value)[: 4 * _LONGEST]
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in start).split())
    return line.rstrip(".") if len(line) <= _LONGEST else f"{line[:_LONGEST]} [...]"
