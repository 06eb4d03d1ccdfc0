"""One-dimensional layers in the channels-last memory format, which vectorises better on a CPU.

torch's 1-D convolutions and pools keep time innermost, which leaves vector units idle on a few channels. Under
``ChannelsLast`` they run as 2-D layers of height one. Shapes and values are unchanged, except for rounding.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from shaketable.core.reading import ModelFunction, Reading
from shaketable.models.acceleration import layers
from shaketable.models.acceleration.polyphase import Polyphase, has_few_channels
from shaketable.models.translation import set_variable

Size = int | Sequence[int]


def _unpack_size(size: Size) -> int:
    return size if isinstance(size, int) else size[0]


def _to_image(x: Tensor) -> Tensor:
    return x.unsqueeze(2).to(memory_format=torch.channels_last)


def _apply_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Any:
    if input.ndim != 3:
        return NotImplemented
    stride, dilation = _unpack_size(stride), _unpack_size(dilation)
    if isinstance(padding, str) or not has_few_channels(weight.shape[1]) or (dilation, groups) != (1, 1):
        pads = padding if isinstance(padding, str) else (0, _unpack_size(padding))
        return F.conv2d(_to_image(input), _to_image(weight), bias, (1, stride), pads, (1, dilation), groups).squeeze(2)
    polyphase = Polyphase(input.shape[2], weight, bias, stride, _unpack_size(padding))
    return polyphase.apply_convolution(input.unsqueeze(2)).squeeze(2)


def _apply_max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if input.ndim != 3 or return_indices:
        return NotImplemented
    size, stride, padding, dilation = map(_unpack_size, (kernel_size, stride or kernel_size, padding, dilation))
    if (size, stride, padding, dilation) == (2, 2, 0, 1):
        return layers.Chain([layers.PairMaximum(2)])(input)
    return F.max_pool2d(_to_image(input), (1, size), (1, stride), (0, padding), (1, dilation), ceil_mode).squeeze(2)


def _apply_batch_norm(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return F.batch_norm(_to_image(input), *args, **kwargs).squeeze(2) if input.ndim == 3 else NotImplemented


def _apply_avg_pool1d(
    input: Tensor, kernel_size: Size, stride: Size = (), padding: Size = 0, *args: Any, **kwargs: Any
) -> Any:
    if input.ndim != 3:
        return NotImplemented
    sizes = (1, _unpack_size(kernel_size)), (1, _unpack_size(stride or kernel_size)), (0, _unpack_size(padding))
    return F.avg_pool2d(_to_image(input), *sizes, *args, **kwargs).squeeze(2)


def _apply_conv2d(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.ndim != 4:
        return NotImplemented
    return F.conv2d(input, weight.to(memory_format=torch.channels_last), *args, **kwargs)


def _apply_relu(input: Tensor, inplace: bool = False) -> Any:
    """It replaces only a ReLU whose gradient is to be smoothed. The layer gets a copy, since it keeps its input."""
    if not (layers.SMOOTHING_WIDTH.get() and input.requires_grad and input.ndim > 1):
        return NotImplemented
    result = layers.Chain([layers.Relu()])(input.clone())
    return input.copy_(result) if inplace else result


def _apply_view(input: Tensor, *shape: Any, **kwargs: Any) -> Any:
    """Return a view, or a copy where the channels-last layout allows none."""
    return NotImplemented if kwargs or isinstance(shape[0], torch.dtype) else input.reshape(*shape)


KERNEL_RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.conv1d: _apply_conv1d,
    torch.conv2d: _apply_conv2d,
    F.max_pool1d: _apply_max_pool1d,
    F.avg_pool1d: _apply_avg_pool1d,
    F.batch_norm: _apply_batch_norm,
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _apply_relu),
    Tensor.view: _apply_view,
}
"""The replacement of a function returns ``NotImplemented`` for inputs that it does not support."""

_outermost_mode: ContextVar["ChannelsLast | None"] = ContextVar("outermost", default=None)


def apply_rule(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    rule = KERNEL_RULES.get(function)
    result = NotImplemented if rule is None else rule(*args, **kwargs)
    return function(*args, **kwargs) if result is NotImplemented else result


def get_outermost_mode() -> "ChannelsLast | None":
    return _outermost_mode.get()


def leave_outermost_mode() -> AbstractContextManager[None]:
    """Return a context, for use inside a mode's handler, in which another ``ChannelsLast`` mode is active."""
    return set_variable(_outermost_mode, None)


class ChannelsLast(TorchFunctionMode):
    """Applies ``KERNEL_RULES``. A nested instance is inactive, since the outermost one may be a tracer."""

    def __enter__(self) -> Self:
        if _outermost_mode.get() is None:
            _outermost_mode.set(self)
            super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: object) -> None:
        if _outermost_mode.get() is self:
            _outermost_mode.set(None)
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply_rule(func, *args, **kwargs or {})

    def wrap_model(self, model: ModelFunction) -> ModelFunction:
        def call_model(x: Tensor) -> Reading:
            with self:
                return model(x)

        return call_model
