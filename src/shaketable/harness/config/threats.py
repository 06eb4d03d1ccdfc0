"""Builds the ``Threat`` of a ``[[threat]]`` table, and validates it against the data."""

from typing import Any

from shaketable.core.examples import Dataset
from shaketable.errors import InputError
from shaketable.harness.config.audit_file import ThreatSection
from shaketable.threats import L2, SNR, Linf, SensorFault, Threat

TRIGGER_DB = 15
"""The SNR of a poisoning trigger, unless the threat sets ``snr_db``."""


def build_threat(section: ThreatSection, data: Dataset) -> Threat:
    if section.fault is not None:
        assert section.fault != "all"
        if data.rate is None:
            kind = "features" if data.frequencies is None else "spectra"
            raise InputError(f"A sensor fault acts on recorded waveforms, and these examples are {kind}.")
        fault = SensorFault(section.fault, section.limit, rate=data.rate, channels=section.channels, channel_axis=1)
        return fault.exclude_channel(data.drive, channel_count=data.test.x.shape[1]).resolve_limit(data.test.x)
    scope: dict[str, Any] = {
        "band": section.band,
        "rate": data.rate,
        "frequencies": data.frequencies or None,
        "channels": section.channels,
        "against": section.against,
    }
    if section.linf is not None:
        return Linf(section.linf, section.relative, **scope)
    if section.l2 is not None:
        return L2(section.l2, section.relative, **scope)
    return SNR(TRIGGER_DB if section.snr_db is None else section.snr_db, **scope)


def resolve_threat(
    data: Dataset, section: ThreatSection, median_budget: float | tuple[float, ...] | None = None
) -> Threat:
    """Return the threat, validated against ``data``, without its drive channel. ``median_budget`` is absolute."""
    if section.fault is not None:
        return build_threat(section, data)
    if median_budget is not None:
        budget = {"snr_db": None, "l2" if section.linf is None else "linf": median_budget}
        section = section.model_copy(update={**budget, "relative": False, "against": "window"})
    if section.band and data.frequencies == ():
        raise InputError(
            "band needs a frequency axis, and these spectra have none. Store it in hertz, as a column or a variable "
            "named frequency."
        )
    if section.band and data.rate is None and data.frequencies is None:
        raise InputError("band needs waveforms or spectra, and this threat acts on features.")
    threat = build_threat(section, data).exclude_channel(data.drive, channel_count=data.test.x.shape[1])
    if section.trigger_hz and data.rate and section.trigger_hz >= data.rate / 2:
        raise InputError(f"trigger_hz must be below half of the sample rate, {data.rate / 2:g} Hz.")
    threat.around(data.test.x[:1])
    return threat.resolve_median_budget(data.train.x if len(data.train) else data.test.x)
