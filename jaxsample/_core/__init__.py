"""What every other part builds on: errors, token buffers, keys, exact arithmetic and the results' types."""
