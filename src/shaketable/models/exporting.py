"""Exports a model to ONNX. The file is written only if its outputs in onnxruntime match the model's."""

from collections.abc import Iterable
from copy import deepcopy
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shaketable.core.reading import Reading
from shaketable.errors import InputError, NotApplicable, import_extra, translate_write_errors
from shaketable.models.adapter import find_no_gradient_reason, get_precision
from shaketable.models.loading import get_declared_classes
from shaketable.models.serialization.files import load_model
from shaketable.models.serialization.schema import get_datasheet
from shaketable.models.state import preserve_state, use_eval_mode
from shaketable.models.translation import PROBE_BATCH_SIZES, make_probes
from shaketable.records.files import replace_file

TOLERANCE = 1e-3
"""The largest accepted ``_compute_relative_error`` between the file's outputs and the model's."""


def export_onnx(
    model: nn.Module | str | PathLike[str],
    path: str | PathLike[str],
    example: Any = None,
    *,
    trusted: Iterable[str] = (),
) -> None:
    """Write one file, for any batch size, from ``signal`` to ``scores`` and, if the model has a detector, ``alarm``.

    Args:
        model: A torch module, which is not modified, or the path of a saved model.
        example: Signals shaped (examples, ...), on which the file is checked. By default noise, in the shape that the
            model was saved with.
        trusted: As for ``load_model``.

    Raises:
        NotApplicable: ONNX cannot hold the model, or the file's outputs differ.
    """
    graph = serialize_onnx(load_model(model, trusted) if isinstance(model, str | PathLike) else model, example)
    with translate_write_errors(path):
        replace_file(Path(path).absolute(), graph)


def serialize_onnx(model: nn.Module, example: Any = None) -> bytes:
    """Return the contents of the file that ``export_onnx`` writes."""
    for library in ("onnx", "onnxruntime", "onnxscript"):
        import_extra(library, "onnx")
    from shaketable.models.onnx.writing import export_graph

    if not isinstance(model, nn.Module):
        raise NotApplicable(f"Only a torch module can be exported, and this is a {type(model).__name__}.")
    if not all(weight.is_cpu for weight in chain(model.parameters(), model.buffers())):
        model = deepcopy(model).cpu()
    with use_eval_mode(model), preserve_state(model), torch.no_grad():
        x = make_probes(_get_examples(model, example))
        x = x.to(get_precision(model, x.dtype))
        _check_exportable(model, x[:2])
        if not isinstance(output := model(x.clone()), Tensor | Reading):
            raise NotApplicable(f"The model returns a {type(output).__name__}. Export takes bare scores, or a Reading.")
        expected = output if isinstance(output, Reading) else Reading(output)
        updates = {"classes": get_declared_classes(model), "shape": tuple(x.shape[1:])}
        datasheet = get_datasheet(model).model_copy(update=updates)
        graph = export_graph(model, x[:2].clone(), datasheet, alarm=expected.alarm is not None)
    _check_graph(graph, x, expected)
    return graph


def _get_examples(model: nn.Module, example: Any) -> Tensor:
    shape = get_datasheet(model).shape
    if example is None:
        if shape is None:
            raise InputError("The model does not know the shape of its input. Give example, shaped (examples, ...).")
        return torch.randn(8, *shape, generator=torch.Generator().manual_seed(0))
    try:
        x = torch.as_tensor(example).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"example must be an array or a tensor of numbers: {error}") from None
    x = x[None] if x.shape == shape else x
    if x.ndim < 2 or not x.numel() or not x.isfinite().all():
        raise InputError(f"example must be finite signals, shaped (examples, ...), and is shaped {tuple(x.shape)}.")
    return x


def _check_exportable(model: nn.Module, sample: Tensor) -> None:
    with torch.random.fork_rng([]):
        rng_state = torch.get_rng_state()
        try:
            model(sample.clone())
        except Exception as error:
            raise InputError(f"The model fails on examples shaped {tuple(sample.shape[1:])}: {error}") from error
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise NotApplicable(
                "The model cannot be exported: it draws fresh noise on every call, as smoothing does, so no file could "
                "be checked against its outputs."
            )
    if reason := find_no_gradient_reason(model):
        raise NotApplicable(f"The model cannot be exported, since a part of it runs outside torch: {reason}.")


def _check_graph(graph: bytes, x: Tensor, expected: Reading) -> None:
    """Compare the outputs in batches of several sizes, since an exporter may hard-code the traced batch size."""
    from shaketable.models.onnx.runtime import Runtime

    if not expected.is_finite.any():
        raise NotApplicable("The model gives no finite scores on the examples, so no file could be checked against it.")
    try:
        runtime = Runtime("the file", graph, x, None)
        batches = x.tensor_split([sum(PROBE_BATCH_SIZES[:count]) for count in range(1, len(PROBE_BATCH_SIZES) + 1)])
        actual = Reading.concatenate_batches(
            [Reading(*map(torch.from_numpy, runtime(batch, list(runtime.outputs)))) for batch in batches]
        )
    except InputError as error:
        raise NotApplicable(f"The model cannot be exported: {error}") from error
    if runtime.layout.batch_size:
        raise NotApplicable("The model cannot be exported: its code hard-codes the batch size.")
    for actual_values, expected_values in zip(actual, expected, strict=True):
        if actual_values is None or expected_values is None:
            continue
        if (difference := _compute_relative_error(actual_values, expected_values)) > TOLERANCE:
            raise NotApplicable(f"The model cannot be exported: onnxruntime's outputs differ by {difference:.2%}.")


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest error relative to the value, or to the median example's peak, so outliers mask no error."""
    if actual.shape != expected.shape:
        return torch.inf
    actual, expected = (values.double().reshape(len(values), -1) for values in (actual, expected))
    magnitude = expected.nan_to_num(0, 0, 0).abs()
    errors = (actual - expected).abs() / magnitude.maximum(magnitude.amax(1).median()).maximum(1e-4 * magnitude.max())
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return float(errors.nan_to_num(torch.inf, torch.inf).where(~is_equal, 0).max())
