"""The ``shaketable`` command."""
