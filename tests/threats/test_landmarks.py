"""The landmarks against closed forms, on simulated signals."""

import math

import pytest
import torch
from scipy.stats import norm
from torch import nn

from shaketable.core.examples import Dataset, Examples
from shaketable.harness.aggregation.landmarks import measure_landmarks
from shaketable.harness.config.audit_file import SensorSection
from shaketable.harness.runner.attack_runner import AttackRunner
from shaketable.harness.runner.noise_sensitivity import measure_noise_sensitivity
from shaketable.threats import L2, SNR, Linf
from shaketable.threats.landmarks import estimate_noise_rms

RATE, LENGTH = 8192.0, 1024


def draw_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def make_tone(hertz, phase=0.0):
    return torch.sin(2 * math.pi * hertz * torch.arange(LENGTH, dtype=torch.float64) / RATE + phase).float()


def measure_scales(threat, x, y=None, sensor=None, goal="any", rate=RATE):
    test = Examples(x, torch.zeros(len(x), dtype=torch.long) if y is None else torch.as_tensor(y))
    classes = {"classes": ("healthy", "inner", "outer"), "healthy": (0,), "recordings": ()}
    data = Dataset(train=test[:0], validation=test[:0], test=test, rate=rate, description="", **classes)
    (landmarks,) = (item for item in measure_landmarks("threat", threat, data, sensor) if item.goal == goal)
    return {item.kind: item.scale for item in landmarks.items}


@pytest.mark.parametrize(("count", "tolerance"), [(4, 0.15), (400, 0.04)])
def test_noise_floor_ignores_tones_and_offset(count, tolerance):
    expected = torch.tensor([0.01, 0.2])
    tones = sum(make_tone(hertz) for hertz in (97.3, 411.9, 1230.4, 2999.9))
    actual = estimate_noise_rms(9.81 + tones + expected[:, None] * draw_noise(count, 2, LENGTH))
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=tolerance)


def test_noise_floor_ignores_anti_aliasing_filter_and_loud_windows():
    spectra = torch.fft.rfft(draw_noise(200, 1, LENGTH))
    spectra[..., 420:] = 0
    spectra[100:] *= 30
    assert estimate_noise_rms(torch.fft.irfft(spectra)).item() == pytest.approx(1, rel=0.05)


def test_noise_floor_of_quantised_signal_is_step_squared_over_12():
    signal = make_tone(97.3) * (1 + draw_noise(200, 1, 1).abs()) + make_tone(411.9)
    quantised = (signal / 0.02).round() * 0.02
    assert estimate_noise_rms(quantised).item() ** 2 == pytest.approx(0.02**2 / 12, rel=0.1)


@pytest.mark.parametrize(
    ("threat", "expected"),
    [
        (SNR(40), 0.01 / math.sqrt(0.5) / 0.01),
        (SNR(40, band=(1024, 2048), rate=RATE), 0.5 * 0.01 / math.sqrt(0.5) / 0.01),
        (L2(2.0), 0.01 * math.sqrt(LENGTH) / 2),
        (Linf(0.1), 0.01 * norm.ppf((1 + 0.5 ** (1 / LENGTH)) / 2) / 0.1),
    ],
    ids=str,
)
def test_noise_is_measured_in_norm_and_band_of_threat(threat, expected):
    sensor = SensorSection(noise_density=0.01 / math.sqrt(RATE / 2))
    scales = measure_scales(threat, make_tone(400) + 0.01 * draw_noise(200, 1, LENGTH), sensor=sensor)
    assert scales == pytest.approx({"noise-floor": expected, "sensor-noise": expected}, rel=0.05)


@pytest.mark.parametrize(("threat", "expected"), [(L2(1.0), 0.1 * math.sqrt(LENGTH / 12)), (Linf(1.0), 0.05)], ids=str)
def test_stated_resolution_is_uniform_error(threat, expected):
    scales = measure_scales(threat, draw_noise(8, 1, LENGTH), sensor=SensorSection(resolution=0.1))
    assert scales["sensor-noise"] == pytest.approx(expected, rel=0.01)


