"""Keras models, on the torch backend, where they are differentiable and need no translation."""

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch
from zipfile import is_zipfile

from torch import Tensor, nn

from shaketable.errors import InputError, import_extra
from shaketable.models.input_shapes import describe_mismatch, match_shapes


def import_keras() -> ModuleType:
    """Return Keras on the torch backend. Its first import fixes the backend for the process."""
    with patch.dict(os.environ, KERAS_BACKEND="torch"):
        keras = import_extra("keras", "keras")
    if (backend := keras.backend.backend()) != "torch":
        raise InputError(
            f"This process has imported Keras with the {backend} backend, and gradients need the torch backend. Set "
            "KERAS_BACKEND=torch before importing Keras, or save the model as a .keras file and audit that in a "
            "process of its own, as `shaketable run` does."
        )
    return keras


def is_keras_model(model: Any) -> bool:
    return "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model)


class KerasModel(nn.Module):
    """Calls a Keras model for inference, with examples arranged as its input declares: usually channels last."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        import_keras()
        inputs = getattr(model, "inputs", None) or ()  # a subclass of keras.Model declares none
        if len(inputs) > 1:
            names = ", ".join(tensor.name for tensor in inputs)
            raise InputError(f"The Keras model needs {len(inputs)} inputs ({names}), but receives only the signal.")
        self.model = model
        self.input_shape: tuple[int | None, ...] | None = tuple(inputs[0].shape) if inputs else None

    def forward(self, x: Tensor) -> Any:
        if self.input_shape is not None:
            example_shape = tuple(x.shape[1:])
            matches = list(match_shapes(example_shape, self.input_shape[1:]))
            if not matches:
                raise InputError(f"The Keras model {describe_mismatch(example_shape, self.input_shape)}")
            shape, channels_last = matches[0]
            x = (x.movedim(1, -1) if channels_last else x).reshape(len(x), *shape)
        with sys.modules["keras"].device(str(x.device)):
            return self.model(x, training=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Select the backend in a worker process before its copy of ``model`` imports Keras."""
        return _allocate_model, (), self.__getstate__()  # type: ignore[no-untyped-call]


def _allocate_model() -> KerasModel:
    import_keras()
    return KerasModel.__new__(KerasModel)


def load_keras_model(path: Path) -> KerasModel:
    """Load a ``.keras`` file in Keras's safe mode, which refuses stored Python code and pickles."""
    if not is_zipfile(path):
        raise InputError(f"{path.name} is not a .keras archive. Save the model with Keras 3: model.save('name.keras').")
    keras = import_keras()
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        cause = str(error).split(". ")[0].splitlines()[:1]  # the rest advises safe_mode=False, or lists the config
        raise InputError(
            f"Keras cannot load {path.name} in safe mode: {type(error).__name__}: {''.join(cause)}. If it has custom "
            'or Lambda layers, give load = "module:function", with a function that returns the model.'
        ) from error
    return KerasModel(model)
