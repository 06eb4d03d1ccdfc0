"""Resolves a model's output once, and then returns its decision as one logit for each class."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shaketable.core.classes import are_numeric_names
from shaketable.core.reading import Reading
from shaketable.core.torch_internals import has_custom_call
from shaketable.core.torch_settings import set_cudnn_flags
from shaketable.errors import InputError
from shaketable.models.array_models import ArrayFunctionModel, Estimator, is_bounded, is_distribution
from shaketable.models.decision import (
    LabelRule,
    LogitRecorder,
    ThresholdRule,
    calibrate_scores,
    compute_reconstruction_error,
    convert_to_logits,
    require_healthy,
)
from shaketable.models.outputs import NO_OPTIONS, OutputOptions, convert_to_tensor, flatten_outputs, select_outputs
from shaketable.models.pipeline import Pipeline
from shaketable.models.regression import RegressionHead
from shaketable.models.smoothed import Smoothed
from shaketable.models.translation import (
    LABEL_OUTPUT,
    LabelLogits,
    LabelOutput,
    TranslatedModel,
    compare_translations,
    make_probes,
    set_variable,
)
from shaketable.records.messages import Message
from shaketable.records.terms import REGRESSION_CLASSES, Access

MIN_RECONSTRUCTION_WIDTH = 16
"""From this many values, an output with the input's shape is not assumed to be class scores."""
MAX_FLOAT_LABEL = 100
"""Whole numbers above this in a floating-point output are quantised scores, and not labels."""
MAX_TRANSLATION_SAMPLE_SIZE = 128
"""The number of examples from which a translation takes the standard deviations of its inputs."""
LABEL_CHECK: ContextVar[Callable[[Tensor, Tensor], None] | None] = ContextVar("label_check", default=None)
"""Set by a tracer, which receives each (scores, label) pair. The label then does not override the scores, so the
tracer must refuse a model unless it can show that they agree on every input."""


class ConfiguredModel(nn.Module):
    """Carries a model and its output options to the ``Adapter``, which is what runs it."""

    def __init__(self, model: nn.Module, options: OutputOptions) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.training = False


def get_precision(model: nn.Module, default: torch.dtype) -> torch.dtype:
    """Return the dtype of the model's first floating-point weight, or ``default`` if it has none."""
    weights = chain(model.parameters(), model.buffers())
    return next((weight.dtype for weight in weights if weight.is_floating_point()), default)


def find_no_gradient_reason(model: nn.Module) -> str | None:
    """Return why a layer of the model runs outside torch, or None. It may have gradients through a translation."""
    reasons = (getattr(layer, "no_gradient_reason", None) for layer in model.modules())
    return next((reason for reason in reasons if isinstance(reason, str)), None)


