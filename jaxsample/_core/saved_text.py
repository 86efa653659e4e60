"""Text as editors and shells save it."""

import json


def decode(saved: bytes | str) -> str:
    """The text, without a byte-order mark. Bytes are UTF-8 or, as PowerShell writes them, UTF-16 or UTF-32.

    Raises:
        UnicodeDecodeError: They are none of these.
    """
    return (
        saved.removeprefix("\ufeff") if isinstance(saved, str) else saved.decode(json.detect_encoding(saved))
    )
