"""The audit file: its schema, and errors that name the invalid key."""

import hashlib
import tomllib
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from shaketable.errors import InputError, suggest_choice
from shaketable.harness.config.registry import (
    AttackSpec,
    ComponentSpec,
    DefenseStack,
    ModelSpec,
    SourceSpec,
    describe_validation_error,
    reject_boolean_numbers,
)
from shaketable.records.faults import FAULTS, FaultName
from shaketable.records.results import AlarmRule, Requirement, Row

NonNegativeFinite = Annotated[FiniteFloat, Field(ge=0)]
DEFAULT_FAULT_SET_NAME = "faults"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {key!r}. {suggest_choice(key, cls.model_fields)}")
        return table

    _reject_boolean_numbers = field_validator("*", mode="wrap")(reject_boolean_numbers)


class Matrix(Section):
    defenses: list[DefenseStack] = Field(default=[DefenseStack.model_validate("none")], min_length=1)
    attacks: list[AttackSpec] = []
    surrogates: list[ModelSpec] = []
    """The models that the attacker trains for transfer attacks. By default, the reference model for the data."""
    curve: NonNegativeInt | None = None
    """The number of examples per goal in the minimum-perturbation search. By default up to 128."""


class ThreatSection(Section):
    name: str
    snr_db: FiniteFloat | None = None
    linf: NonNegativeFinite | list[NonNegativeFinite] | None = None
    l2: NonNegativeFinite | list[NonNegativeFinite] | None = None
    relative: bool = False
    band: tuple[NonNegativeFinite, NonNegativeFinite] | None = None
    channels: list[NonNegativeInt] | None = None
    access: Literal["labels", "scores", "gradients"] = "gradients"
    queries: PositiveInt = 1000
    at: Literal["sensor", "features"] = "sensor"
    against: Literal["window", "median"] = "window"
    poison: Annotated[float, Field(gt=0, lt=1)] | None = None
    trigger_hz: Annotated[FiniteFloat, Field(gt=0)] | None = None
    fault: FaultName | Literal["all"] | None = None
    limit: Annotated[FiniteFloat, Field(gt=0)] | None = None
    _set_name: str | None = None
    """The name of the ``fault = "all"`` table that this section was expanded from."""

    @model_validator(mode="before")
    @classmethod
    def _name_fault(cls, table: Any) -> Any:
        if isinstance(table, dict) and isinstance(fault := table.get("fault"), str):
            if fault not in (*FAULTS, "all"):
                raise ValueError(f"there is no fault {fault!r}. {suggest_choice(fault, (*FAULTS, 'all'))}")
            return {"name": DEFAULT_FAULT_SET_NAME if fault == "all" else fault, **table}
        return table

    def expand_faults(self) -> list[Self]:
        """Return one section per fault for ``fault = "all"``, and otherwise this section."""
        if self.fault != "all":
            return [self]
        sections = [self.model_copy(update={"name": f"{self.name}: {fault}", "fault": fault}) for fault in FAULTS]
        for section in sections:
            section._set_name = self.name
        return sections

    @property
    def is_sensor_attack(self) -> bool:
        """Whether the threat adds a disturbance to the test examples themselves. Only such a threat has landmarks."""
        return self.at == "sensor" and self.poison is None and self.fault is None

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.fault is not None:
            for key in sorted(self.model_fields_set - {"name", "fault", "limit", "channels"}):
                raise ValueError(f"{key} does not go with fault, which takes limit and channels.")
            if self.fault == "all" and self.limit is not None:
                raise ValueError('limit does not go with fault = "all", since each fault has its own unit.')
        elif self.limit is not None:
            raise ValueError("limit goes only with fault.")
        elif self.poison is not None:
            for key in sorted(self.model_fields_set - {"name", "poison", "snr_db", "trigger_hz", "channels"}):
                raise ValueError(f"{key} does not go with poison. Its trigger takes snr_db, trigger_hz and channels.")
        elif self.trigger_hz is not None:
            raise ValueError("trigger_hz goes only with poison.")
        elif sum(budget is not None for budget in (self.snr_db, self.linf, self.l2)) != 1:
            raise ValueError("give exactly one of snr_db, linf, l2, poison and fault.")
        return self


class SensorSection(Section):
    """The data sheet's figures in the unit of the data: one for all channels, or one for each."""

    noise_density: NonNegativeFinite | list[NonNegativeFinite] = 0.0
    """One-sided, per square root of a hertz."""
    resolution: NonNegativeFinite | list[NonNegativeFinite] = 0.0
    """The step of the quantiser."""

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if not any(any(item) if isinstance(item, list) else item for item in (self.noise_density, self.resolution)):
            raise ValueError("give a positive noise_density or resolution, in the unit of the data.")
        return self


class RequireSection(Section, Requirement):
    threat: str | None = None
    model: str | None = None
    defense: str | None = None
    _fault_threats: tuple[str, ...] = ()
    """If ``threat`` names a ``fault = "all"`` table, the names of the threats that it expands to."""

    def covers_threat(self, name: str) -> bool:
        """Without ``threat``, a requirement covers every threat, sensor faults included."""
        return self.threat in (None, name) or name in self._fault_threats

    def covers_row(self, row: Row) -> bool:
        is_match = self.model in (None, row.model) and self.defense in (None, row.defense)
        return is_match and self.covers_threat(row.threat)

    @property
    def requirement(self) -> Requirement:
        return Requirement(**self.model_dump(include=set(Requirement.model_fields)))


