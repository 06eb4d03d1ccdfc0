"""GRU and LSTM layers with fixed weights, and hand-written backpropagation through time.

torch runs a GRU as some 25 operators per step, and an LSTM's backward pass also computes the gradients of the weights.
Here everything that does not depend on the previous step is computed for all steps at once. Sequences are shaped
(steps, directions, features, examples), so that each gate is contiguous and both directions share every operator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MIN_LSTM_STATE_SIZE = 512
"""With fewer examples times hidden units, an LSTM on a CPU is faster in torch, whose loop over steps is native."""


@dataclass
class Weights:
    """Of one layer, with a first dimension for the directions."""

    input_weight: Tensor
    hidden_weight: Tensor
    input_bias: Tensor
    hidden_bias: Tensor


class RecurrentStack:
    """A replacement for ``torch.gru`` or ``torch.lstm``, for initial states that need no gradient."""

    def __init__(self, parameters: Sequence[Tensor], layer_count: int, is_bidirectional: bool, is_batch_first: bool):
        self.parameters, self.is_bidirectional, self.is_batch_first = parameters, is_bidirectional, is_batch_first
        self.layers, count = list[Weights](), len(parameters) // layer_count
        for start in range(0, len(parameters), count):
            stride = count // (1 + is_bidirectional)
            parts = [torch.stack(list(parameters[start + index : start + count : stride])) for index in range(stride)]
            biases = parts[2:] or [parts[0].new_zeros(parts[0].shape[:2])] * 2
            self.layers.append(Weights(parts[0], parts[1], biases[0][..., None], biases[1][..., None]))

    def __call__(self, x: Tensor, state: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the output sequence, the last hidden state and, for an LSTM, the last cell state."""
        is_gru = isinstance(state, Tensor)
        states = [state] if isinstance(state, Tensor) else list(state)
        if not is_gru and x.is_cpu and states[0][0].numel() < MIN_LSTM_STATE_SIZE:
            has_biases = len(self.parameters) == 4 * len(states[0])
            options = has_biases, len(self.layers), 0.0, False, self.is_bidirectional, self.is_batch_first
            return tuple(torch.lstm(x, states, list(self.parameters), *options))
        x = x.permute(1, 2, 0) if self.is_batch_first else x.mT
        last_states, initial_states = [], [part.mT.chunk(len(self.layers)) for part in states]
        for weights, *initial in zip(self.layers, *initial_states, strict=True):
            inputs = torch.stack([x, x.flip(0)], 1) if self.is_bidirectional else x.contiguous()[:, None]
            hidden, *cell = (_Gru if is_gru else _Lstm).apply(inputs, weights, *initial)
            last_states.append((hidden[-1], *cell))
            x = torch.cat([hidden[:, 0], hidden[:, 1].flip(0)], 1) if self.is_bidirectional else hidden.squeeze(1)
        output = x.permute(2, 0, 1) if self.is_batch_first else x.mT
        return output, *(torch.cat(parts).mT for parts in zip(*last_states, strict=True))


def _allocate_states(initial: Tensor, step_count: int) -> Tensor:
    """Return space for the state before the first step, which is ``initial``, and after every step."""
    states = initial.new_empty(step_count + 1, *initial.shape)
    states[0] = initial
    return states


