import json
import re

import numpy as np
import pytest
import torch
import trimesh

from ssp3d.errors import InputError
from ssp3d.geometry.export import SHAPE_FORMATS, EmptyShapeError, Placement, write_mesh, write_shape
from ssp3d.geometry.mesh_files import read_mesh
from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.voxel_files import read_voxels


@pytest.fixture
def probabilities():
    grid = torch.zeros(16, 16, 16)
    grid[2:6, 0:14, 8:16] = 0.6  # touches the border; the 0.3 isosurface is on the voxels' faces
    return grid


@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize("suffix", ["glb", "obj", "stl", "PLY"])
def test_write_shape_writes_closed_outward_mesh_in_unit_cube(
    tmp_path, probabilities, suffix, smooth
):
    path = tmp_path / f"shape.{suffix}"
    write_shape(path, probabilities, smooth=smooth)
    mesh = trimesh.load(path, force="mesh")
    assert mesh.is_volume
    assert mesh.volume * 16**3 == pytest.approx(4 * 14 * 8, rel=0.05 if smooth else 1e-6)
    np.testing.assert_allclose((mesh.bounds + 0.5) * 16, [[2, 0, 8], [6, 14, 16]], atol=0.01)
    assert (np.abs(mesh.face_normals).max(1) > 0.999).all() != smooth
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", ["binvox", "npy"])
def test_write_shape_thresholds_voxel_files(tmp_path, probabilities, suffix):
    probabilities[0, 0, 0] = 0.5
    write_shape(tmp_path / f"shape.{suffix}", probabilities, 0.5)
    assert np.array_equal(read_voxels(tmp_path / f"shape.{suffix}"), probabilities > 0.55)


@pytest.mark.parametrize("suffix", SHAPE_FORMATS)
def test_write_shape_rejects_empty_shape(tmp_path, probabilities, suffix):
    with pytest.raises(EmptyShapeError, match=r"0\.6.*0\.7"):
        write_shape(tmp_path / "new" / f"shape.{suffix}", probabilities, 0.7)
    assert not list(tmp_path.iterdir())


def test_write_shape_distinguishes_invalid_arguments_from_empty_shape(tmp_path, probabilities):
    for name, grid, pattern in [
        ("a.fbx", probabilities, "a.fbx"),
        ("a.glb", probabilities * torch.nan, "nan"),
        ("a.glb", probabilities.expand(2, -1, -1, -1), r"path.*\(2, 16, 16, 16\)"),
    ]:
        with pytest.raises(InputError, match=pattern) as caught:
            write_shape(tmp_path / name, grid)
        assert not isinstance(caught.value, EmptyShapeError)


def test_write_shape_writes_batch_only_if_every_grid_is_valid(tmp_path, probabilities):
    paths = [tmp_path / "a.npy", tmp_path / "b.stl"]
    batch = torch.stack([probabilities, probabilities.flip(0) / 2])[:, None]
    with pytest.raises(EmptyShapeError, match=r"b\.stl"):
        write_shape(paths, batch, 0.4)
    with pytest.raises(InputError, match="path"):
        write_shape([paths[0]] * 2, batch, 0.2)
    assert not list(tmp_path.iterdir())
    write_shape(paths, batch.to_sparse(), 0.2, smooth=False)
    assert np.array_equal(read_voxels(paths[0]), probabilities > 0)
    assert ((trimesh.load(paths[1]).bounds + 0.5) * 16).tolist() == [[10, 0, 8], [14, 14, 16]]


@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize(("colors", "expected"), [(None, 0.7), (np.full((8, 3), 0.5), 0.5)])
def test_glb_material_is_dielectric_and_keeps_color(tmp_path, smooth, colors, expected):
    box, path = trimesh.creation.box(), tmp_path / "a.glb"
    write_mesh(path, Mesh(box.vertices, box.faces), colors, smooth=smooth)
    data = path.read_bytes()
    document = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])
    material = document["materials"][document["meshes"][0]["primitives"][0]["material"]]
    assert material["pbrMetallicRoughness"]["metallicFactor"] == 0
    np.testing.assert_allclose(read_mesh(path).colors[:, :3], expected, atol=0.01)


@pytest.mark.parametrize("name", ["size", "height"])
@pytest.mark.parametrize("length", [1e39, 10**40, 1e-46, 0, -1, np.inf, np.nan, True])
def test_placement_rejects_unrepresentable_length(name, length):
    with pytest.raises(InputError, match=f"{name}: .*{re.escape(repr(length))}"):
        Placement(**{name: length})


@pytest.mark.parametrize("thickness", [0, 1e-40])
def test_placement_rejects_height_of_flat_shape(thickness):
    with pytest.raises(InputError, match=r"height: .*2\.5"):
        Placement(height=2.5).compute_transform(np.array([[0, 0, 0], [1, thickness, 1]]))


@pytest.mark.parametrize("suffix", ["glb", "obj", "stl", "ply"])
@pytest.mark.parametrize("size", [1e-6, 1e9])
def test_write_mesh_preserves_vertices_and_normals_at_extreme_sizes(tmp_path, suffix, size):
    sphere, path = trimesh.creation.icosphere(3), tmp_path / f"a.{suffix}"
    scale = Placement(size).compute_transform(sphere.vertices)[0, 0]
    write_mesh(path, Mesh(sphere.vertices * scale, sphere.faces), smooth=True)
    (mesh,) = trimesh.load(path, force="scene", process=False).geometry.values()
    np.testing.assert_allclose(mesh.triangles / size, sphere.triangles / 2, atol=1e-6)
    if suffix in ("glb", "obj"):
        np.testing.assert_allclose(mesh.vertex_normals, mesh.vertices / scale, atol=0.02)
