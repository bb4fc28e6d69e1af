"""Shaded rendering of batches of voxel grids, on their own device."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d_layers.camera import Camera, cell_centres
from ssp3d_layers.checks import as_cubes, as_occupied, require_positive, require_shape
from ssp3d_layers.projection import sample_rays

_APPEARANCE_SHAPES = (), (2, 3), (4,), (3,), (), ()  # of each field, after the batch axis


class Appearance(NamedTuple):
    """The surface, material and lighting of each shape in a batch.

    Args:
        level: `(B,)` occupancy of the isosurface; higher is thinner.
        colors: `(B, 2, 3)` RGB.
        pattern: `(B, 4)` wave vector and phase of the bands that alternate the two colors.
        light: `(B, 3)` direction to the light: right, up, towards the eye.
        ambient: `(B,)` fraction of ambient light.
        gloss: `(B,)` specular intensity.

    >>> Appearance.random(5, torch.device("cpu")).colors.shape
    torch.Size([5, 2, 3])
    """

    level: Tensor
    colors: Tensor
    pattern: Tensor
    light: Tensor
    ambient: Tensor
    gloss: Tensor

    @classmethod
    def create_default(cls, count: int, device: torch.device) -> Self:
        """Create a matte blue appearance, lit from the upper left.

        Args:
            count: the batch size B.
            device: the fields' device.

        Returns:
            Float32 fields of batch size B.
        """

        def repeat_values(*values: float) -> Tensor:
            return (
                torch.tensor(values, dtype=torch.float32, device=device)
                .expand(count, -1)
                .squeeze(1)
            )

        colors = repeat_values(0.45, 0.62, 0.85)[:, None].expand(-1, 2, -1)
        return cls(
            repeat_values(0.5),
            colors,
            repeat_values(0, 0, 0, 0),
            repeat_values(-0.5, 0.7, 0.7),
            repeat_values(0.3),
            repeat_values(0),
        )

    @classmethod
    def random(
        cls, count: int, device: torch.device, generator: torch.Generator | None = None
    ) -> Self:
        """Sample random appearances.

        Args:
            count: the batch size B.
            device: the fields' device.
            generator: the random number generator; by default, the global one.

        Returns:
            Float32 fields of batch size B.
        """

        def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
            return torch.empty(count, *shape, dtype=torch.float32, device=device).uniform_(
                low, high, generator=generator
            )

        def sample_normal(*shape: int) -> Tensor:
            return torch.randn(
                count, *shape, dtype=torch.float32, device=device, generator=generator
            )

        tint = sample_normal(2, 3) * sample_uniform(0, 0.3, 1, 1)
        colors = (sample_uniform(0.1, 0.95, 2, 1) * tint.exp()).clamp(max=1)
        colors = torch.where(sample_uniform(0, 1, 1, 1) < 0.4, colors[:, :1], colors)
        # The parts of manufactured objects mostly meet in axis-aligned planes.
        waves = sample_normal(3) * 2.5 * (sample_uniform(0, 1, 3) < 0.45)
        light = sample_normal(3) * 0.45
        light[:, 1:] += 0.75
        return cls(
            level=sample_uniform(0.45, 0.7),
            colors=colors,
            pattern=torch.cat([waves, sample_uniform(0, 2 * math.pi, 1)], dim=1),
            light=light,
            ambient=sample_uniform(0.15, 0.65),
            gloss=sample_uniform(-0.3, 0.3).clamp(min=0),
        )


@torch.no_grad()
def render_voxels(
    grids: Tensor, cameras: Tensor, size: int = 64, appearance: Appearance | None = None
) -> Tensor:
    """Render shapes as shaded images.

    Args:
        grids: `(B, N, N, N)` or `(B, 1, N, N, N)`, occupied above 0.5.
        cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
        size: the image's side in pixels.
        appearance: by default, matte blue.

    Returns:
        RGBA `(B, 4, size, size)` in [0, 1], without gradient.

    >>> cameras = torch.tensor([[0.0, 0.0, 0.0, 0.5, 0.0, 0.0]])  # orthographic, at half size
    >>> render_voxels(torch.ones(1, 8, 8, 8), cameras, size=4)[0, 3, 1]  # a row's alpha
    tensor([0., 1., 1., 0.])
    """
    require_positive(size=size)
    occupancy = as_occupied(as_cubes(grids, "grids")).float()
    camera = Camera.from_tensor(cameras, len(occupancy))
    if not len(occupancy):
        return occupancy.new_zeros(0, 4, size, size)
    if appearance is None:
        appearance = Appearance.create_default(len(occupancy), occupancy.device)
    for name, values, shape in zip(Appearance._fields, appearance, _APPEARANCE_SHAPES, strict=True):
        require_shape(values, f"appearance.{name}", len(occupancy), *shape)
    # On a CPU, small chunks keep the ray samples in the cache.
    chunk_size = (
        max(1, 2**20 // (size * size * occupancy.shape[1] * 2))
        if occupancy.is_cpu
        else len(occupancy)
    )
    hits = [
        _find_surface_points(
            occupancy[part], Camera.from_tensor(cameras[part]), size, appearance.level[part]
        )
        for part in (
            slice(start, start + chunk_size) for start in range(0, len(occupancy), chunk_size)
        )
    ]
    points, coverage = (torch.cat(parts) for parts in zip(*hits, strict=True))
    return torch.cat(
        [_shade_points(points, _compute_normals(occupancy, points), camera, appearance), coverage],
        dim=1,
    )


class VoxelRenderer(nn.Module):
    """`render_voxels` as a module.

    Args:
        size: the image's side in pixels.

    >>> VoxelRenderer(6)(torch.ones(1, 8, 8, 8), torch.ones(1, 6)).shape
    torch.Size([1, 4, 6, 6])
    """

    def __init__(self, size: int = 64) -> None:
        super().__init__()
        require_positive(size=size)
        self.size = size

    def forward(
        self, grids: Tensor, cameras: Tensor, appearance: Appearance | None = None
    ) -> Tensor:
        """Render shapes.

        Args:
            grids: `(B, N, N, N)` or `(B, 1, N, N, N)`, occupied above 0.5.
            cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
            appearance: by default, matte blue.

        Returns:
            RGBA `(B, 4, size, size)` in [0, 1].
        """
        return render_voxels(grids, cameras, self.size, appearance)


def aim_cameras(grids: Tensor, cameras: Tensor, margin: float = 1.15) -> Tensor:
    """Fit each camera's zoom and shifts to its shape's silhouette.

    Args:
        grids: `(B, N, N, N)` or `(B, 1, N, N, N)`, occupied above 0.5.
        cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
        margin: the ratio of the image's size to the silhouette's.

    Returns:
        Cameras in the shape of `cameras`.

    >>> orthographic = torch.tensor([[0.0, 0.0, 0.0, 1.0, 0.0, 0.0]])
    >>> aim_cameras(torch.ones(1, 8, 8, 8), orthographic, margin=2)[:, 3]  # the zoom
    tensor([0.5000])
    """
    occupancy = as_occupied(as_cubes(grids, "grids"))
    camera, resolution = Camera.from_tensor(cameras, len(occupancy)), occupancy.shape[1]
    centers = cell_centres(resolution, occupancy.device)
    # Only the top and bottom of a column of voxels can touch the silhouette's bounding box.
    ranks = torch.arange(1, resolution + 1, device=occupancy.device, dtype=torch.int16)[:, None]
    top, bottom = (occupancy * ranks).amax(2), (occupancy * ranks.flip(0)).amax(2)  # (B, X, Z)
    heights = (torch.stack([top - 1, resolution - bottom], dim=1) * 2 + 1).float() / resolution - 1
    endpoints = torch.stack(torch.broadcast_tensors(centers[:, None], heights, centers), dim=1)
    coordinates, _ = camera.project_unframed(endpoints.flatten(2))  # (B, 2, 2 * X * Z)
    is_empty = (top == 0).flatten(1).repeat(1, 2)[:, None]
    low = coordinates.masked_fill(is_empty, math.inf).amin(2).nan_to_num(posinf=-1)
    high = coordinates.masked_fill(is_empty, -math.inf).amax(2).nan_to_num(neginf=1)
    return camera.fit_framing(low - 1 / resolution, high + 1 / resolution, margin).to_tensor()


def _find_surface_points(
    occupancy: Tensor, camera: Camera, size: int, level: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each ray's first surface point `(B, 3, H, W)`, and its pixel's coverage."""
    values, first, stride = sample_rays(occupancy, camera, size, dense=True)
    count, level = values.shape[1], level.view(-1, 1, 1, 1)
    peak = values.amax(1, keepdim=True)
    pixels_per_voxel = camera.zoom.view(-1, 1, 1, 1) * size / occupancy.shape[1]
    coverage = ((peak - level) * pixels_per_voxel.clamp(min=1.5) * 1.5 + 0.5).clamp(0, 1)

    level = torch.minimum(level, peak * 0.99)  # a grazing ray still needs a color
    reverse_indices = torch.arange(count, 0, -1, device=values.device, dtype=values.dtype)
    inside = (values - level).sign_().mul_(reverse_indices.view(-1, 1, 1))
    index = (count - inside.amax(1, keepdim=True)).long().clamp(1, count - 1)
    after, before = values.gather(1, index), values.gather(1, index - 1)
    overshoot = ((after - level) / (after - before).clamp(min=1e-3)).clamp(0, 1)
    return first + stride * (index - overshoot), coverage


