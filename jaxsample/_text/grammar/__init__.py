"""Structured outputs: from a request's constraint, through llguidance, to masks of tokens."""

from jaxsample._text.grammar.state import Grammar, next_token_masks

__all__ = ["Grammar", "next_token_masks"]
