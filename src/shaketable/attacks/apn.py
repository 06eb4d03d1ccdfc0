"""The adversarial perturbation network: the white-box attack of Champneys et al. (2021).

In the paper's listening phase, a network with one ReLU layer is trained to reconstruct the attacker's examples
(equation 12). In the learning phase, it is trained so that the target assigns its outputs their adverse labels
(equation 13). It then attacks unseen examples with no further query.

``universal.training`` lists the departures. The paper states no schedule for either phase, and has no ramp of λ.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from shaketable.attacks.scenario import Profile, Scenario
from shaketable.attacks.universal import training
from shaketable.attacks.universal.training import AutoEncoder, Objective, PerturbationRule
from shaketable.attacks.white_box.model_variants import accelerate_target
from shaketable.core.examples import Examples
from shaketable.models.training import Schedule, apply_in_batches, fit, tabulate_function

PENALTY_RAMP_FRACTION = 0.5
"""The fraction of training over which λ rises from 0. At full weight from the start, the penalty traps whole classes
in regions where the target's saturated units have no gradient."""


@Profile(scope="universal")
def apn(
    scenario: Scenario,
    *,
    hidden: PositiveInt = 200,
    listening_steps: NonNegativeInt = 100,
    steps: PositiveInt = 150,
    batch: PositiveInt = 32,
    learning_rate: PositiveFloat = 3e-3,
    penalty: NonNegativeFloat = 0,
    targeted: bool = False,
) -> Tensor:
    """``penalty`` is the paper's λ."""
    known, indices = scenario.knowledge.examples, training.get_training_indices(scenario)

    def train_autoencoder(generator: torch.Generator) -> AutoEncoder:
        return AutoEncoder(known.x, [hidden], nn.ReLU()).train_reconstruction(known, listening_steps, generator)

    autoencoder = scenario.knowledge.compute_cached(("apn", hidden, listening_steps), train_autoencoder)
    accelerated = replace(scenario, target=accelerate_target(scenario.target, scenario.ball.x))
    objective = Objective.from_scenario(accelerated, autoencoder.standardize, penalty, targeted)
    rule, schedule = training.make_projection(scenario.threat), Schedule(steps, batch, learning_rate, weight_decay=0)
    perturb = train_perturbation_network(autoencoder, known, objective, rule, schedule, scenario.generator, indices)
    return training.compute_perturbations(perturb, scenario.ball.x)


def train_perturbation_network(
    autoencoder: AutoEncoder,
    examples: Examples,
    objective: Objective,
    rule: PerturbationRule,
    schedule: Schedule,
    generator: torch.Generator,
    indices: Tensor | None = None,
) -> Callable[[Tensor], Tensor]:
    """Return the signal-to-perturbation map of a copy of ``autoencoder`` trained on ``examples[indices]``."""
    indices = torch.arange(len(examples), device=examples.y.device) if indices is None else indices
    network, get_reconstruction = deepcopy(autoencoder), tabulate_function(autoencoder, examples.x, schedule)

    def compute_loss(index_batch: Examples, progress: float) -> Tensor:
        batch = examples[index_batch.x]
        delta = rule(batch.x, get_reconstruction(index_batch.x))(network(batch.x))
        delta.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))  # one NaN would spread to every weight
        penalty = objective.penalty * min(1, progress / PENALTY_RAMP_FRACTION)
        return replace(objective, penalty=penalty)(batch, delta).mean()

    fit(network, Examples(indices, examples.y[indices]), schedule, generator, compute_loss)  # indices avoid a copy
    return lambda x: rule(x, apply_in_batches(autoencoder, x))(network(x))
