"""The smoothing defence selects a noise level that can be certified, for every kind of model and data."""

import numpy as np
import pytest
import torch
from linear import FunctionLayer
from torch import nn

import shaketable as st
from shaketable.core.examples import Dataset, Examples
from shaketable.core.goal import Goal
from shaketable.core.seeding import seed_generators
from shaketable.defenses.context import Context
from shaketable.defenses.smoothing import smoothing
from shaketable.models.adapter import Adapter, Classifier
from shaketable.models.array_models import ArrayFunctionModel
from shaketable.models.features import WindowNorm
from shaketable.proofs.smoothing import certify_examples

TONES = (torch.arange(32) * torch.tensor([[0.5], [1.5]])).sin()


def make_dataset(make_signals, rate=100, validation=30):
    with seed_generators(0):
        train, held_out, test = (Examples(make_signals(y := torch.arange(n) % 2), y) for n in (60, validation, 20))
    return Dataset(
        train=train,
        validation=held_out,
        test=test,
        classes=("a", "b"),
        healthy=(0,),
        recordings=(),
        rate=rate,
        description="",
    )


def make_tones(y):
    """Return sinusoids whose frequency encodes the class, with amplitudes that span a factor of 100."""
    return (TONES[y, None] + 0.1 * torch.randn(len(y), 1, 32)) * 100 ** torch.rand(len(y), 1, 1)


def smooth_and_certify(model, data, threat, **options):
    smoothed = smoothing(model, Context(data, threat, generator := torch.Generator().manual_seed(0)), **options)
    return smoothed, certify_examples(smoothed, threat.around(data.test.x), data.test.y, [Goal("any", 2)], generator)[
        "any"
    ]


def test_smoothing_passes_defense_contract():
    st.check_defense({"name": "smoothing", "steps": 30, "normalize": True, "noise": 0.6, "lead": 4})


def test_training_with_normalization_gives_proofs():
    with seed_generators(0):
        untrained = nn.Sequential(WindowNorm(), nn.Flatten(), nn.Linear(32, 2))
    smoothed, proof = smooth_and_certify(untrained, make_dataset(make_tones), st.SNR(10), steps=150, learning_rate=0.05)
    assert smoothed.norm is not None
    assert proof.share == 1
    assert smooth_and_certify(untrained, make_dataset(make_tones), st.SNR(10), steps=0)[1].share < 0.6


def test_amplitude_dependent_model_is_not_normalized():
    data = make_dataset(lambda y: TONES[0] * (1 + 4 * y[:, None, None]))
    amplitude_model = FunctionLayer(lambda x: torch.stack([3 - x.std((1, 2)), x.std((1, 2)) - 3], 1))
    smoothed, proof = smooth_and_certify(amplitude_model, data, st.SNR(20))
    assert smoothed.norm is None
    assert proof.share == 1


def test_label_only_model_gets_per_feature_noise():
    data = make_dataset(lambda y: (y[:, None] * 2.0 - 1) * torch.tensor([1, 100, 1]), rate=None)
    model = Classifier(
        Adapter(ArrayFunctionModel(lambda x: (x[:, 0] + x[:, 1] / 100 > 0).astype(np.int64)), data.test.x)
    )
    smoothed, proof = smooth_and_certify(model, data, st.Linf([0.3, 30, 0]), noise=0.5)
    assert smoothed.sigma[0].tolist() == pytest.approx([0.15 * 2**0.5, 15 * 2**0.5, 0])
    assert proof.share == 1
    assert Adapter(smoothed, data.test.x).has_only_labels


def test_closed_channel_has_no_noise():
    data, model = make_dataset(lambda y: make_tones(y).repeat(1, 2, 1)), FunctionLayer(lambda x: x.sum(1) @ TONES.T)
    smoothed, proof = smooth_and_certify(model, data, st.SNR(15, channels=[1]))
    assert (smoothed.sigma.flatten() > 0).tolist() == [False, True]
    assert proof.share == 1


def test_zero_budget_has_no_noise():
    smoothed, proof = smooth_and_certify(FunctionLayer(lambda x: x[:, 0] @ TONES.T), make_dataset(make_tones), st.L2(0))
    assert not smoothed.sigma.any()
    assert proof.share == 1


@pytest.mark.parametrize(
    ("model", "data", "threat", "options", "message"),
    [
        (nn.Flatten(), {"validation": 0}, st.L2(1), {}, "validation data"),
        (nn.Flatten(), {"rate": None}, st.L2(1), {"normalize": True}, "Only waveforms"),
        (nn.Flatten(), {}, st.SNR(-1), {"normalize": True}, "as large as the windows"),
        (FunctionLayer(lambda x: st.Reading(x[:, 0, :2], x[:, 0, 2])), {}, st.L2(1), {}, "detector"),
    ],
)
def test_inapplicable_smoothing_reports_cause(model, data, threat, options, message):
    with pytest.raises(st.NotApplicable, match=message):
        smooth_and_certify(model, make_dataset(make_tones, **data), threat, **options)
