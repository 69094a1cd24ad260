"""Records of runs, their fingerprints, and the files that hold them."""
