"""The fault models, against SciPy and closed forms."""

import numpy as np
import pytest
import torch
from scipy import signal

from shaketable import InputError, SensorFault
from shaketable.records.faults import FAULTS

RATE, LENGTH = 2000, 500
SECONDS = np.arange(LENGTH) / RATE
X = np.random.default_rng(0).normal(size=(3, 2, LENGTH))


def build_signals(fault, limit, x=X, scale=1, phase=0, variant=0, channel=-1, **options):
    parameters = torch.tensor([[scale, phase, variant, channel]], dtype=torch.float64)
    return SensorFault(fault, limit, rate=RATE, **options).build_signals(torch.tensor(x), parameters).numpy()


@pytest.mark.parametrize(
    ("fault", "limit", "parameters", "expected"),
    [
        ("gain", 0.2, {"scale": 0.5}, 1.1 * X),
        ("gain", 0.2, {"variant": 1}, 0.8 * X),
        ("offset", 0.3, {"variant": 1}, X - 0.3),
        ("drift", 2, {"phase": 1}, X + 2 * (SECONDS - SECONDS[-1])),
        ("clipping", 0.5, {"scale": 0.5}, np.clip(X, -1, 1)),
        ("clipping", 0.5, {"variant": 1}, np.minimum(X, 0.5)),
        ("clipping", 0.5, {"variant": 2}, np.maximum(X, -0.5)),
        ("dropout", 0.01, {"phase": 1}, X * (np.arange(LENGTH) < LENGTH - 20)),
        ("stuck", 0.01, {"phase": 0.5}, np.where(abs(np.arange(LENGTH) - 249.5) < 10, X[..., 239:240], X)),
        ("stuck", 5, {"phase": 1}, X[..., -1:].repeat(LENGTH, -1)),
        ("dead", 1, {}, 0 * X),
        ("quantization", 0.5, {}, np.round(2 * X) / 2),
        ("quantization", 0.5, {"phase": 0.5}, np.floor(2 * X) / 2 + 0.25),
        ("hum", 0.1, {}, X + 0.1 * np.sin(2 * np.pi * 50 * SECONDS)),
        ("hum", 0.1, {"variant": 1, "phase": 0.25}, X + 0.1 * np.cos(2 * np.pi * 60 * SECONDS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_matches_closed_form(fault, limit, parameters, expected):
    np.testing.assert_allclose(build_signals(fault, limit, **parameters), expected, atol=1e-12)


def test_dead_channel_noise_is_40_db_below_the_signal():
    np.testing.assert_allclose(build_signals("dead", 1, variant=1).std(-1), 0.01 * X.std(-1), rtol=0.1)


@pytest.mark.parametrize(("phase", "damping"), [(0, 0.5**0.5), (1, 0.1)])
def test_bandwidth_matches_scipy_mass_on_spring(phase, damping):
    def compute_input(seconds):
        return sum(np.sin(2 * np.pi * hertz * seconds) for hertz in (31, 190, 470))

    omega, fine_seconds = 2 * np.pi * 200, np.arange(20 * LENGTH) / (20 * RATE)
    system = [omega**2], [1, 2 * damping * omega, omega**2]
    expected = signal.lsim(system, compute_input(fine_seconds), fine_seconds)[1][::20]
    actual = build_signals("bandwidth", 200, compute_input(SECONDS)[None], phase=phase)[0]
    np.testing.assert_allclose(actual[150:-20], expected[150:-20], atol=3e-3)


@pytest.mark.parametrize(("variant", "factor"), [(0, 1.05), (1, 0.95)])
def test_speed_scales_every_frequency(variant, factor):
    def compute_signal(seconds):
        return signal.chirp(seconds, 50, SECONDS[-1], 800)

    actual = build_signals("speed", 0.05, compute_signal(SECONDS)[None], variant=variant)[0]
    np.testing.assert_allclose(actual[20:400], compute_signal(factor * SECONDS)[20:400], atol=5e-3)


def test_speed_removes_frequencies_that_would_alias():
    assert build_signals("speed", 0.1, np.cos(2 * np.pi * 980 * SECONDS)[None])[0, 30:400].std() < 0.05


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_changes_only_the_selected_channel_in_either_layout(fault):
    limit = SensorFault(fault, rate=RATE).compute_default_limit(torch.tensor(X))
    for options in ({"channel": 1}, {"channels": [1]}):
        actual = build_signals(fault, limit, **options)
        assert (actual[:, 0] == X[:, 0]).all()
        assert (actual[:, 1] != X[:, 1]).any()
        transposed = build_signals(fault, limit, X.swapaxes(1, 2), channel_axis=-1, **options)
        np.testing.assert_allclose(transposed, actual.swapaxes(1, 2), atol=1e-12)
    assert (build_signals(fault, limit, scale=0) == X).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fault": "gian"}, "gain"),
        ({"fault": "hum"}, "needs the sample rate"),
        ({"fault": "gain", "limit": -1}, "above 0"),
        ({"fault": "gain", "limit": float("nan")}, "above 0"),
        ({"fault": "speed", "limit": 2}, "fraction of at most 0.5"),
        ({"fault": "clipping", "limit": 1e-320}, "limit must be from"),
        ({"fault": "gain", "frequencies": [1, 2]}, "these examples are spectra"),
        ({"fault": "gain", "band": (1, 2), "rate": 10}, "band"),
    ],
)
def test_invalid_fault_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        SensorFault(**arguments)
