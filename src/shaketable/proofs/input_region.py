"""The set of deviations at a network's input: the threat's ball, or its image under a per-window z-score."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from shaketable.proofs.tracing import Node
from shaketable.threats.ball import Ball, LinfBall

NormMap = Callable[[Tensor], Tensor]
"""A function of a centred window's L2 norm. A z-score's gives the norm of its output: it is non-decreasing, and
constant if the z-score has no epsilon."""

MAX_CANCELLED_FRACTION = 0.9
"""If the budget can cancel more of a window's norm, the attacker controls its z-score, rounding error included."""


def widen_for_rounding(ball: Ball, dtype: torch.dtype) -> Ball:
    """Return ``ball`` widened by one ulp of every perturbable value, since the attacker can choose how it rounds."""
    return ball.scaled(1 + compute_rounding_ratio(ball, dtype))


def compute_rounding_ratio(ball: Ball, dtype: torch.dtype) -> Tensor:
    """Return the multiple of each example's budget that one ulp of every perturbable value amounts to."""
    is_perturbable = (ball.radius > 0) * (1 if ball.channels is None else ball.channels)
    return ball.compute_budget_ratio(torch.finfo(dtype).eps * (ball.x.abs() + ball.radius) * is_perturbable)


def apply_zscore(zscore: NormMap | None, x: Tensor) -> Tensor:
    if zscore is None:
        return x
    centered = x - x.mean(-1, keepdim=True)
    norm = centered.norm(dim=-1, keepdim=True)
    scaled: Tensor = centered * (zscore(norm) / norm).where(norm > 0, 0)
    return scaled


def compute_window_budgets(ball: Ball) -> Tensor:
    """Return a float64 bound on the L2 norm of the perturbation of each window, along the last axis."""
    radius = ball.radius.double() if ball.channels is None else ball.radius.double() * ball.channels
    if not isinstance(ball, LinfBall) and ball.radius.shape[-1] == 1:
        return radius.amax(-1, keepdim=True).expand(*ball.x.shape[:-1], 1)
    budgets: Tensor = radius.expand(ball.x.shape).norm(dim=-1, keepdim=True)
    return budgets


def compute_max_chord(zscore: NormMap, norm: Tensor, budget: Tensor) -> Tensor:
    """Return the L2 distance by which ``budget`` can move the z-score of a window whose centred norm is ``norm``."""
    sine = (budget / norm).where(budget > 0, 0)
    min_output, max_output = zscore(norm - budget), zscore(norm + budget)
    chord = max_output * (2 * sine.square() / (1 + (1 - sine.square()).sqrt())).sqrt() + (max_output - min_output)
    return chord.where(sine <= MAX_CANCELLED_FRACTION, torch.inf)


@dataclass(frozen=True)
class InputRegion:
    ball: Ball
    """Its radius is zero on closed channels, and it has a band only if using the band is sound. It has ``channels``
    only if that mask closes some bins of a spectrum."""
    box_radius: Tensor
    """(examples, elements): a bound on the absolute deviation of every element."""
    l2_radius: Tensor
    """(examples,): a bound on the L2 norm of the deviation. Infinite if there is none."""

    @staticmethod
    def from_ball(ball: Ball, prototype: Tensor) -> "InputRegion":
        """Return the region of ``ball``, with the dtype and device of ``prototype``."""
        radius, mask = ball.radius.double(), ball.channels
        if mask is not None and mask.shape[ball.time_axis] > radius.shape[ball.time_axis]:
            radius = radius * mask.amax(ball.time_axis, keepdim=True)  # the open bins of a channel have one radius
        elif mask is not None:
            radius, mask = radius * mask, None
        band = ball.band.to(prototype) if ball.band is not None and radius.shape[ball.time_axis] == 1 else None
        box_radius = (radius if mask is None else radius * mask).expand(ball.x.shape)
        l2_radius = (box_radius if isinstance(ball, LinfBall) else radius).flatten(1).norm(dim=1)
        mask = None if mask is None else mask.to(prototype)
        ball = replace(ball, radius=radius.to(prototype), channels=mask, band=band)
        return InputRegion(ball, box_radius.flatten(1).to(prototype), l2_radius.to(prototype))

    def __getitem__(self, indices: Tensor) -> Self:
        return replace(self, **{name: field[indices] for name, field in vars(self).items()})

    def concretize_bound(self, weights: Tensor) -> Tensor:
        """Return the maximum decrease (examples, sums) of the input sums with ``weights`` (examples, sums, inputs)."""
        return self._compute_support(weights.unflatten(2, self.ball.x.shape[1:]))

    def _compute_support(self, weights: Tensor) -> Tensor:
        """Return the ball's support function: radius × dual norm, summed over the channels with separate budgets."""
        ball = self.ball
        weights = weights * (ball.radius if ball.channels is None else ball.radius * ball.channels)[:, None]
        norm_axes = [axis + 1 for axis in range(1, ball.x.ndim) if ball.radius.shape[axis] == 1]

        def compute_dual_norm(values: Tensor) -> Tensor:
            if isinstance(ball, LinfBall) or not norm_axes:
                return values.abs().flatten(2).sum(2)
            norms: Tensor = torch.linalg.vector_norm(values, dim=norm_axes, keepdim=True)
            return norms.flatten(2).sum(2)

        if ball.band is None:
            return compute_dual_norm(weights)
        axis = ball.time_axis % ball.x.ndim + 1
        filtered = torch.fft.irfft(torch.fft.rfft(weights, dim=axis) * ball.band[:, None], weights.shape[axis], axis)
        unfiltered_support = compute_dual_norm(weights)
        # The signal's rounding error is not within the band.
        rounding_support = compute_rounding_ratio(ball, weights.dtype).to(weights)[:, None] * unfiltered_support
        # Filtering never increases the L2 norm, but it can increase the L1 norm, and both bounds hold.
        return (compute_dual_norm(filtered) + rounding_support).minimum(unfiltered_support)


