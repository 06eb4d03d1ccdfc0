import copy

import feature_styles
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import interpolate, ndimage, signal, special, stats
from sklearn.linear_model import LogisticRegression

from shaketable.models.array_code import arrays
from shaketable.models.array_code.translator import Strategy, translate_function
from shaketable.models.translation import RELAXATION_WIDTH, TranslationError


def generate_windows(seed, count=4, length=96):
    return torch.as_tensor(np.random.default_rng(seed).standard_normal((count, 1, length)))


def compute_gradient(module, windows, weights=1.0, width=0.0):
    token = RELAXATION_WIDTH.set(width)
    try:
        windows = windows.clone().requires_grad_()
        return torch.autograd.grad((module(windows) * torch.as_tensor(weights)).sum(), windows)[0]
    finally:
        RELAXATION_WIDTH.reset(token)


def assert_matches_original(module, function, windows):
    def evaluate(inputs):
        return np.asarray(function(inputs.numpy().copy()), dtype=float)

    expected = evaluate(windows)
    np.testing.assert_allclose(module(windows), expected, rtol=1e-5, atol=1e-6)
    weights = np.random.default_rng(2).uniform(1, 2, expected.shape) / np.abs(expected).mean(0)
    direction = generate_windows(3, len(windows), windows.shape[-1])
    step = 1e-3 if function is feature_styles.compute_with_loop else 1e-6  # it rounds to float32
    differences = (evaluate(windows + step * direction) - evaluate(windows - step * direction)) / (2 * step)
    actual = (compute_gradient(module, windows, weights) * direction).sum((1, 2))
    np.testing.assert_allclose(actual, (differences * weights).sum(1), rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize("function", feature_styles.EXACT_STYLES, ids=lambda function: function.__name__)
def test_traced_values_and_gradients_match_original_on_new_inputs(function):
    module = translate_function(function, generate_windows(0))
    assert module.numerical_steps == ()
    assert_matches_original(module, function, generate_windows(1))


def test_loop_over_windows_is_traced_once_for_a_batch(capsys):
    def compute_levels(windows):
        for window in windows:
            print("iteration")
            yield [window.std() if window.std() > 0 else 0]

    module = translate_function(lambda windows: list(compute_levels(windows)), generate_windows(0))
    capsys.readouterr()
    assert module(generate_windows(1, count=50).float()).shape == (50, 1)
    assert capsys.readouterr().out == "iteration\n"


def test_tracing_does_not_modify_user_objects():
    extractor, taps = feature_styles.BandExtractor(), feature_styles.TAPS
    module = translate_function(extractor.transform, generate_windows(0))
    state = dict(vars(extractor))
    module(generate_windows(1))
    assert all(vars(extractor)[name] is value for name, value in state.items())
    assert isinstance(extractor.last_windows_, np.ndarray)
    assert feature_styles.np is np
    assert feature_styles.TAPS is taps
    torch.testing.assert_close(copy.deepcopy(module)(generate_windows(1)), module(generate_windows(1)))


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda x: interpolate.CubicSpline(np.arange(300), x)(np.arange(0.5, 40)), id="linear-object"),
        pytest.param(lambda x: pd.Series(x).ewm(span=5).mean().values, id="linear-pandas"),
        pytest.param(lambda x: ndimage.rank_filter(x, 1, 5), id="selection"),
        pytest.param(lambda x: special.j0(x), id="elementwise"),
        pytest.param(lambda x: ndimage.generic_filter(x, np.prod, 3), id="banded"),
        pytest.param(lambda x: np.atleast_1d(stats.kstat(x[:12], 4)), id="small"),
    ],
)
def test_untranslated_step_has_exact_numerical_gradient(step):
    def function(windows):
        return np.array([[np.sum(step(np.tanh(x)) ** 2), x.max()] for (x,) in windows])

    module = translate_function(function, generate_windows(0, 3, 300))
    assert len(module.numerical_steps) == 1
    assert module.approximate_steps == ()
    assert_matches_original(module, function, generate_windows(1, 2, 300))


