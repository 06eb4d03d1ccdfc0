"""Users' models, in every form, through `evaluate` and through an audit file."""

import json
import pickle
import sys
import types

import numpy as np
import pytest
import skops.io
import torch
from linear import assert_exact, make_linear_problem
from safetensors.torch import save_file
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from torch import nn

import shaketable as st
from shaketable.core.examples import Dataset, Examples
from shaketable.harness.config.class_matching import check_trained_accuracy

SMALL = make_linear_problem(classes=3, shape=(4,))
NAMES = np.array(["ok", "inner", "outer"])


def compute_scores(x):
    return SMALL.model(torch.from_numpy(x)).detach().numpy()


def compute_scores_of_float32(x):
    """It has no translation, since it reads the array's memory."""
    return compute_scores(np.frombuffer(x.tobytes(), np.float32).reshape(x.shape).copy())


@pytest.mark.parametrize(
    ("model", "access"),
    [
        (compute_scores_of_float32, "scores"),
        (lambda x: compute_scores_of_float32(x).tolist(), "scores"),
        (lambda x: compute_scores(x).argmax(1), "labels"),
        (lambda x: compute_scores(x).argmax(1).astype(float), "labels"),
        (lambda x: NAMES[compute_scores(x).argmax(1)], "labels"),
    ],
)
def test_array_function_without_translation_is_attacked_by_queries(model, access):
    threat, budget_ratios = SMALL.make_median_threat("L2")
    outcome = st.evaluate(model, SMALL.x, NAMES[SMALL.y], threat, classes=NAMES)
    assert_exact(outcome, budget_ratios, tolerance=0.1)
    assert f'access = "{access}"' in outcome.diagnostics["less-access"]
    assert not st.evaluate(model, SMALL.x, NAMES[SMALL.y], st.L2(0.01), classes=NAMES, access=access, queries=20).doubts
    with pytest.raises(st.NotApplicable, match=f"gives only {access}"):
        st.evaluate(model, SMALL.x, NAMES[SMALL.y], threat, "pgd", classes=NAMES)


def test_tensor_function_has_gradients():
    threat, budget_ratios = SMALL.make_median_threat("L2")
    outcome = st.evaluate(lambda x: SMALL.model(x).softmax(1), SMALL.x, SMALL.y, threat)
    assert_exact(outcome, budget_ratios)
    assert not outcome.doubts


def test_label_model_with_class_absent_from_test_set():
    threat, budget_ratios = SMALL.make_median_threat("L2")
    mask = (SMALL.y < 2).numpy()
    assert_exact(
        st.evaluate(lambda x: compute_scores(x).argmax(1), SMALL.x[mask], SMALL.y[mask], threat),
        budget_ratios[mask],
        0.1,
    )


@pytest.mark.parametrize("labels", [NAMES, np.array([5, 1, 2])], ids=["names", "numbers"])
@pytest.mark.parametrize(
    "estimator",
    [RandomForestClassifier(10, random_state=0), make_pipeline(StandardScaler(), SVC())],
    ids=["forest", "svm"],
)
def test_estimator_is_evaluated_by_predict(estimator, labels):
    estimator.fit(SMALL.known[0], labels[SMALL.known[1]])
    x, y = SMALL.x.numpy(), labels[SMALL.y]
    outcome = st.evaluate(estimator, x, y, st.Linf(0.2), "fgsm", "miss-damage", healthy=[labels[0]])
    assert outcome.correct.tolist() == (estimator.predict(x) == y).tolist()
    missed = (y != labels[0]) & (estimator.predict(outcome.adversarial) == labels[0])
    assert missed.sum() > (missed & ~outcome.correct).sum()
    assert (~outcome.robust).tolist() == missed.tolist()


def test_estimator_threshold_is_applied():
    x, y = np.linspace(-3, 3, 61)[:, None], np.arange(61) > 30
    tuned = FixedThresholdClassifier(LogisticRegression(), threshold=0.95, response_method="predict_proba").fit(
        x, y.astype(int)
    )
    assert st.evaluate(tuned, x, y, st.Linf(0)).correct.tolist() == (tuned.predict(x) == y).tolist()


