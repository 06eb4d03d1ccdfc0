"""What the deterministic proofs share: a model's trace from its normalised input to its logits, and the check that a
network lowered from that trace computes the model's scores.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shaketable.core.seeding import is_random
from shaketable.models.adapter import Adapter
from shaketable.proofs.input_region import NormMap, find_zscore
from shaketable.proofs.tracing import Node, UnsupportedModelError, find_ancestors, trace_model

MAX_LAYER_SIZE = 2**17
SOFTMAX_LOGIT_RANGE, SIGMOID_LOGIT_RANGE = 60.0, 6.0
RELATIVE_SLACK, MISMATCH_FACTOR = 1e-5, 8
"""A proof must leave a margin of (RELATIVE_SLACK + MISMATCH_FACTOR × the largest mismatch) × the logits' magnitude."""
MAX_MISMATCH = 1e-3
"""The largest mismatch between the model's scores and the network's, over their magnitude, that counts as rounding."""


class TracedModel:
    """The constructor raises ``UnsupportedModelError`` if one trace cannot represent ``model``."""

    zscore: NormMap | None

    def __init__(self, model: Adapter, x: Tensor, batch_size: int = sys.maxsize) -> None:
        self.model, self.batch_size, sample = model, batch_size, x[[0, -1][:batch_size]]
        with translate_tracing_errors():
            if is_random(lambda: model(sample)):
                raise UnsupportedModelError("the model's output is random")
            if x[0].numel() > MAX_LAYER_SIZE:
                raise UnsupportedModelError(f"examples of {x[0].numel():,} values are too large for bounds")
            if model.no_gradient_reason or model.access == "labels":
                cause = model.no_gradient_reason or "it returns only labels"
                raise UnsupportedModelError(f"the model cannot be traced, since {cause}")
            nodes = trace_model(model, sample)
            self.logits, self.logit_range = _find_logits(nodes[-1])
            """The second is how far below the top logit the scores still resolve one, after a softmax or sigmoid."""
            self.input_node, self.zscore = find_zscore(find_ancestors(self.logits, nodes)) or (nodes[0], None)
            """The input, or the output of its z-score and that z-score's norm map."""
        self.nodes = [
            node for node in find_ancestors(self.logits, nodes, self.input_node) if node is not self.input_node
        ]
        has_float32 = any(node.dtype in (torch.float32, torch.complex64) for node in nodes)
        self.prototype = torch.empty(0, dtype=torch.float32 if has_float32 else torch.float64, device=x.device)
        """An empty tensor with the model's dtype and device."""
        self.affine_cache: dict[Node, tuple[dict[Node, Any], Tensor]] = {}
        """The Jacobians and the bias of each affine node, which every method's lowering needs."""


class RoundingEstimator:
    """Compares a lowered network's float64 logits with the model's scores, and keeps the largest mismatch."""

    def __init__(self, traced: TracedModel) -> None:
        self.traced, self.max_mismatch = traced, 0.0

    def compute_slack(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return the margin that a proof must leave for each example. It is NaN where a score is not finite."""
        traced, logit_range = self.traced, self.traced.logit_range
        scores = torch.cat([traced.model(batch).scores.double() for batch in x.split(traced.batch_size)])
        min_magnitude = torch.finfo(traced.prototype.dtype).tiny ** 0.3  # below it, a squared decrease underflows
        magnitude = logits.abs().amax(1).clamp(min=min_magnitude if logit_range == math.inf else 1)
        magnitude = magnitude.maximum(magnitude.nanmedian())
        actual, expected = ((z - z.amax(1, keepdim=True)).clamp(min=-logit_range) for z in (logits, scores))
        mismatch = (actual - expected).abs().amax(1) / magnitude
        self.max_mismatch = max(self.max_mismatch, float(mismatch.nan_to_num(0, 0).max()))
        if self.max_mismatch > MAX_MISMATCH:
            raise UnsupportedModelError(
                f"the model's scores differ from those of its trace by {self.max_mismatch:.1%}, so it is stateful, "
                "depends on its batch, rounds coarsely or computes outside torch"
            )
        slack = magnitude * (RELATIVE_SLACK + MISMATCH_FACTOR * self.max_mismatch)
        return slack.where(mismatch.isfinite(), torch.nan)


@contextmanager
def translate_tracing_errors() -> Iterator[None]:
    """The user's code runs under the tracer, and its operators are run again to lower them. Both may raise anything."""
    try:
        yield
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"the model cannot be traced ({type(error).__name__}: {error})") from error


def _find_logits(scores: Node) -> tuple[Node, float]:
    """Return the input of any final softmax or sigmoid, which preserve the classes' order, and its logit range."""
    node = inner = scores.skip_reshapes()
    if node.op == "log":
        inner = node["self"].skip_reshapes()
        if inner.op == "clamp" and inner["max"] is None and isinstance(inner["min"], float) and inner["min"] < 1e-30:
            inner = inner["self"].skip_reshapes()
    if inner.op == ("_softmax" if node.op == "log" else "_log_softmax") and inner.shape[inner["dim"]] == inner.size:
        logits, logit_range = _find_logits(inner["self"])
        return logits, min(logit_range, SOFTMAX_LOGIT_RANGE)
    if node.op == "log" and inner.op == "cat" and inner.size == len(inner.inputs) == 2:
        negative, positive = (column.skip_reshapes() for column in inner.inputs)
        is_complement = negative.op == "rsub" and negative["other"] == negative["alpha"] == 1
        if is_complement and negative.inputs[0].skip_reshapes() is positive and positive.op == "sigmoid":
            return positive["self"], SIGMOID_LOGIT_RANGE
    return scores, math.inf
