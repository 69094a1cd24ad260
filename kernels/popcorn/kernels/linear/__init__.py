"""Linear maps, and layers built around one. Each matrix product follows autocast, as torch's own do."""
