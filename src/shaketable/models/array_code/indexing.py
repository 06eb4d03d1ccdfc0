"""NumPy's indexing and item assignment on tensors, out of place."""

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code.tracing import list_leaves, read_uniform_value, to_tensor


class Index:
    """The components of an index. It is a leaf of an argument tree, so that they are never relaxed."""

    def __init__(self, components: tuple[Any, ...]) -> None:
        self.components = components
        self.is_traced = any(isinstance(component, Tensor) for component in components)
        self.is_basic = all(
            component is None or component is Ellipsis or isinstance(component, int | np.integer | slice)
            for component in components
        )


def _is_mask(component: Any) -> bool:
    return isinstance(component, Tensor) and component.dtype == torch.bool


def _is_reversed(component: Any) -> bool:
    return isinstance(component, slice) and component.step is not None and operator.index(component.step) < 0


def find_nonzero(mask: Tensor) -> tuple[Tensor, ...]:
    """Return ``np.nonzero(mask)``. The examples of a batch need only agree on the number of elements."""
    mask = torch.atleast_1d(mask != 0)
    count = int(read_uniform_value(mask.sum()))
    indices = torch.argsort((~mask).reshape(-1).to(torch.uint8), stable=True)[:count]
    return tuple(indices // math.prod(mask.shape[axis + 1 :]) % size for axis, size in enumerate(mask.shape))


def _enumerate_elements(shape: tuple[int, ...], index: Index) -> Tensor:
    """Return the flat index of each element that ``index`` selects from an array of ``shape``."""
    elements = np.arange(math.prod(shape)).reshape(shape)
    return get_item(to_tensor(elements), index) if index.is_traced else to_tensor(elements[index.components])


def get_item(array: Any, index: Index) -> Any:
    """Return ``array[index]``."""
    if not isinstance(array, Tensor) and not index.is_traced:
        return array[index.components]
    tensor = to_tensor(array)
    if index.is_traced:
        components: list[Any] = []
        for component in index.components:
            if _is_mask(component):
                components.extend(find_nonzero(component))
            else:
                components.append(to_tensor(component) if isinstance(component, np.ndarray | list) else component)
        return tensor[tuple(components)]
    if index.is_basic and not any(map(_is_reversed, index.components)):
        return tensor[index.components]
    elements = _enumerate_elements(tensor.shape, index)
    return tensor.reshape(-1).index_select(0, elements.reshape(-1)).reshape(elements.shape)


def set_item(array: Any, index: Index, value: Any) -> Any:
    """Return a copy of ``array`` after ``array[index] = value``."""
    if not index.is_traced and not any(isinstance(leaf, Tensor) for leaf in list_leaves((array, value))):
        array = array.copy()
        array[index.components] = value
        return array
    tensor = to_tensor(array)
    values = to_tensor(value).to(tensor.dtype)
    mask = index.components[0]
    if len(index.components) == 1 and _is_mask(mask) and values.ndim == 0:
        return torch.where(mask.reshape(*mask.shape, *[1] * (tensor.ndim - mask.ndim)), values, tensor)
    elements = _enumerate_elements(tensor.shape, index)
    values = values.reshape(values.shape[max(values.ndim - elements.ndim, 0) :]).expand(elements.shape)
    return tensor.reshape(-1).scatter(0, elements.reshape(-1), values.reshape(-1)).reshape(tensor.shape)
