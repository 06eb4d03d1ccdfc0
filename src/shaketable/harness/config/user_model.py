"""A ``[[model]]`` table with ``load``: the user's trained model, with its configured preprocessing."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import FiniteFloat, StrictInt
from torch import Tensor, nn

from shaketable.core.examples import Dataset
from shaketable.errors import InputError, import_extra, import_reference
from shaketable.harness.config.class_matching import find_healthy_indices, resolve_class_names
from shaketable.harness.config.registry import is_reference
from shaketable.models import loading
from shaketable.models.adapter import Adapter, ChannelsInnermost, Classifier, ConfiguredModel
from shaketable.models.checkpoints import load_weights
from shaketable.models.novelty import apply_novelty_limit, create_output_options
from shaketable.models.outputs import OutputKind, OutputOptions, Tolerance
from shaketable.models.pipeline import FeatureOption, Pipeline, build_preprocessing, get_feature_names
from shaketable.models.serialization.schema import get_datasheet
from shaketable.models.state import preserve_state
from shaketable.models.training import apply_in_batches


def load_user_model(
    data: Dataset,
    generator: torch.Generator,
    *,
    base_directory: Path,
    load: str,
    arguments: dict[str, Any] | None = None,
    weights: Path | None = None,
    weights_key: str | None = None,
    classes: tuple[str | int, ...] | None = None,
    normalize: Literal["none", "window"] = "none",
    features: FeatureOption = None,
    alarm_above: FiniteFloat | None = None,
    alarm_below: FiniteFloat | None = None,
    output: str | StrictInt | None = None,
    output_kind: OutputKind | None = None,
    threshold: FiniteFloat | None = None,
    tolerance: Tolerance | None = None,
    trusted: tuple[str, ...] = (),
) -> Pipeline:
    """Return the model with its output resolved to logits. ``load`` is relative to ``base_directory``."""
    if arguments is not None and not is_reference(load):
        raise InputError(f'arguments needs load = "module:callable", and load is the file {load!r}.')
    if weights_key is not None and weights is None:
        raise InputError("weights_key selects a state dict in a checkpoint, so it needs weights.")
    preprocessing = build_preprocessing(normalize, features, data).to(data.test.x).eval()
    x = apply_in_batches(preprocessing, data.test.x[:: max(1, len(data.test) // 256)])
    configured_classes = None if classes is None else tuple(map(str, classes))
    options = create_output_options(output, output_kind, threshold, alarm_above, alarm_below, tolerance)

    if is_reference(load):
        loaded = loading.build_model(import_reference(load), arguments)
    else:
        loaded = loading.load_model_file(base_directory / load, x, options, trusted)
    if weights is not None:
        if not isinstance(loaded, nn.Module):
            raise InputError(
                f"weights needs a torch module, and {load} gives a {type(loaded).__name__}. "
                "If it builds the module from parameters, give arguments = { name = value }."
            )
        load_weights(loaded := deepcopy(loaded), weights, weights_key)
    model = loading.convert_to_module(loaded, x, configured_classes or data.classes, options).to(x.device).eval()
    datasheet = get_datasheet(model)
    if datasheet.rate and data.rate and abs(datasheet.rate / data.rate - 1) > 1e-3:
        raise InputError(
            f"It was saved for a sample rate of {datasheet.rate:g} Hz, and the data's is {data.rate:g} Hz."
        )
    model, options = apply_novelty_limit(model, x, options, alarm_above, alarm_below)
    declared_classes = loading.get_declared_classes(model)
    model = loading.match_columns(model, get_feature_names(preprocessing))
    # The data's classes name multi-label outputs, and never select which output is read.
    names = configured_classes or (data.classes if output_kind == "multi-label" else ())
    healthy = find_healthy_indices(configured_classes or declared_classes or data.classes, data)
    options = replace(options, classes=names, healthy=healthy)
    with preserve_state(model):
        adapter = _adapt_layout(model, x[:8], len(configured_classes or data.classes), options)
    if adapter.is_regression:
        if classes is not None:
            raise InputError("classes does not go with a regression model.")
        return Pipeline(preprocessing, Classifier(adapter)).eval()
    class_names = resolve_class_names(configured_classes, declared_classes, adapter.class_count, data)
    return Pipeline(preprocessing, Classifier(adapter), class_names).eval()


def list_external_data(path: Path) -> list[str]:
    """Return the paths of an ONNX model's external weight files, relative to its directory."""
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return []
    import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    from shaketable.models.onnx.model import load_graph

    weights = load_graph(path, load_external_data=False).graph.initializer
    return sorted({entry.value for weight in weights for entry in weight.external_data if entry.key == "location"})


def _adapt_layout(model: nn.Module, sample: Tensor, class_count: int, options: OutputOptions) -> Adapter:
    """Return an adapter for the first layout that works: (channels, samples), flattened, or (samples, channels)."""
    errors = []
    for layout in (nn.Identity(), nn.Flatten(), ChannelsInnermost()):
        try:
            return Adapter(ConfiguredModel(nn.Sequential(layout, model).eval(), options), sample, class_count)
        except InputError as error:
            errors.append(error)
    for layout_error in errors:
        if layout_error.__cause__ is None:  # the model ran in this layout, and the error is about its output
            raise layout_error
    raise InputError(f"{errors[0]}\nCheck the window's length, the channels, and any features that the model expects.")
