"""Structural tags, in xgrammar's format: text in which fixed strings, free text and JSON take turns.

`formats.py` reads a tag into the graph of `steps.py`, with `styles.py` for the models that write arguments in
XML or the like. `lark.py` writes that graph for llguidance, and the guard follows it to find the JSON.
"""
