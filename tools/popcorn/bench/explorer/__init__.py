"""`popcorn view`: the evidence as one page that opens offline."""
