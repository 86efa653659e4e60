"""Structured outputs: from a request's constraint, through llguidance, to masks of tokens.

A constraint passes through the package in this order:

1. `source.py` writes it as an llguidance grammar, with `schemas/` for JSON, `syntax/` for Lark and GBNF, and
   `tags/` for structural tags.
2. `limits/` refuses a grammar that would cost too much, and sets the limits of the others' steps.
3. `compiler.py` compiles it, over the tokenizer's `token_table.py`.
4. `state.py` follows each output through it, and makes the masks.
5. `guard/` checks the JSON of an output that ends.
"""

from jaxsample._grammar.state import Grammar, next_token_masks

__all__ = ["Grammar", "next_token_masks"]
