"""Measuring on a caller's behalf, in this process or in workers."""
