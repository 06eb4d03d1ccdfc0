"""An exact change of input coordinates that makes the bounds of a dense network under an L2 budget cheaper.

A first layer of m neurons reads only the m-dimensional space of its rows. The support function of an L2 ball, or of
its image under a z-score, depends only on inner products between weights in that space and the window's direction. An
isometry into m + 2 coordinates preserves them, so every backward pass ends in m + 2 inputs instead of a whole window.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import helmert
from scipy.sparse import csr_array
from torch import Tensor

from shaketable.proofs.input_region import InputRegion, SphericalCap
from shaketable.proofs.network import INPUT, Network, WeightMatrix
from shaketable.threats.ball import L2Ball

MIN_REDUCTION = 2
"""The minimum ratio of inputs to first-layer neurons at which the coordinates are changed."""


@dataclass(frozen=True)
class RowSpace:
    network: Network
    """The network in the new coordinates. It bounds deviations, and cannot evaluate a signal."""
    basis: Tensor
    """(inputs, m): orthonormal columns whose span contains the first layer's rows, centred if there is a z-score."""
    embedding: Tensor
    """(m + 1, m + 2): orthonormal rows that sum to zero, so that the centring in ``SphericalCap`` changes nothing.
    The last is for the component of a window's direction that is orthogonal to ``basis``."""

    @classmethod
    def from_network(cls, network: Network) -> "RowSpace | None":
        """Return None unless only the first layer reads the input, and is dense and narrow."""
        first, *others = network.affine_maps
        if first.matrices.keys() != {INPUT} or any(INPUT in affine.matrices for affine in others):
            return None
        rows = first.matrices[INPUT].exact
        if not isinstance(rows, np.ndarray) or rows.shape[1] < MIN_REDUCTION * (len(rows) + 2):
            return None
        basis, triangle = np.linalg.qr((rows - rows.mean(1, keepdims=True) if network.zscore else rows).T)
        embedding, device = helmert(len(rows) + 2), network.prototype.device
        matrix = WeightMatrix(csr_array(triangle.T @ embedding[:-1]), network.prototype)
        reduced = replace(network, affine_maps=[first._replace(matrices={INPUT: matrix}), *others])
        return cls(reduced, torch.from_numpy(basis).to(device), torch.from_numpy(embedding).to(device))

    def transform_region(self, region: InputRegion) -> InputRegion | None:
        """Return ``region`` in the new coordinates. None unless it is one unmasked L2 ball or one window's cap."""
        ball, example_count, size = region.ball, len(region.ball), self.embedding.shape[1]
        if type(ball) is not L2Ball or ball.radius.numel() != example_count:
            return None
        if ball.band is not None or ball.channels is not None:
            return None
        small_ball = L2Ball(ball.x.new_zeros(example_count, size), ball.radius.reshape(-1, 1))
        region = replace(region, ball=small_ball, box_radius=region.l2_radius[:, None].expand(-1, size))
        if not isinstance(region, SphericalCap):
            return region
        if ball.x.shape[1:-1].numel() != 1:
            return None
        direction = region.direction.flatten(1).double()
        coordinates = direction @ self.basis
        remainder = (direction - coordinates @ self.basis.T).norm(dim=1, keepdim=True)
        return replace(
            region,
            direction=(torch.cat([coordinates, remainder], 1) @ self.embedding).to(region.direction),
            tangential_gain=region.tangential_gain.flatten(1),
            max_inward=region.max_inward.flatten(1),
            max_outward=region.max_outward.flatten(1),
        )