def _compute_normals(occupancy: Tensor, points: Tensor) -> Tensor:
    """Return the normalized outward Sobel gradient of the occupancy at each point."""
    smoothed = F.pad(occupancy, (2,) * 6)
    for axis in (1, 2, 3):
        length = smoothed.shape[axis] - 1
        smoothed = smoothed.narrow(axis, 0, length) + smoothed.narrow(axis, 1, length)
    resolution = smoothed.shape[1]
    # `smoothed` is sampled at voxel corners, padded by one; differences are half a voxel further.
    scale = occupancy.shape[1] / (resolution - 1)
    center = (points * scale).flip(1).permute(0, 2, 3, 1)[:, None]
    offsets = torch.eye(3, dtype=points.dtype, device=points.device).flip(1).view(3, 1, 1, 3) / (
        resolution - 1
    )
    sampling_grid = torch.cat([center - offsets, center + offsets], dim=1)
    samples = F.grid_sample(smoothed[:, None], sampling_grid, align_corners=True)
    behind, ahead = samples[:, 0].chunk(2, 1)
    return _normalize_vectors(behind - ahead)


def _shade_points(
    points: Tensor, normals: Tensor, camera: Camera, appearance: Appearance
) -> Tensor:
    def compute_dot_product(field: Tensor, direction: Tensor) -> Tensor:
        return (field * direction[..., None, None]).sum(1, keepdim=True)

    def as_image(values: Tensor) -> Tensor:
        return values.view(len(points), -1, 1, 1)

    right, down, back = camera.compute_axes().unbind(1)
    light = _normalize_vectors(
        (appearance.light[..., None] * torch.stack([right, -down, back], dim=1)).sum(1)
    )
    bands = (
        compute_dot_product(points, appearance.pattern[:, :3]) + as_image(appearance.pattern[:, 3])
    ).sin()
    albedo = as_image(appearance.colors[:, 0]).lerp(
        as_image(appearance.colors[:, 1]), (bands * 30).sigmoid()
    )
    diffuse = compute_dot_product(normals, light).clamp(min=0)
    highlight = (
        compute_dot_product(normals, _normalize_vectors(light + back))
        .clamp(min=0)
        .square()
        .square()
        .square()
    )
    illumination = as_image(appearance.ambient) + (1 - as_image(appearance.ambient)) * diffuse
    return (albedo * illumination + as_image(appearance.gloss) * highlight).clamp(0, 1)


def _normalize_vectors(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-8).rsqrt()
