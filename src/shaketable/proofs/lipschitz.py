"""Certified radii from a Lipschitz constant that is computed from a model's traced operations and weights.

Every logit is the maximum of one or more pieces, which are affine in the last layers. A target class cannot win while
each of its pieces stays below some piece of a safe class. So the radius is the minimum over the target pieces, of the
maximum over the safe pieces, of their gap divided by the Lipschitz constant of their difference.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from scipy.linalg import cholesky
from scipy.sparse import csr_array, diags_array, eye_array, issparse, kron
from scipy.sparse.linalg import ArpackError, eigsh
from torch import Tensor

from shaketable.limits import compute_chunk_size
from shaketable.proofs.input_region import (
    NormMap,
    apply_zscore,
    compute_max_chord,
    compute_rounding_ratio,
    compute_window_budgets,
)
from shaketable.proofs.lipschitz_network import Layer, LipschitzBuilder, NormFunction, Vector
from shaketable.proofs.network import INPUT, SPARSE_COST, AffineForm, SparseMatrix
from shaketable.proofs.specification import ROUNDING_ALLOWANCE
from shaketable.proofs.traced_model import RoundingEstimator, TracedModel
from shaketable.proofs.tracing import UnsupportedModelError
from shaketable.threats.ball import Ball, LinfBall

MAX_SCALE = 1e9
"""The multiple of the budget that is reported where the bound allows any."""
MAX_PIECE_COUNT, SAFE_PIECE_COUNT = 2048, 4
"""The second is the number of safe pieces, the largest first, that each target piece is compared with."""
MIN_LANCZOS_SIZE, MAX_EIGENVALUE_SIZE, POWER_ITERATION_COUNT = 512, 2048, 8
GRAM_ALLOWANCE = 1e-9
"""The relative error that is allowed for a float64 Gram matrix and its eigenvalues. Sums of 2¹⁷ terms err by 3e-11."""
SCREENING_EXAMPLE_COUNT, MIN_PROMISING_SCALE = 32, 0.05
"""The costly norms are not computed if underestimates of them give none of these examples this part of the budget."""
OUT_OF_BAND_FRACTION = 1e-4
"""The relative scale of the bins outside the threat's band. It covers rounding that grows with the perturbation."""
BISECTION_STEP_COUNT = 40


