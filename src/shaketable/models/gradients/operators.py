"""The ATen operators whose effect on a gradient search is understood. Any other operator on a path blocks a pass."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_NARROW_SIZE = 16
"""A gate with more elements per example is wide: it is searched mainly through its surrogate gradient."""


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


CONTINUOUS = _parse_names("""
    abs absolute acos acosh adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d add addbmm
    addcdiv addcmul addmm addmv addr amax amin aminmax angle asin asinh atan atan2 atanh avg_pool2d avg_pool3d baddbmm
    bmm cat cdist_forward channel_shuffle cholesky_solve clone col2im complex conj_physical constant_pad_nd convolution
    copy cos cosh cudnn_batch_norm cudnn_rnn cummax cummin cumprod cumsum diag_embed dist div dot embedding
    euclidean_dist fft_c2c fft_c2r fft_r2c fill flip gather glu hypot im2col index index_add index_copy index_fill
    index_put index_put_impl index_select kthvalue leaky_relu lerp linalg_cholesky_ex linalg_cross linalg_det
    linalg_eigh linalg_inv_ex linalg_slogdet linalg_solve_ex linalg_solve_triangular linalg_svd linalg_vector_norm log
    log10 log1p log2 log_sigmoid_forward log_softmax logaddexp logcumsumexp logit logsumexp masked_scatter masked_select
    max max_pool2d_with_indices max_pool3d_with_indices mean median min mkldnn_rnn_layer mm mse_loss mul mv nan_to_num
    nanmedian nansum native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training native_dropout
    native_group_norm native_layer_norm neg norm normal pixel_shuffle pixel_unshuffle polar pow prelu_kernel prod put
    reciprocal reflection_pad1d reflection_pad2d renorm repeat replication_pad1d replication_pad2d roll rot90 rsqrt rsub
    safe_softmax scaled_dot_product_cudnn_attention scaled_dot_product_efficient_attention
    scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu scatter scatter_add scatter_reduce
    select_scatter sin sinc sinh slice_scatter smooth_l1_loss huber_loss sort sqrt stack std std_mean sub sum take tan
    thnn_fused_gru_cell thnn_fused_lstm_cell to_copy topk trace tril trilinear triu unfold_backward upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest_exact1d var var_mean
    vdot xlogy zero fused_rms_norm
""")
"""Continuous in their floating-point arguments, with a valid gradient almost everywhere."""

VALUE_INDEPENDENT = _parse_names("""
    empty_like full_like ones_like rand_like randint_like randn_like zeros_like new_empty new_empty_strided new_full
    new_ones new_zeros is_same_size assert_async assert_tensor_metadata linalg_check_errors
""")
FINITENESS_CHECKS = _parse_names("isnan isinf isposinf isneginf")
PARTIAL_DOMAIN = _parse_names("sqrt rsqrt log log2 log10")
"""NaN below zero, which a finiteness check or ``nan_to_num`` turns into a gate."""
COMPARISONS = _parse_names("gt ge lt le eq ne")
CONNECTIVES = _parse_names("bitwise_and bitwise_or logical_and logical_or")
NEGATIONS = _parse_names("bitwise_not logical_not")
ROUNDINGS = _parse_names("round floor ceil trunc floor_divide")
SELECTIONS = _parse_names("argmax argmin max min topk sort kthvalue median")
"""Those whose integer output depends on the order of the values along one dimension."""


class Cell(NamedTuple):
    """An operator stays in its current regime while ``lower < value <= upper``, element by element."""

    value: Tensor
    lower: Tensor
    upper: Tensor


def create_sign_cell(value: Tensor) -> Cell:
    """Return the cell of a gate that switches where ``value`` crosses zero."""
    zero = torch.zeros_like(value)
    return Cell(value, zero.where(value > 0, -inf), zero.where(value <= 0, inf))


def create_interval_cell(value: Tensor, boundaries: Tensor) -> Cell:
    """Return the cell of a gate that switches at each of the sorted ``boundaries``."""
    padded = torch.nn.functional.pad(boundaries.to(value), (1, 1), value=inf)
    padded[0] = -inf
    index = torch.bucketize(value.detach().contiguous(), padded[1:-1])
    return Cell(value, padded[index], padded[index + 1])


def create_saturation_cell(value: Tensor, minimum: Any = None, maximum: Any = None) -> Cell:
    """Return the cell of an operator that is flat outside [minimum, maximum]. It is unbounded where not flat."""
    bounds = (-inf if minimum is None else minimum, inf if maximum is None else maximum)
    if isinstance(minimum, Tensor) or isinstance(maximum, Tensor):
        below, above = value - bounds[0], bounds[1] - value
        return create_saturation_cell(below.minimum(above), 0)
    unbounded = torch.full_like(value, inf)
    lower = (-unbounded).masked_fill(value > bounds[1], bounds[1])
    return Cell(value, lower, unbounded.masked_fill(value <= bounds[0], bounds[0]))


def _saturate_outside(minimum: float | None, maximum: float | None = None) -> Callable[..., Cell]:
    return lambda value, *_: create_saturation_cell(value, minimum, maximum)


SATURATIONS: dict[str, Callable[..., Cell]] = {
    "relu": _saturate_outside(0),
    "sigmoid": _saturate_outside(-4, 4),
    "hardsigmoid": _saturate_outside(-3, 3),
    **dict.fromkeys(("tanh", "erf", "erfc"), _saturate_outside(-2, 2)),
    **dict.fromkeys(("gelu", "silu", "mish", "hardswish"), _saturate_outside(-0.5)),
    **dict.fromkeys(("exp", "exp2", "expm1", "elu", "celu"), _saturate_outside(-4)),
    "softplus": lambda value, beta=1, *_: create_saturation_cell(beta * value, -4),
    "softmax": lambda value, dim, *_: create_saturation_cell(value - value.amax(dim, keepdim=True), -6),
    "softshrink": lambda value, width=0.5: create_saturation_cell(value.abs(), width),
    "hardtanh": lambda value, minimum=-1, maximum=1: create_saturation_cell(value, minimum, maximum),
    "clamp": create_saturation_cell,
    "clamp_min": create_saturation_cell,
    "clamp_max": lambda value, maximum: create_saturation_cell(value, None, maximum),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), lambda first, second: create_sign_cell(first - second)),
}
"""Continuous operators with flat regions, in which a path has no gradient. Each maps its arguments to a cell."""


def compute_comparison_distance(name: str, first: Any, second: Any, is_integer: bool) -> Tensor:
    """Return a value that is positive exactly where the comparison ``name`` is true."""
    difference: Tensor = first - second
    tolerance = 0.5 if is_integer else torch.finfo(difference.dtype).tiny
    if name in ("eq", "ne"):
        return (tolerance - difference.abs()) * (1 if name == "eq" else -1)
    offset = tolerance if name in ("ge", "le") else -tolerance * is_integer
    return (difference if name in ("gt", "ge") else -difference) + offset


def compute_selection_distance(value: Tensor, indices: Tensor, dim: int, largest: bool) -> Tensor:
    """Return a value that is positive where an element is among the top ``indices``, and zero where it would swap."""
    value = value if largest else -value
    is_selected = torch.zeros_like(value, dtype=torch.bool).scatter(dim, indices, True)
    last_selected = value.masked_fill(~is_selected, inf).amin(dim, keepdim=True)
    first_rejected = value.masked_fill(is_selected, -inf).amax(dim, keepdim=True)
    return value - first_rejected.where(is_selected, last_selected)
