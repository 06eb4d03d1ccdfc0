"""Feature functions in the styles that users write. Each maps (examples, 1, samples) to (examples, features)."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial, wraps

import numpy as np
import pandas as pd
import scipy.signal
from numpy import log10, sqrt
from numpy.fft import rfft
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats
from sklearn.base import BaseEstimator, TransformerMixin

RATE = 1000.0
BANDS = {"low": (0, 100), "middle": (100, 300), "high": (300, 500)}
TAPS = np.hanning(9) / np.hanning(9).sum()


def compute_vectorized_statistics(windows):
    x = np.asarray(windows, dtype=np.float64)[:, 0, :]
    x = x - x.mean(axis=-1, keepdims=True)
    lower, upper = np.percentile(x, [25, 75], axis=1)
    deviation = np.median(np.abs(x - np.median(x, axis=1, keepdims=True)), axis=1)
    return np.c_[
        x.std(1, ddof=1), np.ptp(x, 1), upper - lower, deviation, np.linalg.norm(x, axis=1), np.sort(x)[:, ::-1][:, :3]
    ]


def compute_rms(x):
    return float(sqrt(np.mean(np.square(x))))


def compute_with_loop(windows):
    rows = []
    for window in windows:
        x = window.ravel().astype(np.float32)
        rms = compute_rms(x)
        crest = max(abs(x)) / rms if rms > 0 else 0.0
        rows.append([rms, crest, math.log(sum(x**2)), max(x.max(), -x.min(), 0.5), float(stats.kurtosis(x)), len(x)])
    return np.array(rows)


def compute_into_buffer(windows):
    features = np.zeros((len(windows), len(BANDS) + 2), dtype=float)
    frequencies = np.fft.rfftfreq(windows.shape[-1], 1 / RATE)
    for index in range(windows.shape[0]):
        power = np.abs(rfft(windows[index, 0] * np.hanning(windows.shape[-1]))) ** 2
        power[0] = 0
        row = features[index]
        for column, (low, high) in enumerate(BANDS.values()):
            is_inside = (frequencies >= low) & (frequencies < high)
            row[column] = np.trapezoid(power[is_inside], frequencies[is_inside])
        features[index][-2] = (frequencies * power).sum() / power.sum()
        features[index, -1] += power[np.argmax(power)]
    features[:, :3] /= features[:, :3].sum(1, keepdims=True)
    return features


def compute_with_branches(windows):
    rows = []
    for (x,) in windows:
        if x[0] > 0:
            x = x[::2]
        elif x[1] > 0:
            x = -x
        peak = int(np.argmax(x[8:-8])) + 8
        rows.append(np.r_[x[x > 0].mean(), x[x < 0].std(), x[peak - 2 : peak + 3].sum(), x[peak]])
    return np.vstack(rows)


STATISTICS = {
    "mean": np.mean,
    "skew": stats.skew,
    "upper": partial(np.quantile, q=0.9),
    "rms": lambda x: compute_rms(x),
}


def compute_frame_of_rows(windows):
    rows = [{name: function(window[0]) for name, function in STATISTICS.items()} for window in windows]
    frame = pd.DataFrame(rows)
    frame["ratio"] = frame["upper"] / frame["rms"]
    return frame.replace([np.inf, -np.inf], np.nan).fillna(0)


def compute_series_statistics(windows):
    columns = defaultdict(list)
    for window in windows:
        series = pd.Series(window[0])
        for name, value in {
            "std": series.std(),
            "skew": series.skew(),
            "kurt": series.kurt(),
            "rolling": series.abs().rolling(8).mean().max(),
            "derived": (series**2).std(),
            "lag": series.autocorr(2),
        }.items():
            columns[name].append(value)
    return pd.DataFrame(columns).to_numpy()


def compute_frame_of_windows(windows):
    frame = pd.DataFrame(np.tile(windows[:, 0], 2))
    applied = frame.apply(lambda row: pd.Series({"std": row.std(), "peak": row.abs().max()}), axis=1)
    return pd.concat([applied, frame.kurt(axis=1)], axis=1)


def compute_along_axis(windows):
    import numpy
    from scipy.signal import hilbert

    def describe(x):
        envelope = numpy.abs(hilbert(numpy.convolve(x, TAPS, mode="same")))
        correlation = numpy.correlate(x, x, "full")[len(x) - 1 :]
        slope, _ = numpy.polyfit(numpy.arange(len(x)), numpy.cumsum(x), 1)
        return envelope.var(), correlation[3] / correlation[0], slope, numpy.gradient(x).std(), numpy.diff(x, 2).var()

    return numpy.apply_along_axis(describe, -1, windows).reshape(len(windows), -1)


def compute_segments(windows):
    frames = sliding_window_view(windows.squeeze(1), 32, axis=-1)[:, ::16]
    energies = np.einsum("bfs,bfs->bf", frames, frames)
    parts = [np.clip(part, -1, 1).mean(-1) for part in np.array_split(windows[:, 0], 3, axis=1)]
    largest = np.partition(energies, -2, axis=1)[:, -2:].sum(1)
    padded = np.pad(energies, ((0, 0), (1, 1)), mode="edge")
    return np.stack([*parts, largest, log10(np.nan_to_num(padded)).mean(1)], axis=1)


def compute_after_squeeze(windows):
    x = np.squeeze(windows)
    return np.hstack([x.std(axis=1)[:, None], np.abs(x).max(axis=1)[:, None]])


def compute_linear_algebra(windows):
    rows = []
    for (x,) in windows:
        lagged = np.column_stack([x[lag : lag - 4] for lag in range(4)])
        coefficients = np.linalg.lstsq(lagged, x[4:], rcond=None)[0]
        values = np.linalg.svd(lagged, compute_uv=False), np.linalg.eigvalsh(np.cov(lagged.T))
        rows.append(
            [*coefficients, *np.concatenate(values), np.corrcoef(x[1:], x[:-1])[0, 1], statistics.stdev(x.tolist())]
        )
    return rows


def compute_spectral_entropy(windows):
    power = np.abs(np.fft.fft(windows[:, 0])) ** 2
    power[:, :2] = 0
    power /= power.sum(axis=1)[:, np.newaxis]
    with np.errstate(all="ignore"):
        terms = np.where(power > 0, power * np.log2(power), 0)
    ratio = np.divide(power[:, 3], power[:, 4], out=np.zeros(len(power)), where=power[:, 4] != 0)
    return np.array([-terms.sum(1), np.sqrt(power).sum(1), ratio]).T


@lru_cache
def design_filter(cutoff):
    return scipy.signal.butter(4, cutoff, fs=RATE, output="sos")


def validate_input(method):
    @wraps(method)
    def validated(self, windows):
        if not isinstance(windows, np.ndarray) or not np.all(np.isfinite(windows)):
            raise ValueError("windows must be a finite array")
        return method(self, windows)

    return validated


@dataclass
class Band:
    cutoff: float

    def __call__(self, x):
        return scipy.signal.sosfiltfilt(design_filter(self.cutoff), x)


class BaseExtractor(TransformerMixin, BaseEstimator):
    def transform(self, windows):
        self.last_windows_ = windows
        return np.asarray([self.describe(window[0]) for window in windows])


class BandExtractor(BaseExtractor):
    def __init__(self, cutoffs=(100, 200)):
        self.cutoffs = cutoffs

    @property
    def bands(self):
        return [Band(cutoff) for cutoff in self.cutoffs]

    @staticmethod
    def compute_level(x):
        return 20 * math.log10(compute_rms(x))

    def describe(self, x):
        return [self.compute_level(band(x)) for band in self.bands]

    @validate_input
    def transform(self, windows):
        return super().transform(windows) / 10


def compute_counts(windows):
    rows = []
    for (x,) in windows:
        counts, _ = np.histogram(x, bins=8)
        probabilities = counts / counts.sum()
        probabilities = probabilities[probabilities > 0]
        spectrum = np.abs(np.fft.rfft(x))
        rows.append(
            [
                np.sum(np.diff(np.sign(x)) != 0),
                len(np.where(np.diff(np.signbit(x)))[0]),
                ((x[:-1] * x[1:]) < 0).mean(),
                np.count_nonzero((x > 0.5) & (x < 2)),
                np.sum(np.abs(x) > 2 * x.std()),
                -np.sum(probabilities * np.log(probabilities)),
                np.fft.rfftfreq(len(x), 1 / RATE)[spectrum.argmax()],
            ]
        )
    return np.array(rows, dtype=np.float32)


def compute_peak_heights(windows):
    rows = []
    for (x,) in windows:
        peaks, properties = scipy.signal.find_peaks(x, height=1)
        rows.append([x[peaks].mean(), properties["peak_heights"].std()])
    return np.array(rows)


def compute_wavelet_energies(windows):
    import pywt

    rows = []
    for (x,) in windows:
        tree = pywt.WaveletPacket(x, "db2", maxlevel=2)
        energies = [np.sum(node.data**2) for node in tree.get_level(2, "freq")]
        rows.append(
            [*energies, tree["ad"].data.std(), *(np.abs(part).mean() for part in pywt.wavedec(x, "sym4", level=2))]
        )
    return np.array(rows)


def compute_short_time_spectrum(windows):
    transform = scipy.signal.ShortTimeFFT(np.hanning(16), 8, RATE)
    return np.log(transform.spectrogram(windows[:, 0]).mean(-1))


EXACT_STYLES = [
    compute_vectorized_statistics,
    compute_with_loop,
    compute_into_buffer,
    compute_with_branches,
    compute_frame_of_rows,
    compute_series_statistics,
    compute_frame_of_windows,
    compute_along_axis,
    compute_segments,
    compute_after_squeeze,
    compute_linear_algebra,
    compute_spectral_entropy,
    BandExtractor().transform,
    compute_counts,
    compute_peak_heights,
    compute_wavelet_energies,
    compute_short_time_spectrum,
]
