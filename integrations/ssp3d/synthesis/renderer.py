"""The batch renderer: deformed labelled shapes to images with ground-truth cameras."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssp3d.geometry.surfaces import QUANTIZATION_LEVELS
from ssp3d.images.crop import OBJECT_MARGIN
from ssp3d.runtime.rng import RandomGenerator
from ssp3d.synthesis.corruption import add_lighting_noise, corrupt_images
from ssp3d.synthesis.random_fields import (
    RandomFieldSampler,
    premultiply_alpha,
    resample_images,
    unpremultiply_alpha,
)
from ssp3d_layers import Camera, Deformation, Fragments, cell_centres, rasterize_points

_RASTER_SIZE = 128  # a surface has about one point per pixel at this size
_PALETTE_SIZE = 128
# Standard deviations of a crop's log size, for ground-truth masks and for corrupted ones.
_CLEAN_CROP_JITTER, _CORRUPTED_CROP_JITTER = 0.012, 0.03
_UNALIGNED_SCALE_RANGE, _UNALIGNED_MAX_SHIFT = (0.9, 1.8), 0.15


class RenderedBatch(NamedTuple):
    """Synthetic images and their ground truth."""

    images: Tensor  # (B, 4, S, S), RGBA in [0, 1]
    cameras: Tensor  # (B, 7), the fields of `Camera`
    coordinates: Tensor  # (B, 4, S, S), as in `Truth`


def render_batch(
    surfaces: Tensor,
    deformation: Deformation,
    cameras: Tensor,
    sampler: RandomFieldSampler,
    texture_probability: float = 0.0,
) -> RenderedBatch:
    """Render uncorrupted RGBA images, each cropped to its object.

    Args:
        surfaces: `(B, 9, K)` uint8, the points' positions, normals and colors.
        deformation: applied to the points.
        cameras: `(B, 7)`. The crop replaces their zoom and shift.
        sampler: the source of randomness, and of the image size.
        texture_probability: of procedural textures and extreme exposures.
    """
    points = deform_points(surfaces, deformation)
    fragments = rasterize_points(points, cameras, _RASTER_SIZE, OBJECT_MARGIN)
    normal_transforms = Camera.from_tensor(cameras).compute_axes() * deformation.signs.mT
    coverage = fragments.mask.float()
    if 2 * sampler.size <= _RASTER_SIZE:  # only the silhouette needs supersampling
        fragments, coverage = _downsample_fragments(fragments), F.avg_pool2d(coverage, 2)
    positions = fragments.gather(points)
    colors = _shade_fragments(
        fragments, positions, surfaces, normal_transforms, texture_probability, sampler.rng
    )
    box_coordinates = positions / deformation.extents[..., None, None]
    channels = torch.cat([colors * coverage, coverage, box_coordinates * coverage], dim=1)
    if channels.shape[-1] != sampler.size:
        channels = F.interpolate(channels, sampler.size, mode="bilinear", antialias=True)
    images = add_lighting_noise(unpremultiply_alpha(channels[:, :4]), sampler)
    return RenderedBatch(images, fragments.cameras, channels[:, 3:])


def deform_points(points: Tensor, deformation: Deformation) -> Tensor:
    """Map quantized `points` `(B, ≥3, K)` to deformed positions `(B, 3, K)` in [-1, 1]."""
    lookup_tables = deformation.at(cell_centres(QUANTIZATION_LEVELS, points.device))
    return lookup_tables.gather(2, points[:, :3].long())


def simulate_photos(
    batch: RenderedBatch,
    corruption_probability: float,
    is_unaligned: Tensor,
    distractors: Tensor,
    sampler: RandomFieldSampler,
) -> RenderedBatch:
    """Corrupt some images, then crop each around its new mask and update its ground truth.

    Args:
        batch: the output of `render_batch`.
        corruption_probability: of applying `corrupt_images` to an image.
        is_unaligned: `(B,)`, the images that get a random crop, like a photo without a mask.
        distractors: `(B, 4, S, S)`, RGBA images of other objects.
        sampler: the source of randomness.
    """
    rng, count, images = sampler.rng, sampler.count, batch.images
    is_corrupted = rng.bernoulli(corruption_probability, count, 1)
    if corruption_probability:
        corrupted = corrupt_images(images, distractors, sampler)
        images = torch.where(is_corrupted[..., None, None], corrupted, images)
    half_size, center = _compute_square_crops(images[:, 3] > 0.25, sampler)
    jitter_std = torch.where(is_corrupted, _CORRUPTED_CROP_JITTER, _CLEAN_CROP_JITTER)
    jitter = rng.normal(count, 3) * jitter_std
    random_scale = rng.uniform(*_UNALIGNED_SCALE_RANGE, count, 1)
    random_center = rng.uniform(-1, 1, count, 2) * _UNALIGNED_MAX_SHIFT
    scale = torch.where(is_unaligned[:, None], random_scale, half_size * jitter[:, :1].exp())
    center = torch.where(is_unaligned[:, None], random_center, center + 0.7 * jitter[:, 1:])

    visibility = (images[:, 3:] / (batch.coordinates[:, :1] + 1e-4)).clamp(max=1)
    channels = torch.cat([premultiply_alpha(images), batch.coordinates * visibility], dim=1)
    image_scale, (x, y) = scale.view(-1, 1, 1, 1), center.T.reshape(2, -1, 1, 1, 1)
    channels = resample_images(channels, sampler.x * image_scale + x, sampler.y * image_scale + y)
    viewpoints, zoom, shift, roll = batch.cameras.split((3, 1, 2, 1), dim=1)
    cameras = torch.cat([viewpoints, zoom / scale, (shift - center) / scale, roll], dim=1)
    return RenderedBatch(unpremultiply_alpha(channels[:, :4]), cameras, channels[:, 4:])


def _compute_square_crops(masks: Tensor, sampler: RandomFieldSampler) -> tuple[Tensor, Tensor]:
    """Return the half-size `(B, 1)` and the center `(B, 2)` of each mask's crop."""
    is_occupied = torch.stack([masks.any(1), masks.any(2)], dim=1)
    low = torch.where(is_occupied, sampler.x, 1).amin(2)
    high = torch.where(is_occupied, sampler.x, -1).amax(2)
    half_size = (high - low + 2 / sampler.size).amax(1, keepdim=True) * OBJECT_MARGIN / 2
    return half_size.clamp(min=0.3), (low + high) / 2


