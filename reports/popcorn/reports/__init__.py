"""The shipped records, and the dispatch cache merged from them."""
