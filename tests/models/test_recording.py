"""A replay of traced feature code gives exactly the values and gradients of a trace."""

import pickle

import numpy as np
import pytest
import torch
from scipy import signal

from shaketable.models.array_code.recording import MAX_FAILURES, MIN_CALL_COUNT, RecordingCache
from shaketable.models.array_code.translator import translate_function
from shaketable.models.translation import set_relaxation_width

X = torch.randn(12, 64, generator=torch.Generator().manual_seed(0))


def extract_filtered(x):
    filtered = signal.lfilter([0.5, 0.5], [1, -0.3], x)
    return np.column_stack([np.percentile(filtered, 75, axis=1), np.abs(np.fft.rfft(filtered))[:, 1:4]])


def extract_counts(x):
    return np.column_stack([(x > 0.5).mean(1), x.std(1)])


def extract_with_branch(x):
    return np.array([[row.std() if row.mean() < 5 else row.max()] for row in x])


def call_module(module, x, width=0.3):
    with set_relaxation_width(width):
        output = module(x := x.clone().requires_grad_())
    return output.detach(), torch.autograd.grad(output.square().sum(), x)[0]


def create_recorded_module(function, batch_size):
    module = translate_function(function, X)
    for index in range(MIN_CALL_COUNT):
        call_module(module, X.roll(index, 0)[:batch_size])
    assert len(module.recordings.recordings) == 1
    return module


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("function", [extract_filtered, extract_counts, extract_with_branch])
def test_replay_matches_trace_on_new_input_and_width(function, batch_size, monkeypatch):
    module, x = create_recorded_module(function, batch_size), 2 * X.flip(1)[:batch_size]
    expected = call_module(translate_function(function, X), x, 0.05)
    monkeypatch.setattr(module, "_call_traced", None)
    torch.testing.assert_close(call_module(module, x, 0.05), expected, rtol=0, atol=0)


@pytest.mark.parametrize("offsets", [[9, 9], [0, 9]])
def test_changed_branch_is_traced_again(offsets):
    module, x = create_recorded_module(extract_with_branch, 2), X[:2] + torch.tensor(offsets)[:, None]
    np.testing.assert_allclose(call_module(module, x)[0], extract_with_branch(x.numpy()), rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.from_numpy(x.numpy(force=True).copy()),
        lambda x: x * x.detach().sum().item(),
        lambda x: torch.zeros(4, 64).add_(x),
    ],
    ids=["export", "scalar", "in-place"],
)
def test_function_that_operators_do_not_determine_is_never_replayed(function):
    cache = RecordingCache()
    for index in range(MIN_CALL_COUNT + MAX_FAILURES + 1):
        x = (X[:4] + index).requires_grad_()
        assert cache.call_function(function, x, None).equal(function(x))
    assert not cache.recordings


def test_pickled_cache_is_empty():
    assert not pickle.loads(pickle.dumps(create_recorded_module(extract_filtered, 2).recordings)).recordings
