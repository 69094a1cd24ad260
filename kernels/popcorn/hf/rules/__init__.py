"""Each rule recognises one kind of module by its structure, then by a probe.

A rule answers None for a module of another kind, a reason if it is to be left alone, and otherwise what it found.
"""
