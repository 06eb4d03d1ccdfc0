"""Torch modules around other kinds of model: functions on arrays or tensors, and scikit-learn estimators.

The translators are imported on use, since a black-box attack and ``verify`` need none.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shaketable.core.classes import are_numeric_names, find_class_indices
from shaketable.core.torch_internals import MODE_DEPENDENT_LAYERS
from shaketable.errors import InputError, suggest_choice
from shaketable.models.outputs import NO_OPTIONS, OutputOptions, flatten_outputs
from shaketable.models.translation import LABEL_OUTPUT, LabelLogits, LabelOutput, TranslatedModel, TranslationError
from shaketable.records.messages import Message

SCORE_METHODS = ("predict_proba", "decision_function", "predict")
"""The methods of an estimator that a threshold can apply to, in order of preference."""
NOVELTY_METHODS = ("score_samples", "decision_function", "mahalanobis", "predict")
"""The methods of an estimator without classes that a novelty detector can read."""
ARGMAX_CLASSIFIERS = ("RandomForestClassifier", "ExtraTreesClassifier", "HistGradientBoostingClassifier")
"""scikit-learn defines their ``predict`` as the argmax of their scores, so a second pass over the trees is omitted."""
TIE_TOLERANCE = 1e-5
"""The relative gap between two logits below which either class may be the prediction."""
DETECTOR_CLASSES = ("healthy", "damaged")
"""The classes of a model that only detects anomalies."""
MULTI_LABEL_MESSAGE = 'The estimator predicts several labels for each example. Give output_kind="multi-label".'
REGRESSOR_MESSAGE = (
    "The model is a regressor, and makes no decision by itself. Give threshold, the value above which its output "
    'is an alarm, or output_kind="regression" and tolerance, the largest error that counts as correct.'
)


class ArrayFunctionModel(TranslatedModel):
    """A function from an array of examples to their scores, their class numbers, or their names among ``classes``."""

    unsaved = ("translation",)

    def __init__(
        self, function: Callable[[Any], Any], classes: Sequence[str] = (), has_threshold: bool = False
    ) -> None:
        super().__init__()
        self.function, self.class_names, self.has_threshold = function, classes, has_threshold
        """With a threshold, a whole number in the output is a score and not a class name."""
        self.no_gradient_reason = Message("model-is-array-function")

    @property
    def step_name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def create_translation(self, sample: Tensor) -> nn.Module:
        from shaketable.models.array_code.translator import translate_function

        if (label := LABEL_OUTPUT.get()) is not None:
            try:
                return LabelTranslation(self._translate_labels(label, sample), label)
            except TranslationError:
                if len(flatten_outputs(self.run_original(sample))) == 1:  # otherwise its scores guide the search
                    raise
        outputs, raw_output = self.run_original(sample), self.function(_copy_to_array(sample))
        if isinstance(outputs, Tensor) and isinstance(raw_output, np.ndarray):
            return translate_function(self.function, sample)
        modules: dict[str, nn.Module] = {
            name: translate_function(partial(_select_output, self.function, self.class_names, name), sample)
            for name, value in flatten_outputs(outputs).items()
            if value is not None and value.is_floating_point()
        }
        return modules[""] if list(modules) == [""] else OutputTranslations(modules, outputs, self.run_original)

    def _translate_labels(self, label: LabelOutput, sample: Tensor) -> nn.Module:
        from shaketable.models.array_code.labels import translate_labels

        def index_label(output: Any) -> int:
            with torch.no_grad():
                return int(label.index_labels(self._convert_output(output, sample[:1], not label.name).reshape(1)))

        function = self.function
        if label.name:
            function = partial(_select_output, function, self.class_names, label.name)
        return translate_labels(function, self.step_name, sample, index_label, label.class_count)

    def find_mismatches(self, module: nn.Module, x: Tensor, expected: Any) -> Tensor:
        if not isinstance(module, LabelTranslation):
            return super().find_mismatches(module, x, expected)
        labels = module.label.index_labels(flatten_outputs(expected)[module.label.name].reshape(-1))
        return _find_wrong_logits(module(x).logits, labels.long())

    def run_original(self, x: Tensor) -> Any:
        outputs = _split_outputs(self.function(_copy_to_array(x)), self.class_names)
        if list(outputs) == [""]:
            return self._convert_output(outputs[""], x)
        return {
            name: None if value is None else self._convert_output(value, x, is_only=False)
            for name, value in outputs.items()
        }

    def _convert_output(self, output: Any, x: Tensor, is_only: bool = True) -> Tensor:
        """Return the output as a tensor, with class names replaced by their indices."""
        values = np.array(output.detach().cpu() if isinstance(output, Tensor) else output, order="C")
        may_be_label = not self.has_threshold and values.size == len(x) and (is_only or values.dtype.kind in "iu")
        may_be_name = may_be_label and are_numeric_names(self.class_names)
        if values.dtype.kind in "OSU" or (may_be_name and (values % 1 == 0).all()):
            values = find_class_indices(values, self.class_names, "The model's prediction")
        return torch.from_numpy(values).to(x.device)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing here can be trained, and a user's function may hold what cannot be copied


class LabelTranslation(nn.Module):
    """The translation of a function whose decision is its output ``label``."""

    def __init__(self, logits: nn.Module, label: LabelOutput) -> None:
        super().__init__()
        self.logits, self.label = logits, label

    def forward(self, x: Tensor) -> LabelLogits:
        return LabelLogits(self.logits(x.double()))


def _find_wrong_logits(logits: Tensor, predictions: Tensor) -> Tensor:
    """Return a mask of the examples whose predicted class does not have the highest logit."""
    gap = logits.amax(1) - logits.gather(1, predictions[:, None])[:, 0]
    return ~(gap <= TIE_TOLERANCE * logits.nan_to_num(0, 0, 0).abs().amax(1))


class OutputTranslations(nn.Module):
    """Translations of a function's floating-point outputs. Its labels have none, and come from ``run_original``."""

    def __init__(
        self, modules: dict[str, nn.Module], outputs: dict[str, Any], run_original: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.names, self.translations, self.run_original = list(modules), nn.ModuleList(modules.values()), run_original
        labels = [name for name, value in outputs.items() if value is not None and name not in modules]
        self.approximate_steps = tuple(f"the label output {name!r}" for name in labels)

    def forward(self, x: Tensor) -> dict[str, Any]:
        outputs: dict[str, Any] = self.run_original(x)
        return outputs | {name: module(x) for name, module in zip(self.names, self.translations, strict=True)}


class FunctionModel(nn.Module):
    """A function that is called with arrays or, if its first call rejects those, with tensors."""

    def __init__(self, function: Callable[[Any], Any], classes: Sequence[str], has_threshold: bool = False) -> None:
        super().__init__()
        self.function, self.was_called = function, False
        self.array_model = ArrayFunctionModel(function, classes, has_threshold)

    def forward(self, x: Tensor) -> Any:
        if self.was_called:
            return self.array_model(x) if self.array_model.no_gradient_reason else self.function(x)
        self.was_called = True
        with register_module_forward_pre_hook(_refuse_training_mode):
            try:
                return self.array_model(x)
            except (TypeError, AttributeError) as array_error:
                # The layer stays, since a state snapshot would restore a removed one.
                self.array_model.no_gradient_reason = None
                try:
                    return self.function(x)
                except InputError:
                    raise
                except Exception:
                    raise array_error from None

    def __deepcopy__(self, memo: object) -> Self:
        return self  # as in ArrayFunctionModel


class ArrayFeatureFunction(ArrayFunctionModel):
    """A function from an array of examples to an array or a table of their features."""

    columns: list[str] | None = None
    """The feature names, once the function has returned a DataFrame."""

    def create_translation(self, sample: Tensor) -> nn.Module:
        from shaketable.models.array_code.translator import translate_function

        return translate_function(self.function, sample)

    def run_original(self, x: Tensor) -> Tensor:
        output = self.function(_copy_to_array(x))
        if hasattr(output, "columns"):
            self.columns = list(output.columns)
        values = np.array(output.detach().cpu() if isinstance(output, Tensor) else output, order="C")
        if values.dtype.kind not in "fiub":
            raise InputError(
                f"features must return an array of real numbers, and {self.step_name} gives {values.dtype}."
            )
        return torch.from_numpy(values if values.dtype.kind == "f" else values.astype(float)).to(x.device)


class FeatureFunction(FunctionModel):
    """The user's feature code, on arrays or tensors of ``dtype``."""

    def __init__(self, function: Callable[[Any], Any], dtype: torch.dtype) -> None:
        super().__init__(function, ())
        self.array_model = ArrayFeatureFunction(function)
        self.precision = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        """A model's first parameter determines its input dtype, which the network after the features must not do."""

    def forward(self, x: Tensor) -> Any:
        return super().forward(x.clone())  # the function may modify its input


def _copy_to_array(x: Tensor) -> Any:
    return x.detach().cpu().numpy().copy()


def _refuse_training_mode(layer: nn.Module, _: object) -> None:
    """A module inside a function cannot be switched to eval mode, and a call would overwrite its statistics."""
    if layer.training and isinstance(layer, MODE_DEPENDENT_LAYERS):
        raise InputError("The function calls a torch module that is in training mode. Call its eval() first.")


def _select_output(function: Callable[[Any], Any], classes: Sequence[str], name: str, x: Any) -> Any:
    return _split_outputs(function(x), classes)[name]


def _split_outputs(output: Any, classes: Sequence[str]) -> dict[str, Any]:
    """Return a function's outputs by name. A single one has the empty name."""
    output = _split_table(output, classes)
    is_flat = isinstance(output, tuple) and all(isinstance(item, str | int | float | np.generic) for item in output)
    return {"": output} if is_flat else flatten_outputs(output, sequence_types=(tuple,))  # a list is one array


def _split_table(output: Any, classes: Sequence[str]) -> Any:
    """Separate the label and score columns of a DataFrame or a list of records, and order class columns by name."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        columns = {str(name): np.array([row[name] for row in output]) for name in output[0]}
    elif isinstance(output, list) and output and isinstance(output[0], tuple):
        columns = {str(index): np.array(column) for index, column in enumerate(zip(*output, strict=True))}
        if len({column.dtype.kind for column in columns.values()}) == 1:
            return output
    elif hasattr(output, "columns"):
        columns = {str(name): np.asarray(output[name]) for name in output.columns}
    else:
        return output
    by_name = {name.strip().casefold(): column for name, column in columns.items()}
    names = [name.strip().casefold() for name in classes]
    if sorted(by_name) == sorted(names):
        return np.column_stack([by_name[name] for name in names])
    labels = {name: column for name, column in columns.items() if column.dtype.kind != "f" or "label" in name.lower()}
    if len(labels) in (0, len(columns)):
        return np.column_stack(list(columns.values()))
    scores = {name: column for name, column in columns.items() if name not in labels}
    return labels | (scores if len(scores) == 1 else {"scores": np.column_stack(list(scores.values()))})


class EstimatorTranslation(nn.Module):
    """Takes examples in the data's shape. For a classifier, ``logits`` is searched and ``scores`` checks its values."""

    def __init__(
        self, layout: nn.Module, scores: nn.Module | None, logits: nn.Module | None, use_softmax: bool
    ) -> None:
        super().__init__()
        self.layout, self.scores, self.logits, self.use_softmax = layout, scores, logits, use_softmax

    def forward(self, x: Tensor) -> Tensor:
        module = self.scores if self.logits is None else self.logits
        assert module is not None
        output: Tensor = module(self.layout(x)).double()
        return output.softmax(1) if self.use_softmax else output


class Estimator(ArrayFunctionModel):
    """A fitted scikit-learn estimator. Its ``predict`` is the decision, unless ``options`` give a threshold."""

    selects_output = True

    def __init__(self, estimator: Any, options: OutputOptions = NO_OPTIONS) -> None:
        nn.Module.__init__(self)
        self.estimator, self.no_gradient_reason = estimator, Message("model-is-estimator")
        labels = getattr(estimator, "classes_", None)
        self.is_outlier_detector = labels is None
        self.method = _select_method(estimator, options)
        """The method whose output is returned as it is. None for class scores whose argmax is ``predict``."""
        is_multi_label = options.output_kind == "multi-label"
        if isinstance(labels, list) and any(map(np.ndim, labels)) and not is_multi_label:
            raise InputError(MULTI_LABEL_MESSAGE)
        # An outlier detector's two labels are 1 and -1.
        self.labels = np.array([1, -1]) if labels is None or is_multi_label else np.asarray(labels)
        names = DETECTOR_CLASSES if labels is None else tuple(map(str, self.labels))
        self.classes = None if is_multi_label else names

    @property
    def step_name(self) -> str:
        return type(self.estimator).__name__

    def create_translation(self, sample: Tensor) -> nn.Module:
        from shaketable.models.estimators.translator import translate_methods

        layout = nn.Flatten() if self._takes_flat_input(sample) else nn.Identity()
        method = self.method or self._score_method
        methods = ([method] if method else []) + ([] if self.method else ["logits"])
        modules = translate_methods(self.estimator, layout(sample), methods)
        use_softmax = self.method is None and is_distribution(self.run_original(sample))
        return EstimatorTranslation(layout, modules.get(method or ""), modules.get("logits"), use_softmax)

    def find_mismatches(self, module: nn.Module, x: Tensor, expected: Any) -> Tensor:
        assert isinstance(module, EstimatorTranslation)
        if module.logits is None:
            return super().find_mismatches(module, x, expected)
        mismatches = _find_wrong_logits(module.logits(module.layout(x)), expected.argmax(1))
        if module.scores is None:
            return mismatches
        scores = torch.tensor(getattr(self.estimator, str(self._score_method))(self._convert_input(x)), device=x.device)
        return mismatches | super().find_mismatches(nn.Sequential(module.layout, module.scores), x, scores)

    @property
    def _score_method(self) -> str | None:
        return next((name for name in ("decision_function", "predict_proba") if hasattr(self.estimator, name)), None)

    def _takes_flat_input(self, x: Tensor) -> bool:
        return getattr(self.estimator, "n_features_in_", None) == x[0].numel()

    def _convert_input(self, x: Tensor) -> Any:
        inputs = _copy_to_array(x.reshape(len(x), -1) if self._takes_flat_input(x) else x)
        if not hasattr(self.estimator, "feature_names_in_"):
            return inputs
        import pandas as pd

        return pd.DataFrame(inputs, columns=self.estimator.feature_names_in_)

    def run_original(self, x: Tensor) -> Tensor:
        estimator, inputs = _apply_transformers(self.estimator, self._convert_input(x))
        is_argmax = self.method is None and _get_library_class(estimator) in ARGMAX_CLASSIFIERS
        if is_argmax and (scores := self._compute_scores(estimator, inputs)) is not None:
            return scores.to(x.device)
        output = getattr(estimator, self.method or "predict")(deepcopy(inputs))  # which it may overwrite
        if self.method is not None:
            # A multi-output classifier gives a list with both classes' probabilities for each label.
            output = np.stack([part[:, -1] for part in output], 1) if isinstance(output, list) else output
            return torch.tensor(np.asarray(output, float), device=x.device)
        if np.size(output) != len(x):
            raise InputError(MULTI_LABEL_MESSAGE)
        matches = np.reshape(output, (-1, 1)) == self.labels
        if not matches.any(1).all():
            raise InputError(
                f"The estimator predicted {np.ravel(output)[~matches.any(1)][0]}, and its labels are "
                f"{self.labels.tolist()}. If that is a score, give threshold, the value above which it is an alarm."
            )
        predictions = torch.from_numpy(matches.argmax(1))
        if (scores := self._compute_scores(estimator, inputs)) is None:
            scores = nn.functional.one_hot(predictions, len(self.labels)).float()
        return align_scores(scores, predictions).to(x.device)

    def _compute_scores(self, estimator: Any, inputs: Any) -> Tensor | None:
        threshold = getattr(estimator, "best_threshold_", getattr(estimator, "threshold", None))
        if hasattr(estimator, "response_method") and isinstance(threshold, int | float | np.floating):
            return self._compute_thresholded_scores(estimator, inputs, float(threshold))
        if hasattr(estimator, "decision_function"):
            scores = torch.tensor(estimator.decision_function(inputs))
            if scores.ndim == 1:
                return torch.stack([-scores, scores], 1) / (-2 if self.is_outlier_detector else 2)
            if scores.shape[1] == len(self.labels):
                return scores
        return torch.tensor(estimator.predict_proba(inputs)) if hasattr(estimator, "predict_proba") else None

    def _compute_thresholded_scores(self, estimator: Any, inputs: Any, threshold: float) -> Tensor:
        """Return scores that tie at the threshold of a FixedThresholdClassifier or TunedThresholdClassifierCV."""
        positive_label = getattr(estimator, "pos_label", None)
        sign = -1 if positive_label is not None and positive_label == self.labels[0] else 1
        if estimator.response_method != "decision_function" and hasattr(estimator, "predict_proba"):
            log_odds = torch.tensor(estimator.predict_proba(inputs)).double().clamp(min=1e-300).log().diff()[:, 0]
            margin = log_odds - sign * torch.tensor(threshold, dtype=torch.float64).logit(1e-15)
        else:
            margin = torch.tensor(estimator.decision_function(inputs)) - sign * threshold
        return torch.stack([-margin, margin], 1) / 2


def _get_library_class(estimator: Any) -> str | None:
    """Return the name of a scikit-learn class. None for a subclass, or for an instance with a replaced method."""
    if not type(estimator).__module__.startswith("sklearn.") or vars(estimator).keys() & set(SCORE_METHODS):
        return None
    return type(estimator).__name__


def _apply_transformers(estimator: Any, inputs: Any) -> tuple[Any, Any]:
    """Return the last step of a pipeline and its inputs, so that ``predict`` and the scores share one extraction."""
    if (class_name := _get_library_class(estimator)) in ("GridSearchCV", "RandomizedSearchCV"):
        return _apply_transformers(estimator.best_estimator_, inputs)
    if class_name != "Pipeline":
        return estimator, inputs
    for _, transformer in estimator.steps[:-1]:
        inputs = inputs if transformer in (None, "passthrough") else transformer.transform(inputs)
    return _apply_transformers(estimator.steps[-1][1], inputs)


def _select_method(estimator: Any, options: OutputOptions) -> str | None:
    """Return the method that ``options`` apply a threshold to, or None if ``predict`` gives the decision."""
    estimator_type = estimator.__sklearn_tags__().estimator_type if hasattr(estimator, "__sklearn_tags__") else None
    if not options.has_threshold:
        if estimator_type == "regressor":
            raise InputError(REGRESSOR_MESSAGE)
        if options.output not in (None, "predict"):
            raise InputError(f"An estimator's decision is its predict. output={options.output!r} needs threshold.")
        return None
    if estimator_type == "outlier_detector" and not options.is_novelty:
        raise InputError(
            "An outlier detector has a built-in threshold. For another, give alarm_below, with "
            'output="score_samples" or output="decision_function".'
        )
    if options.is_novelty and hasattr(estimator, "classes_"):
        raise InputError("A scikit-learn classifier takes threshold, and not alarm_above or alarm_below.")
    methods = [name for name in (NOVELTY_METHODS if options.is_novelty else SCORE_METHODS) if hasattr(estimator, name)]
    if not methods:
        raise InputError(f"{type(estimator).__name__} has no method that returns a score.")
    if options.output is None and options.is_novelty and len(methods) > 1:
        raise InputError(
            f"The estimator has the methods {', '.join(methods)}. Name the one that is compared with alarm_above or "
            f"alarm_below, as in output={methods[0]!r}."
        )
    if options.output is None:
        use_decision_function = options.output_kind == "logits" and "decision_function" in methods
        return "decision_function" if use_decision_function else methods[0]
    if options.output not in methods:
        raise InputError(
            f"The estimator has no output {options.output!r}. {suggest_choice(str(options.output), methods)}"
        )
    return str(options.output)


def is_bounded(scores: Tensor) -> bool:
    return not ((scores < 0) | (scores > 1.001)).any()


def is_distribution(scores: Tensor) -> bool:
    return is_bounded(scores) and not ((scores.sum(1) - 1).abs() > 0.01).any()


def align_scores(scores: Tensor, predictions: Tensor) -> Tensor:
    """Return (examples, classes) scores, with the predicted class raised just above the others where necessary."""
    top = scores.amax(1, keepdim=True)
    raised = scores.scatter(1, predictions[:, None], top + 1e-5 * top.abs().clamp(min=1e-3))
    return scores.where((scores.argmax(1) == predictions)[:, None], raised)
