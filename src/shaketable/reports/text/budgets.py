"""Describes a threat's budget, or a multiple of it, in words, in decibels and in the signal's unit."""

import math
from dataclasses import dataclass
from decimal import Decimal

from shaketable.records.results import ThreatSummary


@dataclass(frozen=True)
class ChannelBudget:
    """The budget and the signal level on one channel of the median test example, in the data's unit."""

    index: int
    budget: float
    level: float

    @property
    def decibels(self) -> float:
        return 20 * math.log10(self.level / self.budget)


@dataclass(frozen=True)
class Budget:
    """A ``scale`` is a multiple of the threat's budget. An ``amount`` is in the unit of ``threat.amount``."""

    threat: ThreatSummary
    unit: str | None
    example_state: str = "test"
    """The examples whose median ``threat.physical`` and ``threat.levels`` refer to: "test", "damaged" or "healthy"."""

    @property
    def is_in_decibels(self) -> bool:
        return self.threat.norm == "snr" and self.threat.amount is not None

    @property
    def statistic_name(self) -> str:
        return "peak" if self.threat.norm == "linf" else "RMS"

    @property
    def open_channels(self) -> list[ChannelBudget]:
        """The channels that the attacker may change."""
        pairs = enumerate(zip(self.threat.physical, self.threat.levels, strict=False))
        allowed = self.threat.channels or range(len(self.threat.physical))
        return [ChannelBudget(index, *pair) for index, pair in pairs if index in allowed and min(pair) > 0]

    @property
    def strongest_channel(self) -> ChannelBudget | None:
        return max(self.open_channels, key=lambda channel: channel.level, default=None)

    def compute_amount(self, scale: float) -> float:
        """Return ``scale`` itself if the threat has no ``amount``."""
        if self.is_in_decibels:
            return (self.threat.amount or 0) - 20 * math.log10(scale)
        return (self.threat.amount or 1) * scale

    def compute_scale(self, amount: float) -> float:
        if self.is_in_decibels:
            return math.pow(10, ((self.threat.amount or 0) - amount) / 20)
        return amount / (self.threat.amount or 1)

    def round_scale_up(self, scale: float) -> float:
        """Round up to whole decibels or to two significant digits of the amount, but not across the budget."""
        amount = self.compute_amount(scale)
        if self.is_in_decibels:
            rounded = self.compute_scale(math.floor(round(amount, 9)))
        else:
            step = 10.0 ** (math.floor(math.log10(amount)) - 1)
            rounded = self.compute_scale(math.ceil(round(amount / step, 9)) * step)
        return max(scale, min(rounded, 1) if scale <= 1 else rounded)

    def describe_size(self, scale: float = 1) -> str:
        """Return a phrase such as "a disturbance 31 dB below the signal"."""
        threat, amount = self.threat, self.compute_amount(scale)
        if threat.at == "training":
            return "poisoned training data"
        median = "median " if threat.against == "median" else ""
        change, reference = "a disturbance", f"the {median}signal"
        if threat.is_spectral:
            change, reference = "a change to the spectrum", f"the standard deviation of the {median}spectrum"
            if threat.band:
                change += f" between {' and '.join(format_significant(edge, 6) for edge in threat.band)} Hz"
        elif threat.at == "features":
            change, reference = "a change to the features", "their level"
        if self.is_in_decibels:
            return f"{change} {format_decibels_below(amount, 6)} {reference}"
        if not (threat.norm and threat.amount):
            multiple = "" if scale == 1 else f"{format_significant(scale)} times "
            return f"{change} within {multiple}the budget of {threat.budget}"
        if threat.relative:
            relation = "that peaks at" if threat.norm == "linf" else "of"
            return f"{change} {relation} {format_significant(100 * amount, 6)}% of {reference}"
        size = f"{'of at most' if threat.norm == 'linf' else 'with a norm of'} {self._format_with_unit(amount, 6)}"
        return f"a change {size} to the features" if threat.at == "features" else f"{change} {size}"

    def describe_physical_size(self, scale: float = 1) -> str:
        """Return a sentence that states the size in the signal's unit, or "" if that is unknown."""
        if not (channel := self.strongest_channel):
            return ""
        prefix = f"On channel {channel.index} of" if len(self.threat.physical) > 1 else "On"
        prefix += f" the median {self.example_state}"
        level = self._format_with_unit(channel.level)
        size = f"{self._format_with_unit(channel.budget * scale)} {self.statistic_name}"
        if self.threat.is_spectral:
            return f"{prefix} spectrum, with a standard deviation of {level}, such a change is {size}."
        return f"{prefix} window, of {level} RMS, such a disturbance is {size}."

    def _format_with_unit(self, value: float, digit_count: int = 2) -> str:
        suffix = f" {self.unit}" if self.unit and self.threat.at == "sensor" else ""
        return format_significant(value, digit_count) + suffix


def format_decibels_below(decibels: float, digit_count: int = 3) -> str:
    decibels = round(decibels, 6)
    return f"{format_significant(abs(decibels), digit_count)} dB {'below' if decibels >= 0 else 'above'}"


def format_significant(value: float, digit_count: int = 2) -> str:
    """Round to ``digit_count`` significant digits, with an exponent only below 1e-5 and from 1e7."""
    text = f"{value:.{digit_count}g}"
    return f"{Decimal(text):,f}" if 1e-5 <= abs(value) < 1e7 else text
