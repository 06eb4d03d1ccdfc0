"""Compares the robust accuracy of a reference network with that of its int8 forms, on simulated bearings.

Quantisation should not make a model look more robust. Exits 1 if a form exceeds the float model by over three examples,
or has a diagnostic.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization
from tabulate import tabulate

import shaketable as st
from shaketable.data.bearing_sim import bearing_sim
from shaketable.models import reference

MAX_EXCESS_COUNT = 3


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, input_name, x):
        self.batches = ({input_name: batch.numpy()} for batch in x.split(64))

    def get_next(self):
        return next(self.batches, None)


def write_forms(network, calibration, directory):
    """Return the path of the float graph and of each int8 form, by name."""
    paths = {name: directory / f"{name}.onnx" for name in ("float", "QDQ", "QOperator", "dynamic")}
    st.export_onnx(network, paths["float"], calibration)
    model = onnx.load(paths["float"])
    model.graph.ClearField("value_info")  # the quantiser transposes weights, and fails on their recorded shapes
    onnx.save(model, paths["float"])
    for name in ("QDQ", "QOperator"):
        options = {"quant_format": quantization.QuantFormat[name], "activation_type": quantization.QuantType.QUInt8}
        reader = CalibrationReader(model.graph.input[0].name, calibration)
        quantization.quantize_static(paths["float"], paths[name], reader, **options)
    quantization.quantize_dynamic(paths["float"], paths["dynamic"])
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=["cnn", "mlp", "wdcnn"], default="wdcnn")
    parser.add_argument("--steps", type=int, default=300, help="training steps")
    parser.add_argument("--count", type=int, default=60, help="examples to attack")
    parser.add_argument("--eps", type=float, default=0.002, help="the L-infinity budget")
    options = parser.parse_args()

    data, generator = bearing_sim(), torch.Generator().manual_seed(0)
    network = getattr(reference, options.network)(data, generator, steps=options.steps).eval()
    indices = torch.randperm(len(data.test.x), generator=generator)[: options.count]
    calibration = data.train.x[torch.randperm(len(data.train.x), generator=generator)[:256]]
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, path in write_forms(network, calibration, Path(directory)).items():
            start = time.process_time()
            outcome = st.evaluate(path, data.test.x[indices], data.test.y[indices], st.Linf(options.eps))
            rows.append([name, int(outcome.robust.sum()), time.process_time() - start, ", ".join(outcome.diagnostics)])
    print(tabulate(rows, ["form", f"robust of {len(indices)}", "CPU seconds", "diagnostics"], floatfmt=".1f"))
    return int(any(count > rows[0][1] + MAX_EXCESS_COUNT or diagnostics for _, count, _, diagnostics in rows))


if __name__ == "__main__":
    sys.exit(main())
