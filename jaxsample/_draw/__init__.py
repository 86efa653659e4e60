"""The draw: from logits, noise and filters to tokens. `seam.py` says what goes in and what comes out."""
