"""Operators that create, reshape, index, pad and resample tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Ints = Sequence[int]


def run_constant(**attribute: Any) -> Tensor:
    (value,) = attribute.values()
    return torch.as_tensor(value)


def run_constant_of_shape(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape) if value is None else value.new_full(shape, value.item())


def run_range(start: Tensor, limit: float, delta: float) -> Tensor:
    return torch.arange(start.item(), limit, delta, dtype=start.dtype)


def run_reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if not isinstance(shape[0] if shape else 0, int):  # symbolic sizes, during an export: the first is the batch size
        return x.reshape(x.shape[0], *shape[1:])
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def run_reshape_any_batch(x: Tensor, *, source: Ints, target: Ints, batch: int, is_time_major: bool = False) -> Tensor:
    """Run a Reshape from ``source`` to ``target``, exported for the batch size ``batch``, at any batch size.

    The batch axis is the one whose size differs from ``source``. It maps to the target axis of size ``batch`` at the
    same offset, or else to the axis that it is merged into. This heuristic is used only if the whole translation then
    agrees with the runtime. With ``is_time_major``, a target (time, 1, features) has the batch on axis 1: at batch size
    1, TFLite's converter writes the transpositions around a recurrent layer as reshapes.
    """
    batch_axis = next((axis for axis, (n, size) in enumerate(zip(x.shape, source, strict=True)) if n != size), None)
    if batch_axis is None:
        return x.reshape(target)
    if is_time_major and source[batch_axis] == 1 and 1 in target[:2]:
        axis = 1 if target[0] != 1 or (len(target) == 3 and target[1] == 1) else 0
        return x.movedim(batch_axis, 0).reshape(-1, *target[:axis], *target[axis + 1 :]).movedim(0, axis)
    batch_start, batch_end = math.prod(source[:batch_axis]), math.prod(source[: batch_axis + 1])
    starts = [math.prod(target[:axis]) for axis in range(len(target))]
    exact_axes = [i for i, start in enumerate(starts) if target[i] == batch and batch_start <= start <= batch_end]
    merged_axes = [axis for axis, start in enumerate(starts[:-1]) if start <= batch_start]
    axis = exact_axes[0] if exact_axes else max(merged_axes, default=0)
    return x.reshape(*target[:axis], -1, *target[axis + 1 :])


def run_squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


def run_unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def run_expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(np.broadcast_shapes(x.shape, shape))


def run_tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


def run_concat(*tensors: Tensor, axis: int) -> Tensor:
    """Broadcast the inputs: a graph for batch size 1 concatenates constants of that size, such as a class token."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    shape[axis] = -1
    return torch.cat([tensor.expand(shape) for tensor in tensors], axis)


def run_split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    return tuple(x.split(split or math.ceil(x.shape[axis] / outputs), axis))


def run_slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        indices = range(x.shape[axis])[start:end:step]
        if step > 0:
            x = x[(*[slice(None)] * (axis % x.ndim), slice(indices.start, indices.stop, step))]
        else:
            x = x.index_select(axis, torch.tensor(indices, dtype=torch.int64, device=x.device))
    return x


def run_gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    selected = x.index_select(axis, indices.flatten() % x.shape[axis])
    return selected.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def run_gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise NotImplementedError("batch_dims is set")
    return x[indices.unbind(-1)]


def run_scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return x.index_put(indices.unbind(-1), updates, accumulate={"none": False, "add": True}[reduction])


def run_trilu(x: Tensor, diagonal: int = 0, *, upper: int = 1) -> Tensor:
    return x.triu(diagonal) if upper else x.tril(diagonal)


def run_pad(
    x: Tensor, pads: Ints, value: float | None = None, axes: Ints | None = None, *, mode: Any = "constant"
) -> Tensor:
    axes = axes or range(x.ndim)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before == after == 0:
            continue
        if mode == "constant":
            x = F.pad(x, [0, 0] * (x.ndim - 1 - axis % x.ndim) + [before, after], value=np.asarray(value or 0).item())
        else:  # reflect, edge and wrap mean the same to NumPy
            indices = np.pad(np.arange(x.shape[axis]), (before, after), mode)
            x = x.index_select(axis, torch.from_numpy(indices).to(x.device))
    return x


def run_resize(
    x: Tensor,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Ints | None = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    if mode == "cubic" or antialias or keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("it is cubic, antialiased, or keeps an aspect ratio")
    for axis, amount in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        input_length = x.shape[axis]
        output_length = int(amount if sizes else np.float32(amount) * input_length)
        scale = amount / input_length if sizes else amount
        if scale == 1:
            continue
        coordinates = torch.arange(output_length, device=x.device)
        coordinates = {
            "half_pixel": (coordinates + 0.5) / scale - 0.5,
            "pytorch_half_pixel": ((coordinates + 0.5) / scale - 0.5) * (output_length > 1),
            "asymmetric": coordinates / scale,
            "align_corners": coordinates * (input_length - 1) / max(1, output_length - 1),
        }[coordinate_transformation_mode].clamp(0, input_length - 1)
        if mode == "nearest":
            x = x.index_select(axis, NEAREST_MODES[nearest_mode](coordinates).long())
        else:
            below, above = (x.index_select(axis, side.long()) for side in (coordinates.floor(), coordinates.ceil()))
            x = torch.lerp(below, above, coordinates.frac().to(x).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)))
    return x


NEAREST_MODES: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda coordinates: (coordinates - 0.5).ceil(),
    "round_prefer_ceil": lambda coordinates: (coordinates + 0.5).floor(),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Constant": run_constant,
    "ConstantOfShape": run_constant_of_shape,
    "Range": run_range,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Reshape": run_reshape,
    "shaketable.Reshape": run_reshape_any_batch,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": run_squeeze,
    "Unsqueeze": run_unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Expand": run_expand,
    "Tile": run_tile,
    "Concat": run_concat,
    "Split": run_split,
    "Slice": run_slice,
    "Gather": run_gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": run_gather_nd,
    "ScatterND": run_scatter_nd,
    "Trilu": run_trilu,
    "Pad": run_pad,
    "Resize": run_resize,
}
