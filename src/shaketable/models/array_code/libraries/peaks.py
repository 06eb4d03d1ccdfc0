"""Equivalents of scipy.signal's peak functions.

SciPy finds the indices, which are returned as NumPy arrays. Heights, prominences and widths are computed again at those
indices, with gradients. The number of peaks depends on the signal, so the tracer runs these per example.
"""

from typing import Any

import numpy as np
import torch
from scipy import signal
from torch import Tensor

from shaketable.models.array_code.libraries.operators import Array
from shaketable.models.array_code.libraries.registry import Operand, convert_to_tensor, register
from shaketable.models.array_code.tracing import read_uniform_value


def _convert_to_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_convert_to_numpy, value))
    return read_uniform_value(value)[()] if isinstance(value, Tensor) else value


def _compute_prominences(x: Tensor, peaks: Array, left_bases: Array, right_bases: Array) -> Tensor:
    return x[peaks] - torch.maximum(x[left_bases], x[right_bases])


def _compute_widths(
    x: Tensor, peaks: Array, prominences: Tensor, rel_height: float, left: Array, right: Array
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the widths, their heights and the two crossings, given SciPy's crossings ``left`` and ``right``."""
    heights = x[peaks] - rel_height * prominences

    def interpolate_crossing(position: Array) -> Tensor:
        lower, upper = np.floor(position).astype(int), np.ceil(position).astype(int)
        slope = x[upper] - x[lower]
        fraction = ((heights - x[lower]) / slope.where(slope != 0, 1)).where(slope != 0, 0)
        return convert_to_tensor(lower, x) + fraction

    start, stop = interpolate_crossing(left), interpolate_crossing(right)
    return stop - start, heights, start, stop


@register("scipy.signal.find_peaks")
def find_peaks(x: Tensor, *args: Operand, **options: Operand) -> tuple[Array, dict[str, Any]]:
    constants = {name: _convert_to_numpy(value) for name, value in options.items()}
    peaks, found = signal.find_peaks(_convert_to_numpy(x), *_convert_to_numpy(args), **constants)
    properties: dict[str, Any] = dict(found)
    if "peak_heights" in properties:
        properties["peak_heights"] = x[peaks]
    if "left_thresholds" in properties:
        properties |= {"left_thresholds": x[peaks] - x[peaks - 1], "right_thresholds": x[peaks] - x[peaks + 1]}
    if "prominences" in properties:
        properties["prominences"] = _compute_prominences(x, peaks, properties["left_bases"], properties["right_bases"])
    if "widths" in properties:
        rel_height = args[6] if len(args) > 6 else options.get("rel_height", 0.5)
        names = "widths", "width_heights", "left_ips", "right_ips"
        crossings = properties["left_ips"], properties["right_ips"]
        properties.update(
            zip(names, _compute_widths(x, peaks, properties["prominences"], rel_height, *crossings), strict=True)
        )
    return peaks, properties


@register("scipy.signal.peak_prominences")
def compute_peak_prominences(x: Tensor, peaks: Operand, wlen: Any = None) -> tuple[Tensor, Array, Array]:
    peaks = np.asarray(_convert_to_numpy(peaks), dtype=np.intp)
    _, left_bases, right_bases = signal.peak_prominences(_convert_to_numpy(x), peaks, wlen)
    return _compute_prominences(x, peaks, left_bases, right_bases), left_bases, right_bases


@register("scipy.signal.peak_widths")
def compute_peak_widths(
    x: Tensor, peaks: Operand, rel_height: float = 0.5, prominence_data: Operand = None, wlen: Any = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    peaks = np.asarray(_convert_to_numpy(peaks), dtype=np.intp)
    prominences, *bases = prominence_data or compute_peak_prominences(x, peaks, wlen)
    prominences = convert_to_tensor(prominences, x)
    constants = _convert_to_numpy((prominences.double(), *bases))
    _, _, left, right = signal.peak_widths(_convert_to_numpy(x), peaks, rel_height, constants)
    return _compute_widths(x, peaks, prominences, rel_height, left, right)


def _register_index_function(name: str) -> None:
    @register(f"scipy.signal.{name}")
    def find_indices(data: Tensor, *args: Any, **options: Any) -> Any:
        return getattr(signal, name)(_convert_to_numpy(data), *args, **options)


for _name in ("argrelmax", "argrelmin", "argrelextrema"):
    _register_index_function(_name)
