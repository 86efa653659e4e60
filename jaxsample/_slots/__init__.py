"""Slots and speculative verification."""
