"""Distances, kernels, and libsvm's one-against-one classification, as functions on tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.estimators.layers import align_logits, compute_step, normalize_rows
from shaketable.models.translation import RELAXATION_WIDTH

MINKOWSKI_ORDERS = {"manhattan": 1, "cityblock": 1, "l1": 1, "chebyshev": torch.inf, "infinity": torch.inf}
MIN_PAIRWISE_PROBABILITY, MAX_COUPLING_ITERATIONS, COUPLING_TOLERANCE = 1e-7, 100, 0.005
"""libsvm's constants."""


def compute_distances(x: Tensor, points: Tensor, metric: str = "euclidean", p: float = 2) -> Tensor:
    """Return the (examples, points) distances. ``p`` applies to the metric "minkowski"."""
    if metric == "cosine":
        return 1 - compute_kernel(x, points, "cosine")
    if metric in ("euclidean", "l2", "sqeuclidean"):
        center = points.mean(0)  # limits cancellation in the expansion
        x, points = x - center, points - center
        squares = (x.square().sum(1, keepdim=True) - 2 * x @ points.T + points.square().sum(1)).clamp(min=1e-36)
        return squares if metric == "sqeuclidean" else squares.sqrt()
    if metric != "minkowski" and metric not in MINKOWSKI_ORDERS:
        raise NotImplementedError(f"metric={metric!r}")
    return torch.cdist(x, points, MINKOWSKI_ORDERS.get(metric, p))


def compute_kernel(
    x: Tensor, points: Tensor, kernel: str, gamma: float = 1, coef0: float = 0, degree: float = 3
) -> Tensor:
    match kernel:
        case "linear":
            return x @ points.T
        case "poly" | "polynomial":
            return (gamma * x @ points.T + coef0).pow(degree)
        case "sigmoid":
            return (gamma * x @ points.T + coef0).tanh()
        case "cosine":
            return normalize_rows(x, 2) @ normalize_rows(points, 2).T
        case "rbf" | "laplacian":
            return (-gamma * compute_distances(x, points, "sqeuclidean" if kernel == "rbf" else "l1")).exp()
    raise NotImplementedError(f"kernel={kernel!r}")


def expand_dual_coefficients(coefficients: Tensor, vector_counts: Sequence[int]) -> Tensor:
    """Convert libsvm's (classes - 1, vectors) coefficients to one row for each pair of classes."""
    counts = torch.tensor(vector_counts, device=coefficients.device)
    owners = torch.repeat_interleave(counts)
    first, second = torch.triu_indices(len(counts), len(counts), 1, device=coefficients.device)
    second_part = coefficients[first] * (owners == second[:, None])
    return torch.where(owners == first[:, None], coefficients[second - 1], second_part)


def arrange_pairs(for_first: Tensor, for_second: Tensor) -> Tensor:
    """Return (examples, classes, classes - 1) values of each class against the others.

    The arguments have a column for each pair (0, 1), (0, 2), ..., with the value for its first and its second class.
    """
    class_count = round((1 + (1 + 8 * for_first.shape[1]) ** 0.5) / 2)
    owners = torch.triu_indices(class_count, class_count, 1, device=for_first.device).flatten()
    return torch.cat([for_first, for_second], 1)[:, owners.argsort(stable=True)].reshape(
        -1, class_count, class_count - 1
    )


def count_pairwise_votes(decisions: Tensor, spread: Tensor | float = 1.0, break_ties: bool = False) -> Tensor:
    """Return the votes for each class. A positive decision is a vote for the first class of its pair.

    With ``break_ties``, the result is scikit-learn's one-vs-rest decision function.
    """
    wins = compute_step(decisions, spread, is_inclusive=break_ties)
    votes = arrange_pairs(wins, 1 - wins).sum(2)
    return votes + F.softsign(arrange_pairs(decisions, -decisions).sum(2)) / 3 if break_ties else votes


def compute_pairwise_logits(decisions: Tensor, spread: Tensor | float = 1.0, break_ties: bool = False) -> Tensor:
    """Return half of each class's smallest decision value against another class, or a soft minimum when relaxed.

    A class whose value is positive wins the vote. Where no class does, the winner of the vote is raised to the top.
    """
    margins = arrange_pairs(decisions, -decisions) / 2
    if width := RELAXATION_WIDTH.get():
        temperature = width * torch.as_tensor(spread).mean()
        return -temperature * (-margins / temperature).logsumexp(2)
    return align_logits(margins.amin(2), count_pairwise_votes(decisions, break_ties=break_ties).argmax(1))


def couple_probabilities(decisions: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    """Return class probabilities by Platt scaling and the second method of Wu, Lin and Weng (JMLR 2004).

    The iteration stops where libsvm's does, since its tolerance is visible in the result.
    """
    pairwise = torch.sigmoid(-decisions * slopes - intercepts)
    pairwise = pairwise.clamp(MIN_PAIRWISE_PROBABILITY, 1 - MIN_PAIRWISE_PROBABILITY)
    diagonal = arrange_pairs(1 - pairwise, pairwise).square().sum(2)
    class_count = diagonal.shape[1]
    identity = torch.eye(class_count, dtype=decisions.dtype, device=decisions.device)
    first, second = torch.triu_indices(class_count, class_count, 1, device=decisions.device)
    upper = torch.einsum("bp,pi,pj->bij", pairwise * (pairwise - 1), identity[first], identity[second])
    matrix = upper + upper.mT + diagonal.diag_embed()
    probabilities = torch.full_like(diagonal, 1 / class_count)

    def compute_residuals(estimate: Tensor) -> Tensor:
        product = (matrix * estimate[:, None]).sum(2)
        return (estimate * product).sum(1, keepdim=True) - product

    for _ in range(MAX_COUPLING_ITERATIONS):
        is_active = compute_residuals(probabilities).abs().amax(1, keepdim=True) >= COUPLING_TOLERANCE / class_count
        if not is_active.any():
            break
        for unit in identity:
            probabilities = normalize_rows(
                probabilities + is_active * unit * compute_residuals(probabilities) / diagonal
            )
    return probabilities + 0 * diagonal  # connected to the autograd graph even without an iteration
