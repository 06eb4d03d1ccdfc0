"""An attack runs the optimised graph of a model, unless that changes its outputs, its gradients or its state."""

import pytest
import torch
from torch import nn

from shaketable.attacks.white_box.model_variants import accelerate_target
from shaketable.core.goal import Goal
from shaketable.core.target import Target
from shaketable.core.torch_internals import DispatchMode
from shaketable.models.acceleration import layers
from shaketable.models.adapter import Adapter

X = torch.randn(6, 1, 64, generator=torch.Generator().manual_seed(0))


class BatchNormCounter(DispatchMode):
    call_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call_count += "batch_norm" in func.name()
        return func(*args, **kwargs or {})


class DriftingModel(nn.Module):
    """Its second score rises by `drift` in every call."""

    def __init__(self, drift):
        super().__init__()
        self.layer, self.drift, self.call_count = nn.Linear(64, 2), drift, 0

    def forward(self, x):
        self.call_count += 1
        return 10 * self.layer(x.flatten(1)) + torch.tensor([0, self.drift * self.call_count])


def create_target(model, access="gradients"):
    y = torch.zeros(len(X), dtype=torch.int64)
    return Target.from_model(Adapter(model.eval(), X), Goal("any", 2), y, access, 8, None)


def create_convolutional_target(access="gradients"):
    torch.manual_seed(0)
    modules = nn.Conv1d(1, 4, 5), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(120, 2)
    nn.init.normal_(modules[1].running_mean)
    return create_target(nn.Sequential(*modules), access)


def compute_gradient(target):
    """Return the margin's gradient, and the number of batch norm operators that computing it ran."""
    with BatchNormCounter() as counter:
        _, (gradient,) = target.gradients(X, lambda reading, batch: target.goal.margin(reading, target.y[batch]))
    return gradient, counter.call_count


def test_accelerated_model_is_fused_and_has_same_gradient():
    target = create_convolutional_target()
    expected, unfused_count = compute_gradient(target)
    actual, fused_count = compute_gradient(accelerate_target(target, X))
    assert fused_count == 0 < unfused_count
    torch.testing.assert_close(actual, expected)


def test_score_queries_are_accelerated_and_counted():
    original = create_convolutional_target("scores")
    target = accelerate_target(original, X)
    with BatchNormCounter() as counter:
        margin = target.margin(X.clone().requires_grad_())
    assert (counter.call_count, margin.requires_grad) == (0, False)
    assert target.query_counter.query_counts.tolist() == [1] * len(X)
    torch.testing.assert_close(margin, original.margin(X))


@pytest.mark.parametrize("drift", [0.0, 5.0])
def test_stateful_model_is_called_and_its_state_is_unchanged_by_tracing(drift):
    target = create_target(model := DriftingModel(drift))
    initial_count = model.call_count
    accelerate_target(target, X).margin(X)
    assert model.call_count == initial_count + 1


def test_graph_with_wrong_gradient_is_not_used(monkeypatch):
    def build_linear(weight, bias):
        return layers.LinearMap(lambda x: nn.functional.linear(x, weight, bias), lambda gradient: -gradient @ weight)

    monkeypatch.setattr(layers, "build_linear", build_linear)
    target = create_convolutional_target()
    torch.testing.assert_close(compute_gradient(accelerate_target(target, X))[0], compute_gradient(target)[0])
