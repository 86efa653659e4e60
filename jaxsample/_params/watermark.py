"""A watermark's settings, and the keeping of its key."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict, Unpack

from pydantic import Field, Secret

from jaxsample._core import saved_text
from jaxsample._core.errors import ParameterError, warn
from jaxsample._params.fields import Bool, Count, Fraction, Positive
from jaxsample._params.static_types import BoolLike, FloatLike, IntLike
from jaxsample._params.validated import (
    Validated,
    field,
    flag,
    parse_field,
    unchecked_clone,
)

_WIDE_CONTEXT = 16
_Algorithm = Literal["gumbel", "dual_key_gumbel"]
_Deduplication = Literal["single_turn", "all", "none"]


class _Key(Validated):
    key: Annotated[Count, Field(lt=2**64)] = field(
        "must be an integer in [0, 2**64). Make one with secrets.randbits(64).", secret=True
    )


class _Settings(TypedDict, total=False):
    """The keywords of `WatermarkConfig`, whose own `__init__` hides its fields from type checkers."""

    algorithm: _Algorithm
    prf: Literal["philox"]
    context_width: IntLike
    alpha: FloatLike
    deduplicate_contexts: _Deduplication
    deduplicate_contexts_max_history: IntLike | None
    enforce: BoolLike


class _Changes(_Settings, total=False):
    key: IntLike | str | None
    key_file: str | os.PathLike | None


class WatermarkConfig(Validated):
    """How text is watermarked. The key appears in no repr, error or dict of these settings.

    Args:
        key: The secret, an unsigned 64-bit integer.
        key_file: A file that holds the key in decimal, read once. Give this or `key`.

    Attributes:
        algorithm: `"gumbel"`, or `"dual_key_gumbel"`, which derives two keys and picks one at each step.
        prf: The keyed random function. Only `"philox"` exists.
        context_width: How many preceding output tokens key each step.
        alpha: The second key's share in the dual scheme.
        deduplicate_contexts: Where a context that recurs gets the ordinary draw: in the output
            (`"single_turn"`), in the prompt too (`"all"`), or nowhere (`"none"`).
        deduplicate_contexts_max_history: How far back to look for one. None is no limit.
        enforce: Whether to watermark even a request that says `watermarking=False`.
    """

    _secret: Secret[int | None] = field("is set through key or key_file.", secret=True)
    algorithm: _Algorithm = field('must be "gumbel" or "dual_key_gumbel".', default="gumbel")
    prf: Literal["philox"] = field('must be "philox". Leave it out.', default="philox")
    context_width: Positive = field("must be an integer from 1. The usual width is 4.", default=4)
    alpha: Fraction = field("must be a number in [0, 1].", default=0.1)
    deduplicate_contexts: _Deduplication = field(
        'must be "single_turn", "all" or "none".', default="single_turn"
    )
    deduplicate_contexts_max_history: Positive | None = field(
        "must be an integer from 1. Use None for no limit.", default=8192
    )
    enforce: Bool = flag(default=False)

    def __init__(
        self,
        key: IntLike | str | None = None,
        *,
        key_file: str | os.PathLike | None = None,
        **settings: Unpack[_Settings],
    ) -> None:
        if (key is None) == (key_file is None):
            raise ParameterError("key", ..., "or key_file is required, but not both. Give exactly one.")
        if key_file is not None:
            key = _read_key(key_file)
        super().__init__(
            _secret=Secret(parse_field(_Key, "key", key, strict=not isinstance(key, str))), **settings
        )

    @classmethod
    def _from_dict(cls, values: Mapping[str, Any]) -> Self:
        for name in sorted(values.keys() - {"key", "key_file"}):
            if name not in cls._fields or name == "_secret":
                raise cls._unknown(name)
        return cls(**values)

    @property
    def key(self) -> int:
        """The secret itself."""
        if (key := self._secret.get_secret_value()) is None:
            rule = "has no key, since a batch's copy of the config leaves it out. Pass the original."
            raise ParameterError("watermark", ..., rule)
        return key

    def clone(self, /, **changes: Unpack[_Changes]) -> Self:  # type: ignore[override]
        """A copy with some settings changed, or with another `key` or `key_file`."""
        own_key = {} if "key_file" in changes else {"key": self.key}
        return super().clone(**{**own_key, **changes})

    def _non_default(self) -> dict[str, Any]:
        return {name: value for name, value in super()._non_default().items() if name != "_secret"}

    def _check(self) -> None:
        if self.context_width > _WIDE_CONTEXT:
            warn(f"context_width is over {_WIDE_CONTEXT}, so small edits will erase the watermark.")


def without_key(watermark: WatermarkConfig) -> WatermarkConfig:
    """The same settings without the secret, safe to keep in a compiled function's cache key."""
    return unchecked_clone(watermark, _secret=Secret(None))


def _read_key(path: str | os.PathLike) -> int:
    # Neither the path nor the cause is shown, since either may hold the key.
    try:
        return parse_field(_Key, "key", saved_text.decode(Path(path).read_bytes()), strict=False)
    except OSError as error:
        rule = f"cannot be read: {error.strerror}. Check the path."
    except (TypeError, ValueError):
        rule = "must be the path of a UTF-8 file that holds only a decimal integer in [0, 2**64)."
    raise ParameterError("key_file", ..., rule)
