"""`popcorn matrix`: which backend is proven for which op, from the shipped records."""
