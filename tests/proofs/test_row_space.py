"""Bounds in the row space of the first layer equal those in the input's coordinates."""

import pytest
import torch
from torch import nn

import shaketable as st
from shaketable.core.seeding import seed_generators
from shaketable.models.adapter import Adapter
from shaketable.models.features import WindowNorm
from shaketable.proofs.input_region import InputRegion, SphericalCap
from shaketable.proofs.network import INPUT, lower_model
from shaketable.proofs.row_space import RowSpace
from shaketable.proofs.traced_model import TracedModel


def build_problem(threat, channel_count=1, normalize=False, rank=6):
    """Return the network, its row space, and the input region of five windows with an offset."""
    with seed_generators(0):
        x, first = 1 + torch.randn(5, channel_count, 40), nn.Linear(40 * channel_count, 6)
        first.weight.data = torch.randn(6, rank) @ (0.5 + torch.randn(rank, 40 * channel_count))
        model = nn.Sequential(*[WindowNorm()] * normalize, nn.Flatten(), first, nn.ReLU(), nn.Linear(6, 3)).eval()
    network, ball = lower_model(TracedModel(Adapter(model, x), x, 8)), threat.around(x)
    arguments = ball, network.prototype
    region = SphericalCap.from_zscore(network.zscore, *arguments) if normalize else InputRegion.from_ball(*arguments)
    return network, RowSpace.from_network(network), region


@pytest.mark.parametrize("rank", [2, 6])
@pytest.mark.parametrize(("channel_count", "normalize"), [(1, False), (1, True), (2, False)])
def test_row_space_preserves_support_function(channel_count, normalize, rank):
    network, row_space, region = build_problem(st.L2(2.0), channel_count, normalize, rank)
    weights = torch.randn(5, 7, 6, generator=torch.Generator().manual_seed(0))
    original, reduced = (item.affine_maps[0].matrices[INPUT] for item in (network, row_space.network))
    expected, transformed = (
        region.concretize_bound(original.propagate_weights(weights)),
        row_space.transform_region(region),
    )
    actual = transformed.concretize_bound(reduced.propagate_weights(weights))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    row_support = region.concretize_bound(original.propagate_weights(torch.eye(6).expand(5, -1, -1)))
    assert (reduced.propagate_radii(transformed.box_radius) >= row_support).all()


@pytest.mark.parametrize(
    ("threat", "channel_count", "normalize"),
    [
        (st.Linf(0.1), 1, False),
        (st.SNR(20), 2, False),
        (st.L2(1.0), 2, True),
        (st.L2(1.0, channels=(0,)), 2, False),
        (st.L2(1.0, band=(100, 200), rate=1000), 1, False),
    ],
)
def test_row_space_refuses_regions_that_depend_on_coordinates(threat, channel_count, normalize):
    _, row_space, region = build_problem(threat, channel_count, normalize)
    assert row_space.transform_region(region) is None
