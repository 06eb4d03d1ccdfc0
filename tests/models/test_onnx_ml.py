"""ONNX's ML operators other than trees, against onnxruntime."""

import numpy as np
import pytest
import torch
from sklearn import impute, preprocessing, svm

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from skl2onnx import to_onnx  # noqa: E402

from shaketable.models.onnx.operators.ml import expose_svm_logits  # noqa: E402
from shaketable.models.onnx.translation import Translation  # noqa: E402
from shaketable.models.translation import set_relaxation_width  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

TRAINING_SET, INPUTS = np.random.default_rng(0).normal(size=(2, 120, 4)).astype(np.float32)


def compare_outputs(model, inputs=INPUTS):
    """Compare every output with onnxruntime's, and return onnxruntime's."""
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": inputs})
    x = torch.tensor(inputs)
    for info, expected in zip(model.graph.output, outputs, strict=True):
        actual = Translation(model, "X", info.name, x[:2], None)(x)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    return outputs


@pytest.mark.parametrize("class_count", [2, 3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": "poly", "decision_function_shape": "ovo"},
        {"kernel": "sigmoid"},
        {"kernel": "linear", "probability": True},
    ],
    ids=str,
)
def test_svm_classifier_outputs_and_logits(options, class_count):
    labels = TRAINING_SET[:, :class_count].argmax(1)
    classifier = svm.SVC(random_state=0, **options).fit(TRAINING_SET, 10 * labels)
    model = to_onnx(classifier, INPUTS[:1], options={"zipmap": False})
    expected = compare_outputs(model)[0]

    x = torch.tensor(INPUTS, requires_grad=True)
    translation = Translation(expose_svm_logits(model, "label"), "X", "label", x[:2].detach(), None)
    np.testing.assert_array_equal(10 * translation(x).argmax(1), expected)
    with set_relaxation_width(0.3):
        logits = translation(x)
    assert torch.autograd.grad(logits[:, 0].sum(), x)[0].abs().amax(1).min() > 0


@pytest.mark.parametrize(
    "estimator",
    [
        svm.SVR(),
        svm.NuSVR(kernel="linear"),
        svm.OneClassSVM(),
        preprocessing.Binarizer(threshold=0.2),
        preprocessing.PowerTransformer(),
    ],
    ids=str,
)
def test_regressor_and_transformer_outputs(estimator):
    model = to_onnx(estimator.fit(TRAINING_SET, TRAINING_SET[:, 0]), INPUTS[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    compare_outputs(model)
    assert expose_svm_logits(model, model.graph.output[0].name) is None


def test_imputer_replaces_missing_values():
    model = to_onnx(impute.SimpleImputer().fit(TRAINING_SET), INPUTS[:1])
    compare_outputs(model, np.where(INPUTS > 1, np.nan, INPUTS))


@pytest.mark.parametrize(
    "node",
    [
        'Y = com.microsoft.CDist <metric = "euclidean"> (X, points)',
        'Y = com.microsoft.CDist <metric = "sqeuclidean"> (X, points)',
        "Y = ai.onnx.ml.FeatureVectorizer <inputdimensions = [3, 6]> (X, X)",
        "Y = ai.onnx.ml.SVMRegressor <coefficients = [1.0, 2.0, 0.5, -1.0], rho = [0.3], one_class = 1,"
        " kernel_params = [0.0, 0.0, 0.0]> (X)",
    ],
)
def test_single_node_output(node):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3, "com.microsoft": 1]>
        graph (float[N, 4] X) => (float[N, M] Y) <float[2, 4] points = {{1, 2, 3, 4, 0, -1, 0, 1}}> {{ {node} }}
    """)
    compare_outputs(model)
