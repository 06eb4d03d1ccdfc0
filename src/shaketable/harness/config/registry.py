"""Resolves a name, a table of options or ``module:object`` to a callable.

The names of built-in components and of their options are listed here, so that a typo in an audit file is reported
without importing torch. A test checks the lists against the signatures.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from shaketable.errors import InputError, import_reference, suggest_choice
from shaketable.records.results import AlarmRule

COMMON_DATA_OPTIONS = "shaketable.data.options:load_dataset"
"""Its keyword-only parameters are options of every data source."""
COMMON_DATA_OPTION_NAMES = "label_map healthy classes normalize max_test_examples"
USER_MODEL_OPTION_NAMES = (
    "load arguments weights weights_key classes normalize features alarm_above alarm_below output output_kind "
    "threshold tolerance trusted"
)


class ComponentSpec(BaseModel):
    """A method with its options, which are the keyword-only parameters of its function or those of its class."""

    model_config = ConfigDict(frozen=True, extra="allow")

    kind: ClassVar[str]
    builtin_options: ClassVar[Mapping[str, str]]
    """The space-separated option names of each built-in component."""
    builtin: ClassVar[Mapping[str, str]]
    """The ``module:object`` reference of each built-in component."""

    name: str
    label: str | None = None
    """The title in tables. By default, the name."""

    @model_validator(mode="before")
    @classmethod
    def _parse_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not is_reference(self.reference):
            raise ValueError(f"there is no {self.kind} {self.name!r}. {suggest_choice(self.name, self.builtin)}")
        if self.reference != self.name:
            for key in (self.model_extra or {}).keys() - set(options := self._list_builtin_options()):
                raise ValueError(f"the {self.kind} {self.name!r} has no option {key!r}. {suggest_choice(key, options)}")
        return self

    def _list_builtin_options(self) -> list[str]:
        return self.builtin_options[self.name].split()

    @property
    def title(self) -> str:
        return self.label or self.name

    @property
    def reference(self) -> str:
        return self.builtin.get(self.name, self.name)

    @property
    def modules(self) -> list[str]:
        """The modules whose code the component runs."""
        return [self.reference.partition(":")[0]]

    @property
    def texts(self) -> list[str]:
        return [value for value in (self.model_extra or {}).values() if isinstance(value, str)]

    def bind_options(self, directory: Path = Path(), /, **context: Any) -> Callable[..., Any]:
        """Return the method with its options validated and bound, and with each ``context`` item that it declares."""
        method = self._import_method()
        options = self._bind_options(_get_option_parameters(method), self.model_extra or {}, directory, context)
        is_class = inspect.isclass(method)
        bound: Callable[..., Any] = method(**options) if is_class else partial(method, **options)
        return bound

    def _import_method(self) -> Callable[..., Any]:
        method: Callable[..., Any] = import_reference(self.reference)
        if not callable(method):
            raise InputError(f"{self.name} is neither a function nor a class.")
        return method

    def _bind_options(
        self,
        parameters: Mapping[str, inspect.Parameter],
        values: Mapping[str, Any],
        directory: Path,
        context: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Validate ``values`` against ``parameters``, and resolve relative paths against ``directory``."""
        options = {key: value for key, value in context.items() if key in parameters}
        for key, value in values.items():
            if key not in parameters:
                raise InputError(
                    f"The {self.kind} {self.name!r} has no option {key!r}. {suggest_choice(key, parameters)}"
                )
            value = self._validate_option(parameters[key], value)
            options[key] = directory / value.expanduser() if isinstance(value, Path) else value
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in options:
                raise InputError(f"The {self.kind} {self.name!r} needs the option {key!r}.")
        return options

    def _validate_option(self, parameter: inspect.Parameter, value: Any) -> Any:
        if parameter.annotation is parameter.empty:
            return value
        annotation: Any = Annotated[parameter.annotation, WrapValidator(reject_boolean_numbers)]
        try:
            return TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            fields = [step for step in problem["loc"][:1] if isinstance(value, dict) and str(step).isidentifier()]
            key, text = ".".join(map(str, [parameter.name, *fields])), describe_validation_error(problem)
            raise InputError(f"The {self.kind} {self.name!r}, option {key!r}: {text}") from None


