"""Champneys et al., "On the vulnerability of data-driven structural health monitoring models to adversarial attack"."""
