"""Selects the translation of each step of a scikit-learn estimator, and checks it against the original."""

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from shaketable.models.array_code.translator import translate_function
from shaketable.models.estimators import composites, neighbors, predictors, transformers
from shaketable.models.estimators.layers import Affine, Branches, convert_to_tensor
from shaketable.models.estimators.steps import SCORE_METHODS, Builder, BuilderTable, Step, select_method
from shaketable.models.translation import DEFAULT_WIDTH, TranslationError, set_relaxation_width
from shaketable.models.trees.sources import translate_trees

BUILDERS: BuilderTable = transformers.BUILDERS | predictors.BUILDERS | neighbors.BUILDERS | composites.BUILDERS
LIBRARIES = ("sklearn", "imblearn", "xgboost", "lightgbm", "shaketable")
"""The packages whose classes are not user code."""
INFERENCE_NAMES = ("predict", "transform", "decision_function", "score_samples", "kneighbors", "support")
"""A subclass that redefines an attribute with one of these in its name is not translated as its base class."""
TOLERANCE = 1e-3
"""The largest error of a translation, relative to a value's magnitude plus the standard deviation of its column."""
BISECTION_STEPS = 8
GRADIENT_PROBE_COUNT = 16


class TranslatedEstimator(nn.Sequential):
    """The translated steps of an estimator. The output has the dtype of the input."""

    def forward(self, x: Tensor) -> Tensor:
        output = x
        for module in self:
            output = module(output)
        return output.to(x.dtype)

    @property
    def numerical_steps(self) -> tuple[str, ...]:
        return self._collect_step_names("numerical_steps")

    @property
    def approximate_steps(self) -> tuple[str, ...]:
        return self._collect_step_names("approximate_steps")

    def _collect_step_names(self, attribute: str) -> tuple[str, ...]:
        modules = (module for module in self.modules() if module is not self)
        return tuple(dict.fromkeys(name for module in modules for name in getattr(module, attribute, ())))


def translate_estimator(estimator: Any, sample: Tensor, method: str) -> TranslatedEstimator:
    """Return a differentiable module that computes ``method`` of a fitted estimator.

    Args:
        estimator: The estimator, which is not modified.
        sample: A batch of real inputs, on which every step is checked.
        method: "transform", "predict" (of a regressor), "predict_proba", "decision_function", "score_samples", or
            "logits": unsaturated scores whose argmax is ``predict``, in the order of ``classes_``, or inlier and
            outlier. A multi-output "predict_proba" has one column for each output, that of its last class.

    Raises:
        TranslationError: A step has no checked gradient. The message names it.
    """
    return translate_methods(estimator, sample, [method])[method]


def translate_methods(estimator: Any, sample: Tensor, methods: list[str]) -> dict[str, TranslatedEstimator]:
    """Return ``translate_estimator`` for each of ``methods``. A step that they share is translated once."""
    modules: dict[tuple[int, str, bytes], tuple[Step, nn.Module]] = {}  # the step keeps the id of its estimator in use

    def translate_cached(step: Step) -> nn.Module:
        if (key := (id(step.estimator), step.method, step.sample.numpy().tobytes())) not in modules:
            modules[key] = step, _translate_step(step)
        return modules[key][1]

    is_flattened = sample.ndim > 2 and getattr(estimator, "n_features_in_", None) == sample[0].numel()
    data: Any = (sample.flatten(1) if is_flattened else sample).detach().cpu().numpy()
    if data.ndim == 2 and hasattr(estimator, "feature_names_in_"):
        data = pd.DataFrame(data, columns=estimator.feature_names_in_)
    with set_relaxation_width(0):
        steps = {method: translate_cached(Step(estimator, method, data, translate_cached)) for method in methods}
    layout = [nn.Flatten()] * is_flattened
    return {method: TranslatedEstimator(*layout, module).to(sample.device) for method, module in steps.items()}


