"""The result of each kind of task, as its archive stores it, and the ``Failure`` of a task that has none."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from shaketable.errors import InputError, NotApplicable, WriteError
from shaketable.records.messages import Message
from shaketable.records.results import NoiseSensitivity
from shaketable.records.terms import GoalName, ProofMethod

logger = logging.getLogger("shaketable")


@dataclass(frozen=True, init=False)
class Failure:
    """Why a task has no result. It affects the cells that depend on that task, and no others."""

    status: Literal["not-applicable", "error"]
    reason: Message

    def __init__(self, status: Literal["not-applicable", "error"], reason: str) -> None:
        vars(self).update(status=status, reason=Message.from_value(reason))


def catch_failure[Value](function: Callable[..., Value], *arguments: object) -> Value | Failure:
    """Return ``function(*arguments)``, or its exception as a ``Failure``. A ``WriteError`` ends the run instead."""
    try:
        return function(*arguments)
    except WriteError:
        raise
    except NotApplicable as error:
        return Failure("not-applicable", str(error))
    except Exception as error:
        logger.debug("A task of the audit failed", exc_info=True)
        return Failure("error", str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")


class TaskResult(BaseModel):
    hardware: str = ""


class ModelResult(TaskResult):
    """The result of training or importing a model."""

    classes: tuple[str, ...] | None
    """The class of each output, if the model states them. They may differ from the data's classes."""
    seconds: float
    is_self_contained: bool
    """False if the model wraps a bare function, whose dependencies are unknown."""
    fingerprint: str | None = None
    """Identifies the computation of a saved model that contains user code."""
    unsaved_reason: Message | None = None
    unsaved_model: Any = Field(default=None, exclude=True)
    """The module itself, if it cannot be saved."""


class DefenseResult(ModelResult):
    attacker_capabilities: str | None = None
    """The threat that the defence was built for. None if it did not read its threat."""
    is_detector_only: bool = False
    """Whether the defence only added a detector, so that the scores are those of the model that it received."""


class SearchResult(TaskResult):
    """The fields of an ``Outcome`` that are not arrays."""

    attack: str
    goal: GoalName
    diagnostics: dict[str, Message]
    notes: tuple[Message, ...]
    seconds: float


class CurveResult(SearchResult):
    example_indices: tuple[int, ...] = ()
    """The test examples that were searched."""


class CleanResult(SearchResult):
    """The result of evaluating a model with no attack."""

    inference_seconds: float
    has_detector: bool
    false_alarm_rate: float | None
    median_budget: float | tuple[float, ...] | None
    """The absolute budget of a threat with ``against = "median"``."""
    input_rate: float | None = None
    """The sample rate in Hz of the values that the threat perturbs. None unless they are waveforms."""
    is_input_spectrum: bool = False
    tolerance: float | None = None
    noise_sensitivity: NoiseSensitivity | None = None


class GoalProofRecord(BaseModel):
    """The fields of a ``Proof`` that are not arrays."""

    method: ProofMethod | None
    error: float
    reason: Message | None


class ProofResult(TaskResult):
    proofs: dict[GoalName, GoalProofRecord]
    radius_goals: tuple[GoalName, ...] | None = None
    """The goals whose radii were searched for. None in earlier evidence, where that was every goal."""
