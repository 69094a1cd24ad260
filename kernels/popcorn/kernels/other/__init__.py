"""Scans, gates, shifts and lookups."""
