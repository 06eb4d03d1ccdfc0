"""Every option of [data], the manifest and [[model]] has its effect when it is written in an audit file."""

import inspect
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.io import savemat
from scipy.stats import zscore

import shaketable as st
from shaketable.core.seeding import seed_generators
from shaketable.data.frame import STATES
from shaketable.data.options import load_dataset
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.class_matching import get_model_classes, relabel_dataset
from shaketable.harness.config.registry import SourceSpec, import_reference
from shaketable.harness.config.user_code import use_import_directory
from shaketable.harness.execution.plan import Plan
from shaketable.harness.runner.attack_runner import AttackSurface
from shaketable.models.adapter import Adapter

LABELS = ("OK", "inner-7", "inner-14", "outer-7")
CWRU_MEANS = {97: 0, 98: 0, 105: 1, 106: 1, 169: 1, 170: 1, 118: 2, 119: 2, 185: 2, 186: 2}
CWRU_MEANS |= {130: 3, 131: 3, 197: 3, 198: 3}
MANIFEST = 'source = "files"\nmanifest = "m.csv"\nrate = 1000\nwindow = 50\nvariable = "a"\nchannels = 0\n'
TABLE = 'source = "files"\npath = "table.csv"\n'
CWRU = 'source = "cwru"\npath = "cwru"\nwindow = 64\n'
SIMULATOR = 'source = "bearing-sim"\nwindow = 64\nrecordings = 3\n'
PLUG_IN = 'source = "option_plug_ins:load_source"\n'
PLUG_IN_CODE = """
import numpy as np
import torch
from shaketable.data.recordings import Recording
from shaketable.data.splits import windowed

def load_source(*, healthy: list[str] = ["fine"], label: str = "worn"):
    signals = np.random.default_rng(0).normal(size=(2, 1, 1000))
    recordings = [Recording(name, name, signal, 100) for name, signal in zip([label, "fine"], signals)]
    return windowed(recordings, window=20, classes=[label, "fine"], healthy=healthy, description="", overlap=False)

def load_with_normalize(*, normalize: bool = False):
    return load_source(label=f"normalize is {normalize}")

def classify_bearing(x):  # outputs: healthy, inner, outer, ball
    return -(x.mean((1, 2))[:, None] - torch.tensor([0.0, 1, 3, 2])).abs()

def score(x):
    return 4 * x.mean((1, 2))

def two_outputs(x):
    return {"first": -score(x), "second": score(x) - 2}

def build_linear():
    return torch.nn.Linear(64, 1)
"""


