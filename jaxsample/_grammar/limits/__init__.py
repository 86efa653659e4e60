"""Bounding what a grammar may cost, to compile and in each step."""
