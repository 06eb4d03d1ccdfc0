"""The strongest query-free attack: an ensemble of surrogates, and ``auto`` on those that the user supplied."""

from pydantic import PositiveInt
from torch import Tensor

from shaketable.attacks.auto import auto
from shaketable.attacks.black_box.surrogate_attacks import TRANSFER_STEPS, compute_transfer
from shaketable.attacks.scenario import Profile, Scenario


@Profile(access="none", frequency="one-time", max_chunk_elements=2**18)
def transfer(scenario: Scenario, *, steps: PositiveInt = TRANSFER_STEPS) -> Tensor:
    return compute_transfer(scenario, auto, steps)
