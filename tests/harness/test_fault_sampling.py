import torch
from torch import nn

import shaketable as st


def test_quantization_sweep_finds_every_failure_of_random_sampling():
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(12, 1, 128, generator=generator), torch.randn(1, 128, generator=generator)
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 1, bias=False)).requires_grad_(False)
    model[1].weight.copy_(weight)
    values, fault = model(x)[:, 0], st.SensorFault("quantization", limit=0.25)
    parameters = torch.rand(2000, 4, generator=generator, dtype=torch.float64)
    parameters[:, 0], parameters[:, 2], parameters[:, 3] = parameters[:, 0] ** 0.2, 0, -1
    outputs = torch.stack([model(fault.build_signals(row.expand(2000, 1, -1), parameters))[:, 0] for row in x])
    errors = (outputs - values[:, None]).abs().amax(1)
    tolerance = float(errors.quantile(0.5))

    outcome = st.evaluate(model, x, values, fault, output_kind="regression", tolerance=tolerance)

    assert not outcome.robust[(errors > tolerance).numpy()].any()
