"""Refuses the parts of an audit file that do not fit the kind of its data: classes, or a continuous target."""

from torch import nn

from shaketable.core.examples import Dataset
from shaketable.errors import InputError
from shaketable.harness.config.audit_file import AuditFile
from shaketable.models.adapter import find_regression_layer
from shaketable.records.terms import GOALS, REGRESSION_GOALS

REGRESSION_MODELS = ("frf-mlp", "mlp", "cnn", "wdcnn")
REGRESSION_DEFENSES = ("none", "adversarial-training")
TARGET_ADVICE = 'needs data with a continuous target. Name it with target = "..." in [data].'


def check_regression_audit(file: AuditFile, data: Dataset) -> None:
    """Raise ``InputError`` before any training. A user's model is checked when it is loaded."""
    for number, requirement in enumerate(file.require, 1):
        if not data.is_regression and requirement.goal not in GOALS:
            raise InputError(f"require[{number}].goal: {requirement.goal} {TARGET_ADVICE}")
        if data.is_regression and (requirement.goal not in REGRESSION_GOALS or requirement.classes is not None):
            raise InputError(
                f"require[{number}]: a continuous target has no classes. Its goals are {', '.join(REGRESSION_GOALS)}."
            )
    for model in (model for model in file.model if not model.is_user_model and model.name in model.builtin):
        has_tolerance = "tolerance" in (model.model_extra or {})
        if has_tolerance and not data.is_regression:
            raise InputError(f"The model {model.title!r}: tolerance {TARGET_ADVICE}")
        if data.is_regression and not has_tolerance:
            raise InputError(
                f"The model {model.title!r}: a continuous target needs tolerance, the largest error that counts as "
                f"correct. The reference models that take it are {', '.join(REGRESSION_MODELS)}."
            )
    if data.is_regression:
        _check_methods(file)


def check_model_kind(model: nn.Module, data: Dataset) -> bool:
    """Return whether both are for regression, where a large error is reported and not refused. Raise if only one is."""
    if (is_regression := find_regression_layer(model) is not None) != data.is_regression:
        raise InputError(
            f"tolerance {TARGET_ADVICE}"
            if is_regression
            else 'The data has a continuous target, so the model needs output_kind = "regression" and tolerance.'
        )
    return is_regression


def _check_methods(file: AuditFile) -> None:
    for defense in (layer for stack in file.matrix.defenses for layer in stack.layers):
        if defense.name in defense.builtin and defense.name not in REGRESSION_DEFENSES:
            raise InputError(f"The defence {defense.name!r} needs classes. For regression, use adversarial-training.")
    for surrogate in file.matrix.surrogates:
        if surrogate.name in surrogate.builtin and surrogate.name not in REGRESSION_MODELS:
            raise InputError(f"The surrogate {surrogate.name!r} needs classes. Use {', '.join(REGRESSION_MODELS)}.")
    for threat in file.threat:
        if threat.poison is not None:
            raise InputError(f"The threat {threat.name!r}: poison changes class labels, and the target is continuous.")
        if threat.access == "labels":
            raise InputError(
                f"The threat {threat.name!r}: a regression model has no labels. An attacker who sees its prediction "
                'has access = "scores".'
            )
