"""One model under one threat, from Python: ``evaluate``, ``safety_margin`` and ``prove``."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import FiniteFloat, NonNegativeInt, PositiveInt, StrictInt, TypeAdapter, ValidationError
from torch import nn

from shaketable.attacks.minimum_perturbation import find_minimum_perturbation
from shaketable.attacks.scenario import Attack, Knowledge
from shaketable.core.examples import Examples
from shaketable.core.reading import ModelFunction
from shaketable.core.seeding import seed_generators
from shaketable.core.torch_settings import configure_torch
from shaketable.errors import InputError, suggest_choice
from shaketable.harness.config.alarm_rules import build_sequences
from shaketable.harness.config.registry import AttackSpec, describe_validation_error
from shaketable.harness.runner import inputs
from shaketable.harness.runner.attack_runner import Attacker, AttackRunner
from shaketable.harness.runner.consecutive_inputs import check_consecutive_windows
from shaketable.harness.runner.inputs import make_labels_optional
from shaketable.harness.runner.searches import MINIMUM_SEARCH_NAME
from shaketable.models.adapter import Classifier, ConfiguredModel, adapt_model, find_regression_layer
from shaketable.models.loading import (
    build_model,
    convert_to_module,
    find_columns,
    get_declared_classes,
    match_columns,
)
from shaketable.models.novelty import apply_novelty_limit, create_output_options
from shaketable.models.outputs import OutputKind, OutputOptions, Tolerance
from shaketable.models.pipeline import Pipeline, convert_feature_code, get_feature_names
from shaketable.models.state import preserve_state, use_eval_mode
from shaketable.models.surrogates import train_array_surrogates
from shaketable.models.training import apply_in_batches
from shaketable.records.alarm_outcomes import convert_outcome, convert_proof
from shaketable.records.messages import Message
from shaketable.records.outcome import Outcome, Proof, SafetyMargin
from shaketable.records.results import AlarmRule
from shaketable.records.terms import ALL_GOALS, GOALS, REGRESSION_GOALS, GoalName
from shaketable.threats import SensorFault, Threat

CALLABLE_ATTACK_NAME = "custom"
"""The seed name of every attack that is passed as a callable, so that renaming a function changes no result."""
MIN_WAVEFORM_LENGTH = 128
"""A 2-D array with fewer columns is a table of features."""
CONVERTED_OPTIONS = ("healthy", "classes", "known", "groups", "surrogates", "device", "features")
"""The options that are validated when they are converted. The others are validated against their annotations."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of ``evaluate``, which the other entry points share."""

    healthy: Sequence[int | str] | None = None
    classes: Sequence[str] | None = None
    access: Literal["labels", "scores", "gradients"] = "gradients"
    known: Any = None
    groups: Any = None
    surrogates: Sequence[Any] = ()
    queries: NonNegativeInt = 1000
    batch_size: PositiveInt | None = None
    device: str | torch.device | None = None
    seed: int = 0
    output: StrictInt | str | None = None
    output_kind: OutputKind | None = None
    threshold: FiniteFloat | None = None
    tolerance: Tolerance | None = None
    arguments: dict[str, Any] | None = None
    features: Any = None
    alarm_above: FiniteFloat | None = None
    alarm_below: FiniteFloat | None = None
    alarm_rule: AlarmRule | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        types: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        values = dict(keywords)
        for name in keywords.keys() - types:
            raise InputError(f"There is no option {name!r}. {suggest_choice(name, types)}")
        for name in (name for name in types if name in keywords and name not in CONVERTED_OPTIONS):
            try:
                values[name] = TypeAdapter(types[name]).validate_python(keywords[name])
            except ValidationError as error:
                raise InputError(f"{name}: {describe_validation_error(error.errors()[0])}") from None
        options = cls(**values)
        if not isinstance(options.surrogates, list | tuple):
            raise InputError("surrogates must be a list of models.")
        if inputs.is_loader(options.known):
            return replace(options, known=(options.known, None))
        if options.known is not None and not (isinstance(options.known, list | tuple) and len(options.known) == 2):
            raise InputError(
                "known must be a pair of the attacker's examples and their labels, a DataLoader or a Dataset."
            )
        return options


class EvaluationContext(NamedTuple):
    runner: AttackRunner
    attacker: Attacker
    classes: tuple[str, ...]
    """The class names, or empty if there are none."""


