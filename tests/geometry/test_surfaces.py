import numpy as np
import pytest
import trimesh

from ssp3d import InputError
from ssp3d.geometry import surfaces
from ssp3d.geometry.mesh_files import read_mesh
from ssp3d.rendering.ray_caster import MeshRenderer


def to_textured_mesh(mesh, directory):
    mesh.export(directory / "mesh.stl")
    return read_mesh(directory / "mesh.stl")


def unpack_surface(surface):
    points = (surface[:3].T + 0.5) / surfaces.QUANTIZATION_LEVELS - 0.5
    return points, (surface[3:6].T - 128.0) / 127


def test_sample_mesh_surface_is_uniform_and_skips_interior(tmp_path):
    mesh = to_textured_mesh(trimesh.creation.icosphere(3, 1) + trimesh.creation.box(), tmp_path)
    points, normals = unpack_surface(surfaces.sample_mesh_surface(mesh, MeshRenderer(mesh)))
    assert np.abs(np.linalg.norm(points, axis=1) - 0.5).max() < 0.01
    assert ((2 * points * normals).sum(1) > 0.95).all()
    for axis in np.unique(points, axis=0).T:  # equally thick slices of a sphere have equal areas
        assert np.histogram(axis, 4, (-0.5, 0.5))[0] / len(axis) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("thinning", "half_side"), [(0, 4 / 16), (1, 3.5 / 16)])
def test_sample_grid_surface_interpolates_faces_and_voxel_centers(thinning, half_side):
    points, normals = unpack_surface(
        surfaces.sample_grid_surface(np.pad(np.ones((8,) * 3, bool), 4), thinning)
    )
    assert np.abs(np.abs(points).max(1) - half_side).max() < 1 / surfaces.QUANTIZATION_LEVELS
    assert ((points * normals).sum(1) > 0).all()


def test_read_render_geometry_rejects_other_resolution(tmp_path):
    geometry = surfaces.RenderGeometry(
        np.ones((9, surfaces.SURFACE_POINT_COUNT), np.uint8), np.ones((16,) * 3, bool)
    )
    surfaces.write_render_geometry(tmp_path / "a.npz", geometry)
    assert all(map(np.array_equal, surfaces.read_render_geometry(tmp_path / "a.npz", 8), geometry))
    with pytest.raises(InputError, match=r"a\.npz.*resolution=16"):
        surfaces.read_render_geometry(tmp_path / "a.npz", 16)
