"""Reading the grammars that users write, in Lark or GBNF, and writing them for llguidance."""
