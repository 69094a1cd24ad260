"""Splits a plan into shards, and runs them on a Slurm cluster."""
