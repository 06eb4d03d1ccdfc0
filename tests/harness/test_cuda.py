"""What differs on a CUDA device: cuDNN's operators, the random generator and the order of sums."""

import numpy as np
import pytest
import torch
from linear import assert_exact, make_linear_problem
from small_models import get_convolutional_model, make_tone_dataset
from torch import nn

import shaketable as st
from shaketable.core.reading import Reading
from shaketable.core.seeding import is_random, seed_generators
from shaketable.models.smoothed import Smoothed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class RecurrentClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(64, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0][:, 0]


def make_convolutional_case():
    model, x = get_convolutional_model(), make_tone_dataset().test.x
    return model, x, model(x).argmax(1)


def test_attack_matches_closed_form_without_moving_model():
    problem = make_linear_problem(3)
    threat, budget_ratios = problem.make_median_threat("L2")
    assert_exact(st.evaluate(problem.model, problem.x, problem.y, threat, device="cuda"), budget_ratios)
    assert not problem.model[1].weight.is_cuda


@pytest.mark.parametrize("is_exported", [False, True])
def test_recurrent_model_has_gradients_in_eval_mode(is_exported):
    with seed_generators(0):
        model, x = RecurrentClassifier().eval(), make_linear_problem().x
    y = model(x).argmax(1)
    if is_exported:
        shapes = ({0: torch.export.Dim.AUTO},)
        model = torch.export.export(model.to("cuda"), (x.to("cuda"),), dynamic_shapes=shapes).module()
    outcome = st.evaluate(model, x, y, st.L2(50), "pgd", device="cuda")
    assert outcome.clean_accuracy == 1 > outcome.robustness


def test_batch_norm_model_has_same_proof_as_on_cpu():
    actual, expected = (st.prove(*make_convolutional_case(), st.SNR(40), device=device) for device in ("cuda", "cpu"))
    assert expected.proved.any()
    np.testing.assert_array_equal(actual.proved, expected.proved)


def test_smoothing_certificate_has_same_samples_as_on_cpu():
    problem = make_linear_problem(3)
    case = Smoothed(problem.model, 0.1), problem.x[:8], problem.y[:8], st.L2(0.01)
    actual, expected = (st.prove(*case, device=device) for device in ("cuda", "cpu"))
    assert expected.proved.any()
    np.testing.assert_allclose(actual.scale, expected.scale, rtol=1e-3)


def test_is_random_detects_draw_from_device_generator():
    scores = torch.ones(2, 3, device="cuda")
    assert is_random(lambda: Reading(scores + 1e-9 * torch.randn_like(scores)))


def test_seed_determines_outcome_despite_cudnn_benchmark(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    first, second = (st.safety_margin(*make_convolutional_case(), st.L2(1), device="cuda") for _ in range(2))
    np.testing.assert_array_equal(first.adversarial, second.adversarial)
    assert torch.backends.cudnn.benchmark