@dataclass(frozen=True)
class SphericalCap(InputRegion):
    """A z-scored window lies on a sphere, and a perturbation can only rotate it, by an angle whose sine is at most
    ‖perturbation‖ / ‖centred window‖. Its deviation has a tangential component, which is the perturbation's divided by
    the new norm, and a radial component of second order. ``direction`` is shaped like x; the rest are per window.
    """

    direction: Tensor
    tangential_gain: Tensor
    """A bound on the factor that multiplies the perturbation's tangential component."""
    max_inward: Tensor
    max_outward: Tensor

    @staticmethod
    def from_zscore(zscore: NormMap, ball: Ball, prototype: Tensor) -> "SphericalCap":
        if ball.time_axis % ball.x.ndim != ball.x.ndim - 1:
            ball = replace(ball, band=None)  # the windows are scaled unequally, which invalidates a band across them
        region = InputRegion.from_ball(ball, prototype)
        x, radius = ball.x.double(), region.ball.radius.double()
        centered = x - x.mean(-1, keepdim=True)
        norm = centered.norm(dim=-1, keepdim=True)
        direction = (centered / norm).where(norm > 0, 0)

        is_l2 = not isinstance(ball, LinfBall) and radius.shape[-1] == 1
        if (mask := region.ball.channels) is not None and not is_l2:
            radius = radius * mask
        budget = compute_window_budgets(region.ball)
        sine = (budget / norm).where(budget > 0, 0)
        cosine = (1 - sine.square()).sqrt()
        min_output, clean_output, max_output = (zscore(norm + sign * budget) for sign in (-1, 0, 1))
        if is_l2 and region.ball.band is None and mask is None:
            min_norm = norm  # shrinking the window spends budget without rotating it further
        else:
            min_norm = norm - (budget if is_l2 else (direction.abs() * radius).sum(-1, keepdim=True))

        chord = compute_max_chord(zscore, norm, budget)
        l2_radius = chord.flatten(1).norm(dim=1)
        gain = (max_output / min_norm).where(budget > 0, 0)
        radial_bounds = clean_output - min_output * cosine, max_output - clean_output
        fields = chord.expand(x.shape).flatten(1), l2_radius, direction, gain, *radial_bounds
        return SphericalCap(region.ball, *(field.to(prototype) for field in fields))

    def concretize_bound(self, weights: Tensor) -> Tensor:
        weights, direction = weights.unflatten(2, self.ball.x.shape[1:]), self.direction[:, None]
        radial = (weights * direction).sum(-1, keepdim=True)
        tangential = (weights - weights.mean(-1, keepdim=True)).addcmul(radial, direction, value=-1)
        radial_decrease = (radial * self.max_inward[:, None]).maximum(-radial * self.max_outward[:, None])
        return self._compute_support(tangential * self.tangential_gain[:, None]) + radial_decrease.flatten(2).sum(2)


class _Dispersion(NamedTuple):
    """A function of a centred window's norm, composed of powers, positive factors and lower limits."""

    function: NormMap
    degree: float
    """The power of the norm that it would be proportional to, without its lower limits."""

    def compose_with(self, outer: NormMap, power: float = 1) -> "_Dispersion":
        return _Dispersion(lambda norm: outer(self.function(norm)), self.degree * power)

    def compute_output_norm(self, norm: Tensor) -> Tensor:
        return (norm / self.function(norm) ** self.degree).where(norm > 0, 0)