def _downsample_fragments(fragments: Fragments) -> Fragments:
    """Keep one pixel of each 2 × 2 block, a covered one if there is any."""
    indices, nearness = fragments.indices[..., ::2, ::2], fragments.nearness[..., ::2, ::2]
    for row, column in (1, 1), (0, 1), (1, 0):
        is_covered, pixels = nearness > 0, (..., slice(row, None, 2), slice(column, None, 2))
        indices = torch.where(is_covered, indices, fragments.indices[pixels])
        nearness = torch.where(is_covered, nearness, fragments.nearness[pixels])
    return fragments._replace(indices=indices, nearness=nearness)


def _shade_fragments(
    fragments: Fragments,
    positions: Tensor,
    surfaces: Tensor,
    normal_transforms: Tensor,
    texture_probability: float,
    rng: RandomGenerator,
) -> Tensor:
    """Return colors `(B, 3, H, W)` under a random material and light.

    `normal_transforms` `(B, 3, 3)` maps the surfaces' normals to camera coordinates.
    """
    count, size, coverage = len(positions), positions.shape[-1], fragments.mask.float()
    attributes = fragments.gather(surfaces[:, 3:]).flatten(2).float()  # (B, 6, H * W)
    normals = (normal_transforms / 127) @ (attributes[:, :3] - 128)
    normals *= normals[:, 2:].sign()  # a mesh's winding order may be inconsistent

    def blur_map(values: Tensor) -> Tensor:
        pooled = F.avg_pool2d(F.avg_pool2d(values, size // 16), 3, 1, 1)
        return F.interpolate(pooled, size, mode="bilinear")

    # Screen-space ambient occlusion: how far a pixel lies behind its neighborhood.
    mean_nearness = blur_map(fragments.nearness) / (blur_map(coverage) + 1e-3)
    occlusion = ((mean_nearness - fragments.nearness) * 4).clamp(0, 1).flatten(2)
    positions = positions.flatten(2)
    albedo = _sample_albedo(attributes[:, 3:] / 255, positions, rng)
    if texture_probability:
        albedo = _add_block_texture(albedo, positions, occlusion, texture_probability, rng)
    colors = _apply_lighting(albedo, normals, rng)
    colors = colors * (1 - occlusion * rng.uniform(0, 0.7, count, 1, 1))
    if texture_probability:
        strengths = rng.uniform(0.5, 0.85, 2, count, 1, 1)
        is_applied = rng.bernoulli(texture_probability / 6, 2, count, 1, 1)
        overexposure, underexposure = strengths * is_applied
        colors = (colors + (1 - colors) * overexposure) * (1 - underexposure)
    return colors.unflatten(2, (size, size))


def _sample_albedo(mesh_colors: Tensor, positions: Tensor, rng: RandomGenerator) -> Tensor:
    """Return `mesh_colors` `(B, 3, P)`, or two random colors in their pattern or in stripes."""
    count, gray = len(mesh_colors), mesh_colors.mean(1, keepdim=True)
    tint = rng.normal(count, 2, 3) * rng.uniform(0, 0.35, count, 1, 1)
    palette = (rng.uniform(0.04, 1, count, 2, 1) * tint.exp()).clamp(max=1)
    wood_palette = palette.sort(2, descending=True).values  # red ≥ green ≥ blue
    palette = torch.where(rng.bernoulli(0.35, count, 2, 1), wood_palette, palette)
    # Sparse frequencies align most stripes with the axes, like the parts of manufactured objects.
    frequencies = rng.normal(count, 1, 3) * 2.5 * rng.bernoulli(0.45, count, 1, 3)
    stripes = (frequencies @ positions + rng.uniform(0, 2 * math.pi, count, 1, 1)).sin()
    has_colors = gray.amax(2, keepdim=True) > gray.amin(2, keepdim=True)
    variant = rng.uniform(0, 1, count, 1, 1) + ~has_colors
    blend_logits = torch.where(
        variant < 0.6,
        (gray - gray.mean(2, keepdim=True)) * 12,
        stripes * 30 - 60 * rng.bernoulli(0.6, count, 1, 1),
    )
    recolored = palette[:, 0, :, None].lerp(palette[:, 1, :, None], blend_logits.sigmoid())
    return torch.where(variant < 0.3, 0.08 + 0.92 * mesh_colors, recolored)


def _add_block_texture(
    albedo: Tensor, positions: Tensor, occlusion: Tensor, probability: float, rng: RandomGenerator
) -> Tensor:
    """Add axis-aligned blocks, of low contrast like panels or opaque like books on a shelf.

    Their edges are cues to the camera's angles, as on real objects.
    """
    count = len(albedo)
    frequencies = rng.uniform(math.log(0.4), math.log(14), count, 3, 1).exp()
    x, y, z = (positions * frequencies + rng.uniform(0, 1, count, 3, 1)).floor().split(1, dim=1)
    indices = (x + 17 * y + 59 * z).long() & _PALETTE_SIZE - 1
    chroma = rng.normal(count, 3, _PALETTE_SIZE) * rng.uniform(0, 0.8, count, 1, 1)
    pattern = (rng.normal(count, 1, _PALETTE_SIZE) + chroma).gather(2, indices.expand(-1, 3, -1))
    contrast = 0.35 * rng.uniform(0, 1, count, 1, 1) ** 2 * rng.bernoulli(probability, count, 1, 1)
    is_selected = rng.normal(count, 1, _PALETTE_SIZE) > rng.uniform(0, 1.5, count, 1, 1)
    concavity = (occlusion * 6 - 0.3).clamp(0, 1)
    alpha = torch.where(rng.bernoulli(0.5, count, 1, 1), concavity, is_selected.gather(2, indices))
    alpha = alpha * rng.bernoulli(0.6 * probability, count, 1, 1)
    return (albedo * (1 + contrast * pattern)).lerp(0.42 + 0.28 * pattern, alpha).clamp(0, 1)


def _apply_lighting(albedo: Tensor, normals: Tensor, rng: RandomGenerator) -> Tensor:
    """Apply Blinn-Phong shading with one random directional light."""
    count = len(albedo)
    light = rng.normal(count, 1, 3) * 0.5
    light[..., 1] -= 0.7  # y points down, so the light is above
    light[..., 2] += 0.6
    light = F.normalize(light, dim=2)
    halfway = light.clone()
    halfway[..., 2] += 1
    specular = (F.normalize(halfway, dim=2) @ normals).clamp(min=0).square().square().square()
    ambient, gloss = rng.uniform(0.25, 0.85, count, 1, 1), rng.uniform(-0.2, 0.25, count, 1, 1)
    diffuse = ambient + (1.1 - ambient) * (light @ normals).clamp(min=0)
    return albedo * diffuse + specular * gloss.clamp(min=0)
