"""An ONNX file as a torch module, with a translation that is accepted only if it agrees with onnxruntime."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from shaketable.core.reading import Reading
from shaketable.core.torch_internals import disable_function_modes
from shaketable.errors import InputError
from shaketable.models.array_models import DETECTOR_CLASSES, align_scores
from shaketable.models.onnx.isolation_forest import merge_isolation_trees
from shaketable.models.onnx.operators.ml import expose_svm_logits
from shaketable.models.onnx.operators.neighbors import expose_neighbor_logits
from shaketable.models.onnx.outputs import ALARM_OUTPUT, OUTLIER_LABELS, Outputs, has_alarm, read_datasheet
from shaketable.models.onnx.runtime import Layout, Runtime
from shaketable.models.onnx.translation import Translation, find_required_nodes, iter_nodes
from shaketable.models.outputs import NO_OPTIONS, OutputOptions, find_output_name
from shaketable.models.translation import (
    RELAXATION_WIDTH,
    TranslationError,
    attach_gradient,
    call_translation,
    compare_outputs,
    is_comparing,
    iter_scores,
    make_probes,
    measure_errors,
)

EXACT_TOLERANCE, SMOOTH_TOLERANCE, COARSE_TOLERANCE = 1e-4, 2e-3, 5e-2
"""Errors, as fractions of the scores' range: the largest that counts as exact, the largest that is accepted, and the
largest for a graph that rounds, where one ulp can move a value to the next level."""
QUANTIZED_TOLERANCE = 0.25
"""The largest error of a graph with quantised activations, whose median error must be within ``COARSE_TOLERANCE``. An
integer kernel may saturate its partial sums, as onnxruntime's do on x86 without VNNI, so errors have a long tail."""
PERTURBED_TOLERANCE = 0.1
"""The error that is accepted on a perturbed example, unless twice the largest error on the probes is more."""
ROUNDING_OPERATORS = ("Round", "Floor", "Ceil", "Sign")
QUANTIZED_OPERATOR_PATTERN = re.compile("[Qq]uantize|QLinear|QGemm|Integer|NBits")
"""Matches operators that quantise activations, or that onnxruntime may fuse into one that does."""
ARGMAX_LABEL_OPERATORS = {"ArgMax", "ArrayFeatureExtractor", "Cast", "Constant", "Gather", "Identity", "Reshape"}
"""A label that needs only these operators, besides the nodes of the scores, is the class of the top score."""


class TranslatedGraph(nn.Module):
    """A translation that takes examples in the data's layout, and returns (examples, values)."""

    def __init__(self, graph: Translation, layout: Layout) -> None:
        super().__init__()
        self.graph, self.layout = graph, layout

    def forward(self, x: Tensor) -> Tensor:
        batches = self.layout.split_batches(x)
        outputs = [self.graph(self.layout.arrange_input(batch)).reshape(len(batch), -1) for batch in batches]
        return torch.cat(outputs)[: len(x)]


def _translate_scores(model: onnx.ModelProto, outputs: Outputs, x: Tensor) -> tuple[TranslatedGraph, bool]:
    """Return the fastest translation that agrees on ``x``, and whether its values can replace onnxruntime's.

    Raises:
        TranslationError: No translation agrees.
    """
    if outputs.scores is None:
        raise TranslationError("the graph gives labels and no class scores")
    runtime, layout = outputs.runtime, outputs.runtime.layout
    expected, x = outputs.read_output(x).reshape(len(x), -1), runtime.cast_input(x)
    sample = layout.arrange_input(layout.split_batches(x[:2])[0])
    is_quantized = any(QUANTIZED_OPERATOR_PATTERN.search(node.op_type) for node in iter_nodes(model))
    check_agreement = partial(
        _check_agreement, x=x, expected=expected, is_quantized=is_quantized, library_name=runtime.library_name
    )
    if layout.batch_size:
        translation = Translation(model, runtime.input_name, outputs.scores, sample, layout.batch_size)
        with suppress(TranslationError):  # if the batch size cannot be generalised, use the same batches as the runtime
            return check_agreement(TranslatedGraph(translation, layout._replace(batch_size=None)))
    translation = Translation(model, runtime.input_name, outputs.scores, sample, None)
    return check_agreement(TranslatedGraph(translation, layout))


def _translate_label(model: onnx.ModelProto, scores: str, label: Outputs, x: Tensor) -> TranslatedGraph | None:
    """Return the translation of a label with a separate path from the input, or None if it follows the scores.

    Raises:
        TranslationError: The path has no translation that agrees on ``x``, so an attack could not differentiate it.
    """
    assert label.label is not None
    score_values = {name for node in find_required_nodes(model.graph, [scores]) for name in node.output}
    label_nodes = find_required_nodes(model.graph, [label.label])
    if {node.op_type for node in label_nodes if node.output[0] not in score_values} <= ARGMAX_LABEL_OPERATORS:
        return None
    runtime = label.runtime
    graph = _translate_output(model, runtime, label.label, x)
    try:
        agreement = (label.index_labels(graph(runtime.cast_input(x))) == label.read_output(x)).float().mean()
    except Exception as error:
        raise TranslationError(f"the translation of its label to torch fails ({error})") from error
    if agreement < 1 - COARSE_TOLERANCE:
        raise TranslationError(f"the translation of its label to torch differs from {runtime.library_name}")
    return graph


