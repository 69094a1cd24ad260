"""Sums, shifts and convolutions along a sequence."""
