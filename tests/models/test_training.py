"""The shared training loop, against the definition of AdamW."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from shaketable.models.training import AdamW, Schedule, tabulate_function


def test_adamw_matches_definition():
    schedule, x = Schedule(learning_rate=0.1, weight_decay=0.3, full_width=2), torch.randn(5, 8)
    actual = nn.ModuleList([nn.Linear(8, 3), nn.Linear(3, 3)])  # the second layer gets no gradient
    expected = deepcopy(actual)
    optimizer = AdamW(list(actual.parameters()), schedule)
    for rate_fraction in (0.5, 1, 0.25):
        actual[0](x).square().sum().backward()
        optimizer.update_weights(rate_fraction)

    state = dict.fromkeys(expected[0].parameters(), (0, 0))
    for step, rate_fraction in enumerate((0.5, 1, 0.25), 1):
        gradients = torch.autograd.grad(expected[0](x).square().sum(), list(state))
        for weight, gradient, peak_rate in zip(state, gradients, (0.05, 0.1), strict=True):
            state[weight] = 0.9 * state[weight][0] + 0.1 * gradient, 0.999 * state[weight][1] + 0.001 * gradient**2
            mean, square = state[weight][0] / (1 - 0.9**step), state[weight][1] / (1 - 0.999**step)
            weight.data -= peak_rate * rate_fraction * (0.3 * weight.data + mean / (square.sqrt() + 1e-8))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("steps", "expected_count"), [(2, 4), (50, 10)])
def test_tabulate_function_evaluates_fewer_of_draws_and_examples(steps, expected_count):
    x, counts = torch.arange(10.0)[:, None], []

    def double_in_place(batch):
        counts.append(len(batch))
        return batch.mul_(2)

    get_outputs = tabulate_function(double_in_place, x, Schedule(steps, batch=2))
    for _ in range(steps):
        assert get_outputs(torch.tensor([7, 3])).tolist() == [[14], [6]]
    assert sum(counts) == expected_count
    assert x.flatten().tolist() == list(range(10))