def make_signal(index):
    """Three channels with an offset and a growing amplitude, so that no part has the statistics of the whole."""
    return np.random.default_rng(index).normal(size=(1000, 3)) * np.linspace(1, 3, 1000)[:, None] + index


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("options")
    for index, label in enumerate(LABELS):
        (directory / "classes" / label).mkdir(parents=True)
        np.savez(directory / f"{index}.npz", a=make_signal(index), b=make_signal(index + 10))
        np.save(directory / "classes" / label / "run.npy", make_signal(index)[:, 0])
        (directory / "spectra" / label).mkdir(parents=True)
        spectrum = np.c_[np.arange(100) * 0.5, np.abs(make_signal(index)[:100, 0])]
        header = "Frequency (Hz),Magnitude"
        np.savetxt(directory / "spectra" / label / "run.csv", spectrum, delimiter=",", header=header, comments="")
    (directory / "m.csv").write_text("file,label\n" + "".join(f"{i}.npz,{label}\n" for i, label in enumerate(LABELS)))
    lines = (f"{np.sin(i)},{np.cos(i)},{'AB'[i % 2]},{LABELS[i // 25]}\n" for i in range(100))
    (directory / "table.csv").write_text("rms,crest,class,fault\n" + "".join(lines))
    np.savez(directory / "numbered.npz", x=make_signal(0)[:30], y=np.arange(30) // 10)
    (directory / "cwru").mkdir()
    for number, mean in CWRU_MEANS.items():
        signal = mean + 0.05 * np.random.default_rng(number).normal(size=(4000 if number < 100 else 1000, 1))
        savemat(directory / "cwru" / f"{number}.mat", {f"X{number:03}_DE_time": signal})
    (directory / "option_plug_ins.py").write_text(PLUG_IN_CODE)
    save_file({"weight": torch.ones(1, 64), "bias": torch.tensor([-32.0])}, directory / "linear.safetensors")
    yield directory
    sys.modules.pop("option_plug_ins", None)


@pytest.fixture
def write_audit(directory):
    def write_audit(data, model='name = "mlp"'):
        """A later line of ``data`` replaces an earlier one with the same key."""
        lines = {line.partition(" = ")[0]: line for line in data.splitlines()}.values()
        text = "[data]\n" + "\n".join(lines) + f'\n[[model]]\n{model}\n[[threat]]\nname = "sensor"\nlinf = 0.01\n'
        (directory / "audit.toml").write_text(text)
        return directory / "audit.toml"

    return write_audit


@pytest.fixture
def load_data(write_audit, directory):
    def load_data(text):
        with use_import_directory(directory):
            return AuditFile.from_path(write_audit(text)).data.bind_options(directory, seed=0)()

    return load_data


@pytest.fixture
def make_plan(write_audit, directory):
    def make_plan(*arguments):
        with use_import_directory(directory):
            return Plan.from_config(AuditFile.from_path(write_audit(*arguments)))

    return make_plan


def get_test_recordings(data):
    return {data.recordings[group] for group in data.test.groups}


def starts_with(data, signal):
    return np.allclose(data.test.x[0], signal[600:650].T, atol=1e-5)


DATA_CASES = [
    (MANIFEST, 'manifest = "m.csv"', lambda data: data.recordings == ("0.npz", "1.npz", "2.npz", "3.npz")),
    ('source = "files"\nrate = 1\nwindow = 9\n', 'path = "classes"', lambda data: "OK/run.npy" in data.recordings),
    (MANIFEST, "rate = 500", lambda data: data.rate == 500),
    (MANIFEST, "window = 40", lambda data: data.test.x.shape == (40, 1, 40)),
    (MANIFEST, 'split = "test"', lambda data: (len(data.train), len(data.test)) == (0, 80)),
    (MANIFEST, 'healthy = "ok"', lambda data: (data.classes[0], data.healthy) == ("ok", (0,))),
    (MANIFEST, f"classes = {list(LABELS[::-1])}", lambda data: data.classes == LABELS[::-1]),
    (MANIFEST, 'variable = "b"', lambda data: starts_with(data, make_signal(10)[:, [0]])),
    (MANIFEST, "channels = [2, 1]", lambda data: starts_with(data, make_signal(0)[:, [2, 1]])),
    (MANIFEST, 'channels = "0 2"', lambda data: starts_with(data, make_signal(0)[:, [0, 2]])),
    (MANIFEST + 'channels = "all"\n', "drive = 1", lambda data: data.drive == 1),
    (MANIFEST, 'unit = "m/s2"', lambda data: data.unit == "m/s2"),
    (MANIFEST, 'label_map = { "*-*" = "worn" }', lambda data: data.classes == ("worn", "OK")),
    (TABLE, 'label = "fault"', lambda data: set(data.classes) == set(LABELS)),
    (TABLE, "label = 3", lambda data: set(data.classes) == set(LABELS)),
    (TABLE, 'channels = ["crest"]', lambda data: data.test.x.shape[1] == 1),
    (TABLE + 'split = "test"\n', 'target = "rms"', lambda data: np.allclose(data.test.values, np.sin(np.arange(100)))),
    (TABLE + 'target = "rms"\nsplit = "group"\n', 'group = "fault"', lambda data: len(data.recordings) == len(LABELS)),
    (
        'source = "files"\npath = "spectra"\nsplit = "test"\nunit = "g/N"\nlabel_map = { "*-*" = "worn" }\n',
        'domain = "frequency"',
        lambda data: (data.test.x.shape, data.unit, data.classes) == ((4, 1, 100), "g/N", ("worn", "OK")),
    ),
    (CWRU, 'path = "cwru"', lambda data: len(data.recordings) == len(CWRU_MEANS)),
    (CWRU, "window = 32", lambda data: data.test.x.shape[2] == 32),
    (CWRU, "rate = 24000", lambda data: data.rate == 24_000),
    (CWRU, 'split = "fault-size"', lambda data: data.classes == ("healthy", "inner", "ball", "outer")),
    (CWRU + 'split = "load"\n', "hold_out = 0", lambda data: get_test_recordings(data) > {"97.mat", "105.mat"}),
    (SIMULATOR, "window = 128", lambda data: data.test.x.shape[2] == 128),
    (SIMULATOR, "recordings = 2", lambda data: len(data.recordings) == 8),
    (SIMULATOR, 'split = "group"', lambda data: len(get_test_recordings(data)) == 4),
    ('source = "frame-sim"\n', "tests = 3", lambda data: len(data.recordings) == 3 * len(STATES)),
    (PLUG_IN, 'label = "cracked"', lambda data: data.classes == ("cracked", "fine")),
    (SIMULATOR, 'healthy = ["ball"]', lambda data: [data.classes[index] for index in data.healthy] == ["ball"]),
    (SIMULATOR, 'classes = ["healthy", "ball", "outer", "inner"]', lambda data: data.test.y[-1] == 1),
    (SIMULATOR, 'label_map = { HEALTHY = "normal" }', lambda data: (data.classes[0], data.healthy) == ("normal", (0,))),
    (SIMULATOR, 'normalize = "recording"', lambda data: data.unit == "SD"),
    (SIMULATOR, "max_test_examples = 8", lambda data: data.test.y.bincount().tolist() == [2] * 4),
]


@pytest.mark.parametrize(("base", "line", "has_effect"), DATA_CASES, ids=[case[1] for case in DATA_CASES])
def test_data_option_has_effect(load_data, base, line, has_effect):
    assert has_effect(load_data(base + line))


@pytest.mark.parametrize("source", ["files", "cwru", "bearing-sim", "frame-sim", None])
def test_every_data_option_has_a_case(source):
    function = import_reference(SourceSpec.builtin[source]) if source else load_dataset
    tested = {line.partition(" = ")[0] for base, line, _ in DATA_CASES if f'"{source or "bearing-sim"}"' in base}
    assert inspect.signature(function).parameters.keys() - {"seed", "source", "source_options"} <= tested


def test_lanl_path_is_relative_to_audit_file(load_data, directory):
    with pytest.raises(st.InputError, match=r"spectra holds none of data3SS2009\.mat") as error:
        load_data('source = "lanl"\npath = "spectra"')
    assert str(directory) in str(error.value)


def test_manifest_columns_override_data_options(load_data, directory):
    (directory / "columns.csv").write_text(
        "file,label,rate,variable,channels,group,split\n"
        "0.npz,x,,b,0 2,,test\n1.npz,x,2000,,1|2,rig,test\n2.npz,x,,,1|2,rig,\n3.npz,x,,,1|2,,train\n"
    )
    data = load_data(MANIFEST + 'manifest = "columns.csv"\nsplit = "group"')
    np.testing.assert_allclose(data.test.x[0], make_signal(10)[:50, [0, 2]].T, atol=1e-5)
    assert (data.test.groups.bincount().tolist(), set(data.train.groups.tolist())) == ([20, 10, 20], {3})


@pytest.mark.parametrize("base", [MANIFEST, TABLE + 'label = "fault"\n'], ids=["recordings", "table"])
@pytest.mark.parametrize(
    "names", ['healthy = "normal"\nclasses = ["outer-7", "inner", "normal"]', 'healthy = "ok"\nclasses = SOURCE']
)
def test_label_map_changes_only_labels(load_data, base, names):
    names = names.replace("SOURCE", str(list(LABELS[::-1])))
    original = load_data(base)
    mapped = load_data(f'{base}label_map = {{ ok = "normal", "INNER-*" = "inner" }}\n{names}')
    assert (mapped.classes, mapped.healthy) == (("normal", "outer-7", "inner"), (0,))
    assert mapped.recordings == original.recordings
    expected = {"OK": 0, "outer-7": 1, "inner-7": 2, "inner-14": 2}
    for actual, source in ((mapped.train, original.train), (mapped.test, original.test)):
        assert torch.equal(actual.x, source.x)
        assert source.groups is None or torch.equal(actual.groups, source.groups)
        assert actual.y.tolist() == [expected[original.classes[label]] for label in source.y]


def test_label_map_precedes_group_split(load_data):
    data = load_data(MANIFEST + 'split = "group"\nlabel_map = { "inner-*" = "a", ok = "b", "outer*" = "b" }')
    assert get_test_recordings(data) == {"2.npz", "3.npz"}


def test_label_map_applies_to_names_of_numbered_labels(load_data):
    data = load_data(TABLE + 'path = "numbered.npz"\nclasses = ["ok", "worn", "bad"]\nlabel_map = { bad = "worn" }')
    assert (data.classes, data.test.y.bincount().tolist()) == (("ok", "worn"), [4, 8])


def test_label_map_on_plug_in(load_data):
    renamed = load_data(PLUG_IN + 'label_map = { fine = "normal" }')
    assert (renamed.classes, renamed.healthy) == (("worn", "normal"), (1,))
    explicit = load_data(PLUG_IN + 'label_map = { worn = "normal" }\nhealthy = ["normal"]')
    assert (explicit.classes, explicit.healthy) == (("normal", "fine"), (0,))


def test_plug_in_option_overrides_common_option(load_data):
    data = load_data('source = "option_plug_ins:load_with_normalize"\nnormalize = true')
    assert data.classes[0] == "normalize is True"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MANIFEST + 'label_map = { "ball*" = "x" }', r"'ball\*' matches no label"),
        (CWRU + 'label_map = { "inner-0.00?" = "x" }', "matches no label"),
        (CWRU + 'label_map = { "inner*" = "x", "*7" = "y" }', "conflicting patterns for the label 'inner-0.007'"),
        (CWRU + 'label_map = { "ball*" = "healthy" }', "merges the healthy label 'healthy' and the damaged"),
        (MANIFEST + 'healthy = "ok"\nlabel_map = { "o*" = "x" }', "merges the healthy label 'OK' and the damaged"),
        (CWRU + 'label_map = { inner-0.007 = "x" }', "needs quotes"),
        (CWRU + "max_test_examples = 6", "would leave a class untested"),
        (CWRU + "max_test_examples = true", "not true or false"),
        (CWRU + "max_test_example = 9", "Did you mean 'max_test_examples'"),
        (TABLE + 'normalize = "recording"', "needs whole recordings"),
        (MANIFEST + 'label = "fault"', "labels come from the label column of the manifest"),
    ],
)
def test_invalid_data_option(load_data, text, message):
    with pytest.raises(st.InputError, match=message):
        load_data(text)


