"""Traces, workload files and frozen choices."""
