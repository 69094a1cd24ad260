"""Short texts that change when what some code computes can change, and only then."""
