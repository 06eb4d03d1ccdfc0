"""The audit files, validation data and plans that ``harden`` derives from the user's audit."""

import math
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tomlkit
import torch
from torch import nn

from shaketable.core.examples import Dataset, Examples
from shaketable.core.goal import Goal
from shaketable.errors import InputError, suggest_choice
from shaketable.harness.config.audit_file import AuditFile, RequireSection, ThreatSection
from shaketable.harness.config.class_matching import relabel_dataset
from shaketable.harness.execution.plan import Plan, ResolvedComponent
from shaketable.harness.storage.task_cache import CacheKey
from shaketable.records.verdicts import check_test_set_size

MAX_VALIDATION_COUNT = 256
MIN_COUNT_PER_CLASS_FRACTION = 1 / 16
"""With many classes, a sample has up to this fraction of its maximum size for each of them."""
HELD_OUT_FRACTION, GAP_FRACTION = 0.2, 0.05
"""The tail of each training recording that is held out, and the part before it that overlapping windows may share."""


class DefendedModel(NamedTuple):
    """A model with its preprocessing, and the defences that built it, as they are written in an audit file."""

    model: nn.Module
    layers: tuple[dict[str, Any], ...] = ()
    training_seconds: float = 0.0

    @property
    def title(self) -> str:
        return "+".join(layer.get("label", layer["name"]) for layer in self.layers) or "none"


def list_requirements(file: AuditFile) -> list[tuple[RequireSection, ThreatSection]]:
    """Return each requirement with each threat that it covers."""
    return [
        (section, threat) for section in file.require for threat in file.threat if section.covers_threat(threat.name)
    ]


def select_model(file: AuditFile, name: str | None) -> AuditFile:
    """Return the audit of one model with no defence, under its requirements and the threats that a defence can address.

    A requirement that names a defence applies too, since the selected defence takes the place of the matrix's.
    """
    titles = [model.title for model in file.model]
    if name is not None and name not in titles:
        raise InputError(f"--model: this audit has no model {name!r}. {suggest_choice(name, titles)}")
    covered = [title for title in titles if any(section.model in (None, title) for section in file.require)]
    if not covered or name not in (None, *covered):
        raise InputError("harden needs a requirement to aim at. Add a [[require]] table that covers the model.")
    if name is None and len(covered) > 1:
        raise InputError(f"Requirements cover the models {', '.join(covered)}. Name the one to harden with --model.")
    name, table = name or covered[0], _read_table(file)
    if "tolerance" in (file.model[titles.index(name)].model_extra or {}) or "target" in (file.data.model_extra or {}):
        raise InputError(
            "harden selects among defences for classifiers. For a regression model, add adversarial-training to "
            "defenses in [matrix], and run the audit."
        )
    if file.model[titles.index(name)].alarm_rule:
        raise InputError(
            "harden selects a defence on single windows, so it does not take alarm_rule. "
            "Remove that key, and then audit the hardened model with it."
        )
    requirements = [
        {key: value for key, value in entry.items() if key not in ("model", "defense")}
        for entry in table["require"]
        if entry.get("model", name) == name
    ]
    table["require"] = [entry for index, entry in enumerate(requirements) if entry not in requirements[:index]]
    table["model"] = [table["model"][titles.index(name)]]
    # The minimum-perturbation search costs more than `auto`, and a verdict that needs a proof does not depend on it.
    defaults = {"curve": 0} if all(entry.get("evidence") == "proved" for entry in table["require"]) else {}
    table["matrix"] = defaults | table.get("matrix", {}) | {"defenses": ["none"]}
    threats = [threat for _, threat in list_requirements(_create_file(file, table))]
    for threat in (threat for threat in threats if threat.poison):
        raise InputError(
            f"A requirement covers the poisoning threat {threat.name!r}, which no defence of harden addresses. "
            'Restrict each [[require]] to an evasion threat with threat = "NAME".'
        )
    for threat in (threat for threat in threats if threat.fault):
        raise InputError(
            f"A requirement covers the sensor fault {threat.name!r}, which harden does not train against. Keep only "
            'requirements on an evasion threat, with threat = "NAME", and audit the hardened model for faults.'
        )
    if len({threat.at for threat in threats}) > 1:
        raise InputError(
            'Requirements cover threats with at = "sensor" and with at = "features", and a hardened model may have '
            'other features. Restrict each [[require]] to threats of one kind with threat = "NAME".'
        )
    pairs = zip(
        (entry for entry in table["threat"] if "fault" not in entry),
        (threat for threat in file.threat if not threat.fault),
        strict=True,
    )
    table["threat"] = [entry for entry, threat in pairs if not threat.poison and threat.at == threats[0].at]
    return _create_file(file, table)


def require_sufficient_test_set(file: AuditFile, data: Dataset) -> None:
    """Raise ``InputError`` if a requirement would not pass even if every test example were robust."""
    for section in file.require:
        test = data.test[Goal(section.goal, len(data.classes), data.healthy).is_applicable(data.test.y)]
        groups = None if test.groups is None else test.groups.numpy()
        if cause := check_test_set_size(section.requirement, test.y.numpy(), groups, data.classes):
            raise InputError(
                f"No model can meet the requirement for the goal {section.goal!r} on this test set. {cause}"
            )


