"""Silhouette consistency: supervision of an unlabelled shape by its image's mask."""

from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d_layers.camera import Camera
from ssp3d_layers.checks import (
    LOGITS_HINT,
    as_cubes,
    require_positive,
    require_probabilities,
    require_shape,
    require_tensor,
)
from ssp3d_layers.iou_loss import soft_iou
from ssp3d_layers.morphology import dilate, erode
from ssp3d_layers.projection import sample_rays
from ssp3d_layers.reduction import average_losses

_MIN_THIN_COVERAGE = 0.2  # as a fraction of a pixel
_NEUTRAL_COVERAGE = 0.5  # against this, the soft IoU barely depends on a pixel's occupancy


def project_silhouettes(occupancy: Tensor, cameras: Tensor, size: int = 32) -> Tensor:
    """Compute the maximum occupancy along each pixel's ray.

    Args:
        occupancy: `(B, N, N, N)` or `(B, 1, N, N, N)` in [0, 1].
        cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
        size: the image's side in pixels.

    Returns:
        Float32 `(B, size, size)`, with gradients for the grids and the cameras.

    >>> import torch
    >>> cameras = torch.tensor([[0.0, 0.0, 0.0, 0.5, 0.0, 0.0]])  # orthographic, at half size
    >>> project_silhouettes(torch.ones(1, 8, 8, 8), cameras, size=4)[0].int().tolist()
    [[0, 0, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0]]
    """
    grids = as_cubes(occupancy, "occupancy")
    camera = Camera.from_tensor(cameras, len(grids))
    if not len(grids):  # an empty result that stays in the autograd graph
        return (grids.float().sum() + cameras.sum()).expand(0, size, size)
    return sample_rays(grids.float(), camera, size).values.amax(1)


def silhouette_loss(
    occupancy: Tensor,
    cameras: Tensor,
    masks: Tensor,
    weights: Tensor | None = None,
    *,
    size: int = 32,
    from_logits: bool = False,
    validate_args: bool = True,
) -> Tensor:
    """Compute one minus the soft IoU of each projected grid with its mask.

    Args:
        occupancy: `(B, N, N, N)` or `(B, 1, N, N, N)` probabilities, or logits with `from_logits`.
        cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
        masks: `(B, H, H)` or `(B, 1, H, H)` in [0, 1].
        weights: `(B,)`, such as 0 for an image without a mask. They are detached.
        size: the side in pixels at which silhouettes and masks are compared.
        from_logits: apply a sigmoid to `occupancy`.
        validate_args: check the value ranges, which synchronizes with the device.

    Returns:
        The weighted mean over the batch.

    >>> import torch
    >>> silhouette_loss(torch.zeros(1, 8, 8, 8), torch.ones(1, 6), torch.ones(1, 32, 32))
    tensor(1.)
    """
    occupancy = as_cubes(occupancy, "occupancy")
    images = masks.squeeze(1) if masks.ndim == 4 else masks
    if images.shape != (len(occupancy), images.shape[-1], images.shape[-1]):
        raise ValueError(
            f"masks has shape {tuple(masks.shape)}; expected ({len(occupancy)}, H, H)."
        )
    if weights is not None and weights.shape != (len(images),):
        raise ValueError(f"weights has shape {tuple(weights.shape)}; expected ({len(images)},).")
    if validate_args:
        require_probabilities(masks, "masks")
        if not from_logits:
            require_probabilities(occupancy, "occupancy", LOGITS_HINT)
    silhouettes = project_silhouettes(
        occupancy.float().sigmoid() if from_logits else occupancy, cameras, size
    )
    losses = 1 - soft_iou(silhouettes, F.adaptive_avg_pool2d(images[:, None].float(), size))
    return average_losses(losses if weights is None else losses * weights.detach())


def spare_thin_parts(masks: Tensor, size: int = 32) -> Tensor:
    """Make masks neutral about the thickness of their thin parts.

    A real leg covers a fraction of a voxel's silhouette, so a loss against its plain mask erases
    it. Here the pixels around any part narrower than 1.5 pixels become at least 0.5.

    Args:
        masks: `(B, H, H)` or `(B, 1, H, H)` in [0, 1].
        size: the result's side in pixels, as passed to the loss.

    Returns:
        Float32 `(B, 1, size, size)`.

    >>> import torch
    >>> leg = torch.zeros(1, 8, 8)
    >>> leg[:, :, 2] = 0.5
    >>> spare_thin_parts(leg, size=4)[0, 0, 0].tolist()
    [0.25, 0.5, 0.0, 0.0]
    """
    require_tensor(masks, "masks")
    require_positive(size=size)
    images = masks[:, None] if masks.ndim == 3 else masks
    require_shape(images, "masks", "B", 1, "H", "W")
    coverage = F.adaptive_avg_pool2d(images.float(), 2 * size)
    is_thin = coverage - dilate(erode(coverage, 1), 1) > _MIN_THIN_COVERAGE
    return F.avg_pool2d(coverage.maximum(dilate(_NEUTRAL_COVERAGE * is_thin.float(), 1)), 2)


class VoxelProjection(nn.Module):
    """`project_silhouettes` as a module.

    Args:
        size: the image's side in pixels.

    >>> import torch
    >>> VoxelProjection(4)(torch.ones(1, 8, 8, 8), torch.ones(1, 6)).shape
    torch.Size([1, 4, 4])
    """

    def __init__(self, size: int = 32) -> None:
        super().__init__()
        require_positive(size=size)
        self.size = size

    def forward(self, occupancy: Tensor, cameras: Tensor) -> Tensor:
        """Project grids.

        Args:
            occupancy: `(B, N, N, N)` or `(B, 1, N, N, N)` in [0, 1].
            cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.

        Returns:
            Float32 `(B, size, size)` silhouettes.
        """
        return project_silhouettes(occupancy, cameras, self.size)


class SilhouetteLoss(nn.Module):
    """`silhouette_loss` as a module.

    Args:
        size: the side in pixels at which silhouettes and masks are compared.
        from_logits: apply a sigmoid to the grids.
        validate_args: check the value ranges, which synchronizes with the device.

    >>> import torch
    >>> SilhouetteLoss(4)(torch.zeros(1, 8, 8, 8), torch.ones(1, 6), torch.ones(1, 4, 4))
    tensor(1.)
    """

    def __init__(
        self, size: int = 32, from_logits: bool = False, validate_args: bool = True
    ) -> None:
        super().__init__()
        require_positive(size=size)
        self.size, self.from_logits, self.validate_args = size, from_logits, validate_args

    def forward(
        self, occupancy: Tensor, cameras: Tensor, masks: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Compute the loss.

        Args:
            occupancy: `(B, N, N, N)` or `(B, 1, N, N, N)` probabilities or logits.
            cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
            masks: `(B, H, H)` or `(B, 1, H, H)` in [0, 1].
            weights: `(B,)` sample weights.

        Returns:
            The weighted mean over the batch.
        """
        return silhouette_loss(
            occupancy,
            cameras,
            masks,
            weights,
            size=self.size,
            from_logits=self.from_logits,
            validate_args=self.validate_args,
        )
