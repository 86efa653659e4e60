"""From a request's tokens to its text and its results, on the host."""
