"""A sum of decision trees as a torch module: exact at relaxation width 0, and smooth above it.

The relaxation replaces every split by a sigmoid, as in Lucic et al., "FOCUS: flexible optimizable counterfactual
explanations for tree ensembles" (2022). Unlike there, a subtree that an example reaches with a negligible probability
is replaced by its mean, so the cost grows with the depth of a tree and not with its node count.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shaketable.models.translation import RELAXATION_WIDTH

MIN_PROBABILITY = 0.02
"""The relaxation does not descend into a subtree that an example reaches with a lower probability."""
MAX_CHUNK_PAIRS = 2**16
"""The number of (example, tree) pairs per chunk. Only one chunk at a time holds memory for the backward pass."""
MAX_SAMPLE_SIZE = 64
"""The number of examples from which the scales of the splits are estimated."""
MAX_THRESHOLD = 1e30
"""A split with a larger threshold only separates missing values from all others, and is not relaxed."""

Array = NDArray[Any]


class Tree(NamedTuple):
    """Arrays with one entry per node. Node 0 is the root, and an example goes left if its feature <= ``threshold``."""

    left: Array
    """The index of the left child, or -1 in a leaf."""
    right: Array
    feature: Array
    threshold: Array
    missing_goes_left: Array
    value: Array
    """Shaped (nodes, outputs). Only the rows of leaves are read."""
    missing_value: Array | float = np.nan
    """A value that counts as missing, in addition to NaN."""

    def assign_output(self, index: int, output_count: int) -> "Tree":
        """Return this single-output tree as one that adds to output ``index`` of ``output_count``."""
        return self._replace(value=self.value * (np.arange(output_count) == index))


class TreeEnsemble(nn.Module):
    """Maps (examples, features) to (examples, outputs): ``offset`` plus the sum of the leaves that an example reaches.

    ``sample`` is a batch of inputs, which sets the scale of every split. Without it, the thresholds do.
    ``input_dtype`` is the precision to which the library rounds its input before it compares. ``roots`` is for
    the nodes of all trees in one ``Tree``.
    """

    is_relaxable = True
    roots: Tensor
    branches: Tensor
    is_split: Tensor
    feature: Tensor
    threshold: Tensor
    missing_goes_left: Tensor
    missing_value: Tensor
    value: Tensor
    difference: Tensor
    offset: Tensor
    scale: Tensor

    def __init__(
        self,
        trees: Sequence[Tree],
        sample: Tensor | None = None,
        offset: Array | float = 0.0,
        input_dtype: torch.dtype = torch.float64,
        roots: Array | None = None,
    ) -> None:
        super().__init__()
        sizes = [len(tree.left) for tree in trees]
        starts = np.cumsum([0, *sizes[:-1]])
        roots = starts if roots is None else roots
        trees = [tree._replace(missing_value=np.broadcast_to(tree.missing_value, len(tree.left))) for tree in trees]
        nodes = Tree._make(map(np.concatenate, zip(*trees, strict=True)))
        is_split = nodes.left >= 0
        branches = np.stack([nodes.left, nodes.right], 1).astype(np.int64) + np.repeat(starts, sizes)[:, None]
        branches = np.where(is_split[:, None], branches, np.arange(len(is_split))[:, None])  # a leaf leads to itself
        value, levels = nodes.value.astype(np.float64), [roots[is_split[roots]]]
        while len(levels[-1]):
            children = np.unique(branches[levels[-1]])
            levels.append(children[is_split[children]])
            if len(levels) > max(sizes):
                raise ValueError("the nodes of a tree form a cycle")
        for level in reversed(levels):
            value[level] = value[branches[level]].mean(1)
        self.depth, self.input_dtype = len(levels) - 1, input_dtype
        self.has_missing_value = not np.isnan(nodes.missing_value).all()
        arrays = {
            "roots": roots,
            "branches": branches,
            "is_split": is_split,
            "feature": np.where(is_split, nodes.feature, 0).astype(np.int64),
            "threshold": nodes.threshold.astype(np.float64),
            "missing_goes_left": nodes.missing_goes_left.astype(bool),
            "missing_value": np.asarray(nodes.missing_value, np.float64),
            "value": value,
            "difference": (value[branches[:, 1]] - value[branches[:, 0]]).astype(np.float32),
            "offset": np.asarray(offset, np.float64),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))
        self.register_buffer("scale", self._estimate_scales(sample))

    def forward(self, x: Tensor) -> Tensor:
        x, width = x.flatten(1), RELAXATION_WIDTH.get()
        chunks = x.split(max(1, MAX_CHUNK_PAIRS // len(self.roots)))
        if not width:
            zero = x[:, :0].sum(1, keepdim=True)  # keeps the result in the autograd graph
            return (torch.cat([self._sum_leaves(chunk.detach()) for chunk in chunks]) + self.offset).to(x.dtype) + zero
        sums = [checkpoint(self._sum_relaxed, chunk, width, use_reentrant=False) for chunk in chunks[:-1]]
        return (torch.cat([*sums, self._sum_relaxed(chunks[-1], width)]) + self.offset).to(x.dtype)

    def _sum_leaves(self, x: Tensor) -> Tensor:
        x, nodes = x.to(self.input_dtype).double(), self.roots.expand(len(x), -1)
        for _ in range(self.depth):
            values = x.gather(1, self.feature.take(nodes))
            goes_left = values <= self.threshold.take(nodes)
            if (is_missing := self._find_missing(values, nodes)).any():
                goes_left = self.missing_goes_left.take(nodes).where(is_missing, goes_left)
            nodes = self.branches.take(2 * nodes + ~goes_left)
        return F.embedding_bag(nodes, self.value, mode="sum")

    def _sum_relaxed(self, x: Tensor, width: float) -> Tensor:
        """Descend one level at a time, with a list of (example, node, probability) that stays sorted by example.

        The value of a split is the mean of its children's, so each split adds its deviation from that mean.
        """
        starts, roots = torch.arange(len(x), device=x.device), self.roots[self.is_split[self.roots]]
        examples, nodes = starts.repeat_interleave(len(roots)), roots.repeat(len(x))
        total = self.value[self.roots].sum(0) + x[:, :0].sum(1, keepdim=True)
        probability = x.new_ones(len(nodes), dtype=self.difference.dtype)
        may_be_missing, flat = self.has_missing_value or bool(x.isnan().any()), x.flatten()
        while len(nodes):
            values = flat.index_select(0, examples * x.shape[1] + self.feature.index_select(0, nodes))
            distance = (values - self.threshold.index_select(0, nodes)).to(probability)
            distance = distance / (width * self.scale.index_select(0, nodes))
            if may_be_missing:
                missing_distance = torch.where(self.missing_goes_left[nodes], -torch.inf, torch.inf)
                distance = missing_distance.where(self._find_missing(values, nodes), distance)
            deviation = probability * _compute_soft_sign(distance) / 2
            offsets = torch.searchsorted(examples, starts)
            total = total + F.embedding_bag(nodes, self.difference, offsets, mode="sum", per_sample_weights=deviation)

            # Subtracting the minimum keeps the result continuous where a subtree is first entered.
            half = probability / 2 - MIN_PROBABILITY
            probability = torch.stack([half - deviation, half + deviation], 1).flatten() / (1 - MIN_PROBABILITY)
            nodes = self.branches.index_select(0, nodes).flatten()
            indices = (self.is_split.index_select(0, nodes) & (probability > 0)).nonzero()[:, 0]
            nodes, probability = nodes.index_select(0, indices), probability.index_select(0, indices)
            examples = examples.index_select(0, indices >> 1)
        return total

    def _find_missing(self, values: Tensor, nodes: Tensor) -> Tensor:
        return values.isnan() | (values == self.missing_value.take(nodes)) if self.has_missing_value else values.isnan()

    def _estimate_scales(self, sample: Tensor | None) -> Tensor:
        """Return, per node, the median distance of its feature from its threshold.

        It is near the standard deviation for a Gaussian feature. Unlike that, it also suits a feature such as a band
        power, whose classes differ by orders of magnitude.
        """
        scale = torch.zeros_like(self.threshold)
        indices = (self.is_split & (self.threshold.abs() < MAX_THRESHOLD)).nonzero()[:, 0]
        features, counts = self.feature[indices].unique(return_counts=True)
        groups = indices[self.feature[indices].argsort()].split(counts.tolist())
        for feature, nodes in zip(features.tolist(), groups, strict=True):
            threshold = self.threshold[nodes]
            values = threshold if sample is None else sample.detach().flatten(1)[:, feature].to(threshold)
            values = values.sort().values[:: -(-len(values) // MAX_SAMPLE_SIZE)]
            distance = (values - threshold[:, None]).abs()
            median = distance.where(distance > 0, torch.nan).nanmedian(1).values
            scale[nodes] = median.where(median.isfinite(), threshold.abs())
        return scale.float().where(scale > 1e-30, 1)


def _compute_soft_sign(distance: Tensor) -> Tensor:
    """Return a sigmoid from -1 to 1. Its tails are polynomial, so a distant split keeps a gradient."""
    distance = distance.clamp(-1e6, 1e6)
    return distance * (distance.square() + 4).rsqrt()