def _get_option_parameters(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {
        name: parameter
        for name, parameter in inspect.signature(method, eval_str=True).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
        or (
            parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            and (inspect.isclass(method) or parameter.default is not parameter.empty)
        )
    }


def reject_boolean_numbers(value: Any, validate: Callable[[Any], Any]) -> Any:
    """A pydantic wrap validator that refuses a boolean which ``validate`` would convert to the number 0 or 1."""
    validated = validate(value)
    if _has_coerced_boolean(value, validated):
        raise ValueError(f"expected numbers, not true or false: got {value!r}.")
    return validated


def _has_coerced_boolean(value: Any, validated: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(validated, list | tuple):
        return any(map(_has_coerced_boolean, value, validated))
    if isinstance(value, dict):
        fields = validated if isinstance(validated, dict) else {key: getattr(validated, key, None) for key in value}
        return any(_has_coerced_boolean(item, fields.get(key)) for key, item in value.items())
    return isinstance(value, bool) and type(validated) in (int, float)


def is_reference(text: str) -> bool:
    """Return whether ``text`` has the form ``module:object``."""
    return re.fullmatch(r"[\w.]+:[\w.]+", text) is not None and not text.lower().endswith(
        (".onnx", ".skops", ".tflite")
    )


def describe_validation_error(problem: Mapping[str, Any]) -> str:
    """Return a user-facing description of one item of ``ValidationError.errors()``."""
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{problem['input']!r} is not allowed. {suggest_choice(str(problem['input']), choices)}"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "extra_forbidden":
        return "there is no such key."
    if problem["type"] == "missing":
        return "this is required."
    return f"{problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r}."


def _build_references(package: str, names: Iterable[str]) -> dict[str, str]:
    return {name: "shaketable.{0}.{1}:{1}".format(package, name.replace("-", "_")) for name in names}


class AttackSpec(ComponentSpec):
    kind = "attack"
    builtin_options: ClassVar = {
        "auto": "thorough",
        "auto-blind": "",
        "fgsm": "restarts targeted",
        "pgd": "steps step_size restarts random_start targeted",
        "apn": "hidden listening_steps steps batch learning_rate penalty targeted",
        "latent-sade": "latent hidden listening_steps runs generations population examples penalty targeted",
        "saem": "windows beta gamma steps step_size targeted",
        "pgd-transfer": "steps step_size targeted",
        "transfer": "steps",
        "square": "queries",
        "injection": "steps batch response",
        "noise": "",
        "maximum-error": "",
    }
    builtin = _build_references("attacks", builtin_options)


class DefenseSpec(ComponentSpec):
    kind = "defence"
    builtin_options: ClassVar = {
        "none": "",
        "adversarial-training": "steps attack_steps learning_rate budget",
        "trades": "beta steps attack_steps learning_rate",
        "robust-features": "steps budget examples rebuild_steps",
        "smoothing": "noise normalize lead steps learning_rate",
        "distillation": "temperature steps",
        "lipschitz-distillation": "labels normalize budget pieces steps",
        "generative-detector": "false_alarm_rate drift_db latent samples steps",
    }
    builtin = _build_references("defenses", builtin_options)


class DefenseStack(BaseModel):
    """Defences that are applied in sequence: a list of them, or names joined by ``+``."""

    model_config = ConfigDict(frozen=True)

    layers: tuple[DefenseSpec, ...]
    title: str

    @model_validator(mode="before")
    @classmethod
    def _parse_layers(cls, value: Any) -> Any:
        table = {"name": value} if isinstance(value, str) else value
        if isinstance(table, dict) and "+" in str(table.get("name")):
            if table.keys() - {"name", "label"}:
                raise ValueError("a stack takes options as a list, such as [{ name = ..., steps = 100 }, ...].")
            value = [name.strip() for name in table["name"].split("+")]
        if value == []:
            raise ValueError("a stack needs a defence.")
        try:
            layers = [DefenseSpec.model_validate(layer) for layer in (value if isinstance(value, list) else [value])]
        except ValidationError as error:
            raise ValueError(describe_validation_error(error.errors()[0])) from None
        label = table.get("label") if isinstance(table, dict) else None
        return {"layers": layers, "title": label or "+".join(layer.title for layer in layers)}


class ModelSpec(ComponentSpec):
    kind = "model"
    builtin_options: ClassVar = {
        "frf-mlp": "hidden segment log steps tolerance",
        **dict.fromkeys(("mlp", "cnn", "wdcnn"), "normalize steps tolerance"),
        "lipschitz": "normalize pieces speed_tolerance gain_tolerance steps",
        "mahalanobis": "features false_alarm_rate",
        "autoencoder": "features false_alarm_rate latent steps",
    }
    builtin: ClassVar = {
        name: f"shaketable.models.{module}:{name.replace('-', '_')}"
        for module, names in (
            ("reference", "frf-mlp mlp cnn wdcnn"),
            ("lipschitz.training", "lipschitz"),
            ("novelty", "mahalanobis autoencoder"),
        )
        for name in names.split()
    }

    alarm_rule: AlarmRule | None = Field(default=None, exclude=True)
    """It does not affect the model or an attack at the budget, so it is excluded from their cache keys."""

    def _list_builtin_options(self) -> list[str]:
        options = USER_MODEL_OPTION_NAMES.split() if self.is_user_model else super()._list_builtin_options()
        return [*options, "alarm_rule"]

    @model_validator(mode="after")
    def _reject_recording_normalization(self) -> Self:
        if self.reference != self.name and (self.model_extra or {}).get("normalize") == "recording":
            raise ValueError(
                'normalize = "recording" belongs in [data], because a model receives windows and not whole '
                "recordings. Move it there: it then applies to every model of the audit."
            )
        return self

    @property
    def is_user_model(self) -> bool:
        """Whether this is the user's trained model, whose name is arbitrary, and not a model that the audit trains."""
        return "load" in (self.model_extra or {})

    @property
    def reference(self) -> str:
        return "shaketable.harness.config.user_model:load_user_model" if self.is_user_model else super().reference

    @property
    def modules(self) -> list[str]:
        options = self.model_extra or {}
        references = (str(options.get(key)) for key in ("load", "features"))
        names = [reference.partition(":")[0] for reference in references if is_reference(reference)]
        if not self.is_user_model:
            return super().modules + names
        trusted = options.get("trusted")
        return names + (list(map(str, trusted)) if isinstance(trusted, list) else [])

    @property
    def texts(self) -> list[str]:
        """A trained model is identified by its content, and not by its files."""
        return [] if self.is_user_model else super().texts

    @property
    def files(self) -> list[str]:
        names = (str((self.model_extra or {}).get(key, "")) for key in ("load", "weights"))
        return [name for name in names if self.is_user_model and name and not is_reference(name)]


class SourceSpec(ComponentSpec):
    kind = "data source"
    builtin_options: ClassVar = {
        "files": "manifest path rate window split healthy classes variable channels drive label label_map "
        "target group unit domain",
        "cwru": "path window rate split hold_out",
        "lanl": "path",
        "bearing-sim": "seed window recordings split",
        "frame-sim": "seed tests",
    }
    builtin = _build_references("data", builtin_options)

    label: StrictInt | str | None = None  # type: ignore[assignment]
    """The source's option of that name, if it has one. Otherwise, the source's title in reports."""

    @model_validator(mode="before")
    @classmethod
    def _parse_source(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "source" not in value:
            raise ValueError(f"source is required. The choices are: {', '.join(cls.builtin)}.")
        label_map = value.get("label_map")
        if isinstance(label_map, dict) and any(isinstance(name, dict) for name in label_map.values()):
            raise ValueError('a label_map pattern that contains a dot needs quotes, as in "inner-0.007" = "inner".')
        return {("name" if key == "source" else key): item for key, item in value.items()}

    def _list_builtin_options(self) -> list[str]:
        return list(dict.fromkeys([*super()._list_builtin_options(), *COMMON_DATA_OPTION_NAMES.split()]))

    @property
    def title(self) -> str:
        return self.name if self.name == "files" or self.label in (None, "") else str(self.label)

    def bind_options(self, directory: Path = Path(), /, **context: Any) -> Callable[..., Any]:
        """Return a function that loads the data set, with the options that are common to all sources applied.

        A source that declares a parameter with the name of a common option receives that option itself.
        """
        source, load_dataset = self._import_method(), import_reference(COMMON_DATA_OPTIONS)
        parameters, values = _get_option_parameters(source), dict(self.model_extra or {})
        if "label" in parameters and self.label is not None:
            values["label"] = self.label
        options = self._bind_options(_get_option_parameters(load_dataset) | parameters, values, directory, context)
        source_options = {key: options.pop(key) for key in parameters if key in options}
        is_class = inspect.isclass(source)
        call = (lambda **keywords: source(**keywords)()) if is_class else source
        return partial(load_dataset, call, source_options, **options)

    def get_split(self) -> str | None:
        """Return the value of the source's ``split`` option, if it has one."""
        parameter = _get_option_parameters(self._import_method()).get("split")
        split = (self.model_extra or {}).get("split", parameter and parameter.default)
        return split if isinstance(split, str) else None
