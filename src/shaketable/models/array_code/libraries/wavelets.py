"""Equivalents of PyWavelets. It is imported on use: feature code that calls it has already imported it."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code.libraries.operators import (
    Array,
    apply_banded,
    convolve_centered,
    convolve_circular,
    create_impulse,
)
from shaketable.models.array_code.libraries.registry import (
    EQUIVALENTS,
    Operand,
    convert_to_tensor,
    find_tensor,
    register,
    require_support,
)


def _import_pywt() -> Any:
    import pywt

    return pywt


def _resolve_wavelet(wavelet: Any) -> Any:
    return _import_pywt().Wavelet(wavelet) if isinstance(wavelet, str) else wavelet


def _get_filter_bank(wavelet: Any) -> tuple[tuple[float, ...], ...]:
    """Return a hashable description of a discrete wavelet."""
    return tuple(map(tuple, _resolve_wavelet(wavelet).filter_bank))


@functools.lru_cache(maxsize=64)
def _build_wavelet(filter_bank: Any) -> Any:
    return _import_pywt().Wavelet(filter_bank=filter_bank)


def _run_dwt(x: Array, filter_bank: Any, mode: Any) -> Array:
    return np.concatenate(_import_pywt().dwt(x, _build_wavelet(filter_bank), mode), -1)


def _run_idwt(interleaved: Array, filter_bank: Any, mode: Any) -> Any:
    return _import_pywt().idwt(interleaved[..., ::2], interleaved[..., 1::2], _build_wavelet(filter_bank), mode)


@register("pywt.dwt")
def compute_dwt(data: Tensor, wavelet: Any, mode: Any = "symmetric", axis: int = -1) -> tuple[Tensor, Tensor]:
    approximation, detail = apply_banded(data.movedim(axis, -1), _run_dwt, _get_filter_bank(wavelet), mode).chunk(2, -1)
    return approximation.movedim(-1, axis), detail.movedim(-1, axis)


@register("pywt.idwt")
def invert_dwt(
    cA: Tensor | None,  # noqa: N803
    cD: Tensor | None,  # noqa: N803
    wavelet: Any,
    mode: Any = "symmetric",
    axis: int = -1,
) -> Tensor:
    zeros = torch.zeros_like(next(part for part in (cA, cD) if part is not None))
    parts = [(zeros if part is None else part).movedim(axis, -1) for part in (cA, cD)]
    interleaved = torch.stack(parts, -1).flatten(-2)
    return apply_banded(interleaved, _run_idwt, _get_filter_bank(wavelet), mode).movedim(-1, axis)


@register("pywt.wavedec")
def decompose_signal(
    data: Tensor, wavelet: Any, mode: Any = "symmetric", level: int | None = None, axis: int = -1
) -> list[Tensor]:
    details: list[Tensor] = []
    for _ in range(_import_pywt().dwt_max_level(data.shape[axis], wavelet) if level is None else level):
        data, detail = compute_dwt(data, wavelet, mode, axis)
        details.insert(0, detail)
    return [data, *details]


@register("pywt.waverec")
def reconstruct_signal(coeffs: Operand, wavelet: Any, mode: Any = "symmetric", axis: int = -1) -> Tensor | None:
    reference = find_tensor(coeffs)
    result, *details = (None if part is None else convert_to_tensor(part, reference) for part in coeffs)
    for detail in details:
        if result is not None and detail is not None:
            result = result.narrow(axis, 0, detail.shape[axis])
        result = invert_dwt(result, detail, wavelet, mode, axis)
    return result


@register("pywt.downcoef")
def compute_coefficients(part: str, data: Tensor, wavelet: Any, mode: Any = "symmetric", level: int = 1) -> Tensor:
    return decompose_signal(data, wavelet, mode, level)["ad".index(part)]


@register("pywt.swt")
def compute_swt(
    data: Tensor,
    wavelet: Any,
    level: int | None = None,
    start_level: int = 0,
    axis: int = -1,
    trim_approx: bool = False,
    norm: bool = False,
) -> list[Any]:
    length = data.shape[axis]
    responses = _import_pywt().swt(create_impulse(length), wavelet, level, start_level, -1, trim_approx, norm)
    kernels = convert_to_tensor(np.reshape(responses, (-1, length)), data)
    bands = convolve_circular(data.movedim(axis, -1).unsqueeze(-2), kernels, length)
    parts = [band.movedim(-1, axis) for band in bands.unbind(-2)]
    return parts if trim_approx else list(itertools.batched(parts, 2))


@functools.lru_cache(maxsize=8)
def _compute_cwt_kernels(scales: tuple[float, ...], wavelet: Any, max_radius: int, dtype: Any, **options: Any) -> Any:
    """Return the impulse responses, (scales, taps), and the frequencies. ``dtype`` decides how PyWavelets rounds."""
    pywt = _import_pywt()
    wavelet = pywt.ContinuousWavelet(wavelet) if isinstance(wavelet, str) else wavelet
    radius = min(math.ceil(max(scales) * (wavelet.upper_bound - wavelet.lower_bound) / 2) + 2, max_radius)
    return pywt.cwt(create_impulse(2 * radius + 1, radius).astype(dtype), np.array(scales), wavelet, **options)


@register("pywt.cwt")
def compute_cwt(
    data: Tensor,
    scales: Any,
    wavelet: Any,
    sampling_period: float = 1.0,
    method: str = "conv",
    axis: int = -1,
    **options: Any,
) -> tuple[Tensor, Array]:
    require_support(not data.is_complex(), dtype=data.dtype)
    length, dtype = data.shape[axis], np.float32 if data.dtype == torch.float32 else np.float64
    kernels, frequencies = _compute_cwt_kernels(tuple(np.atleast_1d(scales)), wavelet, length - 1, dtype, **options)
    bands = convolve_centered(data.movedim(axis, -1).unsqueeze(-2), convert_to_tensor(kernels, data), length)
    return bands.movedim((-2, -1), (0, axis % data.ndim + 1)), frequencies / sampling_period


@register("pywt.threshold")
def apply_threshold(data: Tensor, value: Tensor, mode: str = "soft", substitute: float = 0) -> Tensor:
    if mode in ("greater", "less"):
        return data.where(data >= value if mode == "greater" else data <= value, substitute)
    magnitude = data.abs()
    ratio = value / magnitude.where((magnitude >= value) & (magnitude > 0), 1)
    shrunk = data if mode == "hard" else data * (1 - (ratio if mode == "soft" else ratio.square()))
    return shrunk.where(magnitude >= value, substitute)


class Node:
    """A node of a wavelet packet tree. Its children are computed on first access."""

    def __init__(self, data: Any, wavelet: Any, mode: Any, maxlevel: int, axis: int, path: str = "") -> None:
        self.data, self.wavelet, self.mode, self.maxlevel, self.axis = data, wavelet, mode, maxlevel, axis
        self.path, self.level, self.node_name = path, len(path), path[-1:]
        self._length = data.shape[axis]
        self._children: dict[str, Node] = {}

    def decompose(self) -> tuple["Node", ...]:
        if self.level >= self.maxlevel:
            raise IndexError(f"path {self.path!r} is at maxlevel={self.maxlevel}")
        if len(self._children) < 2:
            options = self.wavelet, self.mode, self.maxlevel, self.axis
            for name, part in zip("ad", compute_dwt(self.data, self.wavelet, self.mode, self.axis), strict=True):
                self._children.setdefault(name, Node(part, *options, self.path + name))
        return self._children["a"], self._children["d"]

    def __getitem__(self, path: str) -> "Node":
        if not path:
            return self
        return (self._children.get(path[0]) or self.decompose()["ad".index(path[0])])[path[1:]]

    def __setitem__(self, path: str, data: Any) -> None:
        self[path].data = convert_to_tensor(data.data if isinstance(data, Node) else data, self.data)

    def __delitem__(self, path: str) -> None:
        del self[path[:-1]]._children[self[path].node_name]

    def get_leaf_nodes(self, decompose: bool = False) -> list["Node"]:
        if decompose and self.level < self.maxlevel:
            self.decompose()
        children = [child for _, child in sorted(self._children.items())]
        return [leaf for child in children for leaf in child.get_leaf_nodes(decompose)] or [self]

    def reconstruct(self, update: bool = False) -> Any:
        if not self._children:
            return self.data
        parts = [self._children[name].reconstruct() if name in self._children else None for name in "ad"]
        reference = find_tensor(parts)
        approximation, detail = (None if part is None else convert_to_tensor(part, reference) for part in parts)
        result = invert_dwt(approximation, detail, self.wavelet, self.mode, self.axis).narrow(
            self.axis, 0, self._length
        )
        if update:
            self.data = result
        return result


class WaveletPacket(Node):
    """The root of a wavelet packet tree."""

    def __init__(
        self, data: Any, wavelet: Any, mode: Any = "symmetric", maxlevel: int | None = None, axis: int = -1
    ) -> None:
        data = convert_to_tensor(data, find_tensor(data))
        maxlevel = _import_pywt().dwt_max_level(data.shape[axis], wavelet) if maxlevel is None else maxlevel
        super().__init__(data, _resolve_wavelet(wavelet), mode, maxlevel, axis)

    def get_level(self, level: int, order: str = "natural", decompose: bool = True) -> list[Node]:
        require_support(decompose, decompose=decompose)
        # Downsampling mirrors the spectrum of a detail, so frequency order is the Gray code of natural order.
        codes = [index ^ (index >> 1) if order == "freq" else index for index in range(2**level)]
        return [self["".join("ad"[code >> bit & 1] for bit in reversed(range(level)))] for code in codes]

    def reconstruct(self, update: bool = True) -> Any:
        return super().reconstruct(update)


EQUIVALENTS["pywt.WaveletPacket"] = WaveletPacket
