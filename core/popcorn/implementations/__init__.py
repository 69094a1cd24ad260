"""Finding and loading what can compute an op."""
