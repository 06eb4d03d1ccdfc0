"""The coverage of the same-conditions bounds on sequences, from simulated Markov chains of window failures.

python benchmarks/alarm_coverage.py [TRIAL_COUNT]
"""

import sys
from itertools import product

import numpy as np
from numpy.typing import NDArray

from shaketable.records.alarms import AlarmSequences, convert_run_length
from shaketable.records.bounds import compute_bounds
from shaketable.records.results import AlarmRule
from shaketable.records.terms import DEFAULT_RUN_LENGTH

RULES = (3, 5), (1, 4), (4, 4)
LAYOUTS = (4, 103), (30, 20)
"""Recordings, and windows per recording."""
CHAINS = (0.02, DEFAULT_RUN_LENGTH), (0.1, DEFAULT_RUN_LENGTH), (0.1, 4), (0.25, 4 / 3)
"""The failure rate of a window, and the mean failure run length. The last chain has independent windows."""
TRUTH_TRIAL_COUNT = 4000


def simulate_failures(shape: tuple[int, int, int], failure_rate: float, run_length: float) -> NDArray[np.bool_]:
    generator, failures = np.random.default_rng(0), np.zeros(shape, bool)
    state = generator.random(shape[:2]) < failure_rate
    for index in range(shape[2]):
        failures[..., index], draw = state, generator.random(shape[:2])
        state = np.where(state, draw > 1 / run_length, draw < failure_rate / (1 - failure_rate) / run_length)
    return failures.reshape(shape[0], -1)


def main(trial_count: int) -> None:
    print("rule, label, recordings x windows, failure rate, run length, robustness, coverage of lower and upper bound")
    for pair, label, layout, chain in product(RULES, (0, 1), LAYOUTS, CHAINS):
        rule, groups = AlarmRule.model_validate(pair), np.repeat(np.arange(layout[0]), layout[1])
        sequences = AlarmSequences.from_labels(rule, np.full(len(groups), label), groups, [0])
        failures, is_first = simulate_failures((TRUTH_TRIAL_COUNT, *layout), *chain), sequences.is_first
        robust = np.array([~sequences.compute_failures(test)[is_first] for test in failures])
        run_length = convert_run_length(rule, DEFAULT_RUN_LENGTH)
        bounds = np.array(
            [compute_bounds(test, groups[is_first], run_length=run_length) for test in robust[:trial_count]]
        )
        truth = robust.mean()
        coverage = f"{np.mean(bounds[:, 0] <= truth):.3f} {np.mean(bounds[:, 1] >= truth):.3f}"
        print(
            pair, ("healthy", "damaged")[label], layout, f"{chain[0]} {chain[1]:.3g} {truth:.3f}", coverage, flush=True
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