@make_labels_optional
def evaluate(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    attack: str | Mapping[str, Any] | Attack = "auto",
    goal: GoalName = "any",
    **options: Any,
) -> Outcome:
    """Attack every example within the threat's budget, and return which ones are robust.

    Args:
        model: A torch module, a model file, a scikit-learn, XGBoost, LightGBM or Keras model, or a function on arrays.
            It is evaluated in eval mode, and left unmodified.
        x: An array or tensor shaped (examples, ...), or a torch ``DataLoader`` or ``Dataset`` of labelled examples.
        y: Each example's class: its name, or its index among the model's outputs. Omitted or None with a loader.
            For a regression model, its true value.
        threat: The budget, such as ``Linf(0.05)`` or ``SNR(30)``, or a ``SensorFault``.
        attack: A name, a table such as ``{"name": "pgd", "steps": 100}``, ``"module:object"``, or a function.
        goal: ``any`` wrong class, ``miss-damage`` or ``false-alarm``. For a regression model, ``any`` error above
            the tolerance, ``overestimate`` or ``underestimate``.

    Keyword Args:
        healthy: The healthy classes, which the last two goals need.
        classes: The names of the model's outputs, so that labels can be names. An estimator supplies them.
        output: The name or index of the output that the decision uses, for a model with several.
        output_kind: ``logits``, ``probabilities``, ``labels``, ``multi-label``, ``reconstruction`` or ``regression``.
        threshold: The deployed decision threshold, where the decision is not the argmax.
        tolerance: With ``output_kind="regression"``, the largest error that counts as correct, in the unit of ``y``.
        alarm_above, alarm_below: The limit of a novelty detector, for a model that returns a score.
        alarm_rule: ``(at_least, of)``: the goal applies to the alarm, and the statistics count sequences of
            consecutive windows. It needs ``groups``.
        features: A function on arrays or tensors, or ``"module:function"``, that runs in front of ``model``.
        arguments: Keyword arguments for ``model``, if it is a class or a function that builds the model.
        access: What the attacker sees of the model: ``gradients`` (the default), ``scores`` or ``labels``.
        known: The attacker's ``(x, y)`` or loader, for universal attacks, SAEM and surrogates.
        groups: The recording that each example came from, with each recording's examples in order of time.
        surrogates: The attacker's models. By default they are trained on ``known``.
        queries: The query limit per example of an attack without gradients; 1,000 by default.
        batch_size: The maximum examples per model call. By default up to 256, or what fits in GPU memory.
        device: The torch device. By default, the model's.
        seed: The same seed gives the same outcome.

    Raises:
        InputError: An argument is invalid, or (``NotApplicable``) the attack does not apply to this model and threat.
    """
    name, title, method = resolve_attack(attack)
    settings = Options.from_keywords(options)
    with prepare_evaluation(model, x, y, threat, goal, settings) as (runner, attacker, _):
        outcome = replace(runner.run_attack(method, name, attacker, goal), attack=title)
    if sequences := build_sequences(settings.alarm_rule, runner.test, runner.healthy):
        return convert_outcome(sequences, outcome, runner.evaluator.clean.is_attack_successful[goal].cpu().numpy())
    return outcome


@make_labels_optional
def safety_margin(model: Any, x: Any, y: Any, threat: Threat, goal: GoalName = "any", **options: Any) -> SafetyMargin:
    """Return each example's minimum adversarial budget, and so the whole curve of robustness against budget.

    The threat gives the norm, band and channels, and its budget is only where the search starts. The options are those
    of ``evaluate``. It needs gradients. For a ``SensorFault`` it needs none, and the search ends at the limit.
    """
    settings = Options.from_keywords(options)
    with prepare_evaluation(model, x, y, threat, goal, settings) as (runner, attacker, _):
        _check_nonzero_budget(attacker.threat, runner)
        outcome = runner.run_attack(find_minimum_perturbation, MINIMUM_SEARCH_NAME, attacker, goal, is_unbounded=True)
    if not isinstance(threat, SensorFault) and (count := int(outcome.robust[outcome.applies].sum())):
        diagnostic = Message("no-minimum-perturbation", count=count)  # also where a proposal failed its evaluation
        outcome = replace(outcome, diagnostics={**outcome.diagnostics, "never-fooled": diagnostic})
    scale, applies = np.where(outcome.robust, np.inf, outcome.sizes), outcome.applies
    if sequences := build_sequences(settings.alarm_rule, runner.test, runner.healthy):
        scale, applies = sequences.compute_failure_thresholds(scale), applies & sequences.is_first
    threat, doubts = (attacker.threat if isinstance(threat, SensorFault) else threat), outcome.doubts
    if isinstance(threat, SensorFault) and outcome.robust[outcome.applies].any():
        doubts += (Message("fault-margin-ends-at-limit"),)
    return SafetyMargin(
        scale=scale,
        budget=threat.amount(scale),
        adversarial=outcome.adversarial,
        applies=applies,
        queries=outcome.queries,
        doubts=doubts,
    )