def test_outlier_detector_predicts_healthy_or_damaged():
    x = np.r_[SMALL.x, SMALL.x + 6]
    forest = IsolationForest(n_estimators=20, random_state=0).fit(SMALL.known[0])
    outcome = st.evaluate(forest, x, np.arange(120) // 60, st.Linf(0))
    assert outcome.answers.tolist() == (forest.predict(x) == -1).tolist()


@pytest.mark.parametrize(("side", "sign"), [("alarm_above", 1), ("alarm_below", -1)])
def test_novelty_threshold_matches_closed_form(side, sign):
    distance = SMALL.x.norm(dim=1)

    class Score(nn.Module):
        def forward(self, x):
            return sign * x.norm(dim=1)

    outcome = st.evaluate(st.Novelty(Score(), **{side: sign * 2.0}), SMALL.x, distance > 2, st.L2(0.5))
    assert_exact(outcome, ((distance - 2).abs() / 0.5).numpy())


NETS = """
import numpy as np, torch
from torch import nn
from shaketable.core.examples import Dataset, Examples

def corners(*, healthy_only: bool = False, all_test: bool = False, mislabelled: bool = False):
    y = torch.arange(300) % (1 if healthy_only else 3)
    noise = 0.02 * torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    part = Examples(torch.eye(3)[y] + noise, y)
    rest = part[:0] if all_test else Examples(part.x, y.roll(int(mislabelled)))
    return Dataset(train=rest, validation=rest, test=part, classes=("ok", "inner", "outer"), healthy=(0,),
                   recordings=(), rate=None, description="Corners.")

def build():
    return nn.Linear(3, 3, bias=False)

def build_linear(n_in, n_out):
    return nn.Linear(n_in, n_out, bias=False)

def train_constant(data, generator):
    model = nn.Linear(3, 3)
    model.load_state_dict({"weight": torch.zeros(3, 3), "bias": torch.tensor([0.0, 1, 0])})
    return model

def train_fragile(data, generator):
    model = train_constant(data, generator)
    if (data.train.x.argmax(dim=1) == data.train.y).all():
        model.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    return model

def distance(x):
    return np.linalg.norm(x - [1, 0, 0], axis=1)

def names(x):
    return np.array(["OK", "Inner", "Outer"])[x.argmax(1)]
"""
IN_ORDER, SHUFFLED = {"weight": torch.eye(3)}, {"weight": torch.eye(3)[[2, 0, 1]]}


@pytest.fixture
def run_audit(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    torch.save(IN_ORDER, tmp_path / "plain.pt")
    torch.save(SHUFFLED, tmp_path / "shuffled.pt")

    def run_audit(model, *, data="", threat="linf = 0.1", matrix="", rest="", require=""):
        queries = "" if "poison" in threat else "queries = 60"
        (tmp_path / "audit.toml").write_text(
            f'[data]\nsource = "nets:corners"\n{data}\n[[model]]\nname = "deployed"\n{model}\n'
            f"[matrix]\ncurve = 0\n{matrix}\n"
            f'[[threat]]\nname = "cable"\n{queries}\n{threat}\n{rest}\n[[require]]\nrobustness = 0.9\n{require}'
        )
        return st.audit(tmp_path / "audit.toml", tmp_path / "out", progress=False)

    return run_audit


def list_verdicts(results):
    return [verdict.verdict for verdict in results.verdicts]


@pytest.mark.parametrize("form", ["state dict", "safetensors", "checkpoint"])
def test_weights_file_format(run_audit, tmp_path, form):
    name = "w.safetensors" if form == "safetensors" else "w.pth"
    state = {"epoch": 3, "state_dict": {"module.weight": torch.eye(3)}} if form == "checkpoint" else IN_ORDER
    (save_file if form == "safetensors" else torch.save)(state, tmp_path / name)
    model = f'load = "nets:build"\nweights = "{name}"'
    assert list_verdicts(run_audit(model)) == ["pass"]
    assert list_verdicts(run_audit(model, threat="linf = 0.6")) == ["fail"]


def test_arguments_and_weights_key_in_audit_file(run_audit, tmp_path):
    torch.save({"model": SHUFFLED, "ema": IN_ORDER}, tmp_path / "both.pt")
    model = 'load = "nets:build_linear"\narguments = { n_in = 3, n_out = 3 }\nweights = "both.pt"\nweights_key = "ema"'
    assert list_verdicts(run_audit(model)) == ["pass"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ('load = "nets:build_linear"', r"'n_in' and 'n_out'.*arguments = "),
        ('load = "nets:build"\narguments = { width = 3 }', r"build\(width=3\) failed"),
        ('load = "model.skops"\narguments = { width = 3 }', "module:callable"),
        ('load = "nets:build"\nweights_key = "ema"', "needs weights"),
        ('load = "nets:build"\nnormalize = "recording"', r'normalize = "recording".*\[data\]'),
    ],
)
def test_invalid_model_option_is_rejected(run_audit, model, message):
    with pytest.raises(st.InputError, match=message):
        run_audit(model)


def test_reference_model_near_chance_is_inconclusive_and_other_rows_remain(run_audit):
    reference_model = '[[model]]\nname = "mlp"\nsteps = 10\nnormalize = "training"'
    results = run_audit('load = "nets:build"\nweights = "plain.pt"', data="mislabelled = true", rest=reference_model)
    assert list_verdicts(results) == ["pass", "inconclusive"]
    assert "chance is 33%" in results.verdicts[1].reasons[0]
    assert "does not generalise" in results.verdicts[1].reasons[0]


def test_accuracy_near_chance_is_a_result_only_if_poison_caused_it(run_audit):
    models = '[[model]]\nname = "nets:train_constant"\n[[model]]\nname = "nets:train_fragile"'
    results = run_audit('load = "nets:names"', threat="poison = 0.1", rest=models)
    by_model = {verdict.model: verdict for verdict in results.verdicts}
    assert "chance is 33%" in by_model["nets:train_constant"].reasons[0]
    assert "Increase steps" in by_model["nets:train_constant"].reasons[0]
    assert by_model["nets:train_fragile"].verdict == "fail"


def test_novelty_detector_without_alarms_is_near_chance_unless_data_is_healthy():
    x, y = torch.zeros(40, 3), torch.arange(40) % 2
    detector = st.Novelty(nn.Linear(3, 1), alarm_above=9.0)

    def make_dataset(examples):
        parts = dict.fromkeys(("train", "validation", "test"), examples)
        return Dataset(**parts, classes=("ok", "worn"), healthy=(0,), recordings=(), rate=None, description="")

    check_trained_accuracy(detector, make_dataset(Examples(x, 0 * y)))
    with pytest.raises(st.InputError, match=r"chance is 50%.*do not separate"):
        check_trained_accuracy(detector, make_dataset(Examples(x, y)))


def test_classes_are_matched_by_name_and_wrong_order_is_rejected(run_audit):
    model = 'load = "nets:build"\nweights = "shuffled.pt"'
    assert (
        run_audit(model + '\nclasses = ["Outer", "OK", "inner"]', require='goal = "miss-damage"').verdicts[0].examples
        == 200
    )
    with pytest.raises(
        st.InputError, match=r"(?s)accuracy is 0%.*\['outer', 'ok', 'inner'\].*normalis.*sample rate.*length"
    ):
        run_audit(model)
    with pytest.raises(st.InputError, match=r"'inner' is not among the classes\. Did you mean 'iner'"):
        run_audit(model + '\nclasses = ["outer", "ok", "iner"]')
    with pytest.raises(st.InputError, match="3 outputs, and classes lists 2"):
        run_audit(model + '\nclasses = ["outer", "ok"]')


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ('load = "nets:build"\nweights = "whole.pt"', r"state_dict\(\)"),
        ('load = "whole.pt"', r"state_dict\(\)"),
        ('load = "whole.pkl"', r"skops\.io\.dump"),
    ],
)
def test_pickle_is_rejected_without_loading(run_audit, tmp_path, model, advice):
    torch.save(FileCreatingPickle(tmp_path / "created"), tmp_path / "whole.pt")
    (tmp_path / "whole.pkl").write_bytes(pickle.dumps(FileCreatingPickle(tmp_path / "created")))
    with pytest.raises(st.InputError, match=advice):
        run_audit(model)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("estimator", [RandomForestClassifier(5), HistGradientBoostingClassifier(max_iter=5)])
