"""From logits, noise and filters to tokens. `interface.py` says what goes in and what comes out."""
