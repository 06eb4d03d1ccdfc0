"""The stable names of the saved-model format: the datasheet, and an identifier for each saveable class and field.

A file never contains shaketable's module paths, class names or attribute names. It refers to a class as
``shaketable:identifier`` and to a field as ``@stored_name``. No function of shaketable is saveable.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import nn

CLASS_PREFIX, FIELD_PREFIX = "shaketable:", "@"

SAVEABLE_CLASSES: dict[str, tuple[str, str]] = {
    "adapter": (
        "models.adapter:Adapter",
        "model label_class_count has_unknown_class precision is_recurrent returns_labels returns_probabilities "
        "is_reconstruction no_gradient_reason class_count output_name threshold_rule label_rule "
        "label_values class_names has_assumed_threshold is_regression tolerance",
    ),
    "classifier": ("models.adapter:Classifier", "adapter"),
    "channels-innermost": ("models.adapter:ChannelsInnermost", ""),
    "threshold-rule": ("models.decision:ThresholdRule", "threshold columns healthy is_exclusive"),
    "label-rule": ("models.decision:LabelRule", "name healthy sign offsets"),
    "output-selection": ("models.outputs:OutputSelection", "output"),
    "format-1-output-selection": ("models.serialization.migration:Format1OutputSelection", "class_count"),
    "column-selection": ("models.loading:ColumnSelection", "indices"),
    "function": ("models.array_models:FunctionModel", "function was_called array_model"),
    "array-function": (
        "models.array_models:ArrayFunctionModel",
        "function class_names has_threshold no_gradient_reason",
    ),
    "feature-function": ("models.array_models:FeatureFunction", "precision"),
    "array-feature-function": ("models.array_models:ArrayFeatureFunction", "columns"),
    "estimator": ("models.array_models:Estimator", "estimator is_outlier_detector method labels classes"),
    "booster": ("models.trees.files:BoosterEstimator", "content"),
    "pipeline": ("models.pipeline:Pipeline", "preprocessing network classes"),
    "window-norm": ("models.features:WindowNorm", ""),
    "standardize": ("models.features:Standardize", "mean deviation"),
    "welch": ("models.features:Welch", "log taper scale"),
    "frf": ("models.features:FRF", "reference log welch"),
    "spectrogram": ("models.features:Spectrogram", "hop log taper"),
    "regression-head": ("models.regression:RegressionHead", "mean deviation tolerance"),
    "convolutional": ("models.reference:Convolutional", ""),
    "magnitude-spectrum": ("models.lipschitz.layers:MagnitudeSpectrum", "band_width"),
    "maxout": ("models.lipschitz.layers:Maxout", "linear piece_count"),
    "waveform-layout": ("models.surrogates:WaveformLayout", "time_axis"),
    "amplitude-spectrum": ("models.surrogates:AmplitudeSpectrum", "taper"),
    "novelty": ("models.novelty:Novelty", "score_model sign threshold false_alarm_rate is_reconstruction"),
    "mahalanobis": ("models.novelty:Mahalanobis", "shrinkage residual_variance mean principal_axes variances"),
    "reconstruction-error": ("models.novelty:ReconstructionError", ""),
    "smoothed": ("models.smoothed:Smoothed", "base lead norm sigma"),
    "onnx-model": (
        "models.onnx.model:OnnxModel",
        "runtime outputs label alarm classes shape precision no_gradient_reason score_graph label_graph is_exact "
        "max_error",
    ),
    "onnx-runtime": ("models.onnx.runtime:Runtime", "name graph input_name dtype outputs layout"),
    "onnx-layout": ("models.onnx.runtime:Layout", "shape batch_size channels_last"),
    "onnx-outputs": ("models.onnx.outputs:Outputs", "runtime scores label classes threshold"),
    "onnx-translated-graph": ("models.onnx.model:TranslatedGraph", "graph layout"),
    "onnx-translation": (
        "models.onnx.translation:Translation",
        "input_name output_name steps constants weight_names weights released_values",
    ),
    "onnx-step": (
        "models.onnx.translation:Step",
        "operator inputs is_python_input attributes outputs depends_on_signal",
    ),
    "tflite-model": ("models.tflite.model:TfliteModel", ""),
    "tflite-runtime": ("models.tflite.model:LiteRuntime", ""),
    "gain": ("defenses.distillation:Gain", "factor"),
    "cepstrum": ("defenses.generative_detector:Cepstrum", "welch cosines"),
    "conditional-vae": (
        "defenses.generative_detector:ConditionalVAE",
        "encode_x encode_y posterior decode_z decode_y output_layer log_deviation noise",
    ),
    "detector-statistics": ("defenses.generative_detector:DetectorStatistics", "mean_probabilities mean deviation"),
    "classifier-with-detector": (
        "defenses.generative_detector:ClassifierWithDetector",
        "classifier detector threshold false_alarm_rate",
    ),
    # The objects that a plug-in receives, and may hold as attributes of its module.
    "context": (
        "defenses.context:Context",
        "train validation classes healthy rate drive generator threat=_threat threat_was_read",
    ),
    "examples": ("core.examples:Examples", "x y groups values"),
    "dataset": (
        "core.examples:Dataset",
        "train validation test classes healthy recordings rate description simulated unit drive frequencies "
        "discontinuous_recordings target_name training_mean",
    ),
    "windowed-dataset": ("data.splits:WindowedDataset", "recording_moments training_moments"),
    "features": ("models.pipeline:Features", "kind segment log reference"),
    "datasheet": ("models.serialization.schema:Datasheet", "classes shape rate"),
    "goal": ("core.goal:Goal", "name classes healthy tolerance"),
    "reading": ("core.reading:Reading", "scores alarm"),
    "schedule": ("models.training:Schedule", "steps batch learning_rate weight_decay full_width"),
    "linf": ("threats.threat:Linf", "band rate frequencies channels channel_axis against eps relative"),
    "l2": ("threats.threat:L2", "band rate frequencies channels channel_axis against eps relative"),
    "snr": ("threats.threat:SNR", "band rate frequencies channels channel_axis against db"),
    "linf-ball": ("threats.ball:LinfBall", "x radius channels band time_axis"),
    "l2-ball": ("threats.ball:L2Ball", "x radius channels band time_axis"),
}
"""Maps an identifier to its class, as ``module:name`` under ``shaketable``, and to its fields.

