"""`auto` beside ART's HopSkipJump, on feature pipelines in a dozen styles, and one with a step that has no translation.

pip install adversarial-robustness-toolbox PyWavelets xgboost lightgbm
python benchmarks/pipelines.py [CWRU_DIRECTORY] [--only welch-lightgbm ...] [--skip-art]

Without a directory, the bearings are simulated. Each figure is the number of windows that the fitted pipeline itself
still classifies correctly. ART has no gradient through feature code, so its attacks that apply are query attacks.
HopSkipJump starts from the nearest training window of another class. Its default of 50 iterations takes about half an
hour, so it runs 8 here, and its time is printed beside that of `auto`.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pywt
import torch
from lightgbm import LGBMClassifier
from networks import load_z_scored_cwru
from scipy import fft, linalg, ndimage, signal, stats
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, IsolationForest
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, PowerTransformer, RobustScaler, StandardScaler
from sklearn.svm import SVC, OneClassSVM
from tabulate import tabulate
from xgboost import XGBClassifier

import shaketable as st
from shaketable.data.bearing_sim import bearing_sim

RATE = 12_000
BAND_EDGES = [50, 400, 900, 1600, 2400, 3200, 4200, 5600]
FILTER_BANK = [signal.butter(4, BAND_EDGES[i : i + 2], "band", fs=RATE, output="sos") for i in range(7)]


def extract_statistics_in_loop(windows):
    rows = []
    for window in windows:
        x = window[0]
        rms, mean_abs = np.sqrt(np.mean(x**2)), np.mean(np.abs(x))
        crossing_rate = np.sum(np.diff(np.sign(x)) != 0) / len(x)
        mobility = np.std(np.diff(x)) / np.std(x)
        rows.append([rms / mean_abs, np.ptp(x) / rms, stats.kurtosis(x), stats.skew(x), crossing_rate, mobility])
    return np.array(rows)


def extract_packet_energies(windows):
    packet = pywt.WaveletPacket(windows[:, 0], "db4", maxlevel=4)
    energies = np.stack([np.sum(node.data**2, axis=-1) for node in packet.get_level(4, "freq")], axis=1)
    return np.log(energies / energies.sum(axis=1, keepdims=True))


def extract_filter_bank_features(windows):
    bands = [signal.sosfiltfilt(sos, windows[:, 0]) for sos in FILTER_BANK]
    return np.column_stack([np.log(band.std(1)) for band in bands] + [stats.kurtosis(band, 1) for band in bands])


def extract_stft_statistics(windows):
    level = 20 * np.log10(np.abs(signal.stft(windows[:, 0], RATE, nperseg=64)[2]) + 1e-3)
    return np.hstack([level.mean(-1), level.std(-1)])


def extract_welch_bands(windows):
    frequencies, power = signal.welch(windows[:, 0], RATE, nperseg=256)
    masks = [(frequencies >= low) & (frequencies < low + 375) for low in range(0, 6000, 375)]
    return np.log10(np.column_stack([np.trapezoid(power[:, mask], frequencies[mask]) for mask in masks]))


def extract_table(windows):
    rows = []
    for x in windows[:, 0]:
        amplitude, frequencies = np.abs(fft.rfft(x * np.hanning(len(x)))), fft.rfftfreq(len(x), 1 / RATE)
        weights = amplitude / amplitude.sum()
        centroid = np.sum(frequencies * weights)
        rows.append(
            {
                "centroid": centroid,
                "spread": np.sqrt(np.sum((frequencies - centroid) ** 2 * weights)),
                "entropy": stats.entropy(weights),
                "crest": np.abs(x).max() / x.std(),
                "iqr": np.percentile(x, 75) - np.percentile(x, 25),
            }
        )
    return pd.DataFrame(rows)


def extract_cepstrum(windows):
    return fft.dct(np.log(signal.periodogram(windows[:, 0], window="hann")[1] + 1e-4), norm="ortho")[:, 1:25]


def extract_autoregression(windows):
    coefficients = []
    for x in windows[:, 0]:
        correlation = np.array([x[lag:] @ x[: len(x) - lag] for lag in range(9)])
        coefficients.append(np.linalg.solve(linalg.toeplitz(correlation[:-1]), correlation[1:]))
    return np.vstack(coefficients)


def extract_wavelet_statistics(windows):
    levels = pywt.wavedec(windows[:, 0], "sym5", level=4)
    return np.column_stack([np.log(f(np.abs(level), axis=1)) for level in levels for f in (np.mean, np.median, np.max)])


def extract_morphology(windows):
    """Grey-scale morphology has no translation, so that step is differentiated numerically."""
    ranges = ndimage.morphological_gradient(windows[:, 0], size=(1, 3))
    return np.column_stack(
        [ranges.mean(1), ranges.std(1), stats.skew(ranges, 1), np.log(stats.kurtosis(ranges, 1) + 3)]
    )


class EnvelopeBands(TransformerMixin, BaseEstimator):
    def __init__(self, band_count=16):
        self.band_count = band_count

    def fit(self, windows, y=None):
        self.taps_ = signal.firwin(65, [2000, 5000], pass_zero=False, fs=RATE)
        self.baseline_ = self.compute_bands(windows).mean(axis=0)
        return self

    def transform(self, windows):
        return self.compute_bands(windows) - self.baseline_

    def compute_bands(self, windows):
        envelope = np.abs(signal.hilbert(signal.lfilter(self.taps_, 1, windows[:, 0])))
        spectrum = np.abs(np.fft.rfft(signal.detrend(envelope)))[:, 1:129]
        return np.log1p(np.stack([part.mean(axis=1) for part in np.split(spectrum, self.band_count, axis=1)], axis=1))


def build_pipeline(extract_features, *steps):
    return make_pipeline(FunctionTransformer(extract_features), *steps)


PIPELINES = {
    "loop-extra-trees": build_pipeline(extract_statistics_in_loop, ExtraTreesClassifier(40, random_state=0)),
    "packets-neighbors": build_pipeline(extract_packet_energies, StandardScaler(), KNeighborsClassifier()),
    "filter-bank-boosting": build_pipeline(
        extract_filter_bank_features, HistGradientBoostingClassifier(max_iter=20, random_state=0)
    ),
    "stft-mlp": build_pipeline(
        extract_stft_statistics, StandardScaler(), PCA(16), MLPClassifier(32, max_iter=400, random_state=0)
    ),
    "welch-lightgbm": build_pipeline(extract_welch_bands, LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1)),
    "table-columns-logistic": build_pipeline(
        extract_table,
        make_column_transformer((PowerTransformer(), ["crest", "iqr"]), remainder=RobustScaler()),
        LogisticRegression(C=10, max_iter=500),
    ),
    "cepstrum-svm-search": build_pipeline(
        extract_cepstrum, GridSearchCV(make_pipeline(MinMaxScaler(), SVC()), {"svc__C": [1, 10]}, cv=2)
    ),
    "autoregression-lda": build_pipeline(extract_autoregression, LinearDiscriminantAnalysis()),
    "wavelets-xgboost": build_pipeline(extract_wavelet_statistics, XGBClassifier(n_estimators=20, n_jobs=1)),
    "class-union-bayes": make_pipeline(
        make_union(EnvelopeBands(), FunctionTransformer(extract_welch_bands)), SelectKBest(k=20), GaussianNB()
    ),
    "packets-one-class-svm": build_pipeline(
        extract_packet_energies, StandardScaler(), OneClassSVM(nu=0.05, gamma=0.005)
    ),
    "welch-isolation-forest": build_pipeline(
        extract_welch_bands, IsolationForest(n_estimators=50, contamination=0.02, random_state=0)
    ),
    "morphology-svm": build_pipeline(extract_morphology, StandardScaler(), SVC(C=10)),
}


def predict_indices(pipeline, x):
    """An outlier detector's classes are 0 for healthy and 1 for damaged."""
    labels = pipeline.predict(x)
    return labels if hasattr(pipeline, "classes_") else (labels < 0).astype(int)