def _translate_step(step: Step) -> nn.Module:
    name, class_names = type(step.estimator).__name__, _list_library_classes(step.estimator)
    if wrapper := _find_builder(composites.WRAPPERS, class_names, step.method):
        try:
            return wrapper(step)
        except NotImplementedError as error:
            raise TranslationError(f"the step {name} has no translation ({error})") from error
    if step.method == "predict" and hasattr(step.estimator, "classes_"):
        raise TranslationError(f"the labels that the step {name} predicts have no gradient")
    try:
        if (module := _build_known_step(step, class_names)) is not None:
            return _check_translation(step, module)
    except TranslationError:
        raise
    except Exception:
        pass  # an option, or a version of the library, that the builder does not cover
    try:
        if step.method == "logits":
            return _check_translation(step, _derive_logits(step), _find_boundary_inputs(step))
        return _translate_code(step, is_function_transformer="FunctionTransformer" in class_names)
    except NotImplementedError as error:
        raise TranslationError(f"the step {name} has no translation ({error})") from error


def _list_library_classes(estimator: Any) -> list[str]:
    """Return the names of the library classes of ``estimator``, or none if user code overrides their inference."""
    classes = type(estimator).__mro__
    library_classes = [cls for cls in classes if cls.__module__.partition(".")[0] in LIBRARIES]
    inherited = {name for cls in library_classes for name in vars(cls) if any(part in name for part in INFERENCE_NAMES)}
    for name in inherited:
        owner = next(cls for cls in classes if name in vars(cls))
        is_patched = callable(getattr(estimator, "__dict__", {}).get(name)) and not name.startswith("set_")
        if is_patched or (owner not in library_classes and not name.startswith(("fit", "set_"))):
            return []
    return [cls.__name__ for cls in library_classes]


def _find_builder(table: BuilderTable, class_names: list[str], method: str) -> Builder | None:
    return next((table[name][method] for name in class_names if method in table.get(name, ())), None)


def _build_known_step(step: Step, class_names: list[str]) -> nn.Module | None:
    is_tree_method = step.method not in ("transform", "inverse_transform")
    if (
        class_names
        and is_tree_method
        and (trees := translate_trees(step.estimator, step.sample, step.method)) is not None
    ):
        return trees
    if builder := _find_builder(BUILDERS, class_names, step.method):
        return builder(step)
    has_scores = any(_find_builder(BUILDERS, class_names, name) for name in ("decision_function", "predict_proba"))
    return _derive_logits(step) if step.method == "logits" and has_scores else None


def _derive_logits(step: Step) -> nn.Module:
    """Return logits from the decision function or the probabilities."""
    if select_method(step.estimator, "decision_function", "predict_proba") == "predict_proba":
        return composites.build_probability_logits(step)
    scores = Branches([step.translate_part(step.estimator, "decision_function")])
    if len(step.measure_spread(scores)) > 1:
        return scores
    return nn.Sequential(scores, Affine([[-0.5], [0.5]] if hasattr(step.estimator, "classes_") else [[0.5], [-0.5]]))


def _find_boundary_inputs(step: Step) -> Tensor:
    """Return the sample, and pairs of inputs on both sides of the boundaries of ``predict``, found by bisection.

    They detect a ``predict`` whose threshold differs from that of the scores, which well-separated inputs do not.
    """
    sample = step.sample
    labels = _predict_indices(step, sample)
    is_different = labels[:, None] != labels
    if not is_different.any():
        return sample
    start, end = sample, sample[is_different.int().argmax(1)]
    for _ in range(BISECTION_STEPS):
        middle = (start + end) / 2
        is_same = (_predict_indices(step, middle) == labels).reshape(-1, *[1] * (sample.ndim - 1))
        start, end = middle.where(is_same, start), end.where(is_same, middle)
    return torch.cat([sample, start, end])


def _predict_indices(step: Step, inputs: Tensor | None) -> Tensor:
    data = None if inputs is None else _restore_table(step.data, inputs.numpy())
    labels = np.reshape(step.run_original(data, "predict"), (-1, 1))
    return torch.from_numpy((labels == np.asarray(getattr(step.estimator, "classes_", [1, -1]))).argmax(1))