class AuditFile(Section):
    seed: NonNegativeInt | None = None
    seeds: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    data: SourceSpec
    sensor: SensorSection | None = None
    model: list[ModelSpec] = Field(min_length=1)
    matrix: Matrix = Matrix()
    threat: list[ThreatSection] = Field(min_length=1)
    require: list[RequireSection] = []
    _path: Path
    _text: bytes
    _alarm_rules: dict[str, AlarmRule]

    @field_validator("threat")
    @classmethod
    def _expand_faults(cls, sections: list[ThreatSection]) -> list[ThreatSection]:
        return [expanded for section in sections for expanded in section.expand_faults()]

    @property
    def path(self) -> Path:
        return self._path

    @property
    def text(self) -> bytes:
        return self._text

    @property
    def alarm_rules(self) -> dict[str, AlarmRule]:
        """By model title. They determine the test set, so ``select_rows`` keeps those of the models that it omits."""
        return self._alarm_rules

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self._text).hexdigest()

    @property
    def rows(self) -> list[Row]:
        combinations = product(self.model, self.matrix.defenses, self.threat)
        return [
            Row(model=model.title, defense=defense.title, threat=threat.name) for model, defense, threat in combinations
        ]

    @property
    def components(self) -> list[ComponentSpec]:
        """Every model, defence, attack and surrogate in the file."""
        defenses = [layer for stack in self.matrix.defenses for layer in stack.layers]
        return [*self.model, *defenses, *self.matrix.attacks, *self.matrix.surrogates]

    def get_threat(self, row: Row) -> ThreatSection:
        return next(section for section in self.threat if section.name == row.threat)

    def get_defense_threat(self, row: Row) -> ThreatSection:
        """Return the threat that the row's defences are built for. A fault, which has no budget, tests the model that
        was defended against the first attack at the sensor.
        """
        attacks = (section for section in self.threat if section.is_sensor_attack)
        return next(attacks, threat) if (threat := self.get_threat(row)).fault else threat

    def get_alarm_rule(self, row: Row) -> AlarmRule | None:
        return next(model.alarm_rule for model in self.model if model.title == row.model)

    def requires_proof(self, row: Row) -> bool:
        return any(section.covers_row(row) and section.evidence == "proved" for section in self.require)

    @property
    def all_seeds(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.seeds or [self.seed or 0]))

    def select_rows(self, rows: Sequence[Row]) -> Self:
        """Return a copy with only the models, defences and threats of ``rows``."""
        models, defenses, threats = ({getattr(row, kind) for row in rows} for kind in Row.model_fields)
        threats |= {self.get_defense_threat(row).name for row in rows}
        stacks = [stack for stack in self.matrix.defenses if stack.title in defenses]
        sections = {
            "model": [model for model in self.model if model.title in models],
            "threat": [threat for threat in self.threat if threat.name in threats],
        }
        return self.model_copy(update={**sections, "matrix": self.matrix.model_copy(update={"defenses": stacks})})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.seed is not None and self.seeds is not None:
            raise ValueError("give seed or seeds, not both.")
        is_normalized = (self.data.model_extra or {}).get("normalize", "none") != "none"
        if is_normalized and self.sensor:
            raise ValueError("[sensor] is in the recorded unit, which data.normalize removes. Leave out one of them.")
        if is_normalized and any(threat.fault for threat in self.threat):
            raise ValueError(
                "a sensor fault acts before normalisation, and data.normalize has already scaled the recordings by "
                'their fault-free statistics. Leave out one of them, or use normalize = "window" in [[model]].'
            )
        titles = {
            "model": [model.title for model in self.model],
            "defense": [defense.title for defense in self.matrix.defenses],
            "attack": [attack.title for attack in self.matrix.attacks],
            "threat": [threat.name for threat in self.threat],
        }
        titles["threat"] += dict.fromkeys(filter(None, (threat._set_name for threat in self.threat)))
        for kind, names in titles.items():
            key = "name" if kind == "threat" else "label"
            for name in (name for name in names if names.count(name) > 1):
                raise ValueError(f"two {kind}s are called {name!r}. Give each its own {key}.")
        self._alarm_rules = {model.title: model.alarm_rule for model in self.model if model.alarm_rule}
        if any(surrogate.alarm_rule for surrogate in self.matrix.surrogates):
            raise ValueError("alarm_rule belongs in [[model]], and not in matrix.surrogates.")
        for attack in self.matrix.attacks:
            if attack.label in ("auto", "auto-blind", "worst-case") and attack.label != attack.name:
                raise ValueError(f"the label {attack.label!r} is reserved for a built-in column.")
        for index, section in enumerate(self.require, 1):
            section._fault_threats = tuple(t.name for t in self.threat if t._set_name == section.threat)
            for kind in Row.model_fields:
                if (name := getattr(section, kind)) not in (None, *titles[kind]):
                    suggestion = suggest_choice(name, titles[kind])
                    raise ValueError(f"require[{index}].{kind}: this audit has no {kind} {name!r}. {suggestion}")
        return self

    @classmethod
    def from_path(cls, path: Path) -> Self:
        try:
            file = cls.model_validate(tomllib.loads((text := path.read_bytes()).decode("utf-8-sig")))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
        except ValidationError as error:
            problems: dict[str, str] = {}  # a union reports one problem per arm, and the first is shown
            for problem in error.errors():
                problems.setdefault(_format_location(problem["loc"]), describe_validation_error(problem))
            raise InputError("\n".join(f"{path}: {key}{text}" for key, text in problems.items())) from None
        file._path, file._text = path, text
        return file


def _format_location(location: tuple[int | str, ...]) -> str:
    """Return a prefix such as ``threat[2].linf: ``, with 1-based indices and without pydantic's union arm names."""
    steps = [
        f"[{step + 1}]" if isinstance(step, int) else f".{step}"
        for step in location
        if isinstance(step, int) or step.isidentifier()
    ]
    return "".join(steps).lstrip(".") + ": " * bool(steps)