def run_hop_skip_jump(pipeline, x, y, train_x, iteration_count):
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import BlackBoxClassifier

    identity, train_y = np.eye(len(getattr(pipeline, "classes_", "01"))), predict_indices(pipeline, train_x)
    classifier = BlackBoxClassifier(
        lambda batch: identity[predict_indices(pipeline, batch)], x.shape[1:], len(identity)
    )
    distances = torch.cdist(torch.tensor(x[:, 0]), torch.tensor(train_x[:, 0])).numpy()
    starts = train_x[np.where(y[:, None] == train_y, np.inf, distances).argmin(1)]
    attack = HopSkipJump(classifier, batch_size=512, max_iter=iteration_count, init_eval=50, verbose=False)
    np.random.seed(0)  # noqa: NPY002
    return attack.generate(x, x_adv_init=starts)


def count_robust(pipeline, x, y, adversarial, snr_db):
    """A perturbation above the budget is scaled down to it."""
    delta = np.nan_to_num(adversarial - x)
    radius, size = np.linalg.norm(x, axis=2) * 10 ** (-snr_db / 20), np.linalg.norm(delta, axis=2)
    projected = x + delta * np.minimum(1, 1.0001 * radius / size.clip(1e-30))[..., None]
    return int(((predict_indices(pipeline, x) == y) & (predict_indices(pipeline, projected) == y)).sum())


