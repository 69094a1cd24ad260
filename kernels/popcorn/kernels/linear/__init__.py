"""Matrix products, and layers built around one. Each follows autocast, as torch's own do."""
