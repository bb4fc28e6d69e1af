"""Camera estimation by a small auxiliary network."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d_layers.camera_head import CameraHead, CameraPrediction
from ssp3d_layers.checks import require_positive, require_shape

_INPUT_SIZE, _WIDTHS, _FEATURE_DIM = 64, (24, 48, 64, 96), 256


class CameraFinder(nn.Module):
    """A small CNN that predicts each image's camera.

    Train it with `CameraLoss` on rendered images. Its cameras then let a `SilhouetteLoss` train
    any network, without changes to that network's layers.

    Args:
        channels: the images' channel count.

    >>> import torch
    >>> CameraFinder()(torch.rand(2, 3, 100, 100)).cameras.shape
    torch.Size([2, 7])
    """

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        require_positive(channels=channels)
        self.channels = channels
        layers: list[nn.Module] = []
        for in_width, out_width in pairwise((channels, *_WIDTHS)):
            convolution = nn.Conv2d(in_width, out_width, 4, stride=2, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(out_width), nn.ReLU()]
        cell_count = (_INPUT_SIZE >> len(_WIDTHS)) ** 2
        projection = nn.Flatten(), nn.Linear(_WIDTHS[-1] * cell_count, _FEATURE_DIM), nn.ReLU()
        self.encoder, self.head = nn.Sequential(*layers, *projection), CameraHead(_FEATURE_DIM)

    def forward(self, images: Tensor) -> CameraPrediction:
        """Predict cameras.

        Args:
            images: `(B, channels, H, H)` of any size. They are pooled to 64 pixels.

        Returns:
            `(B, 7)` cameras and `(B, 24)` azimuth logits.
        """
        require_shape(images, "images", "B", self.channels, "H", "W")
        return self.head(self.encoder(F.adaptive_avg_pool2d(images, _INPUT_SIZE)))
