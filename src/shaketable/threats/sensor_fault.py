"""A sensor fault as a threat: every severity up to a limit, on any one channel or on all of them."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shaketable.errors import InputError, NotApplicable, suggest_choice
from shaketable.records.faults import FAULT_TERMS, FAULTS, FaultName
from shaketable.threats.ball import Ball
from shaketable.threats.fault_models import FAULT_MODELS, FaultModel, FaultSetting, SignalLevels
from shaketable.threats.threat import Threat

SCALE, PHASE, VARIANT, CHANNEL = range(4)
"""The columns of a fault's parameters. The scale is its severity as a fraction of the limit, and 0 is no fault."""
ALL_CHANNELS = -1
MAX_MAGNITUDE = 1e100
"""Of a limit or a rate and of their reciprocals, so that the octaves of severity do not overflow."""
MAX_MEASURED_ELEMENTS = 2**22
"""The approximate number of samples from which a default limit is derived."""


@dataclass(frozen=True)
class SensorFault(Threat):
    """A fault of the sensor or its acquisition chain, such as ``SensorFault("gain", limit=0.1)``.

    It acts on the waveform as it was recorded, before the model's own preprocessing.
    """

    fault: FaultName
    limit: float | None = None
    """The most severe fault, in the unit that docs/sensor-faults.md lists. By default it is derived from the data."""

    def __post_init__(self) -> None:
        if self.fault not in FAULTS:
            raise InputError(f"There is no sensor fault {self.fault!r}. {suggest_choice(str(self.fault), FAULTS)}")
        if self.band is not None or self.against != "window":
            raise InputError("band and against do not go with a sensor fault. It takes limit, rate and channels.")
        if self.frequencies is not None:
            raise InputError("A sensor fault acts on waveforms, and these examples are spectra.")
        super().__post_init__()
        if self.rate is None and self.model.needs_rate:
            raise InputError(f"The fault {self.fault!r} needs the sample rate: give rate, in hertz.")
        for name, maximum in (("rate", math.inf), ("limit", self.model.max_limit)):
            if (value := getattr(self, name)) is not None:
                if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
                    raise InputError(f"{name} must be a finite number above 0, got {value!r}.")
                if float(value) > maximum:
                    raise InputError(f"The {name} of {self.fault!r} is a fraction of at most {maximum}, got {value}.")
                if not 1 / MAX_MAGNITUDE <= float(value) <= MAX_MAGNITUDE:
                    raise InputError(f"{name} must be from {1 / MAX_MAGNITUDE:g} to {MAX_MAGNITUDE:g}, got {value}.")
                object.__setattr__(self, name, float(value))

    @property
    def model(self) -> FaultModel:
        return FAULT_MODELS[self.fault]

    def around(self, x: Tensor) -> Ball:
        raise NotApplicable(
            "This needs an attacker's budget, such as SNR(30) or a [[threat]] with snr_db, and a sensor fault has none."
        )

    def amount(self, scale: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.limit is None:
            raise InputError("This fault has no limit yet: give limit, or call resolve_limit(x).")
        with np.errstate(divide="ignore"):
            return np.asarray(self.limit / scale if FAULT_TERMS[self.fault].is_inverse else self.limit * scale)

    def resolve_limit(self, x: Tensor) -> Self:
        """Return this fault, validated against the test signals ``x``, with their default limit if it has none."""
        default_limit = self.compute_default_limit(x)
        if self.limit is None and not 0 < default_limit < math.inf:
            raise InputError(f"The signals are constant, so they give no default limit for {self.fault!r}: give limit.")
        return replace(self, limit=self.limit or default_limit)

    def compute_default_limit(self, x: Tensor) -> float:
        """Round to three significant digits, so that the limit can be copied into an audit file."""
        sample = self.arrange_channels(x[:: -(-x.numel() // MAX_MEASURED_ELEMENTS)])[:, self.list_channels(x)].double()
        rms, rate = float(sample.std(-1, correction=0).median()), self.rate or 1.0
        peak = float(sample.abs().flatten().kthvalue(math.ceil(0.99 * sample.numel())).values)
        limit = self.model.compute_default_limit(SignalLevels(rms, peak, sample.shape[-1] / rate, rate))
        rounded = float(f"{limit:.3g}")
        return limit if self.fault == "stuck" else rounded  # a channel that is stuck must fill the window exactly

    def arrange_channels(self, x: Tensor) -> Tensor:
        """Return a view of ``x`` shaped (examples, channels, samples)."""
        if x.ndim not in (2, 3):
            raise InputError(
                "A sensor fault acts on waveforms shaped (examples, samples) or (examples, channels, samples), and x "
                f"is shaped {tuple(x.shape)}."
            )
        return x[:, None] if x.ndim == 2 else x.movedim(self._find_channel_axis(x) or 1, 1)

    def list_channels(self, x: Tensor) -> list[int]:
        """Return the indices of the channels of ``x`` that may be faulty."""
        channel_count = self.arrange_channels(x).shape[1]
        mask = self._build_channel_mask(x, self._find_channel_axis(x) if x.ndim == 3 else None)
        return list(range(channel_count)) if mask is None else mask.flatten().nonzero()[:, 0].tolist()

    def list_channel_choices(self, x: Tensor) -> list[int]:
        """Return the values of the parameter ``CHANNEL``: all channels together, then each one alone."""
        channels = self.list_channels(x)
        return [ALL_CHANNELS, *channels] if len(channels) > 1 else [ALL_CHANNELS]

    def build_signals(self, x: Tensor, parameters: Tensor) -> Tensor:
        """Return the faulty signals. ``parameters`` is float64, with one row per example or one row for all."""
        assert self.limit is not None
        clean = self.arrange_channels(x)
        scale, phase, variant, channel = parameters.to(x.device)[:, :, None, None].unbind(1)
        amount = self.limit / scale if FAULT_TERMS[self.fault].is_inverse else self.limit * scale
        setting = FaultSetting(amount, variant, phase, self.rate or 1.0)
        faulty = self.model.apply_fault(clean.to(torch.promote_types(x.dtype, torch.float32)), setting).to(x)
        indices = torch.arange(clean.shape[1], device=x.device)[:, None]
        is_open = torch.isin(indices, indices.new_tensor(self.list_channels(x)))
        signals = faulty.where((scale > 0) & is_open & ((channel == ALL_CHANNELS) | (channel == indices)), clean)
        return signals[:, 0] if x.ndim == 2 else signals.movedim(1, self._find_channel_axis(x) or 1).contiguous()

    def contains_parameters(self, x: Tensor, parameters: Tensor) -> Tensor:
        """Return the mask of the rows of ``parameters`` that lie within this fault's range."""
        continuous, variants = parameters[:, [SCALE, PHASE]], range(self.model.variant_count)
        return (
            ((continuous >= 0) & (continuous <= 1)).all(1)
            & torch.isin(parameters[:, VARIANT], parameters.new_tensor(variants))
            & torch.isin(parameters[:, CHANNEL], parameters.new_tensor(self.list_channel_choices(x)))
        )

    def describe_range(self, signal_unit: str | None) -> str:
        if self.limit is None:
            return f"the sensor fault {self.fault} at its default limit"
        channels = f", channels {', '.join(map(str, self._get_channel_indices()))}" if self.channels else ""
        return FAULT_TERMS[self.fault].describe_range(self.limit, signal_unit) + channels

    def __str__(self) -> str:
        return self.describe_range(None)

    def _depends_on_channels(self) -> bool:
        return True