def _translate_votes(model: onnx.ModelProto, label: Outputs, x: Tensor) -> TranslatedGraph | None:
    """Return class scores whose argmax is the label, if that is a vote of an SVM or of neighbours, and otherwise None.

    Such a graph's own scores do not decide its label, or are piecewise constant.

    Raises:
        TranslationError: The argmax differs from the label on ``x``.
    """
    assert label.label is not None
    graph = expose_svm_logits(model, label.label) or expose_neighbor_logits(model, label.label)
    if graph is None:
        return None
    runtime = label.runtime
    logits = _translate_output(graph, runtime, label.label, x)
    if (logits(runtime.cast_input(x)).argmax(1) != label.read_output(x)).float().mean() > COARSE_TOLERANCE:
        raise TranslationError(f"the translation of its vote to torch differs from {runtime.library_name}")
    return logits


def _translate_output(model: onnx.ModelProto, runtime: Runtime, output_name: str, x: Tensor) -> TranslatedGraph:
    """Return the unchecked translation of one output, which runs in the same batches as ``runtime``."""
    layout = runtime.layout
    sample = layout.arrange_input(layout.split_batches(runtime.cast_input(x[:2]))[0])
    return TranslatedGraph(Translation(model, runtime.input_name, output_name, sample, None), layout)


def _check_agreement(
    translated: TranslatedGraph, x: Tensor, expected: Tensor, is_quantized: bool, library_name: str
) -> tuple[TranslatedGraph, bool]:
    try:
        actual = torch.cat(list(iter_scores(translated, x)))
    except Exception as error:
        raise TranslationError(f"its translation to torch fails ({error})") from error
    if actual.shape != expected.shape:
        raise TranslationError(f"its translation to torch gives scores of another shape than {library_name}'s")
    is_half = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in (x, *translated.parameters()))
    is_coarse = is_half or is_quantized or translated.graph.uses_operator(*ROUNDING_OPERATORS)
    use_logarithms = not is_coarse and translated.graph.uses_operator("Softmax")
    errors = measure_errors(actual.double(), expected.double(), use_logarithms)
    max_error, tolerance = float(errors.max()), COARSE_TOLERANCE if is_coarse else SMOOTH_TOLERANCE
    if not (errors.median() <= tolerance and max_error <= (QUANTIZED_TOLERANCE if is_quantized else tolerance)):
        raise TranslationError(f"its translation to torch differs from {library_name} by {max_error:.2%} of the range")
    return translated, max_error <= EXACT_TOLERANCE and not is_coarse


