"""Makes an ONNX model trainable, by replacing it with its translation. The file then plays no further part."""

from torch import nn

from shaketable.errors import NotApplicable
from shaketable.models.adapter import Adapter
from shaketable.models.onnx.model import OnnxModel
from shaketable.models.onnx.translation import Translation

LEARNED_INPUTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    **dict.fromkeys(("Gemm", "MatMul"), (0, 1, 2)),
    **dict.fromkeys(("tflite.CONV_2D", "tflite.DEPTHWISE_CONV_2D", "tflite.FULLY_CONNECTED"), (1, 2)),
    "PRelu": (1,),
}
"""The input indices of each operator's weights. Other constants, such as a normaliser's statistics, stay fixed."""


def make_graphs_trainable(model: nn.Module) -> None:
    """Replace, in place, each graph under an ``Adapter`` by its translated scores. Their argmax replaces any label.

    Raises:
        NotApplicable: A translation is not exact, or has no layer with weights.
    """
    for adapter in [layer for layer in model.modules() if isinstance(layer, Adapter)][::-1]:
        for parent in list(adapter.modules()):
            for name, graph in list(parent.named_children()):
                if isinstance(graph, OnnxModel):
                    setattr(parent, name, _extract_trainable_graph(graph))
                    adapter.output_name, adapter.label_rule = "", None


def _extract_trainable_graph(model: OnnxModel) -> nn.Module:
    name = model.runtime.name
    if model.score_graph is None:
        raise NotApplicable(f"{name} cannot be trained: {model.no_gradient_reason}.")
    if not model.is_exact or not model.runtime.dtype.is_floating_point:
        raise NotApplicable(f"{name} cannot be trained: it is quantised, rounds or votes.")
    if not (weights := _list_learned_weights(model.score_graph.graph)):
        raise NotApplicable(f"{name} has no weights that can be trained.")
    for weight in weights:
        weight.requires_grad_()
    return model.score_graph


def _list_learned_weights(translation: Translation) -> list[nn.Parameter]:
    """Return the weights of the layers, and each bias that a separate node adds to a layer's output."""
    weights = dict(zip(translation.weight_names, translation.weights, strict=True))
    names: list[str] = []
    layer_outputs: set[str] = set()
    for step in translation.steps:
        if step.operator in LEARNED_INPUTS:
            names += [name for index, name in enumerate(step.inputs) if index in LEARNED_INPUTS[step.operator]]
            layer_outputs.update(step.outputs)
        elif step.operator == "Add" and layer_outputs.intersection(step.inputs):
            names += step.inputs
    return [weights[name] for name in names if name in weights and weights[name].is_floating_point()]
