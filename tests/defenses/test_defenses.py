from copy import deepcopy

import pytest
import torch
from scipy.stats import multivariate_normal
from torch import nn

import shaketable as st
from shaketable.core.examples import Dataset, Examples
from shaketable.core.seeding import seed_generators
from shaketable.data.bearing_sim import bearing_sim
from shaketable.data.frame_sim import frame_sim
from shaketable.defenses.adversarial_training import adversarial_training
from shaketable.defenses.context import Context
from shaketable.defenses.distillation import distillation
from shaketable.defenses.generative_detector import ConditionalVAE, generative_detector
from shaketable.defenses.robust_features import match_representation, robust_features
from shaketable.defenses.trades import trades
from shaketable.harness.config.registry import DefenseSpec, ModelSpec
from shaketable.models.pipeline import Pipeline
from shaketable.models.training import Schedule, fit
from shaketable.threats.projected_gradient import maximize_loss

THREAT = st.Linf(0.6)
RETRAINING_DEFENSES = ["adversarial-training", "trades", "robust-features", "distillation"]


@pytest.fixture(scope="module")
def data():
    """After Tsipras et al. (2019): one feature that the budget cannot flip, and many weak ones that it can."""
    generator = torch.Generator().manual_seed(0)

    def make_split(count):
        y = torch.arange(count) % 2
        return Examples(
            torch.randn(count, 60, generator=generator) + (2 * y - 1)[:, None] * torch.tensor([2.0] + [0.4] * 59), y
        )

    return Dataset(
        train=make_split(3000),
        validation=make_split(2000),
        test=make_split(1000),
        classes=("a", "b"),
        healthy=(0,),
        recordings=(),
        rate=None,
        description="",
    )


@pytest.fixture(scope="module")
def model(data):
    with seed_generators(0) as generator:
        model = nn.Sequential(nn.Linear(60, 2))
        fit(model, data.train, Schedule(300), generator)
    return model


def apply_defense(defense, model, data, **options):
    with seed_generators(0) as generator:
        return defense(model, st.Context(data, THREAT, generator), **options).eval()


def run_attack(model, data, name="auto"):
    return st.evaluate(model, data.test.x, data.test.y, THREAT, name)


@pytest.mark.parametrize("defense", [adversarial_training, trades])
def test_adversarial_training_approaches_optimal_robustness(model, data, defense):
    assert run_attack(model, data).robustness < 0.3
    # Using only the strong feature gives Φ(2 − 0.6) = 91.9%.
    assert run_attack(apply_defense(defense, model, data), data).robustness > 0.88


def test_beta_trades_accuracy_for_robustness(model, data):
    accurate, robust = (run_attack(apply_defense(trades, model, data, beta=beta), data) for beta in (0, 6))
    assert accurate.clean_accuracy > robust.clean_accuracy
    assert accurate.robustness < 0.3 < 0.88 < robust.robustness


def test_maximize_loss_matches_linear_closed_form(model, data):
    ball, weights = THREAT.around(data.test.x), model[0].weight[0].detach()
    adversarial = maximize_loss(lambda x: model(x)[:, 0].sum(), ball, torch.zeros_like(ball.x), [1.25])
    torch.testing.assert_close(adversarial, ball.x + 0.6 * weights.sign())


def test_match_representation_changes_only_used_features(data):
    single_feature_model = nn.Sequential(nn.Linear(60, 1, bias=False), nn.Linear(1, 2))
    single_feature_model[0].weight.data = torch.eye(1, 60)
    originals, starts = data.test.x.chunk(2)
    rebuilt = match_representation(single_feature_model, originals, starts, 40)
    assert (rebuilt[:, 0] - originals[:, 0]).abs().max() < 0.5
    assert rebuilt[:, 1:].equal(starts[:, 1:])


def test_robust_features_increase_robustness(model, data):
    student = run_attack(apply_defense(robust_features, model, data), data)
    assert student.clean_accuracy > 0.95
    assert student.robustness > run_attack(model, data).robustness + 0.35


@pytest.mark.parametrize("name", RETRAINING_DEFENSES)
def test_retraining_contract(name):
    st.check_defense({"name": name, "steps": 10})


