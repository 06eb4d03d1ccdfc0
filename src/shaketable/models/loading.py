"""Converts a user's model, in any supported form, to a torch module. Nothing here unpickles arbitrary objects."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from torch import Tensor, nn

from shaketable.errors import InputError, import_extra
from shaketable.models.array_models import Estimator, FunctionModel
from shaketable.models.checkpoints import read_checkpoint
from shaketable.models.keras_model import KerasModel, is_keras_model, load_keras_model
from shaketable.models.outputs import NO_OPTIONS, OutputOptions
from shaketable.models.serialization import estimators
from shaketable.models.serialization.files import is_saved_model, load_model
from shaketable.models.serialization.schema import get_datasheet
from shaketable.models.trees.files import BOOSTER_SUFFIXES, BoosterEstimator, convert_booster, load_booster

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors")
PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
SKOPS_ADVICE = """If you trust the file, convert it once with this line of Python, and give load = "{output_name}":
    import joblib, skops.io; skops.io.dump(joblib.load({path!r}), {output_path!r})"""


def convert_to_module(
    model: Any, x: Tensor, classes: Sequence[str] = (), options: OutputOptions = NO_OPTIONS
) -> nn.Module:
    """Return ``model`` as a module. It is a module, a path, an estimator, or a function on arrays or tensors."""
    if is_keras_model(model):
        return KerasModel(model)
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, str | PathLike):
        return load_model_file(Path(model), x, options)
    if getattr(model, "__name__", "") == "predict" and hasattr(getattr(model, "__self__", None), "get_params"):
        model = model.__self__
    model = convert_booster(model)
    is_fitted_object = hasattr(model, "fit") and (hasattr(model, "predict") or options.is_novelty)
    if isinstance(model, BoosterEstimator) or (is_fitted_object and not callable(model)):
        if options.tolerance and getattr(model, "classes_", None) is not None:
            raise InputError(f"tolerance needs a regressor, and {type(model).__name__} is a classifier.")
        return Estimator(model, options)
    if not callable(model):
        raise InputError(
            f"A model is a torch module, an estimator, a function or a file's path, not {type(model).__name__}."
        )
    return FunctionModel(model, classes, options.has_threshold)


def get_remaining_options(model: nn.Module, options: OutputOptions) -> OutputOptions:
    """Return the options that are left to the ``Adapter``: estimators and ONNX graphs select the output themselves."""
    if isinstance(model, Estimator) and model.method is None:
        return NO_OPTIONS
    return replace(options, output=None) if getattr(model, "selects_output", False) else options


def match_columns(model: nn.Module, columns: Sequence[str] | None) -> nn.Module:
    """Return the model for a table with these columns, which are reordered if it was fitted with feature names."""
    fitted = (layer.estimator for layer in model.modules() if isinstance(layer, Estimator))
    names = next((list(item.feature_names_in_) for item in fitted if hasattr(item, "feature_names_in_")), None)
    if columns is None or names is None or names == list(columns):
        return model
    return nn.Sequential(ColumnSelection(find_columns(names, columns, "x")), model)


def find_columns(names: Sequence[str], columns: Sequence[str], table_name: str) -> list[int]:
    """Return the index of each of ``names`` in ``columns``."""
    if invalid := [name for name in names if list(columns).count(name) != 1]:
        raise InputError(f"{table_name} must have exactly one column for each of {invalid}, and has {list(columns)}.")
    return [list(columns).index(name) for name in names]


class ColumnSelection(nn.Module):
    def __init__(self, indices: list[int]) -> None:
        super().__init__()
        self.indices = indices

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.indices]


def get_declared_classes(model: nn.Module) -> tuple[str, ...] | None:
    """Return the class names that a saved model, an estimator, an ONNX classifier or a novelty detector declares."""
    classes = getattr(model, "classes", None) if type(model).__module__.startswith("shaketable.") else None
    return get_datasheet(model).classes or (classes if isinstance(classes, tuple) else None)


def load_model_file(
    path: Path, x: Tensor, options: OutputOptions = NO_OPTIONS, trusted: Sequence[str] = ()
) -> nn.Module:
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    match path.suffix.lower():
        case ".onnx":
            import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
            from shaketable.models.onnx.model import OnnxModel

            return OnnxModel(path, x, options.output, options)
        case ".tflite":
            for library in ("onnx", "onnxruntime", "ai_edge_litert"):
                import_extra(library, "tflite")
            from shaketable.models.tflite.model import TfliteModel

            return TfliteModel(path, x, options.output, options)
        case ".keras":
            return load_keras_model(path)
        case ".skops":
            return convert_to_module(_load_skops_file(path, trusted), x, options=options)
        case suffix if suffix in BOOSTER_SUFFIXES:
            return Estimator(load_booster(path), options)
        case ".safetensors" if is_saved_model(path):
            return load_model(path, trusted)
        case suffix if suffix in CHECKPOINT_SUFFIXES or (suffix in PICKLE_SUFFIXES and is_zipfile(path)):
            read_checkpoint(path)
            raise InputError(
                f'{path.name} holds weights alone. Give load = "module:callable" and weights = "{path.name}".'
            )
        case suffix if suffix in PICKLE_SUFFIXES:
            output_path = path.absolute().with_suffix(".skops")
            advice = SKOPS_ADVICE.format(
                path=str(path.absolute()), output_path=str(output_path), output_name=output_path.name
            )
            raise InputError(f"{path.name} is a pickle, which can run any code when it is loaded. {advice}")
    raise InputError(
        f"{path.name} is not a model file. Those end in .onnx, .tflite, .keras, .skops, .safetensors (a saved model), "
        f"or {', '.join(BOOSTER_SUFFIXES)} (XGBoost and LightGBM)."
    )


def build_model(source: Any, arguments: Mapping[str, Any] | None = None) -> Any:
    """Call ``source`` with ``arguments``. Without them, call a class or a function that needs none.

    Any other ``source`` is the model itself.
    """
    name = getattr(source, "__name__", type(source).__name__)
    if arguments is None:
        # A function of one parameter is a model on arrays or tensors.
        if not inspect.isclass(source) and (not inspect.isfunction(source) or _count_required_parameters(source) == 1):
            return source
    elif isinstance(source, nn.Module) or not callable(source):
        raise InputError(f"arguments needs a class or a function that builds the model, and not a {name} instance.")
    try:
        return source(**(arguments or {}))
    except Exception as error:
        call = ", ".join(f"{key}={value!r}" for key, value in (arguments or {}).items())
        advice = ". Give its keyword arguments as arguments = { name = value }." * isinstance(error, TypeError)
        raise InputError(f"{name}({call}) failed: {type(error).__name__}: {error}{advice}") from error


def _count_required_parameters(function: Callable[..., Any]) -> int:
    """``*args`` counts as one, unless a named parameter is required."""
    parameters = inspect.signature(function).parameters.values()
    kinds = [parameter.kind for parameter in parameters if parameter.default is parameter.empty]
    variadic_kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return sum(kind not in variadic_kinds for kind in kinds) or int(inspect.Parameter.VAR_POSITIONAL in kinds)


def _load_skops_file(path: Path, trusted: Sequence[str]) -> Any:
    import_extra("skops.io", "sklearn")
    try:
        archive = path.read_bytes()
        untrusted = [name for name in estimators.list_untrusted_types(archive) if name not in trusted]
        model = None if untrusted else estimators.load_archive(archive)
    except Exception as error:
        raise InputError(f"{path.name} cannot be read as a skops file: {type(error).__name__}: {error}") from None
    if untrusted:
        raise InputError(
            f"{path.name} uses code that skops does not know. If you trust it, give the model trusted = {untrusted}."
        )
    return model