def test_max_test_examples_is_balanced_and_ordered(load_data):
    text = MANIFEST + 'split = "test"\nlabel_map = { "*-*" = "worn" }\n'
    full, limited = load_data(text), load_data(text + "max_test_examples = 30")
    indices = (limited.test.x[:, None] == full.test.x).all(-1).all(-1).nonzero()[:, 1]
    assert (indices.diff() > 0).all()
    assert torch.equal(limited.test.groups, full.test.groups[indices])
    assert limited.test.groups.bincount().tolist() == [15, 5, 5, 5]
    assert (indices[15:] // 4).tolist() == list(range(5, 20))  # one from each fifth of a recording
    assert len(set((indices[15:] % 4).tolist())) > 1  # no fixed stride
    assert load_data(text + "max_test_examples = 70").test.y.bincount().tolist() == [50, 20]
    assert load_data(text + "max_test_examples = 999").checksum == full.checksum


def test_recording_normalization_does_not_leak_test_samples(load_data):
    data = load_data(MANIFEST + 'channels = "all"\nnormalize = "recording"')
    signal = make_signal(1)
    np.testing.assert_allclose(data.test[data.test.groups == 1].x[0], zscore(signal)[600:650].T, atol=1e-5)
    training_samples = np.vstack([signal[:468], signal[500:568]])
    np.testing.assert_allclose(data.train[data.train.groups == 1].x[0], zscore(training_samples)[:50].T, atol=1e-5)


@pytest.mark.parametrize("model", ['name = "mlp"', 'name = "deployed"\nload = "model.onnx"'])
def test_recording_normalization_on_model_names_data_table(make_plan, model):
    with pytest.raises(st.InputError, match=r'normalize = "recording" belongs in \[data\]'):
        make_plan(CWRU, model + '\nnormalize = "recording"')


BEARING_MODEL = 'name = "deployed"\nload = "option_plug_ins:classify_bearing"\nclasses = '


@pytest.mark.parametrize(
    "classes",
    [
        ["normal", "inner", "outer", "ball"],
        ["N", "IR", "OR", "B"],
        ["Baseline", "Inner Race", "outer_race_fault", "RollingElement"],
    ],
)
def test_four_class_model_matches_fault_sizes(make_plan, classes):
    plan = make_plan(CWRU, BEARING_MODEL + str(classes))
    data = relabel_dataset(plan.data, get_model_classes(plan.user_models["deployed"]))
    assert data.healthy == (0,)
    assert torch.equal(plan.user_models["deployed"](data.test.x).argmax(1), data.test.y)


@pytest.mark.parametrize("label_map", ["", 'label_map = { healthy = "fine", "ball-*" = "rolling" }'])
def test_unmatched_classes_error_gives_working_label_map(make_plan, label_map):
    model = BEARING_MODEL + '["c0", "c1", "c2", "c3"]'
    with pytest.raises(st.InputError, match="is not among the classes") as error:
        make_plan(CWRU + label_map, model)
    line = str(error.value).splitlines()[-1]
    assert '"inner-*" = "c1"' in line
    data = make_plan(CWRU + line, model).data
    assert (data.classes, data.healthy) == (("c0", "c1", "c3", "c2"), (0,))


def test_plausibility_check_and_runner_reuse_resolved_output(make_plan, monkeypatch):
    resolved_types, resolve_output = [], Adapter._resolve_output

    def record_resolution(adapter, *arguments):
        resolved_types.append(type(adapter.model))
        resolve_output(adapter, *arguments)

    monkeypatch.setattr(Adapter, "_resolve_output", record_resolution)
    plan = make_plan(CWRU, BEARING_MODEL + '["normal", "inner", "outer", "ball"]')
    model = plan.user_models["deployed"]
    runner = AttackSurface.from_model(model, get_model_classes(model), plan.data, "sensor").create_runner(0)
    assert runner.evaluator.is_correct.all()
    assert resolved_types == [torch.nn.Sequential]


def test_output_cannot_match_healthy_and_damaged_classes(make_plan):
    with pytest.raises(st.InputError, match="matches both a healthy class and the damaged class"):
        make_plan(CWRU + 'healthy = ["healthy", "ball-0.007"]', BEARING_MODEL + '["normal", "inner", "outer", "ball"]')


@pytest.mark.parametrize(
    ("options", "boundary"),
    [
        ('load = "option_plug_ins:score"\nthreshold = 3.0', 0.75),
        ('load = "option_plug_ins:score"\nalarm_above = 1.0', 0.25),
        ('load = "option_plug_ins:two_outputs"\noutput = "first"\nalarm_below = -3.0', 0.75),
        ('load = "option_plug_ins:two_outputs"\noutput = "second"\noutput_kind = "logits"', 0.5),
        ('load = "option_plug_ins:build_linear"\nweights = "linear.safetensors"', 0.5),
    ],
)
def test_user_model_option_sets_decision_boundary(make_plan, options, boundary):
    model = make_plan(CWRU, f'name = "deployed"\nlabel = "shipped"\n{options}').user_models["shipped"]
    x = torch.tensor([boundary - 0.01, boundary + 0.01]).view(2, 1, 1).expand(2, 1, 64)
    assert Adapter(model, x)(x).prediction.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        *((name, line) for name in ("mlp", "cnn", "wdcnn") for line in ("steps = 2", 'normalize = "training"')),
        *(("frf-mlp", line) for line in ("steps = 2", "hidden = 3", "segment = 64", "log = false")),
        *(("autoencoder", line) for line in ("steps = 2", "latent = 2")),
        *(
            (name, line)
            for name in ("mahalanobis", "autoencoder")
            for line in ("false_alarm_rate = 0.5", 'features = { kind = "welch", segment = 8 }')
        ),
        *(("deployed", line) for line in ('normalize = "window"', 'features = { kind = "welch", segment = 8 }')),
    ],
)
def test_model_option_changes_output(write_audit, directory, load_data, name, line):
    data = load_data(SIMULATOR + "window = 1024\nrecordings = 1") if name != "frf-mlp" else None
    data = data or load_data(MANIFEST + 'channels = "all"\ndrive = 0\nwindow = 64')
    data = data.map_splits(lambda split: split[:: max(1, len(split) // 200)])
    defaults = {
        "mahalanobis": [],
        "frf-mlp": ["steps = 1", "segment = 32"],
        "deployed": ['load = "option_plug_ins:score"', "threshold = 1.0"],
    }.get(name, ["steps = 1"])

    def compute_output(*lines):
        options = "\n".join({text.partition(" = ")[0]: text for text in lines}.values())
        (spec,) = AuditFile.from_path(write_audit(SIMULATOR, f'name = "{name}"\n{options}')).model
        with use_import_directory(directory), seed_generators(0) as generator:
            return spec.bind_options(directory, base_directory=directory)(data, generator)(data.test.x)

    assert not torch.equal(compute_output(*defaults), compute_output(*defaults, line))
