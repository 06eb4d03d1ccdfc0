"""An ONNX graph's translation is compared with the runtime on the perturbations that the search finds."""

import onnx
import torch

import shaketable as st
from shaketable.models.onnx.model import OnnxModel

GRAPH = """<ir_version: 10, opset_import: ["" : 18]>
scores (float[N, 2] x) => (float[N, 2] y) <float[2, 2] weights = {1, -1, -1, 1}> { y = MatMul(x, weights) }"""


def test_translation_that_differs_on_perturbed_examples_forbids_pass(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), path := tmp_path / "model.onnx")
    x, y = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([0, 1])
    model = OnnxModel(path, x)
    assert not st.evaluate(model, x, y, st.Linf(0.1)).diagnostics
    model.score_graph.register_forward_hook(lambda _, args, scores: scores + 5 * (args[0].amax(1, True) - 1).abs())
    assert "model.onnx" in st.evaluate(model, x, y, st.Linf(0.1), queries=10).diagnostics["translation-differs"]
