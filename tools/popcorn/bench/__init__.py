"""The command line. No call path imports it."""
