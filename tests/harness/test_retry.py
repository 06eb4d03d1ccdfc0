from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

import shaketable as st
from shaketable.harness.aggregation.row_outcomes import RowOutcomes
from shaketable.harness.execution.tasks import POISON_ATTACKS
from shaketable.harness.runner.searches import Search, merge_retry


def attack_examples(indices):
    x = torch.arange(1.0, 11)[:, None]
    return st.evaluate(nn.Identity(), x, [1] * 10, st.Linf(20), lambda _: -20.0 * torch.isin(x, x[indices]))


def test_retry_keeps_successes_of_first_run():
    first, retry, other = attack_examples([0, 1]), attack_examples([2, 3]), attack_examples([4, 5, 6, 7, 8, 9])
    outcome = merge_retry(first, retry, [other])
    assert np.flatnonzero(~outcome.robust).tolist() == [0, 1, 2, 3]
    assert (outcome.adversarial[:4] < 0).all()
    assert outcome.diagnostics["beaten"].parameters == {"attack": "<lambda>", "count": 2}


def test_poison_row_carries_diagnostics_and_notes_of_both_attacks():
    clean = attack_examples([])
    searches = {
        Search(name, "any", "column"): replace(clean, attack=name, diagnostics={"same-code": name}, notes=(name,))
        for name in POISON_ATTACKS
    }
    data = SimpleNamespace(test=None, healthy=())  # read only under an alarm rule
    worst = RowOutcomes(data, clean, searches, None, POISON_ATTACKS).get_worst_case("any")
    assert worst.doubts == worst.notes == POISON_ATTACKS
