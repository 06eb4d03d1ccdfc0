"""The table of equivalents, and the conversion of their arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

EQUIVALENTS: dict[str, Callable[..., Any]] = {}
"""Torch equivalents by the public dotted name of the original. A method's equivalent takes the instance first."""

type Operand = Any
"""The annotation of a parameter that may contain tensors, and that the equivalent converts itself."""


def register[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    """Add a function to ``EQUIVALENTS`` under ``names``.

    Arguments annotated ``Tensor`` are converted to floating-point tensors. A call raises NotImplementedError if it does
    not match the signature, or passes a tensor for a parameter annotated neither ``Tensor`` nor ``Operand``.
    """

    def add_equivalent(function: F) -> F:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call_equivalent(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise NotImplementedError(f"{names[0]}: {error}") from error
            reference = find_tensor(list(bound.arguments.values()))
            for name, value in bound.arguments.items():
                annotation = signature.parameters[name].annotation
                if annotation in (Tensor, Tensor | None) and value is not None:
                    bound.arguments[name] = convert_to_tensor(value, reference)
                elif annotation is not Operand and find_tensor(value) is not None:
                    raise NotImplementedError(f"{names[0]}: {name} depends on the signal")
            return function(*bound.args, **bound.kwargs)

        EQUIVALENTS.update(dict.fromkeys(names, call_equivalent))
        return function

    return add_equivalent


def require_support(is_supported: object, **options: Any) -> None:
    """Raise NotImplementedError, naming ``options``, unless ``is_supported`` is true."""
    if not is_supported:
        raise NotImplementedError(", ".join(f"{name}={value!r}" for name, value in options.items()))


def find_tensor(value: Any) -> Tensor | None:
    """Return the first tensor in nested lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return next((tensor for item in items if (tensor := find_tensor(item)) is not None), None)
    return value if isinstance(value, Tensor) else None


def convert_to_tensor(value: Any, reference: Tensor | None) -> Tensor:
    """Return ``value`` as a real or complex tensor. A constant takes the precision and device of ``reference``."""
    if isinstance(value, Tensor):
        return value if value.is_floating_point() or value.is_complex() else value.double()
    if find_tensor(value) is not None:
        return torch.stack([convert_to_tensor(item, reference) for item in value])
    reference = convert_to_tensor(torch.zeros((), dtype=torch.float64) if reference is None else reference, None)
    array = np.array(value, order="C")
    dtype = reference.dtype.to_complex() if np.iscomplexobj(array) else reference.dtype.to_real()
    return torch.as_tensor(array, dtype=dtype, device=reference.device)
