"""From a call to the implementation that runs it."""
