"""The processors of logits: the built-in ones, a file each, and those that users write."""