@make_labels_optional
def prove(
    model: Any, x: Any, y: Any, threat: Threat, goal: GoalName = "any", *, radii: bool = False, **options: Any
) -> Proof:
    """Return, per example, whether it is proved that no signal within the threat's budget achieves the goal.

    A smoothed model is certified by its votes, and any other by bounds. If there can be no proof, the result's
    ``method`` is None and its ``reason`` says why. The arguments and options are those of ``evaluate``.

    Args:
        radii: Also find each example's proved radius, as ``scale``: a multiple of the budget, which
            ``threat.amount`` converts to the threat's unit. It takes several times as long.
    """
    if not isinstance(radii, bool):
        raise InputError(f"radii must be True or False, not {radii!r}.")
    settings = Options.from_keywords(options)
    with prepare_evaluation(model, x, y, threat, goal, settings) as (runner, attacker, _):
        if radii:
            _check_nonzero_budget(attacker.threat, runner)
        radius_indices = np.arange(len(runner.test)) if radii else None
        proof = runner.run_proofs(attacker.threat, [goal], {}, radius_indices, is_thorough=True)[goal]
    sequences = build_sequences(settings.alarm_rule, runner.test, runner.healthy)
    return convert_proof(sequences, proof) if sequences else proof


@contextmanager
def prepare_evaluation(
    model: Any, x: Any, y: Any, threat: Threat, goal: str, options: Options
) -> Iterator[EvaluationContext]:
    """Validate the arguments, and yield the runner and the attacker, independently of the caller's autograd mode."""
    if not isinstance(threat, Threat):
        raise InputError(f"The threat must be a budget, such as Linf(0.05), L2(1) or SNR(30), not {threat!r}.")
    if goal not in ALL_GOALS:
        raise InputError(f"There is no goal {goal!r}. {suggest_choice(str(goal), ALL_GOALS)}")
    if goal in GOALS[1:] and options.healthy is None and options.tolerance is None:
        raise InputError(f"The goal {goal} needs to know which classes are healthy: give healthy=[0], for instance.")

    with configure_torch():
        arrays = inputs.read_arrays(x, y, options.groups, options.seed)
        if options.alarm_rule:
            check_consecutive_windows(x, arrays, options.seed)
        x, y, groups = arrays
        if options.arguments is not None:
            with seed_generators(options.seed):
                model = build_model(model, options.arguments)
        columns, is_frame = inputs.get_columns(x), hasattr(x, "columns")
        x, names = inputs.convert_signals(x), tuple(map(str, () if options.classes is None else options.classes))
        limits = options.alarm_above, options.alarm_below
        output_options = create_output_options(
            options.output, options.output_kind, options.threshold, *limits, options.tolerance
        )
        output_options = replace(output_options, classes=names)
        preprocessing = nn.Identity() if options.features is None else convert_feature_code(options.features, x[:2])
        model_input, model_columns = x, columns
        if options.features is not None:
            with use_eval_mode(preprocessing):
                model_input = apply_in_batches(preprocessing, x[:: max(1, len(x) // 256)])
            model_columns = get_feature_names(preprocessing)
        model = convert_to_module(model, model_input, names, output_options)
        model, output_options = apply_novelty_limit(model, model_input, output_options, *limits)
        surrogate_options = replace(output_options, output=None) if options.tolerance else OutputOptions()
        surrogates = [
            match_columns(convert_to_module(surrogate, x, names, surrogate_options), columns)
            for surrogate in options.surrogates
        ]
        is_regression = bool(options.tolerance or (not output_options.has_threshold and find_regression_layer(model)))
        _check_regression_options(is_regression, goal, options)
        names = () if is_regression else names or get_declared_classes(model) or ()
        model = match_columns(model, model_columns)
        device = inputs.resolve_device(_get_device(model) if options.device is None else options.device)
        model, preprocessing, *surrogates = (
            module if _get_device(module) == device else deepcopy(module).to(device)
            for module in (model, preprocessing, *surrogates)
        )
        test = inputs.convert_examples(x, y, groups, device, names, is_regression)
        known = None if options.known is None else _convert_known_examples(options, test, names, columns)
        healthy: tuple[int, ...] = ()
        if options.healthy is not None:
            healthy = tuple(inputs.convert_labels(list(np.atleast_1d(options.healthy)), names).tolist())
        build_sequences(options.alarm_rule, test, healthy)  # invalid input is refused before any search

        def make_surrogates(knowledge: Knowledge, generator: torch.Generator) -> list[ModelFunction]:
            class_count, time_axis = runner.model.class_count, threat.around(test.x[:1]).time_axis
            models = surrogates or train_array_surrogates(knowledge.examples, class_count, time_axis, generator)
            if is_regression:
                regression = OutputOptions(output_kind="regression", tolerance=runner.model.tolerance)
                models = [ConfiguredModel(surrogate, regression) for surrogate in models]
            adapters = [adapt_model(surrogate, test.x[:8]) for surrogate in models]
            for adapter in adapters:
                adapter.prepare_gradients(test.x)
            return [*adapters]

        is_table = is_frame or (x.ndim == 2 and x.shape[1] < MIN_WAVEFORM_LENGTH)
        is_waveform = threat.frequencies is None and (threat.rate is not None or not is_table)
        knowledge = Knowledge(
            known, make_surrogates, is_waveform=is_waveform, seed=options.seed, has_user_surrogates=bool(surrogates)
        )
        with use_eval_mode(model, preprocessing, *surrogates), preserve_state(*surrogates):
            class_count = len(names) or max(2, 1 + max(test.y.tolist() + (known.y.tolist() if known else [])))
            if surrogates and not names and not is_regression:
                class_count = adapt_model(surrogates[0], test.x[:8], class_count).class_count
            # A model that gives only labels may predict classes that the data lacks. One extra class represents those.
            has_unknown_class = not (names or surrogates)
            model = ConfiguredModel(model, replace(output_options, classes=names, healthy=healthy))
            if options.features is not None:
                with preserve_state(model):
                    adapter = adapt_model(model, model_input[:8].to(device), class_count, has_unknown_class)
                model = Pipeline(preprocessing, Classifier(adapter))
            runner = AttackRunner(
                model, test, healthy, options.batch_size, options.seed, class_count, has_unknown_class
            )
            if names and len(names) != runner.model.class_count:
                raise InputError(
                    f"classes lists {len(names)} names, and the model has {runner.model.class_count} outputs."
                )
            resolved_threat = threat.resolve_median_budget((known or test).x)
            if isinstance(threat, SensorFault):
                resolved_threat = threat.resolve_limit(test.x)
            yield EvaluationContext(
                runner, Attacker(resolved_threat, options.access, options.queries, knowledge), names
            )


def resolve_attack(attack: str | Mapping[str, Any] | Attack) -> tuple[str, str, Attack]:
    """Return the name that seeds the attack, its title in results, and the function."""
    if callable(attack):
        return CALLABLE_ATTACK_NAME, getattr(attack, "__name__", type(attack).__name__), attack
    try:
        spec = AttackSpec.model_validate(attack)
    except ValidationError as error:
        raise InputError(f"attack: {describe_validation_error(error.errors()[0])}") from None
    return spec.title, spec.title, spec.bind_options()


def _convert_known_examples(
    options: Options, test: Examples, class_names: Sequence[str], columns: list[str] | None
) -> Examples:
    """Return ``options.known`` with the dtype, device and column order of ``test``."""
    x, y, _ = inputs.read_arrays(options.known[0], options.known[1], None, options.seed)
    known = inputs.convert_examples(x, y, None, test.x.device, class_names, test.values is not None)
    if columns and (known_columns := inputs.get_columns(x)):
        known = replace(known, x=known.x[:, find_columns(columns, known_columns, "known")])
    if known.x.shape[1:] != test.x.shape[1:]:
        raise InputError(
            f"The known examples are shaped {tuple(known.x.shape[1:])}, and x's {tuple(test.x.shape[1:])}."
        )
    return replace(known, x=known.x.to(test.x))


def _check_regression_options(is_regression: bool, goal: str, options: Options) -> None:
    if is_regression and goal not in REGRESSION_GOALS:
        raise InputError(f"The goal {goal} needs a classifier. A regression model has {', '.join(REGRESSION_GOALS)}.")
    if not is_regression and goal not in GOALS:
        raise InputError(f'The goal {goal} needs a regression model: give output_kind="regression" and tolerance.')
    if is_regression and (options.classes is not None or options.healthy is not None):
        raise InputError("classes and healthy do not go with a regression model.")
    if is_regression and options.access == "labels":
        raise InputError('A regression model has no labels. An attacker who sees its prediction has access="scores".')


def _check_nonzero_budget(threat: Threat, runner: AttackRunner) -> None:
    if not isinstance(threat, SensorFault) and not threat.around(runner.test.x).radius.any():
        raise InputError("The search starts from the threat's budget, so that cannot be zero.")


def _get_device(model: nn.Module) -> torch.device:
    return next((weight.device for weight in chain(model.parameters(), model.buffers())), torch.device("cpu"))