def certify_by_lipschitz(
    traced: TracedModel,
    ball: Ball,
    target_masks: Tensor,
    probe_x: Tensor,
    *,
    offsets: Tensor | None = None,
    may_skip: bool = True,
) -> Tensor:
    """Return the certified multiples of the budget, shaped (examples, goals), or raise ``UnsupportedModelError``.

    Args:
        target_masks: (examples, goals, classes), from ``Goal.get_target_mask``.
        probe_x: More signals, some of them perturbed, on which the lowered network must match the model.
        offsets: What each example adds to the logits, shaped (examples, classes or 1).
        may_skip: Raise if a cheap estimate shows that the constant is far too large for the budget.
    """
    network, rounding = LipschitzNetwork(traced), RoundingEstimator(traced)
    input_scale, input_radii = _enclose_ball(ball, traced.zscore)

    def compute_scales(indices: slice, compute_norm: NormFunction) -> Tensor:
        subset, constants = ball[indices], network.compute_constants(ball, input_scale, compute_norm)
        x = torch.cat([subset.x, probe_x])
        pieces = torch.cat([network.compute_pieces(chunk) for chunk in x.split(compute_chunk_size(x.shape, 2**17))])
        slack = rounding.compute_slack(x, pieces.amax(2))[: len(subset)]
        rounding_ratios, slack = compute_rounding_ratio(subset, traced.prototype.dtype), slack[:, None]
        unfiltered_constants = torch.zeros_like(constants)
        if ball.band is not None and traced.zscore is None:  # the signal's rounding error is not within the band
            unfiltered_constants = network.compute_constants(replace(ball, band=None), input_scale, compute_norm)
        rounding_radii, unfiltered_constants = rounding_ratios * input_radii[indices], unfiltered_constants.to(pieces)

        def compute_slack(safe_indices: Tensor) -> Tensor:
            return slack + rounding_radii[:, None] * unfiltered_constants[safe_indices]

        pieces = pieces[: len(subset)] + (0 if offsets is None else offsets[indices, :, None])
        radii = _compute_radii(pieces, compute_slack, constants.to(pieces), target_masks[indices])
        if traced.zscore is None:
            scales = radii / input_radii[indices, None]
        else:
            scales = _invert_chord(traced.zscore, subset, radii)
        scales = scales - rounding_ratios[:, None]
        return scales.nan_to_num(0).clamp(0, MAX_SCALE) * target_masks[indices].any(2)

    if may_skip and network.has_hidden_weights:
        sample = slice(None, None, -(-len(ball) // SCREENING_EXAMPLE_COUNT))
        if compute_scales(sample, _estimate_spectral_norm).max() < MIN_PROMISING_SCALE:
            raise UnsupportedModelError("the product of the layers' norms is too large for this budget")
    return compute_scales(slice(None), bound_spectral_norm)


class LipschitzNetwork:
    def __init__(self, traced: TracedModel) -> None:
        builder = LipschitzBuilder(traced)
        logits = builder.lower_logits()
        self.zscore, self.class_count = traced.zscore, len(logits.bias)
        self.layers, self.pieces = _split_final_maximum(builder.layers, logits)
        if len(self.pieces.bias) > MAX_PIECE_COUNT:
            raise UnsupportedModelError(f"the model has more than {MAX_PIECE_COUNT:,} classes")
        forms = [*(layer.input for layer in self.layers), self.pieces]
        if not all(np.isfinite(matrix.data).all() for form in forms for matrix in form.matrices.values()):
            raise UnsupportedModelError("the model has weights that are not finite")
        self.operators = [{source: _choose_format(m) for source, m in form.matrices.items()} for form in forms]
        self.biases = [form.bias for form in forms]

    @property
    def has_hidden_weights(self) -> bool:
        """Whether the input of some layer mixes values, so that its norm is costly."""
        matrices = (matrix for layer in self.layers for matrix in layer.input.matrices.values())
        return any(np.diff(matrix.indptr).max() > 1 for matrix in matrices)

    def compute_pieces(self, x: Tensor) -> Tensor:
        """Return the float64 value of every piece, shaped (examples, classes, pieces of a class)."""
        values = {INPUT: apply_zscore(self.zscore, x.cpu().double()).flatten(1)}

        def apply_affine_map(index: int) -> Tensor:
            products = (matrix @ values[source].numpy().T for source, matrix in self.operators[index].items())
            return sum((torch.from_numpy(product).T for product in products), self.biases[index].expand(len(x), -1))

        for index, layer in enumerate(self.layers):
            values[index] = layer.function(apply_affine_map(index))
        return apply_affine_map(-1).reshape(len(x), self.class_count, -1).to(x.device)

    def compute_constants(self, ball: Ball, input_scale: Vector, compute_norm: NormFunction) -> Tensor:
        """Return the Lipschitz constant of the difference of every two pieces, for inputs divided by their scale."""
        scales = {INPUT: input_scale}
        for index, layer in enumerate(self.layers):
            scales[index] = layer.propagate_scales(scales, compute_norm)
            if self.zscore is None and ball.band is not None and _is_window_transform(layer, ball):
                band = np.repeat(ball.band.flatten().cpu().numpy(), 2) + OUT_OF_BAND_FRACTION
                scales[index] *= np.tile(band, layer.incidence.shape[0])
        constants = np.zeros((len(self.pieces.bias),) * 2)
        for source, matrix in self.pieces.matrices.items():
            gram = _compute_gram(matrix @ diags_array(scales[source]))
            gram = gram.toarray() if issparse(gram) else gram
            squared_norms = gram.diagonal() * (1 + GRAM_ALLOWANCE)
            constants += np.sqrt(squared_norms[:, None] + squared_norms - 2 * gram)
        return torch.from_numpy(constants * (1 + ROUNDING_ALLOWANCE))


def _split_final_maximum(layers: list[Layer], logits: AffineForm) -> tuple[list[Layer], AffineForm]:
    """Return the layers before the pieces, and the pieces. Without a final maximum, each logit is one piece."""
    if not layers or not layers[-1].is_maximum or list(logits.matrices) != [len(layers) - 1]:
        return layers, logits
    (selection,), last = logits.matrices.values(), layers[-1]
    width = len(last.input.bias) // last.incidence.shape[0]
    is_monotonic = (np.diff(selection.indptr) <= 1).all() and (selection.data >= 0).all()
    if not is_monotonic or width * len(logits.bias) > MAX_PIECE_COUNT:
        return layers, logits
    pieces = last.input.apply_matrix(csr_array(kron(selection, eye_array(width), "csr")))
    return layers[:-1], pieces.add_form(AffineForm({}, logits.bias.repeat_interleave(width)))


def _is_window_transform(layer: Layer, ball: Ball) -> bool:
    """Return whether ``layer`` is the Fourier transform of whole windows of the input, each times a constant."""
    length = ball.x.shape[ball.time_axis]
    if not layer.is_fourier_transform or list(layer.input.matrices) != [INPUT] or ball.radius.shape[ball.time_axis] > 1:
        return False
    matrix = layer.input.matrices[INPUT]
    if matrix.shape[0] != length * layer.incidence.shape[0] or (np.diff(matrix.indptr) != 1).any():
        return False
    windows = np.moveaxis(np.arange(ball.x[0].numel()).reshape(ball.x[:1].shape), ball.time_axis, -1)
    frames, weights = matrix.indices.reshape(-1, length), matrix.data.reshape(-1, length)
    is_window = {*map(tuple, frames.tolist())} <= {*map(tuple, windows.reshape(-1, length).tolist())}
    return is_window and bool((weights == weights[:, :1]).all())


def _enclose_ball(ball: Ball, zscore: NormMap | None) -> tuple[Vector, Tensor]:
    """Return a scale for each input value, and each example's bound on the L2 norm of its deviation over that scale.

    Any scale is sound. The mean budget of each channel keeps channels with different units from dominating each other.
    After a z-score, the scale only marks the windows that can change, and ``_invert_chord`` replaces the bounds.
    """
    shape, radius = ball.x[:1].shape, ball.radius.double()
    mask = radius.new_ones(shape) if ball.channels is None else ball.channels.double().expand(shape)
    open_counts = mask.sum_to_size(radius[:1].shape)
    mean_radius = radius.nan_to_num(0, 0).mean(0, keepdim=True)
    ratios = (radius / mean_radius).where(radius != 0, 0) * (
        open_counts if isinstance(ball, LinfBall) else open_counts > 0
    ) ** 0.5
    scale = mean_radius * mask
    if zscore is not None:
        scale = (scale > 0).any(-1, keepdim=True).double().expand(shape)
    return scale.flatten().cpu().numpy(), ratios.flatten(1).norm(dim=1)


def _invert_chord(zscore: NormMap, ball: Ball, radii: Tensor) -> Tensor:
    """Return the largest multiples of the budget that move the z-scores by less than ``radii``, by bisection."""
    x = ball.x.double()
    norms = (x - x.mean(-1, keepdim=True)).norm(dim=-1).reshape(len(x), 1, -1)
    budgets = compute_window_budgets(ball).reshape(norms.shape)
    scales, exponents = torch.zeros_like(radii), torch.full_like(radii, -1.0)
    for step in range(BISECTION_STEP_COUNT):
        candidates = MAX_SCALE ** (midpoints := exponents + 0.5**step)
        is_certified = compute_max_chord(zscore, norms, budgets * candidates[..., None]).norm(dim=2) < radii
        scales, exponents = candidates.where(is_certified, scales), midpoints.where(is_certified, exponents)
    return scales


def _compute_radii(
    pieces: Tensor, compute_slack: Callable[[Tensor], Tensor], constants: Tensor, target_masks: Tensor
) -> Tensor:
    """Return the certified distances at the network's input, shaped (examples, goals).

    ``compute_slack`` maps the index of each example's safe piece to the gap that must remain over every other piece.
    """
    values, radii = pieces.flatten(1), []
    for class_mask in target_masks.unbind(1):
        is_target = class_mask.repeat_interleave(pieces.shape[2], 1)
        safe = values.masked_fill(is_target, -torch.inf).topk(min(SAFE_PIECE_COUNT, values.shape[1]))
        distances = (
            (safe_values[:, None] - compute_slack(safe_indices) - values).div(constants[safe_indices]).nan_to_num(0)
            for safe_values, safe_indices in zip(safe.values.T, safe.indices.T, strict=True)
        )
        radii.append(reduce(torch.maximum, distances).masked_fill(~is_target, torch.inf).amin(1).clamp(min=0))
    return torch.stack(radii, 1)


def bound_spectral_norm(matrix: SparseMatrix) -> float:
    """Return an upper bound on the largest singular value. It is exact for small or orthogonal rows or columns."""
    matrix = csr_array(matrix)
    matrix.eliminate_zeros()
    if np.diff(matrix.indptr).max() <= 1:
        return float(np.sqrt(matrix.power(2).sum(0).max() * (1 + GRAM_ALLOWANCE)))
    gram = _compute_gram(matrix if matrix.shape[0] < matrix.shape[1] else matrix.T)
    if not np.isfinite(gram.diagonal()).all():
        return np.inf
    if gram.shape[0] <= MAX_EIGENVALUE_SIZE:
        return float(np.sqrt(_bound_eigenvalue(gram) + GRAM_ALLOWANCE * gram.diagonal().sum()))
    # The Collatz-Wielandt bound holds for every positive vector, and power iteration only makes it tighter.
    magnitudes, vector = abs(gram), np.ones(gram.shape[0])
    for _ in range(POWER_ITERATION_COUNT):
        vector = magnitudes @ vector
        vector = vector / vector.max() + 1e-6
    return float(np.sqrt((magnitudes @ vector / vector).max() + GRAM_ALLOWANCE * gram.diagonal().sum()))


def _bound_eigenvalue(gram: SparseMatrix) -> float:
    """Return the largest eigenvalue, or a bound within 1e-7 of it, up to the rounding that ``GRAM_ALLOWANCE`` covers.

    A Lanczos estimate is a bound if the Cholesky factorisation of (bound × identity − ``gram``) exists. Both together
    take a fifth of the time of all eigenvalues.
    """
    dense, size = gram.toarray() if issparse(gram) else gram, gram.shape[0]
    if size >= MIN_LANCZOS_SIZE:
        start = np.random.default_rng(0).standard_normal(size)
        with suppress(ArpackError, np.linalg.LinAlgError):
            bound = (1 + 1e-7) * eigsh(gram, 1, which="LA", v0=start, ncv=40, maxiter=50, tol=1e-7)[0][0]
            cholesky(bound * np.eye(size) - dense, overwrite_a=True)
            return float(bound)
    return float(np.linalg.eigvalsh(dense)[-1])


def _estimate_spectral_norm(matrix: SparseMatrix) -> float:
    """Return a lower bound on the largest singular value, by power iteration. No proof may use it."""
    vector = np.random.default_rng(0).standard_normal(matrix.shape[1])
    for _ in range(POWER_ITERATION_COUNT):
        image = matrix @ (vector / (np.linalg.norm(vector) or 1))
        vector = matrix.T @ image
    return float(np.linalg.norm(image))


def _compute_gram(matrix: SparseMatrix) -> SparseMatrix:
    """Return the inner products of the rows, as a sparse or a dense array."""
    matrix = _choose_format(matrix)
    return matrix @ matrix.T


def _choose_format(matrix: SparseMatrix) -> SparseMatrix:
    return matrix.toarray() if matrix.nnz * SPARSE_COST > matrix.shape[0] * matrix.shape[1] else matrix
