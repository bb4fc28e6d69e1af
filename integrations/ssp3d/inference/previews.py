"""Rendering preview images of predictions."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ssp3d.geometry.meshes import Mesh, compute_area_vectors
from ssp3d.geometry.pinhole import PinholeCamera
from ssp3d.images.preprocessing import composite_on_background, to_float
from ssp3d.inference.inputs import THUMBNAIL_SIZE, InputImage, to_pinhole_camera
from ssp3d.rendering.rasterizer import rasterize_mesh
from ssp3d.runtime.io import write_atomically
from ssp3d_layers import render_voxels

_TILE_SIZE = 128
_PREVIEW_CAMERA = (0.7, 0.45, 0.2, 0.6, 0.0, -0.05)  # fixed, so that all shapes have one scale
_LIGHT_DIRECTION = np.array([-0.35, -0.6, -0.72])  # in camera coordinates
_DEFAULT_COLOR, _OVERLAY_COLOR = (0.75, 0.75, 0.75), (0.2, 0.75, 1.0)
_OVERLAY_OPACITY = 0.6


def write_preview(path: Path, *batches: Tensor) -> None:
    """Write a row of tiles for each batch of uint8 crops or boolean voxel grids."""
    rows = [
        _render_grids(batch.cpu())
        if batch.dtype == torch.bool
        else _composite_on_white(batch.cpu(), _TILE_SIZE)
        for batch in batches
    ]
    _write_tiles(path, rearrange(torch.stack(rows), "row column c h w -> column row h w c").numpy())


def write_overlays(
    path: Path,
    mesh: Mesh,
    colors: np.ndarray | None,
    images: Sequence[InputImage],
    cameras: Sequence[PinholeCamera] | None,
) -> None:
    """Write a column for each image: its mask, its crop, and the mesh overlaid on it.

    The last column shows the mesh from three azimuths, starting at that of the first image.
    """
    white, columns = np.ones((THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)), []
    for index, image in enumerate(images):
        thumbnail, overlay = np.asarray(image.thumbnail) / 255, white
        if cameras:
            camera = image.to_thumbnail_camera(cameras[index])
            rendering = _render_mesh(mesh, _OVERLAY_COLOR, camera, thumbnail)
            overlay = thumbnail + _OVERLAY_OPACITY * (rendering - thumbnail)
        crop = _composite_on_white(image.crop[None], THUMBNAIL_SIZE)[0].permute(1, 2, 0).numpy()
        columns.append([thumbnail, crop, overlay])

    azimuth, *other_parameters = _PREVIEW_CAMERA
    if cameras:
        x, _, z = -cameras[0].extrinsics[2, :3]  # the direction to the camera
        azimuth = math.atan2(z, x)
    window, size = (THUMBNAIL_SIZE / 2, THUMBNAIL_SIZE / 2, THUMBNAIL_SIZE), white.shape[:2]
    orbit_cameras = [
        to_pinhole_camera(
            torch.tensor([azimuth + n * math.tau / 3, *other_parameters]), window, size
        )
        for n in range(3)
    ]
    mesh_colors = _DEFAULT_COLOR if colors is None else colors
    columns.append([_render_mesh(mesh, mesh_colors, camera, white) for camera in orbit_cameras])
    _write_tiles(path, np.array(columns))


def _render_grids(grids: Tensor) -> Tensor:
    cameras = torch.tensor([_PREVIEW_CAMERA] * len(grids))
    return composite_on_background(render_voxels(grids, cameras, _TILE_SIZE), 1.0)


def _render_mesh(
    mesh: Mesh, colors: np.ndarray | Sequence[float], camera: PinholeCamera, background: np.ndarray
) -> np.ndarray:
    """Render the shaded mesh on an `(H, W, 3)` background."""
    fragments, image = rasterize_mesh(mesh, camera), background.copy()
    corners = mesh.faces[fragments.faces]
    normals = compute_area_vectors(mesh.vertices[corners]) @ camera.extrinsics[:, :3].T
    shading = 0.55 + 0.5 * np.abs(normals @ _LIGHT_DIRECTION) / np.linalg.norm(normals, axis=1)
    corner_colors = np.broadcast_to(colors, mesh.vertices.shape)[corners]
    pixels = np.einsum("pk,pkc,p->pc", fragments.weights, corner_colors, shading)
    image[fragments.rows, fragments.columns] = pixels
    return image.clip(0, 1)


def _composite_on_white(crops: Tensor, size: int) -> Tensor:
    return composite_on_background(F.interpolate(to_float(crops), size, mode="bilinear"), 1.0)


def _write_tiles(path: Path, tiles: np.ndarray) -> None:
    image = rearrange(tiles, "column row h w c -> (row h) (column w) c")
    with write_atomically(path) as temporary_path:
        Image.fromarray((image * 255).round().astype(np.uint8)).save(temporary_path)