A field is ``stored_name=attribute``, or one word where the two are equal. Identifiers and stored names never change:
after renaming the attribute ``lead`` to ``margin``, write ``lead=margin``. A new field needs a class-level default.
"""

_IDENTIFIERS = {f"shaketable.{path}": identifier for identifier, (path, _) in SAVEABLE_CLASSES.items()}


def get_identifier(cls: object) -> str | None:
    """Return the identifier of a saveable class of shaketable, or None for any other object."""
    return _IDENTIFIERS.get(f"{cls.__module__}:{cls.__qualname__}") if isinstance(cls, type) else None


def list_identifiers(cls: type) -> list[str]:
    """Return the identifiers of ``cls`` and of its base classes. A user's class may derive from a saveable one."""
    return [identifier for base in cls.__mro__ if (identifier := get_identifier(base))]


def get_fields(cls: type) -> dict[str, str]:
    """Return the attribute name for each stored name of ``cls``, inherited ones included."""
    fields = [field for identifier in list_identifiers(cls) for field in SAVEABLE_CLASSES[identifier][1].split()]
    return {field.partition("=")[0]: field.rpartition("=")[2] for field in fields}


def encode_attribute_name(cls: type, name: str) -> str:
    """Return the key of an attribute in a file. An attribute that a user added is stored under its name."""
    return next((FIELD_PREFIX + stored for stored, attribute in get_fields(cls).items() if attribute == name), name)


class Datasheet(BaseModel):
    """A saved model's input and output, available as ``model.datasheet``. An unspecified field is None."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    classes: tuple[str, ...] | None = None
    """The name of each output."""
    shape: tuple[PositiveInt, ...] | None = None
    """The shape of one example."""
    rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The sample rate in Hz."""


def get_datasheet(model: nn.Module) -> Datasheet:
    datasheet = vars(model).get("datasheet")
    return datasheet if isinstance(datasheet, Datasheet) else Datasheet()