@pytest.mark.parametrize("name", RETRAINING_DEFENSES)
def test_retraining_rejects_detector_and_frozen_model(model, data, name):
    defense = DefenseSpec(name=name).bind_options()
    with pytest.raises(st.NotApplicable, match="has a detector"):
        apply_defense(defense, apply_defense(generative_detector, model, data, steps=2), data)
    with pytest.raises(st.NotApplicable, match="no weights"):
        apply_defense(defense, deepcopy(model).requires_grad_(False), data)


def test_adversarial_training_rejects_detached_input(model, data):
    class Detached(nn.Module):
        def forward(self, x):
            return x.detach()

    with pytest.raises(st.NotApplicable, match="No gradient"):
        apply_defense(adversarial_training, nn.Sequential(Detached(), model), data)


def test_distillation_fools_pgd_but_not_auto(model, data):
    distilled = apply_defense(distillation, model, data)
    assert run_attack(distilled, data, "pgd").robustness > 0.8
    assert run_attack(distilled, data).robustness < 0.3


@pytest.mark.parametrize("rate", [0.02, 0.1])
def test_detector_false_alarm_rate_and_outlier_rejection(model, data, rate):
    defended = apply_defense(generative_detector, model, data, false_alarm_rate=rate, steps=200)
    assert defended(data.test.x).rejected.float().mean() == pytest.approx(rate, abs=3 * (1.5 * rate / 1000) ** 0.5)
    assert defended.false_alarm_rate == rate
    assert defended(data.test.x).scores.equal(model(data.test.x))
    assert defended(2 * data.test.x).rejected.float().mean() > 0.95


def test_importance_sampling_matches_linear_gaussian_likelihood():
    torch.manual_seed(0)
    vae = ConditionalVAE(values=3, classes=2, latent=2, samples=40_000, hidden=4).double().requires_grad_(False)
    vae.posterior.weight.zero_(), vae.posterior.bias.zero_(), vae.log_deviation.zero_()
    vae.decode_y.weight += 40  # where SiLU is the identity
    vae.output_layer.bias -= 40 * vae.output_layer.weight.sum(1)
    x, loadings = torch.randn(5, 3).double(), vae.output_layer.weight @ vae.decode_z.weight
    for label in range(2):
        mean = vae.output_layer(vae.decode_z.bias + vae.decode_y.weight[label])
        expected = multivariate_normal(mean, loadings @ loadings.T + torch.eye(3)).logpdf(x)
        constant = torch.tensor(40_000 * (2 * torch.pi) ** 1.5).log()
        assert (vae(x)[:, label] - constant).tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("name", ["frf-mlp", "mlp", "cnn", "wdcnn"])
def test_defenses_do_not_modify_reference_models(name):
    data = frame_sim(tests=8) if name == "frf-mlp" else bearing_sim(recordings=1)
    with seed_generators(0) as generator:
        model = ModelSpec(name=name, steps=3).bind_options()(data, generator)
    before = deepcopy(model.state_dict())
    for defense in ["none", *RETRAINING_DEFENSES, "generative-detector"]:
        defended = apply_defense(DefenseSpec(name=defense).bind_options(steps=2, examples=8), model, data)
        assert st.evaluate(defended, data.test.x[:4], data.test.y[:4], st.SNR(30), "fgsm").examples == 4
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("create_preprocessing", [nn.Tanh, lambda: nn.BatchNorm1d(4, affine=False)])
def test_distillation_with_precomputed_inputs_matches_direct_training(create_preprocessing):
    examples = Examples(x := torch.randn(40, 4, generator=torch.Generator().manual_seed(0)), (x[:, 0] > 0).long())
    splits = dict.fromkeys(("train", "validation", "test"), examples)
    dataset, outputs = Dataset(**splits, classes=("a", "b"), healthy=(), recordings=(), rate=None, description=""), []
    for container in (Pipeline, nn.Sequential):
        with seed_generators(0) as generator:
            teacher = container(create_preprocessing(), nn.Linear(4, 2)).eval()
            outputs.append(distillation(teacher, Context(dataset, st.Linf(0), generator), steps=10).eval()(x))
    torch.testing.assert_close(*outputs)
