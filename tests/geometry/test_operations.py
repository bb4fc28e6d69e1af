import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh
from scipy import ndimage
from trimesh.creation import annulus, box, icosphere

import ssp3d_layers
from ssp3d.config import settings
from ssp3d.errors import InputError
from ssp3d.geometry import voxelization
from ssp3d.geometry.grids import THRESHOLD
from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.operations import downsample, fill, surface, voxelise, voxels_to_mesh


@pytest.fixture(params=["builtin", "kaolin"])
def backend(request):
    if request.param == "kaolin":
        pytest.importorskip("kaolin.ops.voxelgrid", exc_type=ImportError)
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return torch.empty(0, device=request.param).device


def make_octrees(octrees, lengths):
    return SimpleNamespace(
        octrees=torch.tensor(octrees, dtype=torch.uint8), lengths=torch.tensor(lengths)
    )


def intersects_voxel(triangle, cell):
    """Clip a triangle against a voxel's six planes, and return whether anything remains."""
    polygon = [np.subtract(corner, cell) for corner in triangle]
    for axis, (sign, offset) in itertools.product(range(3), [(1, 0), (-1, 1)]):
        clipped = []
        for a, b in zip(polygon, polygon[1:] + polygon[:1], strict=True):
            da, db = sign * a[axis] + offset, sign * b[axis] + offset
            clipped += [a] * bool(da >= 0)
            if da * db < 0:
                clipped.append(a + (b - a) * da / (da - db))
        polygon = clipped
    return bool(polygon)


def test_voxelize_triangles_matches_clipping(monkeypatch):
    rng = np.random.default_rng(0)
    triangles = rng.uniform(0, 6, (60, 3, 3))
    triangles[:15] = triangles[:15] / 6 + rng.uniform(0, 5, (15, 1, 3))  # small
    triangles[15:22, 2] = triangles[15:22, 1]  # degenerate
    triangles[22:30, :, 1] = triangles[22:30, :1, 1]  # horizontal
    triangles[30:36, 0, :2] = triangles[30:36, 1, :2]  # an edge along z
    grids = [
        voxelization.voxelize_triangles(triangle[None], 6, tolerance=0) for triangle in triangles
    ]
    for triangle, grid in zip(triangles, grids, strict=True):
        expected = [intersects_voxel(triangle, cell) for cell in np.ndindex(6, 6, 6)]
        assert grid.ravel().tolist() == expected
    monkeypatch.setattr(voxelization, "_MAX_COLUMNS_PER_BATCH", 20)
    combined = voxelization.voxelize_triangles(triangles[::5], 6, tolerance=0)
    assert np.array_equal(combined, np.any(grids[::5], axis=0)) and not combined.all()


