"""A 1-D convolution on few channels as one on frames of samples, which computes several positions per frame.

A narrow first layer is otherwise half the cost of a whole gradient. Signals are images of height one.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

VECTOR_WIDTH = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""The number of channels that fill a SIMD register."""


def has_few_channels(channel_count: int) -> bool:
    return channel_count < 8


def split_frames(x: Tensor, frame_size: int, frame_count: int) -> Tensor:
    """Return ``x``, padded with zeros, shaped (examples, frame_size * channels, 1, frame_count)."""
    if excess := frame_size * frame_count - x.shape[3]:
        x = F.pad(x, (0, excess))
    return x.movedim(1, -1).reshape(len(x), 1, frame_count, frame_size * x.shape[1]).movedim(-1, 1)


def merge_frames(frames: Tensor, frame_size: int, length: int) -> Tensor:
    """Return the first ``length`` samples of the signal that ``split_frames`` turns into ``frames``."""
    _, width, _, frame_count = frames.shape
    x = frames.movedim(1, -1).reshape(len(frames), 1, frame_count * frame_size, width // frame_size).movedim(-1, 1)
    return x if x.shape[3] == length else x[..., :length]


class Polyphase:
    """The convolution of ``length`` samples with ``weight``, shaped (filters, channels, taps), as one with stride 1."""

    def __init__(self, length: int, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
        _, channels, kernel = weight.shape
        self.length, self.output_length = length, (length + 2 * padding - kernel) // stride + 1
        self.frame_outputs = 1 << (-(-VECTOR_WIDTH // (channels * stride)) - 1).bit_length()
        """The number of output positions per frame: a power of two, with which a frame fills a register."""
        self.frame_size = size = stride * self.frame_outputs
        self.frame_count = -(-length // size)
        span_frames = -(-(kernel + stride * (self.frame_outputs - 1) - padding) // size)
        end_padding = -(-self.output_length // self.frame_outputs) - self.frame_count - 1 + span_frames
        self.frame_padding = max(-(-padding // size), end_padding)
        tap_count, offset = self.frame_padding + span_frames, self.frame_padding * size - padding
        self.output_frame_count = self.frame_count + 2 * self.frame_padding - tap_count + 1
        starts = range(offset, offset + size, stride)
        shifted = torch.cat([F.pad(weight, (start, tap_count * size - kernel - start)) for start in starts])
        self.weight = split_frames(shifted.unsqueeze(2), size, tap_count).to(memory_format=torch.channels_last)
        self.bias = None if bias is None else bias.repeat(self.frame_outputs)

    def apply_convolution(self, x: Tensor) -> Tensor:
        frames = split_frames(x, self.frame_size, self.frame_count).to(memory_format=torch.channels_last)
        frames = F.conv2d(frames, self.weight, self.bias, 1, (0, self.frame_padding))
        return merge_frames(frames, self.frame_outputs, self.output_length)
