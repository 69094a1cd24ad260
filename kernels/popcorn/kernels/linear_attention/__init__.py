"""Recurrences over a sequence. Each returns its values' dtype, even under autocast, and keeps states in float32."""