@pytest.mark.parametrize("resolution", [8, 32])
def test_voxelise_centers_box_and_fits_longest_side(backend, resolution):
    expected = np.zeros((8, 8, 8), bool)
    expected[3:5, :, 2:6] = True
    expected = np.kron(expected, np.ones((resolution // 8,) * 3, bool))
    assert np.array_equal(voxelise(box((1, 4, 2)), resolution, backend=backend), expected)


def test_voxelise_preserves_thin_parts_and_positions(backend):
    wire = box(bounds=[[0.3, 0, 1.2], [0.301, 8, 1.201]])
    grid = voxelise(box(bounds=[[0, 0, 0], [8, 0.5, 7.9]]) + wire, 8, backend=backend)
    expected = np.zeros((8, 8, 8), bool)
    expected[:, 0] = expected[0, :, 1] = True
    assert np.array_equal(grid, expected)


def test_voxelise_matches_sphere_equation():
    grid = voxelise(icosphere(3), 21, backend="builtin")
    nearest = np.linalg.norm((np.abs(np.indices(grid.shape) - 10) - 0.5).clip(min=0), axis=0)
    assert grid[nearest < 10.4].all() and not grid[nearest > 10.5].any()
    assert not voxelise(icosphere(3), 21, solid=False, backend="builtin")[10, 10, 10]


@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (25.4, (300, -70, 11)), (1e3, 1e4)])
def test_voxelise_ignores_units_origin_and_unreferenced_vertices(scale, shift):
    sheet = trimesh.Trimesh([[0, 4, 0], [8, 4, 0], [0, 4, 8]], [[0, 1, 2]])
    mesh = box(bounds=[[0, 0, 0], [8, 1, 8]]) + box(bounds=[[1, 1, 2], [3, 8, 3]]) + sheet
    vertices = np.vstack([mesh.vertices * scale + shift, [1e9, np.nan, 0]]).astype(np.float32)
    moved = voxelise(Mesh(vertices, mesh.faces), 8, backend="builtin")
    assert np.array_equal(moved, voxelise(mesh, 8, backend="builtin")) and 64 < moved.sum() < 256


@pytest.mark.parametrize("face_index", range(6))
def test_voxelise_fills_box_with_missing_face(backend, face_index):
    closed = box((4, 3, 2))
    clipped = closed.faces[closed.face_normals[:, face_index // 2] * (-1) ** face_index < 0.5]
    unwelded = Mesh(closed.vertices[clipped.ravel()], np.arange(30).reshape(10, 3))
    assert np.array_equal(
        voxelise(unwelded, 8, backend=backend), voxelise(closed, 8, backend=backend)
    )


def test_voxelise_keeps_open_shapes_hollow():
    ball = icosphere(2)
    bowl = Mesh(ball.vertices, ball.faces[ball.triangles_center[:, 1] < 0])
    walls = [box(bounds=[[-s, -s, -s], [s, 1, s]]) for s in (1, 0.97)]
    for wall in walls:
        wall.update_faces(wall.face_normals[:, 1] < 0.5)
    for mesh in (bowl, annulus(0.8, 1, 2), walls[0] + walls[1]):
        grid = voxelise(mesh, 16, backend="builtin")
        assert grid.sum() > 300 and not grid[8, 9, 8]


def test_voxelise_does_not_cap_concavity():
    grid = np.zeros((8, 8, 8), bool)
    grid[:, :, :2] = grid[:2] = grid[6:] = True  # a U, seen from above
    closed = trimesh.Trimesh(*voxels_to_mesh(grid, smooth=False, backend="builtin"))
    open_mesh = Mesh(closed.vertices, closed.faces[closed.face_normals[:, 1] > -0.5])
    result = voxelise(open_mesh, 32, backend="builtin")
    assert result[4, 16, 20] and not result[12:20, :, 12:].any()


def test_fill_downsample_and_surface_match_definitions(backend):
    grid = np.random.default_rng(0).random((8, 12, 10))[::-1] > 0.25
    filled = fill(grid, backend=backend)
    assert np.array_equal(filled, ndimage.binary_fill_holes(grid)) and (filled != grid).any()

    means = sum(grid[x::2, y::2, z::2] / 8 for x, y, z in np.ndindex(2, 2, 2))
    assert np.array_equal(downsample(grid, 2, backend=backend), means)

    padded = np.pad(grid, 1)
    covered = np.all([np.roll(padded, s, a) for s in (1, -1) for a in range(3)], axis=0)
    expected = grid & ~covered[1:-1, 1:-1, 1:-1]
    assert np.array_equal(surface(grid, backend=backend), expected) and (expected != grid).any()


@pytest.mark.parametrize("smooth", [True, False])
def test_voxels_to_mesh_is_closed_and_outward_for_noise(backend, smooth):
    rng = np.random.default_rng(0)
    for trial in range(30):
        noise = rng.random((5, 6, 7))
        grid = [noise, noise > 0.5, (noise > 0.5) * 1.0, noise.round(1)][trial % 4]
        vertices, faces = voxels_to_mesh(grid, 0.5, smooth=smooth, backend=backend)
        mesh = trimesh.Trimesh(vertices.astype(np.float32), faces)  # merges equal vertices
        assert mesh.is_volume, trial
        assert (np.abs(mesh.vertices) <= np.array([5, 6, 7]) / 14 + 1e-3).all()
        if not smooth:
            assert mesh.volume * 7**3 == pytest.approx((grid > 0.5).sum(), rel=0.01)


def test_smooth_mesh_lies_on_isosurface():
    center = np.array([0.1, -0.05, 0.0])
    points = (np.indices((24, 24, 24)).transpose(1, 2, 3, 0) + 0.5) / 24 - 0.5
    probabilities = (1 - 2 * np.linalg.norm(points - center, axis=-1)).clip(0)
    radii = np.linalg.norm(voxels_to_mesh(probabilities, 0.4).vertices - center, axis=1)
    assert np.abs(radii - 0.3).max() < 0.003


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: voxelise(box(), 100000), "resolution"),
        (lambda: voxelise(box(), backend="open3d"), "backend"),
        (lambda: voxelise(Mesh(np.eye(3), np.array([[0, 1, 3]]))), "mesh.*0 to 3"),
        (lambda: voxelise([box(), Mesh(np.eye(3), np.array([[0, 1, 3]]))]), r"mesh\[1\]"),
        (lambda: voxelise([]), "mesh"),
        (lambda: voxelise("chair.obj"), "mesh.*str"),
        (lambda: fill(torch.ones(2, 3, 4, 4, 4)), r"grid.*\(2, 3, 4, 4, 4\)"),
        (lambda: surface(torch.full((1, 2, 2, 2), 0.5)), "grid.*0.5"),
        (lambda: fill(make_octrees([1, 1, 1], [1, 2])), r"grid.*\[1, 2\]"),
        (lambda: fill(make_octrees([3, 1], [2])), "grid.*2 nodes"),
        (lambda: fill(make_octrees([1] * 15, [15])), "grid.*32768"),
        (
            lambda: voxelise(Mesh(np.ones((3, 3)), np.array([[0, 1, 2]]))),
            r"mesh.*\[1.0, 1.0, 1.0\]",
        ),
        (lambda: fill(np.full((2, 2, 2), 0.5)), "grid.*0.5"),
        (lambda: downsample(np.ones((4, 4, 6)), 4), "factor"),
        (lambda: voxels_to_mesh(np.full((2, 2, 2), -3.0)), "probabilities.*-3"),
        (lambda: voxels_to_mesh(np.ones((2, 2, 2)), 30), "threshold"),
    ],
)
def test_invalid_argument_is_named(call, pattern):
    with pytest.raises(InputError, match=pattern):
        call()