_Role = Literal["input", "mean", "centered", "squares"] | _Dispersion | None
"""The term of a z-score that a node computes."""


def find_zscore(nodes: list[Node]) -> tuple[Node, NormMap] | None:
    """Return the node that divides the centred input by its dispersion along the last axis, and its norm map."""
    roles: dict[Node, _Role] = {nodes[0]: "input"}

    def get_role(argument: Any) -> _Role:
        return roles.get(argument) if isinstance(argument, Node) else None

    for node in nodes[1:]:
        if not node.dtype.is_floating_point or node.dtype.itemsize < 4:
            continue
        for signal, scale, degree in _list_scalings(node):
            role = get_role(scale) if get_role(signal) == "centered" else None
            if isinstance(role, _Dispersion) and role.degree == degree and _is_per_window(scale, signal):
                return node, role.compute_output_norm
        roles[node] = _infer_role(node, get_role, nodes[0].shape[-1])
    return None


def _list_scalings(node: Node) -> list[tuple[Any, Any, int]]:
    """Return every interpretation of ``node`` as (signal, scale, the degree that the scale must have)."""
    if node.op == "mul":
        return [(node["self"], node["other"], -1), (node["other"], node["self"], -1)]
    return [(node["self"], node["other"], 1)] if node.op == "div" and node["rounding_mode"] is None else []


def _infer_role(node: Node, get_role: Callable[[Any], _Role], sample_count: int) -> _Role:
    operand, other = node["self"], node["other"]
    role = get_role(operand)
    match node.op, role:
        case "reshape", "mean" | _Dispersion():
            return role
        case "reshape", _ if node.shape[-1:] == (sample_count,):
            return role
        case "mean", "input" if _reduces_last_axis(node):
            return "mean"
        case "sub", "input" if get_role(other) == "mean" and _is_per_window(other, operand) and node["alpha"] == 1:
            return "centered"
        case "pow" | "mul", "centered" if other is operand or _get_scalar(node["exponent"]) == 2:
            return "squares"
        case "mean" | "sum", "squares" if _reduces_last_axis(node):
            return _Dispersion(lambda norm: norm**2 / (sample_count if node.op == "mean" else 1), 2)
        case "linalg_vector_norm", "centered" if node["ord"] == 2 and _reduces_last_axis(node):
            return _Dispersion(lambda norm: norm, 1)
        case "std" | "var", "input" | "centered" if _reduces_last_axis(node):
            degrees_of_freedom = sample_count - (1 if node["correction"] is None else node["correction"])
            degree = 2 if node.op == "var" else 1
            return _Dispersion(lambda norm: (norm / degrees_of_freedom**0.5) ** degree, degree)
        case "where", _Dispersion() if _is_positivity_test(node["condition"], operand):
            return role
    return _transform_dispersion(node, role) if isinstance(role, _Dispersion) else None


def _transform_dispersion(node: Node, dispersion: _Dispersion) -> _Dispersion | None:
    if power := {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "pow": _get_scalar(node["exponent"])}.get(node.op):
        return dispersion.compose_with(lambda value: value**power, power)
    scalar = _get_scalar(node["min"] if node.op.startswith("clamp") else node["other"])
    if scalar is None or scalar <= 0:
        return None
    match node.op:
        case "mul":
            return dispersion.compose_with(lambda value: value * scalar)
        case "div" if node["rounding_mode"] is None:
            return dispersion.compose_with(lambda value: value / scalar)
        case "add" if dispersion.degree > 0 and node["alpha"] == 1:
            return dispersion.compose_with(lambda value: value + scalar)
        case "clamp" | "clamp_min" | "maximum" if dispersion.degree > 0 and node["max"] is None:
            return dispersion.compose_with(lambda value: value.clamp(min=scalar))
    return None


def _reduces_last_axis(node: Node) -> bool:
    shape = node["self"].shape
    axes = [axis % len(shape) for axis in node["dim"] or range(len(shape))]
    return [axis for axis in axes if shape[axis] > 1] == [len(shape) - 1]


def _is_per_window(statistic: Node, signal: Node) -> bool:
    return statistic.shape == (*signal.shape[:-1], 1)


def _is_positivity_test(condition: Any, operand: Node) -> bool:
    is_comparison = isinstance(condition, Node) and condition.op == "gt"
    return is_comparison and condition["self"] is operand and _get_scalar(condition["other"]) == 0


def _get_scalar(argument: Any) -> float | None:
    is_scalar = isinstance(argument, int | float) or (isinstance(argument, Tensor) and argument.numel() == 1)
    return float(argument) if is_scalar else None