class _Gru(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Weights, initial: Tensor) -> tuple[Tensor]:
        size, ctx.weights = initial.shape[1], weights
        gates = (weights.input_weight @ x).add_(weights.input_bias)
        # The last third of ``gates`` becomes the hidden state's term of the candidate, which the reset gate scales.
        candidate = gates[:, :, 2 * size :].clone()
        gates[:, :, 2 * size :] = 0
        reset, update, hidden_term = gates.add_(weights.hidden_bias).chunk(3, 2)
        previous, *outputs = hidden = _allocate_states(initial, len(x))
        for output, sums, sigmoids, r, z, term, n in zip(
            outputs, gates, gates[:, :, : 2 * size], reset, update, hidden_term, candidate, strict=True
        ):
            sums.baddbmm_(weights.hidden_weight, previous)
            sigmoids.sigmoid_()
            previous = torch.lerp(n.addcmul_(r, term).tanh_(), previous, z, out=output)
        ctx.save_for_backward(gates, candidate, hidden)
        return (hidden[1:].clone(),)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gates, candidate, hidden = ctx.saved_tensors
        reset, update, hidden_term = gates.chunk(3, 2)
        # The derivatives of the new state by each gate's sum. The loop multiplies them by the state's gradient.
        by_candidate = torch.ops.aten.tanh_backward(1 - update, candidate)
        by_reset = torch.ops.aten.sigmoid_backward(by_candidate * hidden_term, reset)
        by_update = torch.ops.aten.sigmoid_backward(hidden[:-1] - candidate, update)
        terms = torch.stack([by_reset, by_update, by_candidate * reset], 2)
        sums, transposed = terms.flatten(2, 3), ctx.weights.hidden_weight.mT.contiguous()
        steps = (gradient := gradient.clone(memory_format=torch.contiguous_format)).unbind()
        for previous, current, broadcast, term, flat, z in reversed(
            list(zip((None, *steps), steps, gradient[:, :, None], terms, sums, update, strict=False))
        ):
            term.mul_(broadcast)
            if previous is not None:
                previous.addcmul_(current, z).baddbmm_(transposed, flat)
        torch.mul(by_candidate, gradient, out=terms[:, :, 2])
        return ctx.weights.input_weight.mT @ sums, None, None


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Weights, initial: Tensor, initial_cell: Tensor) -> tuple[Tensor, Tensor]:
        size, ctx.weights = initial.shape[1], weights
        gates = (weights.input_weight @ x).add_(weights.input_bias + weights.hidden_bias)
        previous, *outputs = hidden = _allocate_states(initial, len(x))
        cell, *new_cells = cells = _allocate_states(initial_cell, len(x))
        squashed = torch.empty_like(cells[1:])
        for output, new_cell, tanh, sums, sigmoids, i, f, g, o in zip(
            outputs, new_cells, squashed, gates, gates[:, :, : 2 * size], *gates.chunk(4, 2), strict=True
        ):
            sums.baddbmm_(weights.hidden_weight, previous)
            sigmoids.sigmoid_()
            cell = torch.mul(f, cell, out=new_cell).addcmul_(i, g.tanh_())
            previous = torch.mul(o.sigmoid_(), torch.tanh(cell, out=tanh), out=output)
        ctx.save_for_backward(gates, cells, squashed)
        return hidden[1:].detach(), cell.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, cell_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gates, cells, squashed = ctx.saved_tensors
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 2)
        # The derivatives of the cell by the sums of three gates, and of the hidden state by that of the output gate.
        terms = torch.stack(
            [
                torch.ops.aten.sigmoid_backward(candidate, input_gate),
                torch.ops.aten.sigmoid_backward(cells[:-1], forget_gate),
                torch.ops.aten.tanh_backward(input_gate, candidate),
                torch.ops.aten.sigmoid_backward(squashed, output_gate),
            ],
            2,
        )
        by_cell = torch.ops.aten.tanh_backward(output_gate, squashed)
        sums, transposed = terms.flatten(2, 3), ctx.weights.hidden_weight.mT.contiguous()
        steps, cell_gradient = gradient.clone(memory_format=torch.contiguous_format).unbind(), cell_gradient.clone()
        broadcast = cell_gradient[:, None]
        for previous, current, factor, cell_terms, output_term, flat, f in reversed(
            list(zip((None, *steps), steps, by_cell, terms[:, :, :3], terms[:, :, 3], sums, forget_gate, strict=False))
        ):
            cell_gradient.addcmul_(current, factor)
            cell_terms.mul_(broadcast)
            output_term.mul_(current)
            if previous is not None:
                previous.baddbmm_(transposed, flat)
                cell_gradient.mul_(f)
        return ctx.weights.input_weight.mT @ sums, None, None, None
