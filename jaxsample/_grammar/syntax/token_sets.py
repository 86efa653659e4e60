"""References to tokens by name or id, which Lark and GBNF write alike."""

import re

from jaxsample._grammar.ranges import Ranges, complement, merged
from jaxsample._grammar.token_table import TokenTable


def read_token_set(reference: str, table: TokenTable) -> Ranges:
    """The ids that `<name>`, `<[1,5-9]>`, `<[^1]>` or `<[*]>` stands for."""
    last = table.last_id
    if reference == "<[*]>":
        return ((0, last),)
    listed = re.fullmatch(r"<\[(\^?)((?:[0-9]+(?:-[0-9]+)?|,)+)\]>", reference)
    if not listed:
        token = table.token_named(reference)
        return ((token, token),)
    ranges = [(int(part.split("-")[0]), int(part.split("-")[-1])) for part in listed[2].split(",") if part]
    if not ranges or any(low > min(high, last) or high >= table.tokenizer.vocab_size for low, high in ranges):
        raise ValueError(f"{reference} must list ids of this tokenizer, with the lower end of a range first")
    ids = merged([(low, min(high, last)) for low, high in ranges])
    return complement(ids, last) if listed[1] else ids


def write_token_set(ids: Ranges) -> str:
    """In Lark, with a space before it."""
    return f" <[{','.join(str(low) if low == high else f'{low}-{high}' for low, high in ids)}]>"
