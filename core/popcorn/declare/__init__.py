"""What an op and a backend are: shapes, inputs, cases and limits. Imports nothing else of Popcorn but errors."""
