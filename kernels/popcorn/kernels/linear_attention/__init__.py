"""Recurrences, and their steps. A recurrence returns its values' dtype, even under autocast, and float32 states."""
