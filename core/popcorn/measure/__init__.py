"""The judge and the timer."""
