"""The models that `interfaces.py` times: one network in five formats, feature pipelines, detectors and a regressor.

python benchmarks/interface_models.py DIRECTORY KIND CALL ...    # prints each call's seconds, after `prepare_models`
"""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy import signal, stats
from torch import nn

import shaketable as st

SNR_DB = {"evaluate": 30, "safety_margin": 30, "assert_robust": 45, "prove": 60}
"""The assertion is meant to pass, since a failing one stops after its first search."""
CONVOLUTIONS = (1, 12, 32, 8), (12, 24, 5, 2), (24, 24, 5, 2)
"""Input channels, output channels, kernel size and stride."""


class Network(nn.Module):
    def __init__(self, output_count=10):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv1d(*sizes) for sizes in CONVOLUTIONS)
        self.head = nn.Linear(24, output_count)

    def forward(self, x):
        for convolution in self.convolutions:
            x = convolution(x).relu()
        return self.head(x.mean(2))


def extract_features(windows):
    x = windows[:, 0]
    power = signal.welch(x, nperseg=128)[1][:, 1:].reshape(len(x), 16, 4).sum(2)
    envelope = np.abs(signal.hilbert(x))
    return np.column_stack([np.log(power), stats.kurtosis(x, axis=1), envelope.max(1) / envelope.mean(1)])


def train_network(x, targets, output_count, compute_loss):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((network := Network(output_count)).parameters(), 5e-3)
    for _ in range(600):
        batch = torch.randint(len(x), (32,))
        optimizer.zero_grad()
        compute_loss(network(x[batch]), targets[batch]).backward()
        optimizer.step()
    return network.eval()


def write_tflite(network, length, path):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    graph = schema.SubGraphT(tensors=[], operators=[])
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[graph], buffers=[schema.BufferT()])

    def add_tensor(values, is_constant=True):
        model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8) if is_constant else None))
        dtype = getattr(schema.TensorType, values.dtype.name.upper())
        graph.tensors.append(schema.TensorT(shape=values.shape, type=dtype, buffer=len(model.buffers) - 1))
        return len(graph.tensors) - 1

    def add_operator(name, constants, shape, options):
        inputs = [graph.outputs[0], *(add_tensor(constant.detach().numpy()) for constant in constants)]
        graph.outputs, code = [add_tensor(np.zeros(shape, np.float32), False)], getattr(schema.BuiltinOperator, name)
        operator = schema.OperatorT(len(model.operatorCodes), inputs, graph.outputs, builtinOptions=options)
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
        graph.operators.append(operator)

    graph.inputs = graph.outputs = [add_tensor(np.zeros((1, 1, length, 1), np.float32), False)]
    for layer, (_, channel_count, size, stride) in zip(network.convolutions, CONVOLUTIONS, strict=True):
        length = (length - size) // stride + 1
        options = schema.Conv2DOptionsT(schema.Padding.VALID, stride, 1, schema.ActivationFunctionType.RELU)
        add_operator("CONV_2D", [layer.weight.mT[:, None], layer.bias], (1, 1, length, channel_count), options)
    add_operator("MEAN", [torch.tensor([1, 2], dtype=torch.int32)], (1, 24), schema.ReducerOptionsT())
    add_operator("FULLY_CONNECTED", network.head.parameters(), (1, 10), schema.FullyConnectedOptionsT())
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())


def write_keras(network, length, path):
    from shaketable.models.keras_model import import_keras

    keras = import_keras()
    convolutions = [keras.layers.Conv1D(*sizes[1:], activation="relu") for sizes in CONVOLUTIONS]
    head = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(10, activation="softmax")]
    model = keras.Sequential([keras.Input((length, 1)), *convolutions, *head])
    model.set_weights([weight.detach().numpy().T for weight in network.parameters()])
    model.save(path)


