"""The object that users call."""
