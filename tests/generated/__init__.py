"""Whole scripts from a seed, for the faults that lie between features.

`drawing` makes a script, `reference` says in NumPy what it should compute, and `performer` runs it
beside that. A new feature needs an option or an event in each.
"""
