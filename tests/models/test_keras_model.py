import pickle
import zipfile

import pytest
import torch
from torch import nn

import shaketable as st
from shaketable.errors import InputError
from shaketable.models.keras_model import KerasModel, import_keras, load_keras_model

# Keras raises this when it saves a model on the torch backend.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
X = torch.randn(12, 2, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def keras():
    return import_keras()


def test_file_and_object_are_attacked_like_equivalent_torch_model(keras, tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Conv1d(2, 3, 16), nn.Flatten())
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((16, 2)), layers.Conv1D(3, 16), layers.Dropout(0.5), layers.Flatten(), layers.Softmax()]
    )
    model.set_weights([reference[0].weight.detach().permute(2, 1, 0).numpy(), reference[0].bias.detach().numpy()])
    model.save(tmp_path / "m.keras")
    y = reference(X).argmax(1)
    expected = st.evaluate(reference, X, y, st.Linf(0.1)).robust
    assert 0 < expected.sum() < len(X)
    for source in (model, tmp_path / "m.keras"):
        outcome = st.evaluate(source, X, y, st.Linf(0.1))
        assert outcome.robust.tolist() == expected.tolist()
        assert not outcome.diagnostics
    torch.testing.assert_close(pickle.loads(pickle.dumps(KerasModel(model)))(X), reference(X).softmax(1))
    with pytest.raises(InputError, match="set window = 16"):
        KerasModel(model)(X[..., :8])


def test_file_with_lambda_code_is_refused(keras, tmp_path):
    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: 2 * x)]).save(tmp_path / "m.keras")
    with pytest.raises(InputError, match=r"safe mode.*Lambda"):
        load_keras_model(tmp_path / "m.keras")


def test_empty_file_and_other_archive_are_reported(tmp_path):
    (path := tmp_path / "m.keras").touch()
    with pytest.raises(InputError, match=r"not a \.keras archive"):
        load_keras_model(path)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(InputError, match=r"cannot load m\.keras"):
        load_keras_model(path)


def test_other_backend_is_reported(keras, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(InputError, match="with the jax backend"):
        import_keras()