def _check_translation(step: Step, module: nn.Module, inputs: Tensor | None = None) -> nn.Module:
    """Return ``module`` with the output shape of the original, or raise NotImplementedError if its values differ."""
    with torch.no_grad():
        actual = module(step.sample if inputs is None else inputs)
    if step.method == "logits":
        is_equal = actual.argmax(1) == _predict_indices(step, inputs)
    else:
        expected = convert_to_tensor(_convert_output(step.run_original(), step.method))
        if actual.numel() != expected.numel():
            raise NotImplementedError(f"expected the shape {tuple(expected.shape)}, got {tuple(actual.shape)}")
        if actual.shape != expected.shape:
            module = nn.Sequential(module, nn.Flatten(0) if expected.ndim == 1 else nn.Unflatten(0, (-1, 1)))
        finite = expected.nan_to_num(0, 0, 0)
        tolerance = TOLERANCE * (finite.abs() + finite.std(0, correction=0) + TOLERANCE * finite.abs().max())
        errors = (actual.reshape(expected.shape).double().nan_to_num() - expected.nan_to_num()).abs()
        is_equal = (errors <= tolerance).reshape(len(expected), -1).all(1)
    # Rounding may move a few inputs across a discontinuity, such as a bin edge or a tie between neighbours.
    if (mismatch_count := int((~is_equal).sum())) > (len(is_equal) + 8) // 16:
        method = "predict" if step.method == "logits" else step.method
        raise NotImplementedError(f"its {method} is not reproduced on {mismatch_count} of {len(is_equal)} inputs")
    return module


def _convert_output(output: Any, method: str) -> Any:
    if isinstance(output, list) and method == "predict_proba" and np.ndim(output[0]) == 2:
        return np.stack([probabilities[:, -1] for probabilities in output], 1)
    if hasattr(output, "toarray"):
        return output.toarray()
    return np.asarray(output)


def _restore_table(template: Any, values: Any) -> Any:
    if isinstance(template, pd.DataFrame):
        return pd.DataFrame(values, columns=template.columns)
    return pd.Series(values, name=template.name) if isinstance(template, pd.Series) else values


def _accept_arrays(function: Callable[[Any], Any], step: Step) -> Callable[[Any], Any]:
    """Return ``function`` under its own name, with any DataFrame input and list output converted from and to arrays."""

    @wraps(getattr(function, "func", function), updated=())
    def call_with_arrays(values: Any) -> Any:
        return _convert_output(function(_restore_table(step.data, values)), step.method)

    return call_with_arrays


def _translate_code(step: Step, is_function_transformer: bool) -> nn.Module:
    """Translate the method as feature code."""
    estimator, function = step.estimator, getattr(step.estimator, step.method)
    if is_function_transformer:
        prefix = "" if step.method == "transform" else "inverse_"
        function = getattr(estimator, f"{prefix}func")
        if function is None:
            return nn.Identity()
        if keywords := estimator.inv_kw_args if prefix else estimator.kw_args:
            function = partial(function, **keywords)
    elif getattr(function, "__globals__", {}).get("__name__") == "sklearn.utils._set_output":
        function = MethodType(function.__wrapped__, estimator)  # the wrapper only labels the columns
    is_table = isinstance(step.data, pd.DataFrame | pd.Series) and not isinstance(function, np.ufunc)
    if is_table or (step.method == "predict_proba" and isinstance(step.run_original(), list)):
        function = _accept_arrays(function, step)
    try:
        module = translate_function(function, step.sample)
    except TranslationError as error:
        raise TranslationError(f"in the step {type(estimator).__name__}, {error}") from error
    if step.method in SCORE_METHODS and _measure_flat_fraction(module, step.sample[:GRADIENT_PROBE_COUNT]) > 0.5:
        raise NotImplementedError(f"its {step.method} is piecewise constant or saturated")
    return module


def _measure_flat_fraction(module: nn.Module, inputs: Tensor) -> float:
    """Return the fraction of ``inputs`` at which the relaxed ``module`` has no gradient."""
    with torch.enable_grad(), set_relaxation_width(DEFAULT_WIDTH):
        x = inputs.clone().requires_grad_()
        scores = module(x).reshape(len(x), -1)
        if not scores.requires_grad:
            return 1
        (gradient,) = torch.autograd.grad((scores * torch.arange(1, scores.shape[1] + 1).sqrt()).sum(), x)
    return float((gradient.reshape(len(x), -1) == 0).all(1).double().mean())
