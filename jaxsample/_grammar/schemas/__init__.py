"""Reading JSON schemas, and rewriting them so that llguidance follows them exactly.

`standard.py` first brings a schema of any draft into one form, which both the mask and the guard start from.
`mask.py` then rewrites that in one pass, with the other modules' help for each kind of value.
"""

from jaxsample._grammar.schemas.paths import SchemaError
from jaxsample._grammar.schemas.reader import Schema, SchemaReader

__all__ = ["Schema", "SchemaError", "SchemaReader"]
