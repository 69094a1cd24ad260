"""Shares evidence through a dataset repository on the Hugging Face Hub."""
