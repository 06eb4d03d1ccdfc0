import torch
from hypothesis import given, settings, strategies
from torch import nn

from shaketable.models.acceleration.kernels import ChannelsLast


def compute_value_and_gradient(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


@settings(max_examples=300)
@given(
    strategies.sampled_from([1, 1, 2, 3, 8, 16]),
    strategies.integers(1, 17),
    strategies.integers(1, 9),
    strategies.integers(0, 9),
    strategies.integers(1, 2),
    strategies.integers(1, 4),
    strategies.integers(150, 170),
)
def test_channels_last_preserves_values_and_gradients(channels, kernel, stride, padding, dilation, pool, length):
    torch.manual_seed(0)
    layers = (
        nn.Conv1d(channels, 6, kernel, stride, padding, dilation),
        nn.BatchNorm1d(6),
        nn.MaxPool1d(pool),
        nn.AvgPool1d(2),
    )
    model, x = nn.Sequential(*layers).double().eval(), torch.randn(3, channels, length).double()
    with ChannelsLast():
        actual = compute_value_and_gradient(model, x)
    torch.testing.assert_close(actual, compute_value_and_gradient(model, x))