def test_noise_ignores_closed_and_dead_channels():
    x = torch.tensor([5, 0.01, 0])[:, None] * draw_noise(200, 3, LENGTH)
    scales = measure_scales(SNR(20, channels=[1, 2]), x, sensor=SensorSection(noise_density=[1, 0.001 / 64, 1]))
    assert scales == pytest.approx({"noise-floor": 10, "sensor-noise": 1}, rel=0.05)


def test_spectrum_distance_ignores_phase_and_waveform_distance_does_not():
    x = torch.stack([0.5 * make_tone(400, math.pi / 2), make_tone(400)])[:, None]
    scales = measure_scales(SNR(20), x, [0, 1], goal="miss-damage")
    assert scales["spectrum-distance"] == pytest.approx(0.5 / 0.1, rel=1e-4)
    assert scales["class-distance"] == pytest.approx(math.hypot(1, 0.5) / 0.1, rel=1e-4)


def test_distance_is_to_target_of_goal_within_band():
    damaged = make_tone(400) + make_tone(2000)
    x = torch.stack([0.5 * make_tone(400), damaged, 1.01 * damaged])[:, None]
    threat, tone_norm = L2(1.0, band=(100, 1000), rate=RATE), math.sqrt(LENGTH / 2)
    for goal, amplitude in (("any", 0.01), ("miss-damage", 0.5)):
        actual = measure_scales(threat, x, [0, 1, 2], goal=goal)["class-distance"]
        assert actual == pytest.approx(amplitude * tone_norm, rel=1e-3)


def test_feature_table_has_only_class_distance():
    x, y, eps = draw_noise(41, 3), torch.arange(41) % 2, torch.tensor([0.1, 1.0, 10.0])
    ratios = ((x[:, None] - x) / eps).abs().amax(2).masked_fill(y[:, None] == y, torch.inf)
    scales = measure_scales(Linf(eps.tolist()), x, y, rate=None)
    assert scales == pytest.approx({"class-distance": ratios.amin(1).median().item()}, rel=1e-5)


@pytest.mark.parametrize(("threat", "gain"), [(SNR(20), 0), (Linf(0.1), 0), (Linf(0), 1)], ids=str)
def test_constant_signal_or_zero_budget_has_no_landmarks(threat, gain):
    assert measure_scales(threat, gain * draw_noise(8, 1, LENGTH), torch.arange(8) % 2) == {}


def test_rare_class_is_among_references():
    x, y = torch.zeros(5000, 4), torch.ones(5000, dtype=torch.long)
    x[1234], y[1234] = 3, 0
    assert measure_scales(Linf(1.0), x, y, goal="miss-damage", rate=None) == {"class-distance": 3}


def measure_linear_sensitivity(margin, threat):
    """The margin under noise of RMS sigma is normal, with mean ``margin`` and deviation sigma."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(LENGTH, 2))
    with torch.no_grad():
        model[1].weight.copy_(torch.stack([make_tone(800) / make_tone(800).norm(), torch.zeros(LENGTH)]))
        model[1].bias.copy_(torch.tensor([margin, 0]))
    test = Examples(make_tone(400).expand(400, 1, -1).clone(), torch.zeros(400, dtype=torch.long))
    return measure_noise_sensitivity(AttackRunner(model.eval(), test, (0,), None, 0), threat)


@pytest.mark.parametrize(("band", "gain"), [(None, 1), ((0, 1024), 2)])
def test_noise_sensitivity_of_linear_model(monkeypatch, band, gain):
    monkeypatch.setattr("shaketable.harness.runner.noise_sensitivity.MAX_EXAMPLE_COUNT", 400)
    sensitivity = measure_linear_sensitivity(0.05, L2(1.0, band=band, rate=RATE))
    assert sensitivity.is_reached
    assert sensitivity.scale == pytest.approx(0.05 / norm.ppf(0.9) * math.sqrt(LENGTH) / gain, rel=0.15)


def test_noise_outside_band_of_model_changes_nothing():
    assert not measure_linear_sensitivity(0.05, L2(1.0, band=(2000, 3000), rate=RATE)).is_reached
