"""From a case and its evidence to a ranking with reasons."""
