"""The `lipschitz` model on real recordings: clean and proved accuracy, timings, and the tightness of its proof.

    python benchmarks/lipschitz.py DIRECTORY [--seeds 0 1 2] [--attacked 100] [--timings]

DIRECTORY holds cwru/ (loads of 0 and 1 hp) and uestc/ (N, B, I and O at 1000 and 1200 rpm, as in N_1000_1.mat).
Times are processor time on one core. The tightness is the proved radius over the smallest successful attack's.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat

import shaketable as st
from shaketable.core.seeding import seed_generators
from shaketable.data.cwru import cwru
from shaketable.data.recordings import Recording
from shaketable.data.splits import windowed
from shaketable.models.lipschitz.training import lipschitz
from shaketable.models.reference import wdcnn

THREAT = st.SNR(20)
SCALE_OF_15_DB = 10 ** (5 / 20)


def load_uestc(directory):
    """Train at 1000 rpm and test at 1200 rpm."""
    recordings = []
    for label in "NBIO":
        for speed, split in ((1000, "train"), (1200, "test")):
            signal = loadmat(directory / f"{label}_{speed}_1.mat")["Data"].reshape(1, -1).astype(np.float32)
            recordings.append(Recording(f"{label}_{speed}", label, signal, 20_000.0, split=split))
    return windowed(recordings, window=2048, classes=list("NBIO"), healthy=["N"], description="UESTC")


def time_call(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def measure_tightness(model, test, count):
    sample = test[torch.linspace(0, len(test) - 1, count).long()]
    proved = st.prove(model, sample.x, sample.y, THREAT).scale
    attacked = st.safety_margin(model, sample.x, sample.y, THREAT).scale
    assert (proved <= attacked).all(), "an example is proved beyond a signal that breaks it"
    low, median = np.quantile(proved[attacked > 0] / attacked[attacked > 0], [0.1, 0.5])
    return f"proved / attacked radius: median {median:.3f}, lowest tenth below {low:.3f}"


def measure_timings(model, data):
    batch = data.test[torch.arange(1000) % len(data.test)]
    with seed_generators(0) as generator:
        plain = wdcnn(data, generator, steps=1)
    with torch.no_grad():
        inference, baseline = (min(time_call(network, batch.x)[1] for _ in range(5)) for network in (model, plain))
    proving = min(time_call(st.prove, model, batch.x, batch.y, THREAT)[1] for _ in range(3))
    with tempfile.TemporaryDirectory() as directory:
        st.export_onnx(model, path := Path(directory, "model.onnx"), batch.x[:8])
        exported = st.prove(path, data.test.x, data.test.y, THREAT).share
    return (
        f"1,000 windows: inference {inference:.3f} s (wdcnn {baseline:.3f} s), proof {proving:.2f} s; "
        f"the ONNX file is proved on {exported:.1%}"
    )


def main(directory, seeds, attacked, timings):
    torch.set_num_threads(1)
    loaders = {
        "CWRU by time": lambda: cwru(path=directory / "cwru"),
        "CWRU at a held-out load": lambda: cwru(path=directory / "cwru", split="load", hold_out=1),
        "UESTC at a held-out speed": lambda: load_uestc(directory / "uestc"),
    }
    for name, load_data in loaders.items():
        data = load_data()
        for seed in seeds:
            with seed_generators(seed) as generator:
                model, seconds = time_call(lipschitz, data, generator)
            scale = st.prove(model, data.test.x, data.test.y, THREAT).scale
            accuracy = (model(data.test.x).argmax(1) == data.test.y).float().mean()
            print(
                f"{name}, {len(scale)} windows, seed {seed}: clean {accuracy:.1%}, proved {(scale >= 1).mean():.1%} "
                f"at 20 dB and {(scale >= SCALE_OF_15_DB).mean():.1%} at 15 dB, trained in {seconds:.0f} s",
                flush=True,
            )
        if attacked:
            print(f"  {measure_tightness(model, data.test, attacked)}", flush=True)
        if timings:
            print(f"  {measure_timings(model, data)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--attacked", type=int, default=100, help="the number of windows for the tightness; 0 for none")
    parser.add_argument("--timings", action="store_true")
    main(**vars(parser.parse_args()))
