"""The processors that users write."""
