"""The ``[sensor]`` table of an audit file, checked against the data."""

import torch
from torch import Tensor

from shaketable.core.examples import Dataset
from shaketable.errors import InputError
from shaketable.harness.config.audit_file import SensorSection


def resolve_sensor_noise(sensor: SensorSection, data: Dataset) -> tuple[Tensor, Tensor]:
    """Return, per channel, the RMS of the stated noise up to the Nyquist frequency, and the quantiser's step."""
    if data.rate is None:
        raise InputError("sensor: noise_density and resolution need waveforms, and this data has no sample rate.")
    channel_count = data.test.x.shape[1]

    def expand_to_channels(key: str) -> Tensor:
        values = torch.tensor(getattr(sensor, key), dtype=torch.float64)
        if values.ndim and len(values) != channel_count:
            raise InputError(
                f"sensor.{key}: expected one number, or {channel_count} (one per channel), got {len(values)}."
            )
        return values.expand(channel_count)

    return expand_to_channels("noise_density") * (data.rate / 2) ** 0.5, expand_to_channels("resolution")
