import numpy as np
import pytest
import torch
from linear import FunctionLayer
from torch import nn

import shaketable as st
from shaketable.core.target import AccessDenied
from shaketable.harness.config.registry import AttackSpec, DefenseSpec

FAST_OPTIONS = {
    "injection": {"steps": 5},
    "apn": {"steps": 5, "listening_steps": 5},
    "latent-sade": {"listening_steps": 5},
    "transfer": {"steps": 5},
}


@pytest.mark.usefixtures("short_surrogate_training")
@pytest.mark.parametrize("name", [name for name in AttackSpec.builtin if name != "maximum-error"])
def test_builtin_attack_satisfies_contract(name):
    assert st.check_attack({"name": name, **FAST_OPTIONS.get(name, {})}) is None


@pytest.mark.parametrize("name", DefenseSpec.builtin)
def test_builtin_defense_satisfies_contract(name):
    assert st.check_defense(DefenseSpec(name=name).bind_options(steps=5)) is None


@pytest.mark.parametrize(
    ("attack", "rule"),
    [
        (lambda s: s.ball.x + s.ball.start(s.generator), "not the perturbed signals"),
        (lambda s: s.ball.x[:1], "one perturbation for each"),
        (lambda s: s.ball.x / 0, "finite"),
        (lambda s: s.ball.project(torch.tensor(np.random.default_rng().normal(size=s.ball.x.shape))), "same seed"),
        (lambda s: 0 * s.knowledge.examples.x.add_(1)[: len(s)], "leave the data"),
    ],
)
def test_attack_violation_is_reported(attack, rule):
    with pytest.raises(AssertionError, match=rule):
        st.check_attack(attack)


def test_attack_cannot_exceed_declared_access():
    with pytest.raises(AccessDenied):
        st.check_attack(st.Profile(access="none")(lambda s: s.target.query_model(s.ball.x)))


@pytest.mark.parametrize(
    ("defense", "rule"),
    [
        (lambda model, _: model.insert(0, nn.Identity()), "leave the model"),
        (lambda model, _: model.requires_grad_(False), "leave the model"),
        (lambda model, context: context.train.x.mul_(2).any() and model, "leave the data"),
        (lambda model, _: model.forward, "torch module"),
        (lambda model, _: nn.Sequential(model, nn.Linear(3, 5)), "one score for each"),
        (lambda model, _: nn.Sequential(FunctionLayer(lambda x: x - x.mean(0)), model), "depends on the other rows"),
    ],
)
def test_defense_violation_is_reported(defense, rule):
    with pytest.raises(AssertionError, match=rule):
        st.check_defense(defense)
