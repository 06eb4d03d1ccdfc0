"""Turns a model that misses its requirements into one that meets them: ``shaketable harden``."""
