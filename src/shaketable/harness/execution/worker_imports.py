"""The fork server imports this module, so that a worker starts with its libraries loaded."""

from importlib import import_module

from shaketable.harness.execution.startup import pause_garbage_collection

with pause_garbage_collection():
    for name in ("shaketable.harness.execution.cluster", "distributed", "pandas"):
        import_module(name)
