"""Writes the first files of a new op or backend into a checkout."""
