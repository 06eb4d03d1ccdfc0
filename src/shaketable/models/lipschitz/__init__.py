"""The reference model that is certified by construction."""
