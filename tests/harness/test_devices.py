import pytest
import torch
from linear import make_linear_problem

import shaketable as st
from shaketable.attacks.white_box.descent import SYNC_INTERVAL, CandidateBatch, StepSchedule, Stopping, run_descent
from shaketable.core.goal import Goal
from shaketable.core.target import Target
from shaketable.core.torch_internals import DispatchMode


class SyncCounter(DispatchMode):
    """Counts the operators that synchronise the host with the device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten.nonzero.default, torch.ops.aten._local_scalar_dense.default)
        return func(*args, **kwargs or {})


def test_descent_synchronizes_once_per_interval(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    problem = make_linear_problem(3)
    target = Target.from_model(
        lambda x: st.Reading(problem.model(x)), Goal("any", 3), problem.y, "gradients", 256, None
    )
    candidates = CandidateBatch.from_examples(
        target, st.L2(1e-6).around(problem.x), (problem.y + 1) % 3, target.query_model(problem.x), torch.zeros(60)
    )
    with SyncCounter() as counter:
        run_descent(
            candidates,
            torch.arange(60),
            torch.zeros_like(problem.x),
            torch.ones(60),
            StepSchedule(40),
            (1, 1),
            Stopping(),
        )
    assert counter.count == 40 // SYNC_INTERVAL


def test_mps_device_is_refused():
    problem = make_linear_problem(3)
    with pytest.raises(st.InputError, match="MPS has no float64"):
        st.evaluate(problem.model, problem.x, problem.y, st.L2(1), device="mps")
