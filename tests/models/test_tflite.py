"""Small flatbuffers, written with LiteRT's schema module. LiteRT is the reference for their translations."""

import pickle

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import shaketable as st
from shaketable.errors import InputError
from shaketable.models.tflite.model import TfliteModel

X = torch.randn(16, 2, 12, generator=torch.Generator().manual_seed(0))
ACTIVATION_SCALE, WEIGHT_SCALE = 0.04, 0.01


class FlatbufferWriter:
    """Writes a chain of operators, with an input shaped (1, 1, 12, 2) and ``form`` "float", "dynamic" or "int8"."""

    def __init__(self, form="float"):
        self.form, self.random = form, np.random.default_rng(0)
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.graph.inputs = self.graph.outputs = [self.add_activation(1, 1, 12, 2)]

    def add_tensor(self, values, scale=0, zero_point=0, is_constant=True):
        self.model.buffers.append(
            schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8) if is_constant else None)
        )
        tensor = schema.TensorT(shape=values.shape, buffer=len(self.model.buffers) - 1)
        tensor.type = getattr(schema.TensorType, values.dtype.name.upper())
        tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point]) if scale else None
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_activation(self, *shape):
        if self.form == "int8":
            return self.add_tensor(np.zeros(shape, np.int8), ACTIVATION_SCALE, -5, is_constant=False)
        return self.add_tensor(np.zeros(shape, np.float32), is_constant=False)

    def add_weights(self, *shape, bias_axis=0):
        """Return a weight and its bias. Every form has the same real values."""
        weight, bias = self.random.integers(-40, 40, shape), self.random.integers(-500, 500, shape[bias_axis])
        bias_scale = ACTIVATION_SCALE * WEIGHT_SCALE
        return [
            self.add_tensor(np.float32(weight * WEIGHT_SCALE))
            if self.form == "float"
            else self.add_tensor(np.int8(weight), WEIGHT_SCALE),
            self.add_tensor(np.int32(bias), bias_scale)
            if self.form == "int8"
            else self.add_tensor(np.float32(bias * bias_scale)),
        ]

    def add_operator(self, name, inputs, shape, options=None):
        """An input is a tensor index, a list of integers, or None for the previous operator's output."""
        inputs = [self.add_tensor(np.int32(item)) if isinstance(item, list) else item for item in inputs]
        inputs = [self.graph.outputs[0] if item is None else item for item in inputs]
        code, self.graph.outputs = getattr(schema.BuiltinOperator, name), [self.add_activation(*shape)]
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, self.graph.outputs, builtinOptions=options)
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        self.graph.operators.append(operator)

    def write_file(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def write_classifier(directory, form):
    writer, strides = FlatbufferWriter(form), {"strideH": 1, "strideW": 2}
    convolution = schema.Conv2DOptionsT(fusedActivationFunction=schema.ActivationFunctionType.RELU, **strides)
    writer.add_operator("CONV_2D", [None, *writer.add_weights(4, 1, 3, 2)], (1, 1, 6, 4), convolution)
    pooling = schema.Pool2DOptionsT(filterHeight=1, filterWidth=3, **strides)
    writer.add_operator("MAX_POOL_2D", [None], (1, 1, 3, 4), pooling)
    writer.add_operator("RESHAPE", [None, [1, 12]], (1, 12))
    writer.add_operator("FULLY_CONNECTED", [None, *writer.add_weights(3, 12)], (1, 3), schema.FullyConnectedOptionsT())
    return writer.write_file(directory / f"{form}.tflite")


def test_quantized_forms_match_float_scores_and_robustness(tmp_path):
    reference = TfliteModel(write_classifier(tmp_path, "float"), X)
    y = reference(X).argmax(1)
    expected = st.evaluate(reference, X, y, st.Linf(0.2)).robust.sum()
    assert 2 < expected < len(X) - 2
    for form in ("dynamic", "int8"):
        path = write_classifier(tmp_path, form)
        model = pickle.loads(pickle.dumps(TfliteModel(path, X)))
        torch.testing.assert_close(model(X), reference(X), atol=0.1, rtol=0)
        assert torch.equal(model(X.clone().requires_grad_()), model(X))
        outcome = st.evaluate(path, X, y, st.Linf(0.2))
        assert outcome.robust.sum() <= expected + 1
        assert (model(torch.as_tensor(outcome.adversarial)).argmax(1) == y).tolist() == outcome.robust.tolist()


DEPTHWISE = schema.DepthwiseConv2DOptionsT(strideH=1, strideW=1, depthMultiplier=2, dilationWFactor=2)
CASES = [
    ("DEPTHWISE_CONV_2D", lambda w: [None, *w.add_weights(1, 1, 4, 4, bias_axis=3)], (1, 1, 12, 4), DEPTHWISE),
    (
        "TRANSPOSE_CONV",
        lambda w: [[1, 1, 24, 3], w.add_weights(3, 1, 3, 2)[0], None],
        (1, 1, 24, 3),
        schema.TransposeConvOptionsT(strideH=1, strideW=2),
    ),
    ("AVERAGE_POOL_2D", [None], (1, 1, 12, 2), schema.Pool2DOptionsT(0, 1, 1, filterWidth=4, filterHeight=1)),
    ("MEAN", [None, [1, 2]], (1, 2), schema.ReducerOptionsT()),
    ("SOFTMAX", [None], (1, 1, 12, 2), schema.SoftmaxOptionsT(beta=0.5)),
    ("MIRROR_PAD", [None, [[0, 0], [0, 0], [2, 1], [0, 0]]], (1, 1, 15, 2), schema.MirrorPadOptionsT(mode=1)),
    (
        "STRIDED_SLICE",
        [None, [0, 0, 9, 1], [1, 1, 0, 2], [1, 1, -3, 1]],
        (1, 1, 4),
        schema.StridedSliceOptionsT(endMask=4, shrinkAxisMask=8),
    ),
]


@pytest.mark.parametrize(("name", "inputs", "shape", "options"), CASES, ids=[case[0] for case in CASES])
def test_operator_matches_litert_at_any_batch_size(tmp_path, name, inputs, shape, options):
    writer = FlatbufferWriter()
    writer.add_operator(name, inputs(writer) if callable(inputs) else inputs, shape, options)
    model = TfliteModel(writer.write_file(tmp_path / "m.tflite"), X)
    assert model.no_gradient_reason is None
    assert model.score_graph.layout.batch_size is None
    torch.testing.assert_close(model.score_graph(X), model(X).flatten(1))


def test_untranslated_operator_is_named(tmp_path):
    writer = FlatbufferWriter()
    writer.add_operator("ATAN2", [None, None], (1, 1, 12, 2))
    model = TfliteModel(writer.write_file(tmp_path / "m.tflite"), X)
    assert model.no_gradient_reason == "the operator tflite.ATAN2 has no translation"


@pytest.mark.parametrize(("length", "message"), [(0, "not a TFLite file"), (200, "may be damaged")])
def test_truncated_file_is_reported(tmp_path, length, message):
    path = write_classifier(tmp_path, "int8")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=message):
        TfliteModel(path, X)


def test_float_graph_has_trainable_weights_and_biases(tmp_path):
    from shaketable.models.adapter import adapt_model
    from shaketable.models.onnx.trainable import make_graphs_trainable

    make_graphs_trainable(model := adapt_model(TfliteModel(write_classifier(tmp_path, "float"), X), X))
    model(X).scores.square().sum().backward()
    assert sorted(weight.numel() for weight in model.parameters() if weight.grad is not None) == [3, 4, 24, 36]