def measure_pipeline(name, train, test, healthy, options):
    pipeline, train_x, x, y = PIPELINES[name], train.x.numpy(), test.x.numpy(), test.y.numpy()
    if pipeline[-1].__sklearn_tags__().estimator_type == "outlier_detector":
        pipeline.fit(train_x[np.isin(train.y, healthy)])
        y = (~np.isin(y, healthy)).astype(int)
    else:
        pipeline.fit(train_x, train.y.numpy())
    start = time.perf_counter()
    outcome = st.evaluate(pipeline, x, y, st.SNR(options.snr_db))
    seconds = time.perf_counter() - start
    row = {"pipeline": name, "clean": count_robust(pipeline, x, y, x, options.snr_db)}
    row |= {"auto": count_robust(pipeline, x, y, outcome.adversarial, options.snr_db), "auto, s": seconds}
    if not options.skip_art:
        start = time.perf_counter()
        adversarial = run_hop_skip_jump(pipeline, x, y, train_x, options.iterations)
        seconds = time.perf_counter() - start
        row |= {"HopSkipJump": count_robust(pipeline, x, y, adversarial, options.snr_db), "HopSkipJump, s": seconds}
    print(row, *outcome.diagnostics.values(), flush=True)
    return row | {"diagnostics": ", ".join(outcome.diagnostics)}


def select_evenly(examples, count):
    return examples[torch.linspace(0, len(examples) - 1, min(count, len(examples))).long()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cwru", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--examples", type=int, default=20)
    parser.add_argument("--snr-db", type=float, default=35)
    parser.add_argument("--iterations", type=int, default=8, help="of HopSkipJump, whose own default is 50")
    parser.add_argument("--skip-art", action="store_true")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")

    data = bearing_sim() if options.cwru is None else load_z_scored_cwru(options.cwru)
    train, test = select_evenly(data.train, 400), select_evenly(data.test, options.examples)
    rows = [measure_pipeline(name, train, test, data.healthy, options) for name in options.only]
    totals = {key: sum(row[key] for row in rows) for key in rows[0] if key not in ("pipeline", "diagnostics")}
    print(f"{len(test)} {'simulated' if data.simulated else 'recorded'} windows at {options.snr_db:g} dB")
    print(tabulate([*rows, {"pipeline": "total"} | totals], "keys", "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
