"""The interface of an attack: the ``Profile`` that it declares, and the ``Scenario`` that it receives."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from shaketable.attacks.black_box.perturbations import Candidate
from shaketable.core.examples import Examples, ExampleSelector
from shaketable.core.reading import ModelFunction
from shaketable.core.seeding import SeedPart, derive_seed, seed_generators
from shaketable.core.target import Target
from shaketable.errors import NotApplicable
from shaketable.records.messages import Message
from shaketable.records.terms import Access, Scope
from shaketable.threats import Ball, Threat


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A decorator that classifies an attack in the taxonomy of Champneys et al. (2021). It is optional."""

    access: Access = "gradients"
    """The highest level of access that the attack receives."""
    needs: Access | None = None
    """The lowest level of access that the attack works with, if that is below ``access``."""
    scope: Scope = "per-example"
    specificity: Literal["targeted", "untargeted", "either"] = "either"
    frequency: Literal["one-time", "iterative"] = "iterative"
    includes_failures: bool = False
    """Whether the attack also gets the examples whose clean signal achieves the goal."""
    max_chunk_elements: int = 2**19
    """The approximate number of samples per call of a per-example attack. It bounds memory and suits the CPU cache."""

    def __call__[Function: Callable[..., object]](self, attack: Function) -> Function:
        attack.profile = self  # type: ignore[attr-defined]
        return attack

    @staticmethod
    def from_attack(attack: object) -> "Profile":
        return getattr(getattr(attack, "func", attack), "profile", Profile())


@dataclass(frozen=True, eq=False)
class Knowledge:
    """The attacker's data and models. Results derived from them alone are cached, and reused for every target."""

    data: Examples | None
    make_surrogates: Callable[["Knowledge", torch.Generator], Sequence[ModelFunction]]
    is_waveform: bool
    """Whether examples are time-domain signals, as opposed to features."""
    seed: int
    has_user_surrogates: bool = False
    """Whether the user supplied the surrogates, which may then be near copies of the target."""
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def examples(self) -> Examples:
        if self.data is None or not len(self.data):
            raise NotApplicable("This attack needs data for the attacker: training data, or known=(x, y).")
        return self.data

    @property
    def surrogates(self) -> Sequence[ModelFunction]:
        """Models of the same task, trained independently of the target."""
        return self.compute_cached("surrogates", lambda generator: self.make_surrogates(self, generator))

    @property
    def has_surrogates(self) -> bool:
        try:
            return bool(self.surrogates)
        except NotApplicable:
            return False

    def compute_cached[Result](
        self, key: SeedPart, compute: Callable[[torch.Generator], Result], context: Hashable = None
    ) -> Result:
        """Return ``compute``'s result, cached by ``key`` and ``context``, and seeded by ``key``. Do not modify it."""
        if (key, context) not in self._cache:
            with seed_generators(derive_seed(self.seed, key)) as generator:
                self._cache[key, context] = compute(generator)
        return cast(Result, self._cache[key, context])


@dataclass(frozen=True)
class AttackLog:
    """An attack's report on its search. It can make a result inconclusive, and can never improve one."""

    diagnostics: dict[str, Message] = field(default_factory=dict)
    """Indicators that the search has failed, by diagnostic code. Any of them prevents a pass."""
    notes: list[Message] = field(default_factory=list)
    waveforms: list[NDArray[Any]] = field(default_factory=list)
    """The signals that a physical attacker would play, shaped (channels, samples)."""


@dataclass(frozen=True, eq=False)
class Scenario:
    target: Target
    """The model, the goal, and the labels of the examples to attack."""
    ball: Ball
    """Those examples, and their allowed perturbations."""
    threat: Threat
    """Builds the same ball around other examples."""
    knowledge: Knowledge
    generator: torch.Generator
    log: AttackLog
    predicted_classes: Tensor
    """The classes that the model predicts for at least one clean signal."""
    test_set: Examples | None = None
    """All test examples, which indexing preserves. By default, those that the scenario is constructed with."""
    successful_candidates: dict[Candidate, None] = field(default_factory=dict)
    """The ordered set of structured perturbations that have fooled the model, shared by all chunks of the test set."""
    is_random: bool = False
    """Whether the model's output on the clean examples varies between calls."""

    def __post_init__(self) -> None:
        if self.test_set is None:
            object.__setattr__(self, "test_set", Examples(self.ball.x, self.target.y))

    def __len__(self) -> int:
        return len(self.ball)

    def __getitem__(self, indices: ExampleSelector) -> "Scenario":
        return replace(self, target=self.target[indices], ball=self.ball[indices])


Attack = Callable[[Scenario], Tensor]
"""Returns one perturbation per example, shaped like ``scenario.ball.x``."""