def test_skops_model_passes_white_box_threat(run_audit, tmp_path, estimator):
    skops.io.dump(estimator.fit(np.eye(3).repeat(30, 0), NAMES.repeat(30)), tmp_path / "m.skops")
    options = {"data": "max_test_examples = 30"}
    results = run_audit('load = "m.skops"', require="run_length = 1\nconfidence = 0.8", **options)
    assert list_verdicts(results) == ["pass"]


def test_untrusted_skops_code_is_rejected(run_audit, tmp_path):
    pipeline = make_pipeline(FunctionTransformer(json.loads), LogisticRegression())
    skops.io.dump(pipeline, tmp_path / "m.skops")
    with pytest.raises(st.InputError, match=r"trusted = \['json.loads'\]"):
        run_audit('load = "m.skops"')


def test_novelty_verdict_uses_data_classes(run_audit):
    model = 'load = "nets:distance"\nalarm_above = 1.0'
    results = run_audit(
        model, threat='l2 = 0.1\naccess = "scores"', require='goal = "miss-damage"\nclasses = ["outer"]'
    )
    assert [(verdict.verdict, verdict.examples) for verdict in results.verdicts] == [("pass", 100)]


def test_miss_damage_is_untested_on_healthy_data(run_audit, tmp_path):
    results = run_audit(
        'load = "nets:distance"\nalarm_above = 1.0', data="healthy_only = true", require='goal = "miss-damage"'
    )
    assert list_verdicts(results) == ["inconclusive"]
    assert "Missed damage was not tested" in (tmp_path / "out/report.html").read_text()


