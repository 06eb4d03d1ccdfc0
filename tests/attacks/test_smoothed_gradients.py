"""Smoothed gradients leave values unchanged and strengthen a short descent. No reparametrisation lets them mislead."""

import copy

import numpy as np
import pytest
import torch
from linear import FunctionLayer
from torch import nn

import shaketable as st
from shaketable.attacks.white_box.candidate_search import CandidateSearch
from shaketable.attacks.white_box.descent import CandidateBatch, StepSchedule, Stopping, run_descent
from shaketable.core.goal import Goal
from shaketable.core.target import Target
from shaketable.models.acceleration.accelerator import compile_function
from shaketable.models.acceleration.kernels import ChannelsLast
from shaketable.models.acceleration.layers import SMOOTHING_WIDTH
from shaketable.models.translation import set_variable

X = torch.randn(48, 1, 256, generator=torch.Generator().manual_seed(0))


def build_network():
    torch.manual_seed(0)
    layers = []
    for inputs in (1, 16, 16):
        layers += [nn.Conv1d(inputs, 16, 5, padding=2), nn.BatchNorm1d(16, momentum=1), nn.ReLU(), nn.MaxPool1d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 2), nn.BatchNorm1d(2, momentum=1))
    network(X)
    return network.eval().requires_grad_(False)


def compute_ramp(x, width):
    return (0.5 + x / (width * x.square().mean((1, 2), keepdim=True).sqrt())).clamp(0, 1)


def call_eagerly(function):
    def call_in_mode(x):
        with ChannelsLast():
            return function(x)

    return call_in_mode


@pytest.mark.parametrize(
    ("function", "negative_slope", "is_compiled"),
    [
        (torch.relu, 0, True),
        (nn.LeakyReLU(0.2), 0.2, True),
        (nn.ReLU6(), 0, True),
        (torch.abs, -1, True),
        (torch.relu, 0, False),
        (lambda x: nn.functional.relu(x.clone(), inplace=True), 0, False),
    ],
)
def test_smoothed_derivative_is_ramp(function, negative_slope, is_compiled):
    x = X.clone().requires_grad_()
    accelerated = compile_function(function, x[:8].detach().requires_grad_()) if is_compiled else call_eagerly(function)
    with set_variable(SMOOTHING_WIDTH, 0.5):
        y = accelerated(x)
    torch.testing.assert_close(y, function(X))
    expected = negative_slope + (1 - negative_slope) * compute_ramp(X, 0.5)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


def test_smoothed_pooling_shares_gradient_within_each_pair():
    x = X.clone().requires_grad_()
    with set_variable(SMOOTHING_WIDTH, 0.5):
        y = compile_function(nn.MaxPool1d(2), x[:8].detach().requires_grad_())(x)
    weight = compute_ramp(X[..., 1::2] - X[..., ::2], 0.5)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.stack([1 - weight, weight], -1).flatten(2))


@pytest.mark.parametrize("threat", [st.Linf(0.1), st.L2(1.6)], ids=str)
def test_smoothed_descent_beats_exact_descent_of_twice_the_length(threat):
    network = compile_function(build_network(), X[:8].clone().requires_grad_())
    y = network(X).argmax(1)
    target = Target.from_model(lambda x: st.Reading(network(x)), Goal("any", 2), y, "gradients", 256, None)
    ball, clean = threat.around(X), target.query_model(X)
    candidates = CandidateBatch.from_examples(target, ball, 1 - y, clean, torch.full((len(X),), 100.0))
    start = ball.step(torch.randn(X.shape, generator=torch.Generator().manual_seed(1)))

    def compute_mean_margin(schedule):
        result = run_descent(candidates, torch.arange(len(X)), start, torch.ones(len(X)), schedule, (1, 1), Stopping())
        return target.margin(X + result.delta).mean()

    assert compute_mean_margin(StepSchedule(12, 2.5, 0.3, smoothing=4.5)) < compute_mean_margin(StepSchedule(24))


def rescale_channels(network):
    """Return the same function, with one channel per hidden layer 10,000 times as large as the others."""
    rescaled = copy.deepcopy(network)
    for norm, convolution in ((rescaled[1], rescaled[4]), (rescaled[5], rescaled[8])):
        norm.weight[0] *= 1e4
        convolution.weight[:, 0] /= 1e4
    return rescaled


def test_channel_with_large_values_narrows_smoothing():
    def compute_smoothing_scale(network):
        network[-1].bias[0] = 10
        compiled, y = compile_function(network, X[:8].clone().requires_grad_()), torch.zeros(len(X), dtype=torch.long)
        target = Target.from_model(lambda x: st.Reading(compiled(x)), Goal("any", 2), y, "gradients", 256, None)
        search = CandidateSearch(target, st.Linf(0.05).around(X), torch.zeros(len(X)), torch.Generator())
        search.run_within_budget()
        return search.smoothing_scale

    assert compute_smoothing_scale(build_network()) == 1
    assert compute_smoothing_scale(rescale_channels(build_network())) <= 0.01


def test_example_within_rounding_error_of_boundary_has_finite_safety_margin():
    network = rescale_channels(build_network())
    margin = st.safety_margin(network, X, network(X).argmax(1), st.Linf(0.03))
    assert margin.scale.min() < 0.01
    assert np.isfinite(margin.scale).all()


def test_detector_with_small_values_does_not_inflate_safety_margin():
    def compute_reading(x):
        scores = torch.stack([10 + 0 * x.sum((1, 2)), 0 * x.sum((1, 2))], 1)
        return st.Reading(scores, x.mean((1, 2)) * 1e-6 - 1e-6)

    x, y = torch.zeros(4, 1, 16), torch.zeros(4, dtype=torch.long)
    margin = st.safety_margin(FunctionLayer(compute_reading), x, y, st.Linf(0.5), "false-alarm", healthy=[0])
    np.testing.assert_allclose(margin.budget, 1, rtol=0.01)
