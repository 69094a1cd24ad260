"""`popcorn matrix`: which backend has passed for which op, from the shipped records."""
