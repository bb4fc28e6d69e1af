"""The batch renderer against the ray caster, and the consistency of its ground truth."""

import math

import numpy as np
import pytest
import torch
import trimesh
from scipy import ndimage, stats
from torch.nn import functional as F

from ssp3d.config.settings import HAND_HELD
from ssp3d.geometry.mesh_files import read_mesh
from ssp3d.geometry.operations import voxelise
from ssp3d.geometry.surfaces import sample_mesh_surface
from ssp3d.models.boxed.poses import encode_poses, lift_into_box
from ssp3d.rendering.ray_caster import MeshCamera, MeshRenderer
from ssp3d.runtime.rng import RandomGenerator
from ssp3d.synthesis.camera_sampling import ViewpointBuffer, build_cameras, sample_viewpoints
from ssp3d.synthesis.random_fields import RandomFieldSampler, resample_rgba
from ssp3d.synthesis.renderer import deform_points, render_batch, simulate_photos
from ssp3d_layers import Camera, RandomDeformation

BATCH_SIZE = 12


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return build_table(tmp_path_factory.mktemp("mesh"), 0.25)


def build_table(directory, top_min_y):
    """A chiral table, with three legs that are a third of a voxel thick."""
    leg_positions = (-0.45, -0.25), (0.45, -0.25), (0.45, 0.25)
    parts = [trimesh.creation.box(bounds=[(-0.5, top_min_y, -0.3), (0.5, 0.3, 0.3)])]
    parts += [
        trimesh.creation.box(bounds=[(x, -0.3, z), (x + 0.01, top_min_y, z + 0.01)])
        for x, z in leg_positions
    ]
    path = directory / "table.stl"
    trimesh.util.concatenate(parts).export(path)
    mesh = read_mesh(path)
    renderer = MeshRenderer(mesh)
    arrays = sample_mesh_surface(mesh, renderer), voxelise(mesh, 32), voxelise(mesh, 64)
    return renderer, *(torch.from_numpy(np.stack([array] * BATCH_SIZE)) for array in arrays)


def render_undeformed(table, viewpoints, size):
    _, surfaces, grids, _ = table
    identity = RandomDeformation(0, 0).sample(grids)
    cameras = build_cameras(viewpoints, torch.linspace(-0.3, 0.3, BATCH_SIZE))
    sampler = RandomFieldSampler(RandomGenerator(0), BATCH_SIZE, size)
    return render_batch(surfaces, identity, cameras, sampler)


def test_silhouette_matches_ray_caster_including_thin_legs(table):
    viewpoints = sample_viewpoints(HAND_HELD, BATCH_SIZE, RandomGenerator(1))
    images, cameras, _ = render_undeformed(table, viewpoints, 64)
    sampler = RandomFieldSampler(RandomGenerator(0), 1, 64)
    for image, camera in zip(images[::3], cameras[::3].tolist(), strict=True):
        azimuth, elevation, perspective, zoom, x, y, roll = camera
        # Half the zoom keeps the shifted object inside the image.
        angles = {"azimuth": azimuth, "elevation": elevation, "roll": roll}
        view = MeshCamera(
            **{name: math.degrees(angle) for name, angle in angles.items()},
            distance=0.5 / perspective,
            lens=zoom / perspective / 4,
        )
        ray_cast = torch.from_numpy(table[0].render(view, 128)).permute(2, 0, 1)[None] / 255
        expected = resample_rgba(
            ray_cast, (sampler.x - x).view(1, 1, 1, -1) / 2, (sampler.y - y) / 2
        )[0, 3]
        assert (image[3] - expected).abs().sum() < 0.35 * expected.sum()
        assert (image[3][expected > 0.3] > 0).float().mean() > 0.98


def test_deformed_grid_matches_deformed_surface(tmp_path):
    # A face exactly between two voxels would fill both.
    _, surfaces, grids, solids = build_table(tmp_path, 0.258)
    deformation = RandomDeformation(0.2, 0.3).sample(grids, RandomGenerator(2).generator)
    deformation = deformation.mirrored(torch.tensor([0, 2, -1] * 4))
    indices = ((deform_points(surfaces, deformation) + 1) * 16).long().clamp(0, 31)
    surface_voxels = torch.zeros_like(grids)
    surface_voxels[(torch.arange(BATCH_SIZE)[:, None], *indices.unbind(1))] = True
    surface_voxels = torch.from_numpy(
        np.stack([ndimage.binary_fill_holes(grid) for grid in surface_voxels])
    )
    targets = deformation.apply(solids, 32).bool()
    # The 64³ grid quantizes a face to a quarter of a voxel, so some move to an adjacent voxel.
    assert 0.85 < targets.sum() / surface_voxels.sum() < 1.2
    for grids_a, grids_b in (surface_voxels, targets), (targets, surface_voxels):
        assert (grids_a <= F.max_pool3d(grids_b.float(), 3, 1, 1)).all()
        assert (grids_a & grids_b).sum() > 0.75 * grids_a.sum()


