"""Reference models, their training, and adapters for users' models."""
