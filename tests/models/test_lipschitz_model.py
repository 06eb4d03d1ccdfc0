"""The ``lipschitz`` reference model on simulated signals: training, distillation, saving, export and an audit."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import shaketable as st
from shaketable.core.examples import Dataset, Examples
from shaketable.errors import NotApplicable
from shaketable.models.lipschitz.layers import MagnitudeSpectrum, Maxout
from shaketable.models.lipschitz.training import Augmentation, lipschitz, train_lipschitz


def make_tones(channel_units=(1.0,), rate=128.0):
    """Three classes, each a tone of random phase in noise."""
    generator, y = torch.Generator().manual_seed(0), torch.arange(120) % 3
    phase = 6.3 * torch.rand(120, len(channel_units), 1, generator=generator)
    x = torch.sin(0.7 * (1 + y[:, None, None]) * torch.arange(128) + phase)
    x = (x + 0.3 * torch.randn(x.shape, generator=generator)) * torch.tensor(channel_units)[:, None]
    train, test = Examples(x[:90], y[:90]), Examples(x[90:], y[90:])
    names = {"classes": ("healthy", "inner", "outer"), "healthy": (0,), "recordings": (), "description": "simulated"}
    return Dataset(train=train, validation=test, test=test, rate=rate, **names)


def train_briefly(data, **options):
    return train_lipschitz(data, torch.Generator().manual_seed(0), pieces=2, steps=20, **options)


def test_magnitude_spectrum_preserves_norm_of_centered_signal():
    x = torch.randn(4, 2, 25, generator=torch.Generator().manual_seed(0))
    assert MagnitudeSpectrum(3)(x + 7).norm(dim=2) == pytest.approx(x.std(2) * 24**0.5, rel=1e-5)


def test_augmentation_moves_harmonic_within_tolerance():
    spectra = torch.ones(200, 1, 600)
    spectra[..., 499:501] = 30  # nearest-neighbour resampling can skip a single bin
    changed, gain = Augmentation(0.02, 0.1).augment_spectra(spectra, torch.Generator().manual_seed(0))
    assert 489 <= changed.argmax(2).min() < 493
    assert 505 < changed.argmax(2).max() <= 511
    assert changed.norm(dim=2)[:, 0] == pytest.approx(gain * spectra[0].norm(), rel=1e-4)


@pytest.mark.parametrize("normalize", ["training", "window"])
def test_channels_with_different_units_are_proved(normalize):
    data = make_tones((1e-3, 100.0))
    proof = st.prove(train_briefly(data, normalize=normalize), data.test.x, data.test.y, st.SNR(10))
    assert (proof.method, proof.share) == ("lipschitz", 1)


@pytest.mark.parametrize(("speed_tolerance", "band_count"), [(0.02, 511), (0, 1023)])
def test_bins_are_merged_only_if_speed_varies(speed_tolerance, band_count):
    data = make_tones()
    data = replace(data, train=Examples(data.train.x.repeat(1, 1, 16), data.train.y))
    model = lipschitz(data, torch.Generator().manual_seed(0), pieces=1, steps=1, speed_tolerance=speed_tolerance)
    assert model.network.linear.in_features == band_count


def test_feature_table_is_proved():
    data = make_tones(rate=None).map_splits(lambda split: replace(split, x=50 + MagnitudeSpectrum()(split.x)[:, 0]))
    model = lipschitz(data, torch.Generator().manual_seed(0), pieces=2, steps=20)
    assert st.prove(model, data.test.x, data.test.y, st.L2(3)).share == 1


def test_teacher_labels_replace_training_labels():
    data = make_tones()
    original = train_briefly(data)
    student = train_briefly(data, threat=st.Linf(0.1), teacher=lambda x: original(x).argmax(1).clamp(max=1))
    assert torch.equal(student(data.test.x).argmax(1), data.test.y.clamp(max=1))


def test_single_class_is_refused():
    with pytest.raises(NotApplicable, match="two classes"):
        train_briefly(make_tones(), teacher=lambda x: torch.zeros(len(x), dtype=torch.int64))


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_file_is_proved_with_same_radii(tmp_path, suffix):
    data, path = make_tones(), tmp_path / f"model.{suffix}"
    model, arguments = train_briefly(data), (data.test.x, data.test.y, st.SNR(15))
    if suffix == "onnx":
        st.export_onnx(model, path, data.test.x)
    else:
        st.save_model(model, path)
    assert st.prove(path, *arguments).scale == pytest.approx(st.prove(model, *arguments).scale, rel=1e-3)


def test_audit_passes_by_proof_and_verify_detects_edited_weights(tmp_path):
    data = make_tones()
    for label, name in enumerate(data.classes):
        (directory := tmp_path / "recordings" / name).mkdir(parents=True)
        np.save(directory / "0.npy", data.train.x[data.train.y == label].flatten().numpy())
    (tmp_path / "audit.toml").write_text(
        '[data]\nsource = "files"\npath = "recordings"\nwindow = 64\nrate = 128\nhealthy = ["healthy"]\n'
        '[[model]]\nname = "lipschitz"\npieces = 2\nsteps = 20\n[matrix]\ncurve = 0\n'
        '[[threat]]\nname = "sensor"\nsnr_db = 20\n[[require]]\ngoal = "any"\nrobustness = 0.5\nevidence = "proved"\n'
    )
    results = st.audit(tmp_path / "audit.toml", out=tmp_path / "report")
    assert results.verdicts[0].verdict == "pass"
    assert {cell.proof.method for cell in results.cells if cell.proof} == {"lipschitz"}
    assert not st.verify(tmp_path / "report").differences

    (path,) = (tmp_path / "report").rglob("*.safetensors")
    model = st.load_model(path)
    (head,) = (layer for layer in model.modules() if isinstance(layer, Maxout))
    head.linear.bias.data[:2] += 1e3
    st.save_model(model, path)
    assert any("cannot be proved again" in difference for difference in st.verify(tmp_path / "report").differences)