class Adapter(nn.Module):
    """Casts the input to the model's precision, and returns logits whose argmax is the model's decision.

    The reading is resolved from the model's output on ``sample`` and from the options of a ``ConfiguredModel``.
    ``class_count`` is for a model that gives only labels; with ``has_unknown_class``, one more class represents any
    higher label. Neither affects how an output is read. ``inner`` is set by ``adapt_model``.
    """

    class_count: int
    """The number of logits."""
    probe_count = 0
    """How many examples the model was run on to resolve its output."""
    has_checked_translations = False
    unsaved = ("probe_count", "has_checked_translations")

    output_name = ""
    """The name of the output that is read. It is empty for a model that returns one tensor."""
    is_reconstruction = False
    threshold_rule: ThresholdRule | None = None
    label_rule: LabelRule | None = None
    label_values: tuple[int, ...] = ()
    """The label value of each class, where that is not its index."""
    class_names: tuple[str, ...] = ()
    """For a label output that holds names."""
    has_assumed_threshold = False
    """Whether the output is one unbounded score, which is compared with 0 because no option says otherwise."""
    is_regression = False
    """Whether the output is a value v. The scores are then (0, v, -v), for ``Goal.compare_values``."""
    tolerance: float | None = None

    def __init__(
        self,
        model: nn.Module,
        sample: Tensor,
        class_count: int = 2,
        has_unknown_class: bool = False,
        inner: "Adapter | None" = None,
    ) -> None:
        super().__init__()
        model, options = (model.model, model.options) if isinstance(model, ConfiguredModel) else (model, NO_OPTIONS)
        self.model, self.label_class_count, self.has_unknown_class = model, class_count, has_unknown_class
        self.precision = get_precision(model, sample.dtype)
        self.is_recurrent = any("weight_hh_l" in name for name, _ in model.named_parameters())  # also once exported
        self.returns_labels = self.returns_probabilities = False
        self.is_reconstruction = options.output_kind == "reconstruction"
        if options.tolerance is not None:
            self.is_regression, self.tolerance = True, options.tolerance
        elif options.output_kind is None and not options.has_threshold and (source := find_regression_layer(model)):
            self.is_regression, self.tolerance = True, source.tolerance
        if inner is not None:
            self.no_gradient_reason = find_no_gradient_reason(model)
            self.class_count = inner.class_count
            self.returns_probabilities = inner.returns_labels  # one-hot labels are a distribution
            return
        with torch.no_grad():
            output = self._probe_model(sample)
            self.no_gradient_reason = find_no_gradient_reason(model)
            """Why the model cannot be traced, or None. See ``gradient_failure`` for whether it can be searched."""
            self._resolve_output(output, sample, options)

    @property
    def access(self) -> Access:
        """The highest access level that the model supports. ``prepare_gradients`` may lower it."""
        if not (adapters := self._list_label_adapters()):
            return "scores" if self.gradient_failure else "gradients"
        # The last layer that runs outside torch must be the function that decides.
        last_layers = (next(reversed(_list_translated_models(adapter)), None) for adapter in adapters)
        is_translatable = all(type(layer) is ArrayFunctionModel for layer in last_layers)
        return "gradients" if is_translatable and not self.gradient_failure else "labels"

    @property
    def has_only_labels(self) -> bool:
        """Whether a query returns no scores, whatever ``access`` is."""
        return bool(self._list_label_adapters())

    def _list_label_adapters(self) -> list["Adapter"]:
        return [layer for layer in self.modules() if isinstance(layer, Adapter) and layer.returns_labels]

    @property
    def gradient_failure(self) -> str | None:
        """Why the model is known to have no gradients, neither its own nor a translation's."""
        return next(filter(None, map(_get_gradient_failure, self.modules())), None)

    def prepare_gradients(self, x: Tensor) -> None:
        """Translate the layers that run outside torch, and reject translations that differ on or around ``x``."""
        layers = _list_translated_models(self)
        if self.has_checked_translations or not layers or self.access != "gradients":
            return
        self.has_checked_translations = True
        sample = x[:: -(-len(x) // MAX_TRANSLATION_SAMPLE_SIZE)]
        diagnostics = self.check_translations(sample)
        with suppress(Exception):  # the original may reject inputs outside its range
            diagnostics |= self.check_translations(make_probes(sample).to(x))
        if message := diagnostics.get("translation-differs"):
            for layer in layers:
                layer.reject_translation(
                    layer.gradient_failure or Message("translation-rejected", **message.parameters)
                )

    def check_translations(self, x: Tensor) -> dict[str, Message]:
        """Return the diagnostics of the translations that differ from their originals on ``x``, or are approximate."""
        with compare_translations() as diagnostics, torch.no_grad():
            if _list_translated_models(self) or any(hasattr(layer, "selects_output") for layer in self.modules()):
                self(x)
        return diagnostics

    def forward(self, x: Tensor) -> Reading:
        logits, alarm, label = self._compute_logits(x)
        if self.label_rule is not None and label is not None and LABEL_CHECK.get() is None:
            logits = self.label_rule.align_logits(logits, self._index_labels(label))
        if (self.label_rule or self.threshold_rule) and x.requires_grad:
            # Gradient unmasking searches on the input of the last softmax or sigmoid call. That must be these logits:
            # the model's raw logits have different decision boundaries.
            logits.softmax(1)
        elif self.is_regression and x.requires_grad:
            logits[:, 1:].softmax(1)  # an input of another size, so that no hidden layer's is taken for the logits
        return Reading(logits, alarm)

    def _compute_logits(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the class logits before a label output overrides them, any detector's alarm, and any label."""
        rule = self.threshold_rule
        needs_logits = self.returns_probabilities and (rule is not None or self.label_rule is not None)
        recorder = LogitRecorder() if needs_logits and not self.no_gradient_reason else None
        with recorder or nullcontext():
            output = self._call_model(x)
        if isinstance(output, LabelLogits):
            return output.logits, None, None
        head, alarm, label = self._split_output(output, x)
        scores, is_probability = self._arrange_scores(head, x), self.returns_probabilities
        if is_probability and self.no_gradient_reason and x.requires_grad and self.has_only_labels:
            is_probability = False  # an inner adapter has returned ``LabelLogits`` in place of one-hot labels
        if label is not None and (check_label := LABEL_CHECK.get()) is not None:
            check_label(head, label)
        if self.is_regression:
            scores = torch.cat([torch.zeros_like(scores), scores, -scores], 1) if scores.shape[1] == 1 else scores
            return scores, alarm, None
        is_softmax = scores.shape[1] > 1 if rule is None else rule.is_exclusive
        if recorder is not None and (logits := recorder.find_logits(head, is_softmax)) is not None:
            scores, is_probability = self._arrange_scores(logits, x), False
        if rule is not None:
            scores = convert_to_logits(scores, is_softmax) if is_probability else scores
            return rule.compute_logits(scores), alarm, label
        if self.returns_labels:
            is_predicted = self._index_labels(scores) == torch.arange(self.class_count, device=x.device)
            scores = is_predicted.to(scores).where(scores.isfinite(), torch.nan)
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if is_probability else torch.zeros_like(scores), scores], 1)
        return (convert_to_logits(scores, True) if is_probability else scores), alarm, label

    def _call_model(self, x: Tensor) -> Any:
        # cuDNN has no gradient through a recurrent layer in eval mode.
        disable_cudnn = self.is_recurrent and x.is_cuda and x.requires_grad
        label = self._get_label_output()
        with (
            set_cudnn_flags(enabled=False) if disable_cudnn else nullcontext(),
            nullcontext() if label is None else set_variable(LABEL_OUTPUT, label),
        ):
            return self.model(x.to(self.precision, copy=True))  # some models normalise their input in place

    def _get_label_output(self) -> LabelOutput | None:
        """Return the output that holds the predicted class, if the model runs outside torch and has one."""
        rule = self.label_rule
        if not (self.returns_labels or (rule is not None and not rule.healthy)) or not self.no_gradient_reason:
            return None
        return LabelOutput(self.output_name if rule is None else rule.name, self.class_count, self._index_labels)

    def _split_output(self, output: Any, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the selected output as the model gave it, any detector's alarm, and any label."""
        if isinstance(output, Reading):
            return output.scores, output.alarm, None
        outputs = flatten_outputs(output)
        head = convert_to_tensor(outputs[self.output_name], x, self.class_names)
        if self.label_rule is None:
            return head, None, None
        return head, None, convert_to_tensor(outputs[self.label_rule.name], x, self.class_names).reshape(-1)

    def _arrange_scores(self, scores: Tensor, x: Tensor) -> Tensor:
        """Return the output shaped (examples, columns), in single precision or more."""
        if scores.numel() % len(x) or (scores.shape[:1] != x.shape[:1] and len(x) > 1):
            raise InputError(f"The model gave scores shaped {tuple(scores.shape)} for {len(x)} examples.")
        if self.is_reconstruction:
            return compute_reconstruction_error(scores, x)
        if sum(size > 1 for size in scores.shape[1:]) > 1:
            raise InputError(
                f"The model gave {tuple(scores.shape[1:])} values an example. One for each class is needed, "
                'or output_kind="reconstruction" and threshold for an autoencoder.'
            )
        return scores.reshape(len(x), -1).to(torch.promote_types(scores.dtype, torch.float32))

    def _index_labels(self, labels: Tensor) -> Tensor:
        """Return the class index of each label."""
        if self.label_values:
            matches = labels[..., None] == labels.new_tensor(self.label_values, dtype=torch.long)
            indices, is_invalid = matches.long().argmax(-1), ~matches.any(-1)
        else:
            indices = labels.round() if self.returns_labels else labels.long()
            indices = (
                indices.clamp(max=self.class_count - 1) if self.has_unknown_class and self.returns_labels else indices
            )
            is_invalid = (indices < 0) | (indices >= self.class_count)
        if self.returns_labels or not torch.is_grad_enabled():  # a search under autograd is evaluated again without it
            for label in labels[is_invalid][:1].tolist():
                count = self.label_class_count if self.returns_labels else self.class_count
                raise InputError(
                    f"The model answered {label:g}, where classes count from 0 to {count - 1}. If it numbers them "
                    "otherwise, list its numbers as classes=[...]. For an outlier detector that returns -1 for an "
                    "alarm, give alarm_below = 0 in an audit, or Novelty(model, alarm_below=0). If that output is no "
                    "label, give output and threshold."
                )
        return indices

    def _probe_model(self, x: Tensor) -> Any:
        self.probe_count += len(x)
        try:
            return self._call_model(x)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The model fails on examples shaped {tuple(x.shape[1:])}: {error}") from error

    def _probe_scores(self, probes: list[Tensor]) -> Tensor:
        """Omit the probes that raise, unless all do. A synthetic signal may be outside the domain of a feature."""
        scores, errors = [], []
        for x in probes:
            try:
                output = self._probe_model(x)
            except InputError as error:
                errors.append(error)
            else:
                scores.append(self._arrange_scores(self._split_output(output, x)[0], x))
        if not scores:
            raise errors[0]
        return torch.cat(scores)

    def _resolve_output(self, output: Any, sample: Tensor, options: OutputOptions) -> None:
        outputs = flatten_outputs(output.scores if isinstance(output, Reading) else output)
        if len(outputs) > 1 and not self.no_gradient_reason:
            outputs = self._record_graph(sample) or outputs
        if len(outputs) > 1 and not options.has_threshold:
            self.class_names = options.classes
            outputs = {name: convert_to_tensor(value, sample, options.classes) for name, value in outputs.items()}
        self.output_name, label_name = select_outputs(outputs, sample, options)
        head, kind = outputs[self.output_name].detach(), options.output_kind
        scores = self._arrange_scores(head, sample)
        width = scores.shape[1]
        # Negative class names cannot be indices. Array functions, estimators and graphs map labels themselves.
        maps_labels = self.no_gradient_reason or any(hasattr(layer, "selects_output") for layer in self.model.modules())
        has_negative = are_numeric_names(options.classes) and any(name.startswith("-") for name in options.classes)
        if has_negative and not maps_labels:
            self.label_values = tuple(int(float(name)) for name in options.classes)
        if kind in ("labels", "regression") and label_name is None and width > 1:
            raise InputError(f"output_kind={kind!r} needs one value an example, and the model gives {width}.")
        if self.is_regression:
            if width > 1:
                raise InputError(f"A regression model must return one value an example, and this one gives {width}.")
            self.class_count = len(REGRESSION_CLASSES)
            return

        if label_name is None and not options.has_threshold and width == 1:
            self.returns_labels = kind == "labels" or (kind is None and self._is_label_output(head, sample))
        if self.returns_labels:
            self.class_count = self.label_class_count + self.has_unknown_class
            self._index_labels(scores)
            return

        if kind in ("logits", "probabilities", "regression", "reconstruction"):
            self.returns_probabilities = kind == "probabilities"
            if self.returns_probabilities and not is_bounded(scores):
                raise InputError(
                    'output_kind="probabilities" needs values between 0 and 1, and the model gives others.'
                )
        elif width == 1 or kind == "multi-label":
            # A logit may lie between 0 and 1 by chance, but hardly on signals as unlike the data as these.
            self.returns_probabilities = is_bounded(scores) and is_bounded(
                self._probe_scores(_make_extreme_probes(sample))
            )
        else:
            self.returns_probabilities = is_distribution(scores)
            if label_name is None and not any(map(_is_resolved, self.model.modules())):
                self._check_class_scores(scores, head.shape == sample.shape, sample, options)

        self.class_count = max(2, width)
        if options.has_threshold:
            self.threshold_rule = ThresholdRule.from_options(options, width, self.returns_probabilities)
            self.class_count = len(self.threshold_rule.columns)
        elif label_name is not None:
            self._resolve_label(label_name, outputs[label_name], sample, options)
        elif width == 1 and kind is None and not self.returns_probabilities:
            self.has_assumed_threshold = True

    def _record_graph(self, sample: Tensor) -> dict[str, Any] | None:
        """Return the outputs with their autograd graph, or None for a model that does not run under autograd."""
        self.probe_count += len(sample)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                return flatten_outputs(self._call_model(sample.clone().requires_grad_()))
        except RuntimeError:  # it has just run without autograd; with no graph, fewer outputs are ruled out
            return None

    def _is_label_output(self, head: Tensor, sample: Tensor) -> bool:
        """Return whether a single output is a class number: an integer, or a float that is never fractional."""
        if not head.is_floating_point():
            return True
        if head.frac().any():
            return False
        values = torch.cat([head.flatten(), self._probe_scores(_make_probes(sample)).flatten()])
        values = values[values.isfinite()]
        if values.frac().any() or (values.abs() > MAX_FLOAT_LABEL).any():
            return False
        if self.label_values or (self.no_gradient_reason and (values.abs() == 1).all()):
            return True
        # A differentiable logit may be constant near the sample.
        if not self.no_gradient_reason and len(values.unique()) == 1:
            outputs = self._record_graph(sample)
            if outputs and outputs[self.output_name].requires_grad:
                return False
        # A torch model's 0 or 1 is read as a probability, which keeps its gradients available.
        return bool((values >= 0).all() and (self.no_gradient_reason or (values > 1).any()))

    def _check_class_scores(
        self, scores: Tensor, has_input_shape: bool, sample: Tensor, options: OutputOptions
    ) -> None:
        """Raise ``InputError`` if several columns may be something other than the scores of exclusive classes."""
        width = scores.shape[1]
        if has_input_shape and width >= MIN_RECONSTRUCTION_WIDTH and width != len(options.classes):
            raise InputError(
                f"The model's output has the shape of its input, {tuple(sample.shape[1:])}. Give "
                'output_kind="reconstruction" and threshold for an autoencoder, or output_kind="logits".'
            )
        if self.no_gradient_reason and not self.returns_probabilities and _find_binary_columns(scores).sum() == 1:
            values = torch.cat([scores, self._probe_scores(_make_probes(sample))])
            if (_find_binary_columns(values) & (values != values[0]).any(0)).any():
                raise InputError(
                    "One column of the model's output holds only 0 and 1, like a label. Return the label and the "
                    'scores as a tuple, or give output_kind="logits" if the largest column is the prediction.'
                )
        if not is_bounded(scores):
            return
        if self.returns_probabilities:  # confident sigmoids sum to 1 too, but not near their boundaries
            values = self._probe_scores(_make_probes(sample))
            is_sigmoid = not is_distribution(values) and is_bounded(values)
        else:
            values = self._probe_scores(_make_extreme_probes(sample))
            is_sigmoid = is_bounded(values) and not (values == scores[:1]).all()  # constant logits are bounded too
        if is_sigmoid:
            raise InputError(
                f"The model's {width} outputs lie between 0 and 1 and do not sum to 1. Give "
                'output_kind="multi-label" if each is compared with a threshold, or output_kind="probabilities" if the '
                "largest is the prediction."
            )

    def _resolve_label(self, name: str, label: Tensor, sample: Tensor, options: OutputOptions) -> None:
        is_alarm = self.class_count > 2 and (label.dtype == torch.bool or "alarm" in name.lower())
        healthy = require_healthy(options, f"An alarm beside {self.class_count} class scores") if is_alarm else ()
        self.label_rule = rule = LabelRule(name, healthy)
        if label.dtype == torch.bool or is_alarm:
            self.label_values = ()
        elif self.label_values and self.class_count != len(self.label_values):
            raise InputError(f"classes lists {len(self.label_values)} names for {self.class_count} class scores.")

        def read_logits(x: Tensor) -> tuple[Tensor, Tensor]:
            self.probe_count += len(x)
            logits, _, label = self._compute_logits(x)
            assert label is not None
            return logits, rule.get_predictions(logits, self._index_labels(label))

        probes = [sample, *_make_probes(sample), *_make_extreme_probes(sample)]
        sign, offsets, is_predictive = calibrate_scores(read_logits, probes)
        self.label_rule = replace(rule, sign=sign, offsets=offsets)
        if not is_predictive:
            self.no_gradient_reason = Message("label-independent-of-scores", output=name)


class Classifier(nn.Module):
    """An adapted model that returns bare logits or its one value, as a defence expects, unless it has a detector."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter

    def forward(self, x: Tensor) -> Tensor | Reading:
        reading: Reading = self.adapter(x)
        if self.adapter.is_regression:
            reading = reading._replace(scores=reading.scores[:, 1:2])
        return reading.scores if reading.alarm is None else reading


class ChannelsInnermost(nn.Module):
    """Transposes (channels, samples) examples for a model that reads (samples, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).contiguous()


def adapt_model(model: nn.Module, sample: Tensor, class_count: int = 2, has_unknown_class: bool = False) -> Adapter:
    """Return an ``Adapter`` around ``model``, without calling a model whose output is that of another ``Adapter``."""
    layer = model
    while type(layer) in (Pipeline, Classifier) and not has_custom_call(layer):
        layer = layer.network if isinstance(layer, Pipeline) else layer.get_submodule("adapter")
    inner = layer if type(layer) is Adapter and not has_custom_call(layer) else None
    return Adapter(model, sample, class_count, has_unknown_class, inner)


def _list_translated_models(model: nn.Module) -> list[TranslatedModel]:
    """Omit the unused array form of a function on tensors."""
    layers = (layer for layer in model.modules() if isinstance(layer, TranslatedModel))
    return [layer for layer in layers if layer.no_gradient_reason]


def find_regression_layer(model: nn.Module) -> Adapter | RegressionHead | None:
    """Return the layer that declares ``model`` a regression model, unless a decision is made from its value."""
    layers = (
        layer
        for layer in model.modules()
        if isinstance(layer, Adapter | RegressionHead | Smoothed) or hasattr(layer, "false_alarm_rate")
    )
    layer = next(layers, None)
    return layer if isinstance(layer, Adapter | RegressionHead) and layer.is_regression else None


def _get_gradient_failure(layer: nn.Module) -> str | None:
    reason = getattr(layer, "no_gradient_reason", None)
    if isinstance(layer, TranslatedModel):
        return layer.gradient_failure
    if isinstance(layer, Adapter):  # any other reason is a copy of an inner layer's
        return reason if getattr(reason, "code", None) == "label-independent-of-scores" else None
    return reason if isinstance(reason, str) else None


def _is_resolved(layer: nn.Module) -> bool:
    """Return whether the argmax of this layer's output is known to be a decision."""
    return isinstance(layer, Adapter | Smoothed) or (isinstance(layer, Estimator) and layer.method is None)


def _make_noise(sample: Tensor) -> Tensor:
    return torch.randn(sample.shape, generator=torch.Generator().manual_seed(0)).to(sample) * sample.abs().max()


def _make_probes(sample: Tensor) -> list[Tensor]:
    """Return batches of about the data's amplitude, some of which lie between the classes."""
    noise = _make_noise(sample)
    return [-sample, 0.3 * sample, 0.01 * noise, noise]


def _make_extreme_probes(sample: Tensor) -> list[Tensor]:
    noise = _make_noise(sample)
    return [-1e3 * sample, noise, 1e3 * noise, -1e3 * noise]


def _find_binary_columns(scores: Tensor) -> Tensor:
    return ((scores == 0) | (scores == 1)).all(0)