def prepare_models(data, directory):
    """Write the networks and the examples. The severity to regress is the fault's size class, from 0 to 3."""
    from integer_models import write_forms

    directory.mkdir(parents=True, exist_ok=True)
    x, y = data.train.x, data.train.y
    network = train_network(x, y, 10, nn.functional.cross_entropy)
    regressor = train_network(x, compute_severities(y)[:, None], 1, nn.functional.mse_loss)
    torch.save(network.state_dict(), directory / "network.pt")
    torch.save(regressor.state_dict(), directory / "regressor.pt")
    write_forms(nn.Sequential(network, nn.Softmax(1)), x[::8], directory)
    write_tflite(network, x.shape[-1], directory / "network.tflite")
    write_keras(network, x.shape[-1], directory / "network.keras")
    np.savez(directory / "train.npz", x=x[::4], y=y[::4])
    np.savez(directory / "test.npz", x=data.test.x, y=data.test.y, groups=data.test.groups)


def compute_severities(labels):
    return (labels > 0) * (1.0 + (labels - 1) % 3)


def load_model(kind, directory):
    """Return the model, and its options for `evaluate`."""
    files = {"onnx": "float.onnx", "int8": "QDQ.onnx", "tflite": "network.tflite", "keras": "network.keras"}
    if kind in files:
        return directory / files[kind], {"healthy": [0]}
    if kind in ("torch", "scores-only", "alarm-rule", "sensor-fault", "regression"):
        network = Network(1 if kind == "regression" else 10)
        network.load_state_dict(torch.load(directory / ("regressor.pt" if kind == "regression" else "network.pt")))
        options = {"scores-only": {"access": "scores"}, "alarm-rule": {"alarm_rule": (2, 2)}}.get(kind, {})
        regression = {"output_kind": "regression", "tolerance": 0.75}
        return network.eval(), regression if kind == "regression" else {"healthy": [0], **options}

    from sklearn.ensemble import RandomForestClassifier
    from sklearn.neighbors import LocalOutlierFactor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    with np.load(directory / "train.npz") as train:
        features, y = extract_features(train["x"]), train["y"]
    options = {"healthy": [0], "features": extract_features}
    if kind == "novelty":
        return make_pipeline(StandardScaler(), LocalOutlierFactor(8, novelty=True)).fit(features[y == 0]), options
    if kind == "xgboost":
        from xgboost import XGBClassifier

        return XGBClassifier(n_estimators=30, n_jobs=1).fit(features, y), options
    if kind == "lightgbm":
        from lightgbm import LGBMClassifier

        return LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1).fit(features, y), options
    return RandomForestClassifier(random_state=0).fit(features, y), options


def time_call(call, kind, directory):
    """Return the seconds of `call`, such as "evaluate-small", and its result in a few words."""
    function_name, size = call.split("-")
    model, options = load_model(kind, directory)
    with np.load(directory / "test.npz") as test:
        x, y, groups = test["x"], test["y"], test["groups"]
    # The first windows of a recording, which an alarm rule needs to be consecutive: 20 or 190 in all.
    ranks = np.tril(groups[:, None] == groups).sum(1)
    is_selected = (ranks <= 2) & (groups % 2 == 0) if size == "small" else ranks <= 10
    x, y, groups = x[is_selected], y[is_selected], groups[is_selected]
    y = compute_severities(y) if kind == "regression" else (y > 0).astype(int) if kind == "novelty" else y
    if kind == "sensor-fault":  # a gain fault on standardised windows is inconclusive
        x = x * np.linspace(0.9, 1.1, len(x), dtype=x.dtype)[:, None, None]
    threat = st.SensorFault("gain", limit=0.2) if kind == "sensor-fault" else st.SNR(SNR_DB[function_name])
    options |= {"groups": groups} | ({"at_least": 0.01, "run_length": 1} if function_name == "assert_robust" else {})
    start_time = time.perf_counter()
    try:
        result = getattr(st, function_name)(model, x, y, threat, **options)
    except AssertionError as error:
        return time.perf_counter() - start_time, str(error).partition(":")[0]
    seconds = time.perf_counter() - start_time
    if function_name == "safety_margin":
        return seconds, f"median {np.median(result.scale):.3g}"
    if function_name == "prove":
        return seconds, f"{result.proved.sum()} proved"
    return seconds, ", ".join(
        [f"{result.robust[result.applies].sum()} of {result.examples} robust", *result.diagnostics]
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    for name in sys.argv[3:]:
        print(json.dumps(time_call(name, sys.argv[2], Path(sys.argv[1]))), flush=True)
