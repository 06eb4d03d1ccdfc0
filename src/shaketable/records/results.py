"""The contents of ``results.json``: the only input of the tables and reports."""

from functools import cache
from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from shaketable.records.faults import FaultName
from shaketable.records.messages import Message
from shaketable.records.migration import get_json_key, parse_legacy_budget
from shaketable.records.terms import (
    DEFAULT_RUN_LENGTH,
    Access,
    Basis,
    Decision,
    GoalName,
    Population,
    ProofMethod,
    Scope,
    Status,
)

FORMAT = 3
"""Earlier formats lack only fields that have defaults, so the same models validate them."""
RUN_LENGTH_FORMAT = 3
"""The first format whose bounds allow for failure runs that the outcomes do not show."""

CODES_SUFFIX = "_codes"

NOISE_CHANGE_FRACTION = 0.1
"""The fraction of the predictions that noise changes at ``NoiseSensitivity.scale``."""

Interval = tuple[float, float]
LandmarkKind = Literal["noise-floor", "sensor-noise", "spectrum-distance", "class-distance"]


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=get_json_key, validate_by_name=True, serialize_by_alias=True
    )

    @model_serializer(mode="wrap")
    def _add_message_text(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Store each message field as ``NAME_codes``, and its text as ``NAME`` for readers of the JSON."""
        values = serialize(self)
        for name in self.list_message_fields():
            if name in values:
                text = getattr(self, name)
                values[name + CODES_SUFFIX] = values[name]
                values[name] = tuple(map(str, text)) if isinstance(text, tuple) else text and str(text)
        return values

    @model_validator(mode="before")
    @classmethod
    def _read_message_codes(cls, values: Any) -> Any:
        """Ignore stored text where there are codes. Formats 1 and 2 have only the text."""
        if not isinstance(values, dict):
            return values
        keys = {name + CODES_SUFFIX: name for name in cls.list_message_fields() if name + CODES_SUFFIX in values}
        return {key: values[key] for key in values if key not in keys} | {keys[key]: values[key] for key in keys}

    @classmethod
    @cache
    def list_message_fields(cls) -> list[str]:
        fields = cls.model_fields.items()
        return [name for name, field in fields if Message in (field.annotation, *get_args(field.annotation))]

    def copy_with(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Requirement(Record):
    """The robustness that a model must have, and the confidence with which it must be shown."""

    goal: GoalName = "any"
    robustness: float = Field(ge=0, le=1)
    confidence: float = Field(default=0.95, ge=0.5, lt=1)
    population: Population = "same-conditions"
    classes: tuple[str, ...] | None = None
    """Count only the examples of these classes. By default, all that the goal applies to."""
    evidence: Basis = "attacked"
    """With ``proved``, only the examples that are proved robust count towards a pass."""
    run_length: int = Field(default=DEFAULT_RUN_LENGTH, ge=1)
    """The mean number of consecutive windows that a failure may last, which a ``same-conditions`` pass allows for."""


class AlarmRule(Record):
    """The alarm is raised whenever ``at_least`` of the last ``of`` windows are called damaged or are rejected."""

    at_least: int = Field(ge=1, strict=True)
    of: int = Field(ge=1, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _parse_pair(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) == 2:
            return {"at_least": value[0], "of": value[1]}
        if not isinstance(value, cls) and not (isinstance(value, dict) and value.keys() == {"at_least", "of"}):
            raise ValueError(f"expected {{ at_least = 3, of = 5 }}, or (3, 5) in Python, not {value!r}.")
        return value

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.at_least > self.of:
            raise ValueError(f"at_least={self.at_least} exceeds of={self.of}, so the alarm could never be raised.")
        return self


class Delay(Record):
    """How long an alarm rule takes to detect the damage in consecutive windows."""

    windows: int | None
    """From the first window to the first alarm, both included. Null if there is no alarm within the recording."""
    longest_silence: int
    """The most windows that pass without an alarm if the damage may begin at any of the windows."""


class DetectionDelay(Record):
    """The delays in the test windows of one recording that have one damaged label."""

    first_index: int
    """The index of the first of those test examples."""
    window_count: int
    clean: Delay
    attacked: Delay
    """The delay that the attacks achieved: a lower bound on the attacker's best."""
    proved: Delay | None = None
    """The upper bound that the proofs give. Null if no proof is available."""


class AlarmResult(Record):
    """What a worst case under an alarm rule adds to the figures of its sequences."""

    failed_windows: tuple[int, ...]
    """The indices of the test examples that are not robust, each taken alone."""
    clean_failed_indices: tuple[int, ...]
    """The sequences that fail with no attack."""
    delays: tuple[DetectionDelay, ...] = ()
    """Only for the goal ``miss-damage``."""


class Row(Record):
    """One model with one defence, under one threat."""

    model: str
    defense: str
    threat: str

    @property
    def row(self) -> "Row":
        return Row(model=self.model, defense=self.defense, threat=self.threat)


class Proved(Record):
    """What is proved of one row, for one goal."""

    method: ProofMethod | None
    """Null if no proof is available."""
    reason: Message | None = None
    """Why no proof is available, or why the search for one stopped early."""
    error: float = 0.0
    """The probability that one example's proof is wrong."""
    examples: tuple[int, ...] = ()
    """The indices of the test examples that are proved robust."""


class Curve(Record):
    """Robustness against budget, on an even sample of the examples that the goal applies to."""

    examples: tuple[int, ...]
    """Indices of test examples."""
    broken_at: tuple[float | None, ...]
    """Per example, the smallest successful multiple of the budget: 0 with no attack, null if none was found."""
    proved_to: tuple[float, ...] | None = None
    """Per example, the multiple of the budget within which it is proved robust."""


class WhiteBoxResult(Record):
    """The worst case at the same budget for an attacker who also has the model. No verdict depends on it."""

    robustness: float | None
    """Null if the search ended in an error before any success."""
    failed_indices: tuple[int, ...] = ()
    """The indices of the test examples that are not robust, including those of the cell."""
    doubts: tuple[Message, ...] = ()
    """Errors, and diagnostic warnings that this robustness may be overestimated."""


class Cell(Row):
    """One attack, or the worst case, for one goal and one seed. The statistics are null unless ``status`` is done."""

    attack: str
    goal: GoalName
    seed: int
    status: Status
    reason: Message | None = None
    """Why the status is not ``done``."""
    alarm_rule: AlarmRule | None = None
    """If set, every count, fraction and index is of sequences, and a sequence's index is that of its first window.
    Only ``predictions`` stays per window."""
    alarm: AlarmResult | None = None
    """Only for a worst case under an alarm rule."""
    examples: int = 0
    """The number of test examples that the goal applies to."""
    clean_accuracy: float | None = None
    """The fraction of those examples that the model accepts and classifies correctly, with no attack."""
    robustness: float | None = None
    interval: Interval | None = None
    """One-sided 95% lower and upper bounds on the robustness, for ``same-conditions``."""
    interval_new_recordings: Interval | None = None
    success_rate: float | None = None
    """The fraction of the correctly classified examples on which the attack succeeded."""
    proved: float | None = None
    """The fraction that is proved robust. Only a worst case has this, or ``proof``, ``curve`` or ``predictions``."""
    proof: Proved | None = None
    curve: Curve | None = None
    white_box: WhiteBoxResult | None = None
    """Only for a worst case under a threat without gradients, and only if the model's gradients are available."""
    predictions: tuple[int, ...] = ()
    """Per test example, the prediction for the successful signal, or else for the clean one."""
    failed_indices: tuple[int, ...] = ()
    """The indices of the test examples that are not robust."""
    non_finite: int = 0
    """The number of examples with a NaN or infinite output. None of them counts as robust."""
    doubts: tuple[Message, ...] = ()
    """Diagnostic warnings that the robustness may be overestimated."""
    notes: tuple[Message, ...] = ()
    """Conditions that the attack detected and handled, such as a masked gradient."""
    waveform: str | None = None
    """The WAV file of the loop that was injected, relative to the output directory."""
    queries: int = 0
    seconds: float = 0.0

    @property
    def has_warning(self) -> bool:
        return bool(self.doubts or self.non_finite)


class NoiseSensitivity(Record):
    """The level at which white noise changes a tenth of a model's predictions, on a sample of the test examples."""

    scale: float = Field(gt=0)
    """As a multiple of the budget."""
    is_reached: bool
    """False if the noise changed fewer at every level. ``scale`` was then tried on every example."""


class PredictedValues(Record):
    """A regression model's predictions, with one value per test example. A null value is not finite."""

    tolerance: float
    clean: tuple[float | None, ...]
    attacked_lower: tuple[float | None, ...] | None = None
    attacked_upper: tuple[float | None, ...] | None = None
    """The lowest and the highest prediction that any attack reached within the budget. Null if not searched."""
    proved_lower: tuple[float | None, ...] | None = None
    proved_upper: tuple[float | None, ...] | None = None
    """Limits that hold for every signal within the budget. Null if no proof is available."""


class TestedModel(Row):
    """The defended model that one row's cells are about, for one seed."""

    seed: int
    is_user_model: bool
    """Whether it is, or is built on, a model that the user trained, whose training data is unknown."""
    classes: tuple[str, ...]
    """The classes that it predicts. They may differ from the data's, as healthy and damaged do."""
    labels: tuple[int, ...]
    """Per test example, the index of the correct class."""
    predictions: tuple[int, ...]
    """Per test example, the prediction for the clean signal."""
    rejected: tuple[int, ...] | None = None
    """The indices of the clean test examples that its detector rejects. Null if it has no detector."""
    false_alarm_rate: float | None = None
    """The fraction that its detector was set to reject."""
    file: str | None = None
    """Where it is saved, relative to the output directory. Null if it cannot be, and a note then says why."""
    sha256: str | None = None
    notes: tuple[Message, ...] = ()
    training_seconds: float = 0.0
    """Of the defence alone."""
    inference_seconds: float = 0.0
    """For one example, within a batch."""
    predicted_values: PredictedValues | None = None
    """Null unless it is a regression model."""
    noise_sensitivity: NoiseSensitivity | None = None
    """Only under a threat that adds a disturbance at the sensor."""


class AdversarialExample(Row):
    """One channel of one representative example, clean and attacked, in the data's unit."""

    seed: int
    goal: GoalName
    attack: str
    example: int
    prediction: str
    """The predicted class of the attacked signal."""
    predicted_values: tuple[float, float] | None = None
    """A regression model's predictions for the clean and the attacked signal."""
    scale: float
    """The perturbation as a multiple of the budget."""
    channel: int
    clean: tuple[float, ...]
    """The start of the window, the whole spectrum, or the features."""
    change: tuple[float, ...]
    rms: tuple[float, float]
    """Of the clean signal about its mean, and of the change, over the whole window."""
    hertz: tuple[float, ...] = ()
    """The axis of ``spectra``. Empty unless the threat acts on waveforms."""
    spectra: dict[Literal["clean", "attacked", "change"], tuple[float, ...]] = {}
    """Power spectral densities of the whole window, in the unit squared per hertz."""
    is_spectrum: bool = False
    """Whether ``clean`` and ``change`` have one value for each bin of ``DataSummary.frequencies``."""


class RequirementResult(Record):
    """Whether a requirement is met, and the statistics that decide it."""

    verdict: Decision
    reasons: tuple[Message, ...]
    """Whole sentences, the deciding one first."""
    requirement: Requirement
    examples: int = 0
    robustness: float | None = None
    interval: Interval | None = None
    """One-sided bounds at the requirement's confidence, for its population."""
    interval_same_conditions: Interval | None = None
    interval_new_recordings: Interval | None = None
    """The same for each population. Null for new recordings where none were named."""
    rests_on: Basis = "attacked"
    """``proved`` for a pass that the proofs alone give. Every other verdict rests on attacks."""
    proved: float | None = None
    """The fraction that is proved robust. Null if no proof is available."""
    proved_lower: float | None = None
    """The lower bound on the robustness that the proofs give, allowing for their error rate."""
    p_value: float | None = None
    """For a pass, the p-value under the hypothesis that the robustness is below the requirement."""
    run_length: int | None = None
    """The mean failure run length that ``interval`` allows for: the requirement's, or a longer one that the margins
    show. Null if no recordings were named, for ``new-recordings``, and in formats 1 and 2."""
    alarm_rule: AlarmRule | None = None
    """If set, ``examples`` and the fractions count sequences. ``run_length`` still counts windows."""


class Verdict(RequirementResult, Row):
    """The result of a requirement for one row. With several seeds, it is that of the worst seed."""

    goal: GoalName


class ThreatSummary(Record):
    name: str
    budget: str
    """For display only, such as "SNR 25 dB"."""
    at: str
    access: Access
    queries: int
    norm: Literal["snr", "linf", "l2"] | None = None
    amount: float | None = None
    """Decibels for ``snr``, and otherwise the largest of the channels' budgets."""
    relative: bool = False
    band: tuple[float, float] | None = None
    channels: tuple[int, ...] | None = None
    physical: tuple[float, ...] = ()
    """For each channel, the budget of the median test window in the data's unit: a peak for ``linf``, else an RMS."""
    levels: tuple[float, ...] = ()
    """For each channel, the RMS of the median test window. Both are empty unless the threat is at the sensor."""
    is_spectral: bool = False
    """Whether the threat changes the values of stored spectra or FRFs. ``band`` then selects their bins."""
    amounts: tuple[float, ...] = ()
    """One budget, or one per channel, in the unit of ``amount``. For poisoning, the trigger's SNR in decibels."""
    against: Literal["window", "median"] = "window"
    """Whether a relative budget refers to every example's level or to that of the median example."""
    poison_fraction: float | None = None
    trigger_channels: tuple[int, ...] | None = None
    """For poisoning, the channels that a trigger may change. Null for all."""
    fault: FaultName | None = None
    """For a sensor fault, its kind. ``amount`` is then its limit, and a curve's scales are fractions of that."""

    @model_validator(mode="after")
    def _migrate_legacy_budget(self) -> Self:
        """Fill in the fields that formats 1 and 2 lack. They stay unset, since the file does not state them."""
        if not self.amounts:
            fields = parse_legacy_budget(self.budget)
            vars(self).update({name: fields[name] for name in fields.keys() - self.model_fields_set})
        return self


class Landmark(Record):
    """A size that a budget can be compared with. No verdict depends on it."""

    kind: LandmarkKind
    """The noise floor as estimated or as stated, or the median distance to the nearest real example that would achieve
    the goal: between magnitude spectra, or between the examples themselves."""
    scale: float = Field(gt=0)
    """As a multiple of the budget, in the threat's norm, band and channels."""
    channel: int | None = None
    """For noise, the channel on which it is largest relative to the budget."""


class Landmarks(Record):
    """The landmarks of one threat, on a sample of the test examples that one goal applies to."""

    threat: str
    goal: GoalName
    physical: tuple[float, ...]
    levels: tuple[float, ...]
    """Both as in ``ThreatSummary``, for those examples."""
    is_partial: bool
    """Whether the threat excludes some frequencies or channels, which the distances then ignore."""
    items: tuple[Landmark, ...]


class AttackSummary(Record):
    """An attack, in the taxonomy of Champneys et al."""

    name: str
    access: Access
    """The highest access level that it uses. A threat may grant less."""
    scope: Scope
    specificity: str
    frequency: str


class Provenance(Record):
    audit: str
    """The path of the audit file, relative to the output directory, whose evidence includes a copy."""
    audit_sha256: str
    data_sha256: str
    """Of the examples and labels of all three parts, as they were cut."""
    test_sha256: str
    """Of the test part alone."""
    code_sha256: str | None = None
    """Of the user's modules, if the audit names any."""
    files: dict[str, str] = {}
    """The checksum of each file of the user's models, by its name in the audit file."""
    split: str | None = None
    hardware: str


class DataSummary(Record):
    source: str
    simulated: bool
    description: str
    classes: tuple[str, ...]
    healthy: tuple[str, ...]
    rate: float | None
    shape: tuple[int, ...]
    """Of one example."""
    sizes: dict[str, int]
    """Examples in the train, validation and test parts."""
    recordings: tuple[str, ...]
    labels: tuple[int, ...]
    """For each test example, its index in ``classes``."""
    groups: tuple[int, ...] | None
    """For each test example, its index in ``recordings``; null where examples are taken as independent."""
    unit: str | None = None
    """Of the recorded signal, such as "g"."""
    frequencies: tuple[float, ...] | None = None
    """For spectra, the frequency of each bin in hertz, or empty if the files state none. Null for other data."""
    true_values: tuple[float, ...] | None = None
    """For each test example, its continuous target. Null for classes. Every label is then 0, "within tolerance"."""
    target_name: str | None = None
    training_mean: float | None = None
    """The mean continuous target of the training part, if there is one."""


class HardeningCandidate(Record):
    """A defence that ``harden`` considered. Its figures are of validation data, and null if it was not evaluated."""

    defense: str
    reason: Message
    """Why it was or was not selected."""
    clean_accuracy: float | None = None
    robustness: float | None = None
    """The lowest over the requirements, as is ``proved``."""
    proved: float | None = None


class Hardening(Record):
    """How ``harden`` selected the defence that the results compare with the original model."""

    model: str
    defense: str | None = None
    """Null if the model already met its requirements, or if no candidate improved it."""
    validation_count: int = 0
    candidates: tuple[HardeningCandidate, ...] = ()
    largest_budgets: tuple[Message, ...] = ()
    """One for each requirement that is still not met."""
    notes: tuple[Message, ...] = ()


class Results(Record):
    format: int = FORMAT
    created: str
    """ISO 8601, in UTC."""
    versions: dict[str, str]
    seeds: tuple[int, ...]
    seconds: float
    data: DataSummary
    threats: tuple[ThreatSummary, ...]
    cells: tuple[Cell, ...]
    verdicts: tuple[Verdict, ...]
    attacks: tuple[AttackSummary, ...] = ()
    tested_models: tuple[TestedModel, ...] = ()
    adversarial_examples: tuple[AdversarialExample, ...] = ()
    provenance: Provenance | None = None
    landmarks: tuple[Landmarks, ...] = ()
    hardening: Hardening | None = None

    @field_validator("verdicts")
    @classmethod
    def _set_earlier_run_length(cls, verdicts: tuple[Verdict, ...], info: ValidationInfo) -> tuple[Verdict, ...]:
        """Formats 1 and 2 store no ``run_length``, and their verdicts were decided as with ``run_length = 1``."""
        if info.data.get("format", FORMAT) >= RUN_LENGTH_FORMAT:
            return verdicts
        return tuple(
            verdict.copy_with(
                requirement=Requirement.model_construct(stored.model_fields_set, **dict(stored, run_length=1))
            )
            for verdict in verdicts
            for stored in [verdict.requirement]
        )
