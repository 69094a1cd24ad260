"""The optimisation loop: edit a kernel, evaluate it, then keep or revert it."""
