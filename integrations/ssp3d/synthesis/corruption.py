"""Occlusion, segmentation errors and other photo effects, for RGBA `(B, 4, S, S)` in [0, 1]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssp3d.synthesis.random_fields import (
    RandomFieldSampler,
    premultiply_alpha,
    resample_images,
    resample_rgba,
    unpremultiply_alpha,
)
from ssp3d_layers import dilate, erode

OOD_CATEGORY = -2  # the category of an out-of-distribution image

_MIN_REMAINING_AREA = 0.2  # a corruption that leaves a smaller fraction of the mask is skipped
_NEIGHBOR_PROBABILITY = 0.55


def corrupt_images(images: Tensor, distractors: Tensor, sampler: RandomFieldSampler) -> Tensor:
    """Occlude the objects, and add false positives and false negatives to their masks.

    Args:
        images: `(B, 4, S, S)`.
        distractors: `(B, 4, S, S)`, another object for each image.
        sampler: the source of randomness.
    """
    distractors, bernoulli = premultiply_alpha(distractors), sampler.bernoulli
    colors, full_mask = _add_neighbors(images, distractors, sampler).split((3, 1), dim=1)
    patches = _apply_random_shift(distractors, sampler.uniform(0.25, 0.7), 0.3, sampler)
    patches = patches * bernoulli(0.7)
    clutter = patches[:, :3] + (1 - patches[:, 3:]) * sampler.sample_clutter()
    clutter = torch.where(bernoulli(0.12), sampler.uniform(0.92, 1), clutter)  # a white backdrop
    speckles = (sampler.sample_noise(7) * 8).sigmoid()
    occlusion = torch.maximum(sampler.sample_blob(0.6) * bernoulli(0.45), speckles * bernoulli(0.2))
    colors = colors.lerp(clutter, occlusion)

    radius, region = max(1, sampler.size // 32), ((sampler.sample_noise(3) + 0.4) * 5).sigmoid()
    opened = dilate(erode(full_mask, radius), radius)  # removes thin parts
    mask = full_mask.lerp(opened, region * bernoulli(0.25))
    row_hull = torch.minimum(full_mask.cummax(3).values, full_mask.flip(3).cummax(3).values.flip(3))
    closed = torch.where(bernoulli(0.4), row_hull, erode(dilate(full_mask, 2 * radius), 2 * radius))
    border_blob = sampler.sample_blob(0.5) * dilate(full_mask, 2 * radius)
    expanded = mask.maximum(closed * region.flip(3) * bernoulli(0.4))
    expanded = expanded.maximum(border_blob * bernoulli(0.4))
    colors = clutter.lerp(colors, mask / expanded.clamp(min=1e-3))

    mask = _erase_regions(expanded, sampler)
    return torch.cat(
        [colors, torch.where(_has_enough_area(mask, full_mask), mask, full_mask)], dim=1
    )


def add_lighting_noise(images: Tensor, sampler: RandomFieldSampler) -> Tensor:
    """Multiply the colors by low-frequency illumination and high-frequency grain."""
    grain = sampler.sample_noise(24) * 0.3 * sampler.uniform(0, 1) ** 3
    colors = images[:, :3] * (1 + sampler.sample_noise(5) * sampler.uniform(0, 0.2) + grain)
    return torch.cat([colors.clamp(0, 1), images[:, 3:]], dim=1)


def sharpen_images(images: Tensor, sampler: RandomFieldSampler) -> Tensor:
    """Apply an unsharp mask, since resampling blur would distinguish renderings from photos."""
    colors, mask = images.split((3, 1), dim=1)
    blurred = unpremultiply_alpha(F.avg_pool2d(premultiply_alpha(images), 3, 1, 1))[:, :3]
    colors = colors + (colors - blurred) * sampler.uniform(0.5, 3)
    return torch.cat([colors, (mask - 0.5) * sampler.uniform(1.2, 2.5) + 0.5], dim=1).clamp(0, 1)


def generate_ood_images(images: Tensor, sampler: RandomFieldSampler) -> Tensor:
    """Return `images` warped and rotated, or as the texture of an irregular ellipse."""
    angle, amplitude = sampler.uniform(-3.1, 3.1), sampler.uniform(0.08, 0.25)
    x = 1.2 * sampler.x + sampler.sample_noise(5, mode="bicubic") * amplitude
    y = 1.2 * sampler.y + sampler.sample_noise(5, mode="bicubic") * amplitude
    u, v = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
    warped = resample_rgba(images, u, v)
    texture = sampler.sample_clutter()
    for layer in resample_rgba(images, v, u), resample_rgba(images, -u, -v), warped:
        texture = texture.lerp(layer[:, :3], layer[:, 3:])
    is_unwarped = sampler.bernoulli(0.2)
    x, y = torch.where(is_unwarped, sampler.x, x), torch.where(is_unwarped, sampler.y, y)
    distance = (x / sampler.uniform(0.4, 0.95)).square() + (y / sampler.uniform(0.6, 0.95)).square()
    ellipse = ((1 - distance + sampler.sample_noise(14) * sampler.uniform(0, 0.25)) * 60).sigmoid()
    mask = torch.where(
        sampler.bernoulli(0.6), ellipse, warped[:, 3:].maximum(ellipse * sampler.bernoulli(0.4))
    )
    return torch.cat([texture, mask], dim=1)


def _add_neighbors(images: Tensor, distractors: Tensor, sampler: RandomFieldSampler) -> Tensor:
    """Composite a premultiplied distractor behind the object or over it, or subtract its mask."""
    objects, variant = premultiply_alpha(images), sampler.uniform(0, 1)
    neighbors = _apply_random_shift(distractors, sampler.uniform(1, 2.4), 0.7, sampler)
    neighbors = neighbors * sampler.bernoulli(_NEIGHBOR_PROBABILITY)
    occluded = objects * (1 - neighbors[:, 3:]) + neighbors * (variant < 0.7)
    composite = torch.where(variant < 0.45, objects + neighbors * (1 - objects[:, 3:]), occluded)
    is_valid = _has_enough_area(composite[:, 3:], objects[:, 3:])
    return unpremultiply_alpha(torch.where(is_valid, composite, objects))


def _erase_regions(mask: Tensor, sampler: RandomFieldSampler) -> Tensor:
    """Erase a low blob, any blob, speckles, the bottom and a border strip, each at random."""
    bernoulli = sampler.bernoulli
    mask = mask * (1 - sampler.sample_blob(0.6, min_y=-0.3) * bernoulli(0.45))
    mask *= 1 - sampler.sample_blob(0.4) * bernoulli(0.3)
    mask *= 1 - ((sampler.sample_noise(10) - 0.6) * 6).sigmoid() * bernoulli(0.15)
    mask *= 1 - ((sampler.y - sampler.uniform(-0.2, 0.5)) * 20).sigmoid() * bernoulli(0.1)
    coordinate = torch.where(bernoulli(0.5), sampler.x, sampler.y) * (1 - 2 * bernoulli(0.5))
    mask *= ~((coordinate > sampler.uniform(0.45, 0.85)) & bernoulli(0.2))
    blurred = (mask + F.avg_pool2d(mask, 3, 1, 1)) / 2
    return torch.where(
        bernoulli(0.4), ((blurred - sampler.uniform(0.35, 0.6)) * 5 + 0.5).clamp(0, 1), mask
    )


def _has_enough_area(mask: Tensor, original: Tensor) -> Tensor:
    return mask.sum((2, 3), keepdim=True) > _MIN_REMAINING_AREA * original.sum((2, 3), keepdim=True)


def _apply_random_shift(
    images: Tensor, downscale: Tensor, max_shift: float, sampler: RandomFieldSampler
) -> Tensor:
    x = (sampler.x - sampler.uniform(-max_shift, max_shift)) * downscale
    y = (sampler.y - sampler.uniform(-max_shift, max_shift)) * downscale
    return resample_images(images, x, y)
