"""Checking that both sides of the training benchmarks compute one function of the same weights."""

import paper_code
import torch
from bench import BenchmarkInputs
from our_code import build_paper_settings
from torch import Tensor

from ssp3d_layers import PrototypeBank

_TOLERANCE = 1e-6


def require_same_function(inputs: BenchmarkInputs, resolution: int) -> None:
    """Give our generator the paper's weights, and compare outputs and gradients in float64."""
    torch.manual_seed(0)
    theirs = paper_code.Generator(inputs, resolution)
    ours = build_paper_settings(resolution).network.build_network(resolution)
    ours.prior.bank.load_state_dict(PrototypeBank(theirs.prototypes).state_dict())
    pairs = list(zip(ours.double().parameters(), theirs.double().parameters(), strict=True))
    for our_weight, their_weight in pairs:
        our_weight.data.copy_(their_weight.view(our_weight.shape))

    images = torch.randn(2, 3, 224, 224, dtype=torch.float64)
    shapes = ours(images).sigmoid(), theirs(images[:, None])
    for shape in shapes:
        shape.square().sum().backward()
    gradients = (torch.cat([pair[side].grad.flatten() for pair in pairs]) for side in (0, 1))
    for name, error in (
        ("outputs", _compute_relative_error(*shapes)),
        ("gradients", _compute_relative_error(*gradients)),
    ):
        if not error < _TOLERANCE:
            raise AssertionError(f"at {resolution}³ the {name} differ by {error:.1e} of their norm")


def _compute_relative_error(ours: Tensor, theirs: Tensor) -> float:
    return float(((ours - theirs).norm() / theirs.norm()).detach())