def split_validation_data(data: Dataset, model_classes: tuple[str, ...] | None) -> Dataset:
    """Return ``data`` with a sample of its validation data as the test part, which no training example overlaps.

    For a class without validation examples, the tail of each of its training recordings is held out.
    """
    if not len(data.train):
        raise InputError(
            "harden needs training data, and every example of this audit is for testing. In [data], set "
            'split = "time" or "group", or mark some recordings as "train" in the manifest.'
        )
    relabelled = relabel_dataset(data, model_classes)
    if missing := sorted(set(relabelled.test.y.tolist()) - set(relabelled.train.y.tolist())):
        raise InputError(
            f"harden needs training examples of every class, and there are none of {relabelled.classes[missing[0]]!r}. "
            "A retrained model would never predict it. Change split in [data], or add recordings of that class."
        )
    train, validation = data.train, data.validation
    if not (is_validated := torch.isin(train.y, validation.y)).all():
        is_kept, is_held_out = torch.ones_like(is_validated), torch.zeros_like(is_validated)
        segments = train.y if train.groups is None else train.groups * len(data.classes) + train.y
        # Spectra and features do not overlap, and each may be a recording by itself.
        segments, gap_fraction = (train.y, 0.0) if data.rate is None else (segments, GAP_FRACTION)
        for segment in segments[~is_validated].unique():
            indices = (segments == segment).nonzero()[:, 0]
            start = len(indices) - round(HELD_OUT_FRACTION * len(indices))
            is_held_out[indices[start:]] = True
            is_kept[indices[start - int(gap_fraction * len(indices)) :]] = False
        train, validation = train[is_kept], _concatenate_examples(validation, train[is_held_out])
    if missing := sorted(set(train.y.tolist()) - set(validation.y.tolist())):
        raise InputError(
            f"There are too few training examples of {data.classes[missing[0]]!r} to hold some out for validation. "
            'Add recordings, or mark some as "validation" in the manifest.'
        )
    return sample_test_data(replace(data, train=train, validation=validation, test=validation), MAX_VALIDATION_COUNT)


def sample_test_data(data: Dataset, max_count: int) -> Dataset:
    """Return ``data`` with at most about ``max_count`` test examples, evenly spaced within each class."""
    class_indices = [(data.test.y == label).nonzero()[:, 0] for label in data.test.y.unique()]
    count = max(int(MIN_COUNT_PER_CLASS_FRACTION * max_count), max_count // len(class_indices))
    sample = torch.cat([indices[:: -(-len(indices) // count)] for indices in class_indices]).sort().values
    return data if len(sample) == len(data.test) else replace(data, test=data.test[sample])


def create_measurement_plan(
    plan: Plan, data: Dataset, defended: DefendedModel, has_curve: bool, scale: float | None
) -> Plan:
    """Return a plan that runs ``auto`` and the proofs on one model and ``data.test``, under the required threats.

    With ``has_curve``, each example's minimum perturbation is searched for too. ``scale`` multiplies every budget. With
    either, the attacker has gradients.
    """
    file, table = plan.file, _read_table(plan.file)
    names = {threat.name for _, threat in list_requirements(file)}
    access = {"access": "gradients"} if has_curve or scale else {}
    table["threat"] = [_scale_budget(entry, scale or 1) | access for entry in table["threat"] if entry["name"] in names]
    table["matrix"] |= {"attacks": [], "curve": len(data.test) * has_curve}
    table.pop("seeds", None)
    table["seed"] = file.all_seeds[0]
    return replace(
        plan,
        file=_create_file(file, table),
        data=data,
        key=plan.key if data is plan.data else CacheKey.from_parts(plan.key, data.checksum),
        run_key=CacheKey.create_transient(),
        attacks={name: plan.attacks[name] for name in ("auto-blind", "auto")},
        user_models={file.model[0].title: defended.model},
    )


def create_comparison_plan(plan: Plan, defended: DefendedModel) -> Plan:
    """Return ``plan`` with a second row, whose defence returns the finished model under every threat and seed."""
    table = _read_table(plan.file)
    table["matrix"]["defenses"] = ["none", list(defended.layers)]
    # At the features, a defence receives and returns the network, and the preprocessing is attached afterwards.
    model = defended.model if plan.file.threat[0].at == "sensor" else defended.model.get_submodule("network")
    key = CacheKey.from_parts(defended.layers, plan.run_key)
    defense = ResolvedComponent(defended.title, lambda *_: model, key, ())
    return replace(plan, file=_create_file(plan.file, table), defenses=plan.defenses | {defended.title: [defense]})


def _scale_budget(threat: dict[str, Any], scale: float) -> dict[str, Any]:
    """Return a ``[[threat]]`` table with its budget multiplied by ``scale``."""
    if "snr_db" in threat:
        return threat | {"snr_db": threat["snr_db"] - 20 * math.log10(scale)}
    return threat | {key: np.multiply(threat[key], scale).tolist() for key in ("linf", "l2") if key in threat}


def _concatenate_examples(first: Examples, second: Examples) -> Examples:
    parts: Sequence[Examples] = [part for part in (first, second) if len(part)] or [second]
    groups = [part.groups for part in parts if part.groups is not None]
    x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
    return Examples(x, y, torch.cat(groups) if len(groups) == len(parts) else None)


def _read_table(file: AuditFile) -> dict[str, Any]:
    return tomllib.loads(file.text.decode("utf-8-sig"))


def _create_file(source: AuditFile, table: dict[str, Any]) -> AuditFile:
    """Return the audit file with the contents ``table``, at the location of ``source``."""
    file = AuditFile.model_validate(table)
    file._path, file._text = source.path, tomlkit.dumps(table).encode()
    return file
