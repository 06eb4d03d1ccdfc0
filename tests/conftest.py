"""Shared fixtures and settings: the real recordings, where there are any, and quick, repeatable property tests."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from shaketable.models.training import Schedule

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the models here are small, and threads only wait for each other on a busy machine


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The directory that holds cwru/, uestc/, frame/ and the rest. SHAKETABLE_DATA names it or its parent."""
    root = os.environ.get("SHAKETABLE_DATA")
    if not root:
        pytest.skip("needs real recordings: set SHAKETABLE_DATA")
    for directory in (Path(root), Path(root, "data")):
        if (directory / "cwru").is_dir():
            return directory
    pytest.fail(f"SHAKETABLE_DATA is {root}, which holds neither cwru/ nor data/cwru/")


@pytest.fixture
def short_surrogate_training(monkeypatch):
    """Train the transfer ensemble's additional members for 10 steps, in tests that do not depend on their accuracy."""
    monkeypatch.setattr("shaketable.models.surrogates.Schedule", lambda steps, **options: Schedule(10, **options))
