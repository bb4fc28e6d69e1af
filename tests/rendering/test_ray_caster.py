import numpy as np
import pytest
import trimesh
from trimesh.creation import box, icosphere

from ssp3d.geometry.mesh_files import read_mesh
from ssp3d.rendering.ray_caster import MeshCamera, MeshRenderer, sample_mesh_cameras


def test_render_matches_pinhole_projection(tmp_path):
    center, bound_markers = np.array([0.3, 0.2, -0.1]), [box([1e-4] * 3) for _ in range(2)]
    parts = [icosphere(2, 0.1).apply_translation(center)]
    parts += [
        marker.apply_translation([end] * 3)
        for marker, end in zip(bound_markers, (-0.5, 0.5), strict=True)
    ]
    trimesh.util.concatenate(parts).export(tmp_path / "a.stl")
    alpha = MeshRenderer(read_mesh(tmp_path / "a.stl")).render(MeshCamera(40, 25, 2))[..., 3] / 255

    rotation = trimesh.transformations.euler_matrix(np.radians(40 - 90), np.radians(25), 0, "syxz")
    x, y, z = rotation[:3, :3] @ center
    pixels = 149.84 / (2 - z)
    mean = (np.indices(alpha.shape) + 0.5).reshape(2, -1) @ alpha.ravel() / alpha.sum()
    np.testing.assert_allclose(mean, [68.5 - y * pixels, 68.5 + x * pixels], atol=0.2)
    assert alpha.sum() == pytest.approx(np.pi * (0.1 * pixels) ** 2, rel=0.05)


def test_sampled_cameras_rarely_crop_mesh(tmp_path):
    box().export(tmp_path / "box.stl")
    mesh = read_mesh(tmp_path / "box.stl")
    renderer = MeshRenderer(mesh)
    cameras = sample_mesh_cameras(mesh, 60, np.random.default_rng(0))
    alphas = [renderer.render(camera, 32)[..., 3] for camera in cameras]
    is_cropped = [max(alpha[[0, -1]].max(), alpha[:, [0, -1]].max()) >= 128 for alpha in alphas]
    assert 0 < sum(is_cropped) <= 12 and min((alpha > 0).mean() for alpha in alphas) > 0.1


@pytest.mark.parametrize("size", [32, 137])
@pytest.mark.parametrize("extents", [(1e-4, 1, 1e-4), (2e-3, 1, 2e-3), (1, 1, 1e-5)])
def test_render_shows_thin_rod_and_edge_on_sheet(tmp_path, extents, size):
    rod = box(extents)
    rod.visual.vertex_colors = [255, 0, 0, 255]
    rod.export(tmp_path / "a.ply")
    image = MeshRenderer(read_mesh(tmp_path / "a.ply")).render(MeshCamera(0, 0, 2), size)
    mask = image[..., 3] > 0
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    length = size * 35 / 32 / (2 - extents[0] / 2)
    assert len(rows) == rows[-1] - rows[0] + 1 == pytest.approx(length, abs=2)
    assert np.abs(columns + 0.5 - size / 2).max() < 1
    assert (image[mask, 0] > 5 * image[mask, 1].astype(int)).all()


@pytest.mark.parametrize(("roll", "lens"), [(0, 2), (30, 2), (-60, 3.5)])
def test_render_applies_roll_and_focal_length(tmp_path, roll, lens):
    box((0.02, 0.02, 1)).export(tmp_path / "rod.stl")
    rod = read_mesh(tmp_path / "rod.stl")
    alpha = MeshRenderer(rod).render(MeshCamera(0, 0, 5, roll=roll, lens=lens), 200)[..., 3]
    rows, columns = np.nonzero(alpha > 127)
    x, y, angle = columns - 99.5, 99.5 - rows, np.radians(-roll)  # the scene rotates oppositely
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    end = 200 * lens * 0.5 / 5
    assert (along.min(), along.max()) == pytest.approx((-end, end), abs=1.5)
    assert np.abs(across).max() < 2.5
