"""The latent-space attack by SaDE: the black-box attack of Champneys et al. (2021).

A deep auto-encoder is trained on the attacker's examples (equation 14). An affine map A is inserted between its encoder
φ and its decoder ψ (equations 15 and 16). SaDE uses only the target's scores to search for the A under which the target
predicts the adverse labels (equation 17). That single map then attacks unseen examples.

Departures, in addition to those in ``universal.training``:

- The paper uses about 10⁸ queries: 10 runs of 100 generations of 100 maps, all evaluated on every example. The defaults
  use 32,000, and all of these counts are reduced to fit the query budget.
- A short search does better with fewer parameters. The latent code has 5 values, the minimum that the paper finds
  sufficient, instead of 10. Every query is decoded, so the layers are narrower than the paper's 1024 and 512.
- The latent code is standardised, so that the paper's initial population, uniform on [−1, 1], suits any data.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Annotated, NamedTuple, Protocol

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from shaketable.attacks.scenario import Profile, Scenario
from shaketable.attacks.universal import training
from shaketable.attacks.universal.sade import MIN_POPULATION_SIZE, Generation, run_sade
from shaketable.attacks.universal.training import AutoEncoder, Objective, PerturbationRule
from shaketable.attacks.white_box.model_variants import accelerate_target
from shaketable.core.examples import Examples
from shaketable.models.training import apply_in_batches

MAX_BATCH_ELEMENTS = 2**20
"""The maximum number of signal samples in one model call that evaluates several maps."""


@Profile(access="scores", scope="universal")
def latent_sade(
    scenario: Scenario,
    *,
    latent: PositiveInt = 5,
    hidden: tuple[PositiveInt, ...] = (128, 64),
    listening_steps: PositiveInt = 200,
    runs: PositiveInt = 1,
    generations: PositiveInt = 40,
    population: Annotated[int, Field(ge=MIN_POPULATION_SIZE)] = 16,
    examples: PositiveInt = 50,
    penalty: NonNegativeFloat = 0,
    targeted: bool = False,
) -> Tensor:
    """``examples`` is the size of the fixed sample that every map is evaluated on. ``penalty`` is the paper's λ."""
    known, indices = scenario.knowledge.examples, training.get_training_indices(scenario)
    target, generator, rule = scenario.target, scenario.generator, training.make_projection(scenario.threat)

    def train_autoencoder(training_generator: torch.Generator) -> AutoEncoder:
        network = AutoEncoder(known.x, [*hidden, latent], nn.BatchNorm1d(latent, affine=False))
        return network.train_reconstruction(known, listening_steps, training_generator)

    space = scenario.knowledge.compute_cached(("latent-sade", latent, *hidden, listening_steps), train_autoencoder)
    settings = SearchSettings(runs, generations, population, min(examples, len(indices)))
    if target.allowance is not None:
        settings = settings.limit_queries(target.allowance * len(target))
    if settings.query_count:
        accelerated = replace(scenario, target=accelerate_target(target, scenario.ball.x))
        objective = Objective.from_scenario(accelerated, space.standardize, penalty, targeted)
        sample = training.draw_balanced_sample(known, settings.examples, generator, indices)
        histories = (
            search_latent_maps(space, sample, objective, rule, settings, generator) for _ in range(settings.runs)
        )
        best_map = min((last for *_, last in histories), key=lambda last: float(last.costs.min())).best_member
    else:
        best_map = _draw_initial_population(1, latent, generator)[0]
    return training.compute_perturbations(
        lambda x: build_transformation(space, x, rule)(best_map.expand(len(x), -1)), scenario.ball.x
    )


class LatentSpace(Protocol):
    """φ and ψ: an auto-encoder, or any other low-dimensional encoding."""

    @property
    def encode(self) -> Callable[[Tensor], Tensor]: ...
    @property
    def decode(self) -> Callable[[Tensor], Tensor]: ...


class SearchSettings(NamedTuple):
    runs: int
    generations: int
    population: int
    examples: int

    @property
    def query_count(self) -> int:
        return math.prod(self)

    def limit_queries(self, max_queries: int) -> "SearchSettings":
        """Reduce ``runs``, then the count furthest above its minimum. If no search fits, ``generations`` is 0."""
        settings = self._replace(runs=max(1, min(self.runs, max_queries * self.runs // self.query_count)))
        while settings.query_count > max_queries:
            slack = {
                "generations": settings.generations,
                "population": settings.population + 1 - MIN_POPULATION_SIZE,
                "examples": settings.examples,
            }
            name = max(slack, key=slack.__getitem__)
            settings = settings._replace(**{name: getattr(settings, name) - 1})
        return settings


def build_transformation(space: LatentSpace, x: Tensor, rule: PerturbationRule) -> Callable[[Tensor], Tensor]:
    """Return the function from maps A, shaped (examples, n² + n), to perturbations of ``x`` (equations 15 and 16)."""
    z = space.encode(x)
    compute_delta = rule(x, space.decode(z))
    augmented = nn.functional.pad(z, (0, 1), value=1)[:, :, None]
    return lambda maps: compute_delta(space.decode((maps.to(z).unflatten(1, (z.shape[1], -1)) @ augmented)[:, :, 0]))


def search_latent_maps(
    space: LatentSpace,
    examples: Examples,
    objective: Objective,
    rule: PerturbationRule,
    settings: SearchSettings,
    generator: torch.Generator,
) -> Iterator[Generation]:
    """Yield the generations of one run of the learning phase."""

    @cache
    def repeat_examples(map_count: int) -> tuple[Examples, Callable[[Tensor], Tensor]]:
        copies = examples[torch.arange(len(examples)).repeat(map_count)]
        return copies, build_transformation(space, copies.x, rule)

    def compute_costs(maps: Tensor) -> Tensor:
        copies, transform = repeat_examples(len(maps))
        return objective(copies, transform(maps.repeat_interleave(len(examples), 0))).view(len(maps), -1).mean(1)

    batch_size = max(1, MAX_BATCH_ELEMENTS // examples.x.numel())
    population = _draw_initial_population(settings.population, space.encode(examples.x[:1]).shape[1], generator)
    generations = run_sade(lambda maps: apply_in_batches(compute_costs, maps, batch_size), population, generator)
    return islice(generations, settings.generations)


def _draw_initial_population(size: int, latent_size: int, generator: torch.Generator) -> Tensor:
    return 2 * torch.rand(size, latent_size * (latent_size + 1), generator=generator) - 1
