import pytest
import torch
from torch.testing import assert_close

from ssp3d_layers import Appearance, aim_cameras, rasterize_points, render_voxels


def make_orbit_cameras(count, zoom=1.0):
    """Return slightly rolled cameras at azimuths one radian apart."""
    cameras = torch.tensor([0, 0.45, 0.3, zoom, 0, 0, 0.1]).repeat(count, 1)
    cameras[:, 0] = torch.arange(count) + 0.3
    return cameras


def make_chiral_grids(count=6):
    grid = torch.zeros(count, 16, 16, 16, dtype=torch.bool)
    grid[:, 2:14, 2:5, 3:13] = grid[:, 2:5, 2:14, 3:6] = grid[:, 2:9, 11:14, 3:6] = True
    return grid


def test_sphere_matches_analytic_silhouette_and_shading():
    centers = torch.linspace(-63 / 64, 63 / 64, 64)
    sphere = torch.stack(torch.meshgrid(*[centers] * 3, indexing="ij")).norm(dim=0) < 0.8
    camera = torch.tensor([[1.0, 0.4, 0.4, 1, 0, 0]])
    overhead = Appearance.create_default(1, sphere.device)._replace(
        light=torch.tensor([[0.0, 1, 0]])
    )
    image = render_voxels(sphere[None], camera, 64, overhead)[0]
    radius = 0.8 / (1 - (0.8 * 0.4) ** 2) ** 0.5
    assert_close(image[3].mean(), torch.tensor(torch.pi * radius**2 / 4), rtol=0.03, atol=0)
    assert image[2, 10:16, 28:36].mean() > 0.5  # lit from above
    assert_close(image[2, 48:54, 28:36].mean(), torch.tensor(0.85 * 0.3), atol=0.02, rtol=0)


def test_positive_y_renders_at_top():
    grid = torch.zeros(1, 16, 16, 16, dtype=torch.bool)
    grid[:, 6:10, 12:, 6:10] = True
    alpha = render_voxels(grid, make_orbit_cameras(1, 0.6), 32)[0, 3]
    assert alpha[:16].sum() > 20 and alpha[16:].sum() == 0


def test_aim_cameras_centers_silhouette_with_margin():
    camera = aim_cameras(make_chiral_grids(), make_orbit_cameras(6), margin=1.25)
    for alpha in render_voxels(make_chiral_grids(), camera, 100)[:, 3]:
        covered = (alpha > 0.5).nonzero().float()
        low, high = covered.amin(0), covered.amax(0) + 1
        assert abs((high - low).max() - 80) <= 4
        assert ((low + high) / 2 - 50).abs().max() <= 2


def test_flipped_image_matches_mirrored_shape():
    camera = make_orbit_cameras(6, 0.6)
    flipped = render_voxels(make_chiral_grids(), camera, 48)[:, 3].flip(2)
    opposite = camera * torch.tensor([-1, 1, 1, 1, 1, 1, -1])
    assert_close(
        render_voxels(make_chiral_grids().flip(3), opposite, 48)[:, 3], flipped, atol=1e-3, rtol=0
    )
    assert (render_voxels(make_chiral_grids(), opposite, 48)[:, 3] - flipped).abs().mean() > 0.02


def test_empty_grid_renders_empty_image():
    empty = torch.zeros(2, 8, 8, 8, dtype=torch.bool)
    image = render_voxels(empty, aim_cameras(empty, make_orbit_cameras(2)), 16)
    assert image.isfinite().all() and not image[:, 3].any()


@pytest.mark.parametrize("count", [20_000, 40_000])  # the larger needs wider keys
def test_rasterizer_shows_near_side_of_clipped_sphere(count):
    points = torch.randn(1, 3, count, generator=torch.Generator().manual_seed(0))
    points = 0.8 * points / points.norm(dim=1, keepdim=True)
    fragments = rasterize_points(points, torch.tensor([[0.0, 0, 0, 1, 0.5, 0]]), 40)
    centers = torch.linspace(-39 / 40, 39 / 40, 40)
    y, z = torch.meshgrid(-centers, 0.5 - centers, indexing="ij")  # seen from +x
    radius = y.hypot(z)
    assert (
        fragments.mask[0, 0, radius < 0.78].all() and not fragments.mask[0, 0, radius > 0.86].any()
    )
    expected = torch.stack([(0.8**2 - radius**2).sqrt(), y, z])
    assert (fragments.gather(points)[0] - expected)[:, radius < 0.7].abs().max() < 0.12


def test_rasterizer_frames_points_with_margin():
    points = torch.rand(3, 3, 9000, generator=torch.Generator().manual_seed(0)) - 0.2
    framed = rasterize_points(points, make_orbit_cameras(3), 50, margin=1.25)
    assert torch.equal(rasterize_points(points, framed.cameras, 50).indices, framed.indices)
    for mask in framed.mask[:, 0]:
        low, high = mask.nonzero().amin(0), mask.nonzero().amax(0) + 1
        assert abs((high - low).max() - 40) <= 2 and ((low + high) / 2 - 25).abs().max() <= 1