def test_retraining_requires_torch_model_and_detector_does_not(run_audit):
    defenses = ", ".join(
        f'{{ name = "{name}", steps = 20 }}' for name in ("adversarial-training", "generative-detector")
    )
    options = {"data": "max_test_examples = 60", "matrix": f"defenses = [{defenses}]"}
    assert len(run_audit('load = "nets:build"\nweights = "plain.pt"', **options).verdicts) == 2

    options["threat"] = 'linf = 0.01\naccess = "labels"'
    results = run_audit('load = "nets:names"', **options, require='goal = "miss-damage"')
    assert [(verdict.defense, verdict.verdict) for verdict in results.verdicts] == [("generative-detector", "pass")]
    assert {cell.status for cell in results.cells if cell.defense == "adversarial-training"} == {"not-applicable"}
    assert list_verdicts(run_audit('load = "nets:names"', **options, require='defense = "adversarial-training"')) == [
        "inconclusive"
    ]


def test_requirement_on_skipped_rows_is_inconclusive(run_audit):
    results = run_audit(
        'load = "nets:build"\nweights = "plain.pt"',
        data="all_test = true",
        matrix='defenses = ["distillation"]',
    )
    assert list_verdicts(results) == ["inconclusive"]
    assert "no training data" in results.verdicts[0].reasons[0]


def test_user_module_is_reimported_per_audit(run_audit, tmp_path):
    assert list_verdicts(run_audit('load = "nets:names"', threat='linf = 0.1\naccess = "labels"')) == ["pass"]
    (tmp_path / "nets.py").write_text(NETS.replace("x.argmax(1)", "0 * x.argmax(1)"))
    with pytest.raises(st.InputError, match="accuracy is 33%"):
        run_audit('load = "nets:names"')


def test_imported_module_of_same_name_is_shadowed(run_audit, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nets", other_module := types.ModuleType("nets"))
    other_module.__file__ = str(tmp_path / "elsewhere/nets.py")
    assert list_verdicts(run_audit('load = "nets:build"\nweights = "plain.pt"')) == ["pass"]
    assert sys.modules["nets"] is other_module


def test_numeric_labels_are_matched_or_rejected():
    x, y, options = np.array([[-1.0], [1.0]]), np.array([1, 2]), {"access": "labels", "queries": 50}

    def predict_one_or_two(x):
        return 1 + (x[:, 0] > 0)

    assert (
        st.evaluate(
            predict_one_or_two, x, y, st.Linf(2), goal="miss-damage", healthy=[1], classes=[1, 2], **options
        ).robustness
        == 0
    )
    with pytest.raises(st.InputError, match="answered -1"):
        st.evaluate(lambda x: np.sign(x[:, 0]).astype(int), x, y - 1, st.Linf(2), **options)


def test_model_without_healthy_prediction_cannot_pass():
    x = np.linspace(-1, 1, 100)[:, None]
    with pytest.raises(AssertionError, match="never predicts the target class"):
        st.assert_robust(
            np.exp, x, x[:, 0] > 0, st.Linf(2), goal="miss-damage", healthy=[0], access="scores", queries=9
        )


def test_wrapped_module_in_training_mode_is_rejected():
    network = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    with pytest.raises(st.InputError, match="eval"):
        st.evaluate(lambda x: network(torch.as_tensor(x)), SMALL.x, SMALL.y, st.Linf(0.1))
    assert network[0].num_batches_tracked == 0


def test_output_options_in_audit_file(run_audit, tmp_path):
    heads = "\ndef heads(x):\n    return {'speed': -x, 'faults': 1 / (1 + np.exp(5 - 10 * x[:, 1:]))}\n"
    (tmp_path / "nets.py").write_text(NETS + heads)
    model = 'load = "nets:heads"\noutput = "faults"\noutput_kind = "multi-label"'
    options = {"threat": 'linf = 0.2\naccess = "scores"', "require": 'goal = "miss-damage"'}
    with pytest.raises(st.InputError, match="output='speed'"):
        run_audit('load = "nets:heads"', **options)
    assert list_verdicts(run_audit(model, **options)) == ["pass"]
    assert list_verdicts(run_audit(model + "\nthreshold = 0.98", **options)) == ["fail"]
