"""The call as torch.compile and torch.export see it."""