class OnnxModel(nn.Module):
    """Runs the file in onnxruntime, so that success is evaluated on the deployed model. Only an input that requires
    gradients runs through the translation, which exists only if it agreed with onnxruntime on ``data``.

    It returns the graph's class scores unchanged, its label as a class index, or a mapping with both. A graph that
    ``export_onnx`` wrote with an alarm returns a ``Reading``.

    Args:
        path: The file. Any external weights are in the same directory.
        data: Examples of the model's input, shaped (examples, ...).
        output: The name or index of the output to read, if that is ambiguous.
        options: With a threshold, the scores are read and any label is not.
    """

    classes: tuple[str, ...] | None
    """The names of the classes, if the graph declares them."""
    no_gradient_reason: str | None
    """Why the model gives no gradients, or None if it gives them."""

    selects_output = True
    label: Outputs | None = None
    """Reads the label beside the scores. Earlier saved files lack it, and merge the label into their scores."""
    max_error = torch.inf
    """The largest accepted error of ``score_graph`` on a perturbed example. Earlier saved files lack it."""

    def __init__(
        self, path: Path, data: Tensor, output: str | int | None = None, options: OutputOptions = NO_OPTIONS
    ) -> None:
        super().__init__()
        if data.ndim < 2 or not data.numel():
            raise InputError(f"An ONNX model needs examples to be checked on, and the data is {tuple(data.shape)}.")
        self.score_graph: TranslatedGraph | None = None
        self.label_graph: TranslatedGraph | None = None
        self.no_gradient_reason, self.is_exact = None, False
        with torch.inference_mode(False), torch.enable_grad():
            x = make_probes(data.detach())
            model = self._load_graph(Path(path))
            if isinstance(output, int):
                output = find_output_name(output, [info.name for info in model.graph.output])
            self.runtime = self._create_runtime(Path(path), model, x, output)
            self.outputs = Outputs.from_graph(self.runtime, model.graph, output, x, options)
            if self.outputs.scores is not None and self.outputs.label is not None:
                self.label, self.outputs = replace(self.outputs, scores=None), replace(self.outputs, label=None)
            datasheet = read_datasheet(model)
            classes = datasheet.classes if datasheet and output != ALARM_OUTPUT else self.outputs.classes
            classes = DETECTOR_CLASSES if classes is OUTLIER_LABELS else classes
            self.classes = tuple(map(str, classes or ())) or None
            self.shape = self.outputs.read_output(x[:2]).shape[1:]
            try:
                self._translate_outputs(merge_isolation_trees(model), x)
            except TranslationError as error:
                self.no_gradient_reason = str(error)
            precision = torch.promote_types(self.runtime.dtype, torch.float32)
            self.precision = nn.Parameter(torch.empty(0, dtype=precision), requires_grad=False)
            """A model's first parameter determines its device and input dtype for the harness."""
        has_detector = has_alarm(self.runtime, datasheet is not None, output)
        self.alarm = OnnxModel(path, data, ALARM_OUTPUT, OutputOptions(threshold=0)) if has_detector else None

    def _translate_outputs(self, model: onnx.ModelProto, x: Tensor) -> None:
        if (label := self.label or self.outputs).label is not None:
            self.score_graph = _translate_votes(model, label, x)
        if self.score_graph is not None:
            self.outputs, self.label = label, None
            return
        if self.label is not None and self.outputs.scores is not None:
            self.label_graph = _translate_label(model, self.outputs.scores, self.label, x)
        self.score_graph, self.is_exact = _translate_scores(model, self.outputs, x)
        scores = self.outputs.read_output(x).double().nan_to_num(0, 0, 0)
        self.max_error = PERTURBED_TOLERANCE * float(scores.max() - scores.min() + 0.01 * scores.abs().max())
        if not self.is_exact:
            with torch.no_grad():
                self.max_error = max(self.max_error, 2 * float(self._measure_errors(x, scores).nan_to_num(0, 0).max()))

    def _load_graph(self, path: Path) -> onnx.ModelProto:
        return load_graph(path)

    def _create_runtime(self, path: Path, model: onnx.ModelProto, x: Tensor, output: str | None) -> Runtime:
        """Dynamic quantisation takes its scale from the whole batch, and a deployed model sees one example."""
        is_per_example = any(node.op_type.startswith("DynamicQuantize") for node in iter_nodes(model))
        return Runtime(path.name, model.SerializeToString(), x, output, is_per_example)

    def forward(self, x: Tensor) -> Tensor | Reading | dict[str, Tensor]:
        if self.score_graph is not None and self.outputs.scores is None:  # the logits of a vote
            logits: Tensor = call_translation(self.runtime.cast_input(x), self.score_graph, self._align_votes, True)
            return logits
        if self.label is not None:
            if self.label_graph is not None and x.requires_grad:
                label = self.label.index_labels(self.label_graph(self.runtime.cast_input(x)))
            else:
                with disable_function_modes():  # as in _compute_scores
                    label = self.label.read_output(x).to(x.device)
            if self.outputs.runtime.outputs[self.label.label or ""] == "tensor(bool)":
                label = label.bool()
            return {"scores": self._compute_scores(x), "label": label}
        return self._compute_scores(x) if self.alarm is None else Reading(self._compute_scores(x), self.alarm(x))

    def _align_votes(self, x: Tensor) -> Tensor:
        assert self.score_graph is not None
        return align_scores(self.score_graph(x), self.outputs.read_output(x).to(x.device))

    def _find_mismatches(self, x: Tensor, expected: Tensor) -> Tensor:
        """A non-finite score is a failure of the original, which its evaluation reports."""
        is_finite = expected.reshape(len(x), -1).isfinite().all(1).to(x.device)
        return ~(self._measure_errors(x, expected) <= self.max_error).all(1) & is_finite

    def _measure_errors(self, x: Tensor, expected: Tensor) -> Tensor:
        assert self.score_graph is not None
        scores: Tensor = self.score_graph(self.runtime.cast_input(x))
        return (scores - expected.reshape(len(x), -1).to(x.device).double()).abs()

    def _compute_scores(self, x: Tensor) -> Tensor:
        is_exporting = torch.compiler.is_compiling()  # as a part of a defended model, which is checked as a whole
        if self.score_graph is None or not (x.requires_grad or is_exporting):
            output = self.outputs.read_output(x).to(x.device)
            if self.score_graph is not None and is_comparing():
                compare_outputs(self.runtime.name, self._find_mismatches, self.outputs.read_output, x, output)
            return output
        scores: Tensor = self.score_graph(self.runtime.cast_input(x)).reshape(len(x), *self.shape)
        if is_exporting or RELAXATION_WIDTH.get() or (self.is_exact and self.outputs.label is None):
            return scores
        # onnxruntime's values with the translation's gradients, so that no attack stops at a boundary that only the
        # translation has. Gradient unmasking is disabled, since it would differentiate through this detach too.
        with disable_function_modes():
            return attach_gradient(self.outputs.read_output(x).to(x.device), scores)


def load_graph(path: Path, load_external_data: bool = True) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        return onnx.load(path, format="protobuf", load_external_data=load_external_data)
    except Exception as error:
        raise InputError(
            f"onnx cannot load {path.name}. It may be damaged, or lack a file of weights beside it: {error}"
        ) from error
