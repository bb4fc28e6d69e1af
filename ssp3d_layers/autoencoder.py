"""The 3D autoencoder whose features are clustered into prototypes (appendix §2)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssp3d_layers.checks import Resolution, as_grid_size
from ssp3d_layers.voxel_encoder import PAPER_WIDTHS, VoxelEncoder

LEARNING_RATE = 1e-3
ENCODING_BATCH_SIZE = 16


class VoxelAutoencoder(nn.Module):
    """A `VoxelEncoder` and four transposed convolutions: grids to logits of the same shape."""

    def __init__(
        self, resolution: Resolution, widths: Sequence[int] = PAPER_WIDTHS, channels: int = 1
    ) -> None:
        super().__init__()
        self.encoder = VoxelEncoder(resolution, widths, channels)
        layers: list[nn.Module] = [nn.Unflatten(1, (widths[3], 2, 2, 2))]
        for in_width, out_width in pairwise((widths[3], widths[1], widths[0], 8)):
            layers += [
                nn.ConvTranspose3d(in_width, out_width, 4, stride=2, padding=1, bias=False),
                nn.BatchNorm3d(out_width),
                nn.ReLU(),
            ]
        layers.append(nn.ConvTranspose3d(8, channels, 4, stride=2, padding=1))
        self.decoder = nn.Sequential(*layers)

    def forward(self, grids: Tensor) -> Tensor:
        logits = self.decoder(self.encoder(grids))
        size = as_grid_size(self.encoder.resolution)
        if logits.shape[2:] != size:
            logits = F.interpolate(logits, size, mode="trilinear")
        return logits if grids.ndim == 5 else logits[:, 0]


def train_autoencoder(
    grids: Tensor,
    *,
    steps: int,
    batch_size: int,
    widths: Sequence[int],
    seed: int,
    device: torch.device,
) -> VoxelAutoencoder:
    """Train on (N, [C,] X, Y, Z) grids in [0, 1], preserving the global random state."""
    with (
        torch.random.fork_rng(devices=[]),
        # Under the caller's no_grad nothing would train, and the caller's autocast would reuse its
        # cached copies of the first step's weights.
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.device("cpu"),
    ):
        channels = grids.shape[1] if grids.ndim == 5 else 1
        model = VoxelAutoencoder(tuple(grids.shape[-3:]), widths, channels).float()
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPUs too
        for module in model.modules():  # in float32, so that the default dtype has no effect
            if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
                module.reset_parameters()
        model.to(device)
        model.decoder.to(memory_format=torch.channels_last_3d)
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
        for _ in range(steps):
            batch = grids[torch.randperm(len(grids))[:batch_size]].to(device).float()
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(batch), batch).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def encode_in_batches(encoder: VoxelEncoder, grids: Tensor, indices: Tensor) -> Tensor:
    """Return float32 CPU features of `grids[indices]`, converting one batch at a time."""
    device = next(encoder.parameters()).device
    with torch.autocast(device.type, enabled=False):
        batches = indices.split(ENCODING_BATCH_SIZE)
        return torch.cat([encoder(grids[batch].to(device)).cpu() for batch in batches])
