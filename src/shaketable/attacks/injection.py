"""A universal waveform, looped by a shaker or added on a cable, by an attacker who cannot observe the signal.

It is optimised on the attacker's recordings at random time offsets and through the transmission path: the expectation
over transformations of Athalye et al. (2018). Its level at the sensor is the budget of the median window.
"""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from shaketable.attacks.scenario import Profile, Scenario
from shaketable.attacks.universal.training import get_training_indices
from shaketable.attacks.white_box.model_variants import accelerate_target
from shaketable.core.reading import Reading
from shaketable.data.entry import read_response
from shaketable.errors import NotApplicable
from shaketable.limits import compute_chunk_size
from shaketable.threats.projected_gradient import Iterate, run_projected_gradient

ECHO_LENGTH = 32
"""The number of samples over which a random path's echoes decay. They have the same energy as the direct path."""


@Profile(scope="universal", frequency="one-time")
def injection(
    scenario: Scenario,
    *,
    steps: PositiveInt = 300,
    batch: PositiveInt = 64,
    response: Literal["random"] | tuple[float, ...] | Path | None = None,
) -> Tensor:
    """``response`` is the path's impulse response, a file that contains it, or ``random`` if it is unknown."""
    if not scenario.knowledge.is_waveform:
        raise NotApplicable("Injection adds a waveform, and the inputs are features. It applies at the sensor.")
    known, training_indices = scenario.knowledge.examples, get_training_indices(scenario)
    generator, ball = scenario.generator, scenario.ball
    axis, length = ball.time_axis, ball.x.shape[ball.time_axis]
    radius = scenario.threat.around(known.x).radius.median(0, keepdim=True).values
    loop_ball = replace(ball[:1], radius=radius)

    def transform_loop(loop: Tensor, count: int) -> Tensor:
        """Return ``count`` copies of ``loop`` as the sensor receives them, at independent random offsets."""
        loops = loop.movedim(axis, -1).expand(count, *[-1] * (loop.ndim - 1))
        shape = (count, *[1] * (loop.ndim - 2), -1)
        if response == "random":
            echoes = torch.randn(count, ECHO_LENGTH, generator=generator) * torch.linspace(1, 0, ECHO_LENGTH) ** 2
            taps = F.pad(F.normalize(echoes), (1, 0), value=1).to(loop) / 2**0.5
            loops = torch.fft.irfft(torch.fft.rfft(loops) * torch.fft.rfft(taps, length).reshape(shape), length)
        indices = (torch.arange(length) + torch.randint(length, (count, 1), generator=generator)) % length
        return loops.gather(-1, indices.to(loop.device).reshape(shape).expand_as(loops)).movedim(-1, axis)

    path_response = None if response in (None, "random") else _compute_frequency_response(response, length, scenario)
    if path_response is not None:  # optimise the waveform at the sensor, within the path's passband
        band_shape = [-1 if dimension == axis % radius.ndim else 1 for dimension in range(radius.ndim)]
        passband = (path_response.abs() > 0.03 * path_response.abs().max()).to(radius).reshape(band_shape)
        loop_ball = replace(loop_ball, band=passband if ball.band is None else passband * ball.band)
    target = accelerate_target(scenario.target, ball.x)

    def compute_direction(iterate: Iterate) -> Tensor:
        examples = known[training_indices[torch.randint(len(training_indices), (batch,), generator=generator)]]

        def compute_loss(reading: Reading, indices: slice) -> Tensor:
            return -F.softplus(target.goal.margin(reading, examples.y[indices]) + 1)

        with torch.enable_grad():
            loop = iterate.delta.clone().requires_grad_()
            delta = scenario.threat.around(examples.x).project(transform_loop(loop, batch))
        signal = examples.x + delta.detach()
        _, (input_gradient,) = target.with_attacker_data(examples.y, examples.values).gradients(signal, compute_loss)
        (gradient,) = torch.autograd.grad(delta, loop, input_gradient.nan_to_num(0, 0, 0))
        return 0.8 * iterate.direction + F.normalize(gradient.flatten(1), eps=1e-30).view_as(loop)

    step_sizes = (0.2 * (1 - step / steps) for step in range(steps))
    loop = run_projected_gradient(loop_ball, loop_ball.start(generator), step_sizes, compute_direction)
    waveform = loop[0].movedim(axis if axis < 0 else axis - 1, -1)
    if path_response is not None:
        waveform = torch.fft.irfft((torch.fft.rfft(waveform) / path_response).where(passband.flatten() > 0, 0), length)
    scenario.log.waveforms.append(waveform.reshape(-1, length).cpu().numpy())
    delta = torch.empty_like(ball.x)
    for start in range(0, len(ball), chunk_size := compute_chunk_size(delta.shape)):
        chunk = ball[start : start + chunk_size]
        delta[start : start + chunk_size] = chunk.project(transform_loop(loop, len(chunk)))
    return delta


def _compute_frequency_response(response: object, length: int, scenario: Scenario) -> Tensor:
    """Return the path's real FFT. A response longer than ``length`` wraps around, because the waveform is periodic."""
    taps = read_response(response, scenario.threat.rate) if isinstance(response, Path) else response
    impulse = torch.tensor(taps).to(scenario.ball.x)
    if not impulse.any():
        raise NotApplicable("The path's response is zero, so nothing reaches the sensor.")
    spectrum: Tensor = torch.fft.rfft(F.pad(impulse, (0, -len(impulse) % length)).reshape(-1, length).sum(0))
    return spectrum