def test_large_nonlinear_step_is_approximate_and_ascends():
    windows = generate_windows(0, length=512)
    module = translate_function(lambda x: stats.kstat(x[:, 0], 4, axis=1)[:, None], windows)
    assert module.approximate_steps == module.numerical_steps == ("scipy.stats.kstat",)
    assert (module(windows + compute_gradient(module, windows)) > module(windows)).all()


def count_with_branches(windows):
    return np.array([[sum(1 for value in x[:8] if value > 0), x.std()] for (x,) in windows])


def scale_by_distinct_count(windows):
    return np.array([[x.std() * np.unique(np.round(x * 4), return_counts=True)[1].max()] for (x,) in windows])


def scale_by_branch_count(windows):
    return np.array([[x.std() * sum(1 for value in x[:24] if value > 0)] for (x,) in windows])


@pytest.mark.parametrize("function", [count_with_branches, scale_by_branch_count, scale_by_distinct_count])
def test_count_without_relaxation_is_approximate(function):
    assert translate_function(function, generate_windows(0)).approximate_steps


def count_peaks(windows):
    return np.array([[len(signal.find_peaks(x, height=1)[0])] for (x,) in windows])


def find_largest_bins(windows):
    return np.array([np.fft.rfftfreq(len(x))[np.argsort(np.abs(np.fft.rfft(x)))[::-1][:2]] for (x,) in windows])


@pytest.mark.parametrize(
    ("function", "feature"),
    [*((feature_styles.compute_counts, index) for index in range(7)), (count_peaks, 0), (find_largest_bins, 1)],
)
def test_relaxed_gradient_increases_discrete_feature(function, feature):
    windows = generate_windows(0, count=8)
    module = translate_function(function, windows)
    assert module.is_relaxable
    assert module.approximate_steps == ()
    before = function(windows.numpy())
    for _ in range(5):
        gradient = compute_gradient(module, windows, np.eye(before.shape[1])[feature], width=0.3)
        windows = windows + 0.5 * torch.nn.functional.normalize(gradient, dim=-1)
    assert function(windows.numpy())[:, feature].mean() > before[:, feature].mean()


def test_detached_feature_is_detected_by_finite_differences(monkeypatch):
    monkeypatch.setitem(arrays._EQUIVALENTS, "numpy.ptp", lambda x, axis: (x.amax(axis) - x.amin(axis)).detach())

    def function(windows):
        return np.hstack([1e3 * windows[:, 0, :8], 1e-3 * np.ptp(windows, 2)])

    module = translate_function(function, generate_windows(0, length=16))
    assert module.strategy is Strategy.NUMERICAL
    assert_matches_original(module, function, generate_windows(1, length=16))


def test_estimator_call_is_translated():
    features = np.random.default_rng(0).standard_normal((40, 2))
    classifier = LogisticRegression().fit(features, features.sum(1) > 0)

    def predict(windows):
        return classifier.predict_proba(np.hstack([windows.std(2), windows.max(2)]) - 1)

    module = translate_function(predict, generate_windows(0))
    assert module.numerical_steps == ()
    assert_matches_original(module, predict, generate_windows(1))


def test_gradient_is_finite_for_a_constant_window():
    module = translate_function(lambda x: np.hstack([x.std(2), x.mean(2)]), generate_windows(0))
    gradient = compute_gradient(module, torch.zeros(2, 1, 96))
    torch.testing.assert_close(gradient, torch.full((2, 1, 96), 1 / 96))


def test_random_function_raises_translation_error():
    generator = np.random.default_rng(0)

    def add_noise(windows):
        return windows.mean(2) + generator.standard_normal((len(windows), 1))

    with pytest.raises(TranslationError, match="add_noise has no checked gradient"):
        translate_function(add_noise, generate_windows(0))