@pytest.mark.parametrize("corruption_probability", [0.0, 1.0])
def test_camera_is_updated_for_new_crop(table, corruption_probability):
    """The top face of the ground-truth box must project into the mask."""
    viewpoints = sample_viewpoints(HAND_HELD, BATCH_SIZE, RandomGenerator(3))
    viewpoints[:, 1] = 0.6
    clean, is_unaligned = (
        render_undeformed(table, viewpoints, 64),
        torch.arange(BATCH_SIZE) % 2 == 0,
    )
    sampler = RandomFieldSampler(RandomGenerator(4), BATCH_SIZE, 64)
    images, cameras, _ = simulate_photos(
        clean, corruption_probability, is_unaligned, clean.images.flip(0), sampler
    )
    poses = encode_poses(cameras, torch.tensor([1, 0.6, 0.6]).expand(BATCH_SIZE, 3))
    masks = lift_into_box(images[:, 3:], poses, 12)[0].view(BATCH_SIZE, 12, 12, 12)
    top_coverage = masks[:, 1:-1, -1, 1:-1].mean((1, 2))
    assert 0 <= images.min() <= images.max() <= 1
    if corruption_probability:
        assert top_coverage.min() < 0.9 and top_coverage.mean() > 0.6
    else:
        assert top_coverage.min() > 0.97 and masks[:, :, 0].mean() < 0.3


@pytest.mark.parametrize("size", [64, 96])
def test_coordinates_project_onto_their_pixels(table, size):
    _, surfaces, grids, _ = table
    rng = RandomGenerator(5)
    sampler, mirror_axes = RandomFieldSampler(rng, BATCH_SIZE, size), torch.tensor([0, 2, -1] * 4)
    deformation = RandomDeformation(0.3, 0.3).sample(grids, rng.generator).mirrored(mirror_axes)
    cameras = build_cameras(
        sample_viewpoints(HAND_HELD, BATCH_SIZE, rng), rng.normal(BATCH_SIZE) / 5
    )
    clean = render_batch(surfaces, deformation, cameras, sampler, texture_probability=1.0)
    batch = simulate_photos(
        clean, 0.5, rng.bernoulli(0.5, BATCH_SIZE), clean.images.flip(0), sampler
    )
    coverage, moments = batch.coordinates.flatten(2).split((1, 3), dim=1)
    projected, _ = Camera.from_tensor(batch.cameras).project(
        moments / coverage, deformation.extents
    )
    pixels = torch.stack(torch.broadcast_tensors(sampler.x, sampler.y)).flatten(1)
    errors = (projected - pixels).norm(dim=1)[coverage[:, 0] > 0.9] * size / 2
    assert len(errors) > 1000 and errors.quantile(0.95) < 1
    assert (coverage <= batch.images[:, 3:].flatten(2) + 1e-3).all()


def test_elevation_distribution_is_triangular():
    elevations = sample_viewpoints(HAND_HELD, 2000, RandomGenerator(0))[:, 1].rad2deg()
    low, high = HAND_HELD.elevation
    expected = stats.triang((HAND_HELD.usual_elevation - low) / (high - low), low, high - low)
    assert stats.kstest(elevations, expected.cdf).pvalue > 0.01


def test_viewpoint_buffer_samples_by_category():
    buffer, viewpoints = ViewpointBuffer(), torch.full((300, 3), 9.0)
    categories = torch.arange(300) % 3
    assert torch.equal(
        buffer.resample_viewpoints(viewpoints, categories, 1, RandomGenerator(0)), viewpoints
    )
    buffer.update(torch.tensor([[1.0, 0.2, 0.2], [4.0, 0.6, 0.2]]), torch.tensor([0, 1]))
    azimuth = buffer.resample_viewpoints(viewpoints, categories, 1, RandomGenerator(0))[:, 0].view(
        100, 3
    )
    assert azimuth.mean(0).tolist() == pytest.approx([1, 4, 9], abs=0.1)
    assert (
        30
        < (
            buffer.resample_viewpoints(viewpoints, categories, 0.25, RandomGenerator(0))[:, 0] != 9
        ).sum()
        < 70
    )
