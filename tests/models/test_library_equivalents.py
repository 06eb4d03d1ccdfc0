"""Each case is an expression, evaluated once with the real libraries and once with their torch equivalents."""

import functools
import re

import numpy as np
import pytest
import pywt
import scipy
import torch
from scipy import signal

from shaketable.models.array_code.libraries import EQUIVALENTS
from shaketable.models.array_code.tracing import TRACE, StepRecords, Trace
from shaketable.models.array_code.translator import translate_function
from shaketable.models.translation import set_variable

SOS = signal.butter(3, [0.1, 0.4], "bandpass", output="sos")
B, A = signal.butter(3, 0.3)
CONSTANTS = {"np": np, "SOS": SOS, "B": B, "A": A, "TAPS": np.array([0.3, -1.0, 0.5, 2.0, 0.7, 0.1])}
CONSTANTS["create_stft"] = functools.partial(signal.ShortTimeFFT, signal.get_window("hamming", 15), 4, 100)

# x has shape (3, length), v is its first row, and p is positive.
CASES = [
    *(
        f"stats.{name}(p, axis={axis})"
        for name in "skew kurtosis zscore variation sem entropy gmean hmean iqr median_abs_deviation tvar tstd".split()  # noqa: SIM905
        for axis in (1, None)
    ),
    "stats.skew(x.T, bias=False, keepdims=True)",
    "stats.kurtosis(x, (0, 1), False, False, keepdims=True)",
    "stats.moment(x, [2, 3, 5], axis=-1)",
    "stats.moment(v, moment=3)",
    "stats.moment(v, 2, center=0.5)",
    "stats.zscore(x.T, ddof=1)",
    "stats.entropy(p, p[0] + 1, 2, axis=1)",
    "stats.entropy([p[0, 0], p[0, 1], 0.0, p[1, 1]])",
    "stats.hmean(p, weights=np.array([[1], [2], [3]]))",
    "stats.pmean(p, 3, axis=1)",
    "stats.iqr(x, 1, (10, 80), 'normal', interpolation='midpoint')",
    "stats.median_abs_deviation(x, 1, np.mean, 'normal')",
    "stats.pearsonr(x, p, axis=1)",
    "stats.linregress(np.arange(len(v)), v)",
    "stats.trim_mean(x, 0.13, 1)",
    "stats.describe(x, 1, bias=False)",
    *(f"fft.{name}(x, 50, norm='ortho')" for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")),
    *(f"fft.{name}(x)" for name in ("fft2", "rfftn", "fftshift", "ifftshift")),
    *(f"fftpack.{name}(x.T, axis=0)" for name in ("fft", "ifft", "rfft", "irfft", "dct", "idct", "dst", "idst")),
    *(f"fft.{name}(x, {kind}, 70)" for name in ("dct", "idct", "dst", "idst") for kind in (2, 3, 4)),
    "fft.dct(x, norm='ortho')",
    "fftpack.hilbert(v)",
    "signal.hilbert(x)",
    "signal.hilbert(x.T, 80, axis=0)",
    "signal.envelope(x)",
    "signal.envelope(x.T, (4, 20), n_out=32, squared=True, residual='all', axis=0)",
    "signal.envelope(v, (3, None), residual=None)",
    "signal.resample(x, 20, axis=1)",
    "signal.resample(x.T, 101, np.arange(x.shape[1]) / 7, window='hann')",
    "signal.resample(signal.hilbert(v), 30)",
    "signal.detrend(x)",
    "signal.detrend(x.T, 0, bp=[10, 31])",
    "signal.welch(x, nperseg=16)",
    "signal.welch(x.T, 50, ('kaiser', 4), 15, 4, 21, 'linear', scaling='spectrum', axis=0, average='median')",
    "signal.welch(x, window=np.hanning(12), detrend=False, return_onesided=False, average='median')",
    "signal.welch(signal.hilbert(x), nperseg=16, return_onesided=False)",
    "signal.periodogram(x, 100)",
    "signal.periodogram(x.T, window='hann', nfft=40, axis=0)",
    "signal.periodogram(v, nfft=128, scaling='spectrum')",
    "signal.csd(x, p[:, :50], nperseg=16, average='median')",
    "signal.coherence(x[1], v, 10, nperseg=16)",
    *(f"signal.spectrogram(x, 10, nperseg=17, mode='{mode}')" for mode in ("psd", "magnitude", "complex")),
    "signal.spectrogram(x.T, nperseg=16, axis=0, scaling='spectrum')",
    *(f"signal.stft(x, 5, nperseg=15, boundary={mode!r})" for mode in ("zeros", "even", "odd", "constant", None)),
    "signal.stft(x.T, nperseg=16, noverlap=5, nfft=32, padded=False, axis=0, scaling='psd', detrend='constant')",
    "signal.ShortTimeFFT.stft(create_stft(), x)",
    "signal.ShortTimeFFT.stft(create_stft(fft_mode='centered', mfft=20, phase_shift=2), x.T, 3, 9, axis=0)",
    "signal.ShortTimeFFT.spectrogram(create_stft(fft_mode='onesided2X', scale_to='psd'), x, detr='linear')",
    "signal.ShortTimeFFT.spectrogram(create_stft(), x, p, padding='odd')",
    "signal.lfilter(B, A, x.T, 0)",
    "signal.lfilter(TAPS, 1, signal.hilbert(x))",
    "signal.lfilter(B, A, x, zi=x[:, 5:8])",
    "signal.sosfilt(SOS, x)",
    "signal.sosfilt(SOS, v, zi=x[:, :2])",
    "signal.sosfilt(SOS, x.T, 0, np.arange(18.0).reshape(3, 2, 3))",
    *(f"signal.filtfilt(B, A, x, padtype={mode!r})" for mode in ("odd", "even", "constant", None)),
    "signal.filtfilt(TAPS, 1, x.T, 0, padlen=4)",
    "signal.sosfiltfilt(SOS, x)",
    *(f"signal.decimate(x, 3, ftype='{kind}', zero_phase={zero})" for kind in ("iir", "fir") for zero in (True, False)),
    "signal.decimate(x.T, 2, 3, axis=0)",
    *(f"signal.resample_poly(x, 2, 3, 1, padtype='{mode}')" for mode in ("constant", "line", "mean", "wrap")),
    "signal.upfirdn(TAPS, x, 3, 2, cval=1.5)",
    *(
        f"signal.{name}({operands}, '{mode}')"
        for name, operands in [("convolve", "v, TAPS"), ("correlate", "v[:20], x[1]"), ("fftconvolve", "x, TAPS[None]")]
        for mode in ("full", "same", "valid")
    ),
    "signal.oaconvolve(x, p, axes=1)",
    *(f"signal.savgol_filter(x, {options})" for options in ("11, 3", "8, 2, 1, 0.1", "7, 2, mode='mirror'")),
    "signal.medfilt(v, 5)",
    "signal.medfilt(x, (1, 7))",
    "signal.wiener(v, 5)",
    "signal.wiener(x, 4)",
    *(
        f"ndimage.{call}, mode='{mode}', cval=0.5)"
        for call in ("gaussian_filter1d(x, 2.2, order=1", "maximum_filter1d(x, 6, origin=1", "median_filter(v, 4")
        for mode in ("reflect", "mirror", "nearest", "wrap", "constant")
    ),
    "ndimage.uniform_filter1d(x.T, 8, 0, origin=-2)",
    "ndimage.convolve1d(x, TAPS, origin=1)",
    "ndimage.correlate1d(x, TAPS, origin=-3)",
    "ndimage.gaussian_filter(x, (0, 30))",
    *(f"ndimage.grey_{name}(x, (1, 4))" for name in ("erosion", "dilation", "opening", "closing")),
    "ndimage.minimum_filter(x, 3)",
    "ndimage.uniform_filter(x, 5, axes=1)",
    "integrate.trapezoid(x.T, dx=0.1, axis=0)",
    "integrate.cumulative_trapezoid(x, np.arange(x.shape[1]) ** 1.1, initial=0)",
    "integrate.simpson(x, dx=0.3)",
    "integrate.simpson(x.T, np.arange(x.shape[1]) ** 1.5, axis=0)",
    *(f"special.{name}(p)" for name in ("erf", "expit", "gammaln", "i0", "entr", "log_expit", "softmax", "logsumexp")),
    "special.xlogy(x, p)",
    "special.boxcox(p, 0.3)",
    *(f"linalg.{name}(x @ x.T / 64)" for name in ("inv", "pinv", "det", "svdvals", "eigvalsh", "expm", "norm")),
    "linalg.svd(linalg.hankel(v[:5], v[4:20]), full_matrices=False)[1]",
    "linalg.eigh(x @ x.T)[0]",
    "linalg.solve(x @ x.T, v[:3])",
    "linalg.solve_toeplitz((p[0, :4], v[:4]), v[4:8])",
    *(f"pywt.wavedec(x, 'db3', '{mode}', 2)" for mode in pywt.Modes.modes),
    "pywt.wavedec(x.T, 'bior2.2', axis=0)",
    "pywt.waverec([*pywt.wavedec(x, 'sym4', level=2)[:2], None], 'sym4')",
    "pywt.idwt(v, x[1], 'db2', 'periodization')",
    "pywt.downcoef('d', v, 'haar', level=2)",
    "pywt.swt(x[:, :64], 'db2', 3)",
    "pywt.swt(x.T[:64], 'sym4', 2, axis=0, trim_approx=True, norm=True)",
    "pywt.cwt(x, [1, 2.5, 30], 'morl', 0.01)",
    "pywt.cwt(x.T, np.arange(1, 4), 'cmor1.5-1.0', axis=0)",
    *(f"pywt.threshold(x, p[0, 0], '{mode}')" for mode in ("soft", "hard", "garrote", "greater", "less")),
    *(f"[n.data for n in pywt.WaveletPacket(x, 'db2').get_level(3, '{order}')]" for order in ("natural", "freq")),
    "[n.data for n in pywt.WaveletPacket(v, 'db2', 'periodization', 2).get_leaf_nodes(True)]",
    "pywt.WaveletPacket(x.T, 'haar', axis=0)['ada'].data",
]
PEAK_CASES = [
    "signal.find_peaks(v, height=p[0, 0] / 9, threshold=0.01, distance=2, prominence=0.2, width=0.5, rel_height=0.7)",
    "signal.find_peaks(v, 100)",
    "signal.peak_prominences(v, signal.find_peaks(v)[0], 9)",
    "signal.peak_widths(v, signal.argrelmax(v)[0])",
]
LIBRARY_CALL = re.compile(r"\b((?:stats|fft|fftpack|signal|ndimage|integrate|special|linalg|pywt)\.[\w.]+)\(")


def evaluate_case(case, x):
    """Return the flattened results of the equivalents if ``x`` is a tensor, and of the originals otherwise."""

    def replace_call(match):
        name = match[1] if match[1].startswith("pywt") else f"scipy.{match[1]}"
        return f"EQUIVALENTS[{name!r}](" if torch.is_tensor(x) else f"{name}("

    names = {"EQUIVALENTS": EQUIVALENTS, "scipy": scipy, "pywt": pywt, "x": x, "v": x[0], "p": x * x + 0.1}
    with set_variable(TRACE, Trace(torch.float64, torch.device("cpu"), StepRecords())):  # records the reads of values
        return flatten_results(eval(LIBRARY_CALL.sub(replace_call, case), CONSTANTS | names))


def flatten_results(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return [leaf for item in value for leaf in flatten_results(item)] if isinstance(value, list | tuple) else [value]


def project_results(results):
    """Return a fixed random linear functional of the real and imaginary parts of all results."""
    generator, total = np.random.default_rng(1), 0
    for result in results:
        result = result if torch.is_tensor(result) else torch.tensor(np.array(result, order="C"))
        weights = generator.standard_normal((*result.shape, 2)).view(complex)[..., 0]
        total = total + (result * torch.as_tensor(weights)).real.sum()
    return total


def assert_results_match(actual_results, expected_results, tolerance):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        actual = actual.numpy(force=True) if torch.is_tensor(actual) else actual
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, atol=tolerance * (np.abs(expected).max(initial=0) + 0.01))


@pytest.mark.parametrize("case", CASES + PEAK_CASES)
def test_equivalent_matches_library_values_and_finite_differences(case):
    for length in (64, 67):
        x, direction = np.random.default_rng(length).standard_normal((2, 3, length))
        tensor = torch.tensor(x, requires_grad=True)
        results = evaluate_case(case, tensor)
        assert_results_match(results, evaluate_case(case, x), 1e-9)
        (gradient,) = torch.autograd.grad(project_results(results), tensor)
        upper, lower = (project_results(evaluate_case(case, x + step * direction)) for step in (1e-6, -1e-6))
        assert (gradient.numpy() * direction).sum() == pytest.approx(float(upper - lower) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_equivalent_runs_under_vmap_in_float32_with_finite_gradient_at_zero(case):
    def compute_tensors(x):
        return [result for result in evaluate_case(case, x) if torch.is_tensor(result)]

    batch = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    results = torch.vmap(compute_tensors)(batch)
    assert {result.dtype for result in results} <= {torch.float32, torch.complex64}
    assert_results_match(
        [r[1] for r in results], [r.numpy() for r in compute_tensors(batch[1].detach().double())], 1e-3
    )
    if not re.match(r"linalg.(inv|solve)", case):
        zeros = torch.zeros_like(batch, requires_grad=True)
        assert torch.autograd.grad(project_results(torch.vmap(compute_tensors)(zeros)), zeros)[0].isfinite().all()


@pytest.mark.parametrize(
    "case",
    [
        "signal.sosfiltfilt(SOS, v)",
        "signal.resample_poly(v, 1, 2)",
        "pywt.dwt(v, 'db4', 'periodization')",
        "signal.savgol_filter(v, 501, 3)",
    ],
)
def test_adjoint_is_exact_for_long_window(case):
    x = np.random.default_rng(0).standard_normal((1, 100_001))
    tensor = torch.zeros(x.shape, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(project_results(evaluate_case(case, tensor)), tensor)
    assert (gradient.numpy() * x).sum() == pytest.approx(float(project_results(evaluate_case(case, x))), rel=1e-7)


def test_final_state_is_accurate_for_narrow_band_filter():
    b, a = signal.butter(4, [0.01, 0.05], "bandpass")
    x, state = np.random.default_rng(0).standard_normal(2048), signal.lfilter_zi(b, a)
    actual = EQUIVALENTS["scipy.signal.lfilter"](b, a, torch.tensor(x), zi=state)
    assert_results_match(actual, signal.lfilter(b, a, x, zi=state), 1e-4)


def test_find_peaks_is_traced_for_examples_with_different_peak_counts():
    def extract_features(windows):
        return np.array([[signal.find_peaks(w, height=w.std())[1]["peak_heights"].mean()] for w in windows])

    sample = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    assert translate_function(extract_features, sample).numerical_steps == ()


def test_wavelet_packet_reconstructs_after_nodes_are_edited():
    def reconstruct_edited(packet):
        packet["ad"] = packet["ad"].data * 2
        packet["dd"].data = np.zeros(packet["dd"].data.shape)
        del packet["aa"]
        return [packet.reconstruct(), *(node.data for node in packet.get_leaf_nodes())]

    x = np.random.default_rng(0).standard_normal(67)
    actual = reconstruct_edited(EQUIVALENTS["pywt.WaveletPacket"](torch.tensor(x), "db2"))
    assert_results_match(actual, reconstruct_edited(pywt.WaveletPacket(x, "db2")), 1e-9)


@pytest.mark.parametrize(
    "case",
    [
        "signal.lfilter(v[:3], 1, v)",
        "signal.filtfilt(B, A, v, method='gust')",
        "signal.welch(v, nperseg=8, detrend=np.negative)",
        "signal.medfilt(x, 3)",
        "signal.convolve(x, x)",
        "stats.tvar(v, (0, 1))",
        "fft.dct(v, 1)",
    ],
)
def test_uncovered_option_raises_not_implemented_error(case):
    with pytest.raises(NotImplementedError):
        evaluate_case(case, torch.ones(3, 64))
