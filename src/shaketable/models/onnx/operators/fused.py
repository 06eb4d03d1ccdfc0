"""The operators that onnxruntime's graph optimiser and transformer optimiser write in place of several nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.onnx.operators import arithmetic, layers


def run_fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Tensor:
    y = layers.run_conv(x, weight, bias, **options)
    y = y if residual is None else y + residual
    return arithmetic.OPERATORS[activation](y, *activation_params) if activation else y


def run_fused_gemm(*inputs: Tensor, activation: str, **attributes: Any) -> Tensor:
    names = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in names}
    y: Tensor = arithmetic.OPERATORS[activation](layers.run_gemm(*inputs, **attributes), **parameters)
    return y


def run_fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    a, b = a.movedim(0, -2) if trans_batch_a else a, b.movedim(0, -2) if trans_batch_b else b
    return alpha * ((a.mT if trans_a and a.ndim > 1 else a) @ (b.mT if trans_b and b.ndim > 1 else b))


def run_skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, None, None, Tensor]:
    total = _add_bias(x + skip, bias)
    return layers.run_layer_norm(total, scale, shift, epsilon=epsilon), None, None, total


def run_skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, None, None, Tensor]:
    total = _add_bias(x + skip, bias)
    return F.rms_norm(total, scale.shape, scale, epsilon), None, None, total


def run_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> Tensor:
    if padding_mask is not None:
        raise NotImplementedError("it has a padding mask")
    parts = [query, key, value]
    if bias is not None:
        parts = [x + offset for x, offset in zip(parts, bias.split([x.shape[-1] for x in parts]), strict=True)]
    query, key, value = (x.unflatten(2, (num_heads, -1)).transpose(1, 2) if x.ndim == 3 else x for x in parts)
    y = layers.run_attention(query, key, value, attention_bias, is_causal=unidirectional, scale=scale or None)
    return y.transpose(1, 2).flatten(2)


def run_packed_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding_mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    qkv_hidden_sizes: list[int] | None = None,
    **attributes: Any,
) -> Tensor:
    if past is not None:
        raise NotImplementedError("it has a past state")
    query, key, value = F.linear(x, weight.T, bias).split(qkv_hidden_sizes or weight.shape[1] // 3, -1)
    return run_multi_head_attention(query, key, value, None, padding_mask, attention_bias, **attributes)


def _add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


CONTRIB_OPERATORS: dict[str, Callable[..., Any]] = {
    "FusedConv": run_fused_conv,
    "FusedGemm": run_fused_gemm,
    "FusedMatMul": run_fused_matmul,
    "TransposeMatMul": run_fused_matmul,
    "Gelu": lambda x: F.gelu(x),
    "BiasGelu": lambda x, bias: F.gelu(x + bias),
    "FastGelu": lambda x, bias=None: F.gelu(_add_bias(x, bias), approximate="tanh"),
    "QuickGelu": lambda x, alpha=1.702: x * torch.sigmoid(alpha * x),
    "SkipLayerNormalization": run_skip_layer_norm,
    "SkipSimplifiedLayerNormalization": run_skip_rms_norm,
    "Attention": run_packed_attention,
    "MultiHeadAttention": run_multi_head_attention,
    "NhwcMaxPool": lambda x, **options: layers.run_max_pool(x.movedim(-1, 1), **options).movedim(1, -1),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "SimplifiedLayerNormalization": layers.OPERATORS["RMSNormalization"],
    **{f"com.microsoft.{name}": function for name, function in CONTRIB_OPERATORS.items()},
}
