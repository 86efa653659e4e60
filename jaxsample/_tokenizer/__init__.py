"""A model's tokenizer and its chat template."""