@pytest.mark.parametrize("operation", [fill, surface, lambda grid: downsample(grid, 2)])
@pytest.mark.parametrize("batch_shape", [(), (3,), (3, 1), (0,)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_tensor_batch_matches_single_arrays(device, operation, batch_shape, dtype):
    grids = np.random.default_rng(0).random((*batch_shape, 4, 6, 8)) > 0.2
    expected = operation(grids)
    assert expected.shape[:-3] == batch_shape
    for index in np.ndindex(batch_shape):
        assert np.array_equal(expected[index], operation(grids[index]))
    tensor = torch.from_numpy(grids).to(device, dtype)
    for value in tensor, tensor.to_sparse():
        torch.testing.assert_close(operation(value), torch.from_numpy(expected).to(device))


def test_downsample_propagates_gradients(device):
    grids = torch.ones(2, 4, 4, 4, device=device, requires_grad=True)
    downsample(grids, 2).sum().backward()
    assert (grids.grad == 1 / 8).all()


def test_operations_decode_octrees_in_morton_order():
    # The root has the children (0, 0, 1) and (1, 0, 0); those have (0, 1, 0) and (1, 1, 1).
    grids = surface(make_octrees([0b10010, 0b100, 0b10000000, 0], [3, 1]))
    assert grids.shape == (2, 4, 4, 4)
    assert grids.nonzero().tolist() == [[0, 0, 1, 2], [0, 3, 1, 1]]


def test_voxelise_takes_each_batching_of_tensors(device):
    meshes = box((1, 4, 2)), box((4, 2, 1))
    expected = torch.from_numpy(np.stack([voxelise(mesh, 8) for mesh in meshes])).to(device)
    vertices = torch.tensor(np.stack([mesh.vertices for mesh in meshes]), device=device)
    vertices, faces = vertices.half().requires_grad_(), torch.tensor(box().faces, device=device)
    for batch in (
        Mesh(vertices, faces),
        Mesh(vertices, faces.expand(2, -1, -1)),
        Mesh(list(vertices), [faces, faces]),
        [Mesh(vertices[0], faces), Mesh(vertices[1], faces)],
    ):
        torch.testing.assert_close(voxelise(batch, 8), expected)
    torch.testing.assert_close(voxelise(Mesh(vertices[1], faces), 8), expected[1])


@pytest.mark.parametrize("smooth", [True, False])
def test_voxels_to_mesh_returns_tensors_for_each_grid(device, smooth):
    grids = np.random.default_rng(0).random((3, 4, 5, 6), np.float32)
    grids[1] = 0
    tensors = torch.from_numpy(grids).to(device).requires_grad_()
    meshes = voxels_to_mesh(tensors[:, None], smooth=smooth)
    meshes.append(voxels_to_mesh(tensors[0], smooth=smooth))
    for mesh, grid in zip(meshes, [*grids, grids[0]], strict=True):
        vertices, faces = map(torch.from_numpy, voxels_to_mesh(grid, smooth=smooth))
        torch.testing.assert_close(mesh.vertices, vertices.to(device, torch.float32))
        torch.testing.assert_close(mesh.faces, faces.to(device))


def test_default_threshold_matches_settings_and_layers():
    probabilities = torch.linspace(0, 1, 64).view(1, 4, 4, 4)
    assert THRESHOLD == settings.THRESHOLD
    assert torch.equal(ssp3d_layers.binarize(probabilities).bool(), probabilities > THRESHOLD)


def test_array_operations_do_not_import_torch():
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; import numpy as np\n"
        "from ssp3d.geometry.operations import *\n"
        "grids = np.ones((2, 4, 4, 4), bool)\n"
        "downsample(fill(surface(voxelise(voxels_to_mesh(grids), 4))), 2)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
