"""The adapter, the geometry operations and the metrics against real kaolin."""

import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from scipy.ndimage import binary_fill_holes
from trimesh.creation import box, capsule, icosphere, torus

import ssp3d
import ssp3d_layers as layers
from ssp3d.geometry.operations import downsample, fill, surface, voxelise, voxels_to_mesh

adapter = pytest.importorskip("ssp3d.kaolin", exc_type=ImportError)
kaolin = pytest.importorskip("kaolin")
Spc, SurfaceMesh = kaolin.rep.Spc, kaolin.rep.SurfaceMesh
KaolinCamera = kaolin.render.camera.Camera

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse", "ignore:matrix_se3")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

# The example in kaolin's tests of `scan_octrees` and `generate_points`.
REFERENCE_OCTREES = [0x11, 0x06, 0x20, 0x80, 0x80, 0x08, 0x80, 0x70, 0x20, 0xFF, 0x55]
REFERENCE_LENGTHS = [6, 5]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_cuda)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def kaolin_cuda_build():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    try:
        kaolin.ops.spc.points_to_morton(torch.zeros(1, 3, dtype=torch.int16, device="cuda"))
    except RuntimeError as error:
        pytest.skip(f"kaolin was built without CUDA: {error}")


@pytest.fixture
def grids(device):
    """A chiral bracket with arms of three lengths, and its mirror image: (2, 16, 16, 16)."""
    grid = torch.zeros(16, 16, 16, dtype=torch.bool, device=device)
    grid[1:15, 2:5, 3:6] = grid[1:4, 2:13, 3:6] = grid[12:15, 2:5, 3:11] = True
    return torch.stack([grid, grid.flip(0)])


@pytest.fixture
def bracket(device):
    """A chiral mesh whose bounds are (0, 0, 0) to (7, 5, 3)."""
    bounds = [[0, 0, 0], [7, 1, 1]], [[0, 0, 0], [1, 5, 1]], [[6, 0, 0], [7, 1, 3]]
    mesh = trimesh.util.concatenate([box(bounds=corners) for corners in bounds])
    vertices = torch.tensor(mesh.vertices, dtype=torch.float32, device=device)
    return SurfaceMesh(vertices, torch.tensor(mesh.faces, device=device))


@pytest.fixture
def cameras(device):
    rows = [[0.7, 0.4, 0.25, 0.6, 0.1, -0.2, 0.3], [-2.0, -0.3, 0.4, 0.5, -0.15, 0.05, -1.0]]
    return torch.tensor(rows, device=device)


def get_voxel_centers(grid):
    """Return the occupied voxels' centers (P, 3) in mesh coordinates."""
    return (grid.nonzero() + 0.5) / len(grid) - 0.5


def fill_with_scipy(grids):
    """Do what `kaolin.ops.voxelgrid.fill` does, which raises with torch 2.8 and NumPy 2.6."""
    return torch.from_numpy(np.stack([binary_fill_holes(grid) for grid in grids.cpu().numpy()]))


def project_with_kaolin(camera, points):
    """Return `(B, 2, P)` image coordinates: y down, and [-1, 1] across the longer side."""
    ndc = camera.transform(points).reshape(len(camera), -1, 3)[..., :2]
    size = ndc.new_tensor([camera.width, -camera.height])
    return (ndc * size / size.abs().max()).mT


def test_spc_conversions_match_reference_octrees(device):
    octrees = torch.tensor(REFERENCE_OCTREES, dtype=torch.uint8, device=device)
    occupied = adapter.from_spc(Spc(octrees, torch.tensor(REFERENCE_LENGTHS, dtype=torch.int32)))
    assert occupied.shape == (2, 8, 8, 8) and occupied.device == device
    assert occupied[0].nonzero().tolist() == [[1, 1, 3], [1, 3, 1], [6, 1, 3]]

    spc = adapter.to_spc(occupied)
    assert spc.octrees.tolist() == REFERENCE_OCTREES and spc.lengths.tolist() == REFERENCE_LENGTHS
    assert spc.max_level == 3
    assert spc.pyramids.tolist() == [
        [[1, 2, 3, 3, 0], [0, 1, 3, 6, 9]],
        [[1, 1, 3, 13, 0], [0, 1, 2, 5, 18]],
    ]
    assert spc.exsum.tolist() == [0, 2, 4, 5, 6, 7, 8, 0, 1, 4, 5, 13, 17]
    digits = ["".join(map(str, point)) for point in spc.point_hierarchies.tolist()]
    assert " ".join(digits) == (
        "000 000 100 001 010 301 113 131 613 "
        "000 111 322 323 332 745 646 647 656 657 746 747 756 757 664 674 764 774"
    )


def test_from_spc_inverts_kaolin_feature_conversion(grids):
    generator = torch.Generator().manual_seed(0)
    features = (1 + torch.rand(2, 3, 16, 16, 16, generator=generator)).to(grids.device)
    features *= grids[:, None]
    spc = Spc.from_features(features)
    assert torch.equal(adapter.from_spc(spc), grids)
    assert torch.equal(adapter.from_spc(spc, features=True), features)
    assert torch.equal(adapter.from_spc(spc, 2), kaolin.ops.voxelgrid.downsample(grids, 4) > 0)


def test_to_spc_keeps_probabilities_and_gradients(grids):
    probabilities = (0.1 + grids * torch.linspace(0.5, 0.9, 16).to(grids.device)).requires_grad_()
    spc = adapter.to_spc(probabilities[:, None])
    restored = adapter.from_spc(spc, features=True)
    assert torch.equal(restored[:, 0], probabilities * grids)
    restored.sum().backward()
    assert torch.equal(probabilities.grad, grids.float())

    leaves = kaolin.ops.spc.unbatched_get_level_points(spc.point_hierarchies, spc.pyramids[0], 4)
    expected = kaolin.ops.spc.quantize_points(2 * get_voxel_centers(grids[0]), 4)
    assert sorted(leaves.tolist()) == expected.tolist()


@pytest.mark.parametrize("is_occupied", [[False, True], [False, False]])
def test_spc_round_trip_keeps_empty_grids(grids, is_occupied):
    grids &= grids.new_tensor(is_occupied).view(2, 1, 1, 1)
    spc = adapter.to_spc(grids.to_sparse())
    assert torch.equal(adapter.from_spc(spc), grids)
    assert torch.equal(adapter.from_spc(spc, features=True)[:, 0], grids.float())


@pytest.mark.usefixtures("kaolin_cuda_build")
def test_spc_attributes_match_kaolin_cuda_operations():
    occupied = torch.rand(3, 16, 16, 16, generator=torch.Generator().manual_seed(0)).cuda() < 0.05
    spc = adapter.to_spc(occupied)
    scanned = Spc(spc.octrees, spc.lengths)
    for name in "pyramids", "exsum", "point_hierarchies":
        torch.testing.assert_close(getattr(spc, name), getattr(scanned, name))
    expected = kaolin.ops.spc.unbatched_points_to_octree(occupied[0].nonzero().short(), 4)
    assert torch.equal(spc.octrees[: spc.lengths[0]], expected)
    dense = kaolin.ops.spc.to_dense(spc.point_hierarchies, spc.pyramids, spc.features)
    assert torch.equal(dense, adapter.from_spc(scanned, features=True))


def test_to_surface_mesh_matches_kaolin_cubic_meshes(grids):
    meshes = adapter.to_surface_mesh(grids)
    assert meshes.batching == SurfaceMesh.Batching.LIST
    expected_vertices, expected_faces = kaolin.ops.conversions.voxelgrids_to_cubic_meshes(grids)
    for index, grid in enumerate(grids):
        vertices, faces = meshes.vertices[index], meshes.faces[index]
        assert vertices.device == faces.device == grids.device
        assert sorted(((vertices + 0.5) * 16).tolist()) == sorted(expected_vertices[index].tolist())
        assert len(faces) == len(expected_faces[index])
        volume = trimesh.Trimesh(vertices.cpu(), faces.cpu()).volume
        assert volume * 16**3 == pytest.approx(grid.sum().item())


@pytest.mark.parametrize("smooth", [False, True])
def test_to_surface_mesh_encloses_occupied_voxels(grids, smooth):
    grid = grids[0].cpu()
    mesh = adapter.to_surface_mesh(grid, smooth=smooth)
    assert mesh.batching == SurfaceMesh.Batching.NONE
    # The offset keeps kaolin's rays away from the triangles' edges.
    points = get_voxel_centers(torch.ones_like(grid)) + torch.tensor([1e-3, 2.3e-3, 3.7e-3])
    is_inside = kaolin.ops.mesh.check_sign(mesh.vertices[None], mesh.faces, points[None])
    assert torch.equal(is_inside.view_as(grid), grid)


def test_to_surface_mesh_keeps_empty_grids(grids):
    grids[0] = False
    meshes = adapter.to_surface_mesh(adapter.to_spc(grids))
    assert meshes.faces[0].shape == (0, 3) and len(meshes.faces[1])


def test_mesh_round_trip_keeps_empty_and_full_grids(grids):
    grids[0], grids[1] = False, True
    meshes = adapter.to_surface_mesh(grids)
    assert torch.equal(adapter.from_surface_mesh(meshes, 16, fit=False), grids)


def test_from_surface_mesh_rejects_mesh_outside_grid(grids):
    vertices, faces = kaolin.ops.conversions.voxelgrids_to_cubic_meshes(grids)
    meshes = SurfaceMesh([vertices[0] / 16 - 0.5, vertices[1]], faces)
    with pytest.raises(ssp3d.InputError, match=r"^mesh\[1\].*15.*fit=False"):
        adapter.from_surface_mesh(meshes, 16, fit=False)


def test_from_surface_mesh_names_index_of_invalid_mesh(bracket):
    meshes = SurfaceMesh([bracket.vertices, bracket.vertices * math.nan], [bracket.faces] * 2)
    with pytest.raises(ssp3d.InputError, match=r"^mesh\[1\].*NaN"):
        adapter.from_surface_mesh(meshes)


def test_from_surface_mesh_matches_kaolin_voxelization(bracket):
    occupied = adapter.from_surface_mesh(bracket, 29)
    assert occupied.shape == (1, 29, 29, 29) and occupied.device == bracket.vertices.device
    # kaolin puts the first and last voxels' centers at `origin` and `origin + scale`.
    center, scale = bracket.vertices.new_tensor([[3.5, 2.5, 1.5]]), 7 * 28 / 29
    inset_vertices = center.lerp(bracket.vertices, 0.998)  # off the grid's border
    expected = kaolin.ops.conversions.trianglemeshes_to_voxelgrids(
        inset_vertices[None], bracket.faces, 29, center - scale / 2, center.new_tensor([scale])
    )
    expected = fill_with_scipy(expected)
    assert kaolin.metrics.voxelgrid.iou(occupied.cpu(), expected) > 0.99
    for axis in 1, 2, 3:
        assert kaolin.metrics.voxelgrid.iou(occupied.cpu().flip(axis), expected) < 0.5


@pytest.mark.parametrize("fixed_topology", [False, True])
def test_batched_meshes_are_voxelized_independently(bracket, fixed_topology):
    mirrored = SurfaceMesh(
        bracket.vertices * bracket.vertices.new_tensor([-3, 3, 3]), bracket.faces
    )
    batch = SurfaceMesh.cat([bracket, mirrored], fixed_topology=fixed_topology)
    expected = voxelise(bracket, 16)
    assert torch.equal(adapter.from_surface_mesh(batch, 16)[0], expected)
    assert torch.equal(voxelise(batch, 16), torch.stack([expected, expected.flip(0)]))


@pytest.mark.parametrize("backend", ["auto", "builtin", "kaolin"])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.to_sparse, adapter.to_spc])
def test_operations_match_kaolin(grids, convert, backend):
    operations = kaolin.ops.voxelgrid
    shells = operations.extract_surface(grids, mode="thin")
    assert not torch.equal(shells, grids)
    assert torch.equal(surface(convert(grids), backend=backend), shells)
    assert torch.equal(fill(convert(shells), backend=backend), grids)
    means = downsample(convert(grids), 2, backend=backend)
    torch.testing.assert_close(means, operations.downsample(grids, 2))
    meshes = voxels_to_mesh(convert(grids), smooth=False, backend=backend)
    assert [mesh.vertices.amin(0).tolist() for mesh in meshes] == [[-7 / 16, -6 / 16, -5 / 16]] * 2


def test_operations_take_kaolin_sparse_grids(bracket):
    convert = kaolin.ops.conversions.trianglemeshes_to_voxelgrids
    arguments = bracket.vertices[None], bracket.faces, 32
    expected = fill_with_scipy(convert(*arguments))
    assert torch.equal(fill(convert(*arguments, return_sparse=True)).cpu(), expected)


def test_writers_take_spc(tmp_path, grids):
    paths = [tmp_path / "a.npy", tmp_path / "b.binvox"]
    ssp3d.write_shape(paths, adapter.to_spc(grids))
    assert np.array_equal([ssp3d.read_voxels(path) for path in paths], grids.cpu())
    ssp3d.write_voxels(paths[0], adapter.to_spc(grids[1]))
    assert np.array_equal(ssp3d.read_voxels(paths[0]), grids[1].cpu())


@pytest.mark.parametrize("is_orthographic", [False, True])
@pytest.mark.parametrize(("image_size", "extent"), [(64, 1), ((48, 80), 2), ((80, 48), 0.3)])
def test_to_camera_preserves_projection(grids, cameras, image_size, extent, is_orthographic):
    cameras[:, 2] *= not is_orthographic
    points = get_voxel_centers(grids[0])
    converted = adapter.to_camera(cameras, image_size, extent=extent)
    expected, nearness = layers.Camera.from_tensor(cameras).project(2 * points.T)
    torch.testing.assert_close(project_with_kaolin(converted, extent * points), expected)
    depth = -converted.extrinsics.transform(extent * points)[..., 2]
    assert (depth > converted.near).all() and (depth < converted.far).all()
    torch.testing.assert_close(depth.diff(), -nearness[:, 0].diff() * extent / 2)
    torch.testing.assert_close(adapter.from_camera(converted, extent=extent).to_tensor(), cameras)


@pytest.mark.parametrize("lens", [{"fov": 0.7, "x0": 3.0, "y0": -5.0}, {"fov_distance": 0.8}])
def test_from_camera_preserves_projection(grids, lens):
    camera = KaolinCamera.from_args(
        eye=torch.tensor([[1.5, 1.2, 2.0], [-2.0, -0.4, 0.3]]),
        at=torch.zeros(2, 3),
        up=torch.tensor([[0.0, 1.0, 0.0], [0.2, 1.0, 0.4]]),
        width=64,
        height=48,
        device=grids.device,
        **lens,
    )
    points = get_voxel_centers(grids[0])
    projected, _ = adapter.from_camera(camera).project(2 * points.T)
    torch.testing.assert_close(projected, project_with_kaolin(camera, points))


def test_to_camera_matches_rays(cameras):
    camera = layers.Camera.from_tensor(cameras[:1])
    _, expected = kaolin.render.camera.generate_pinhole_rays(adapter.to_camera(camera, 8))
    directions = torch.nn.functional.normalize(camera.compute_rays(8)[1].flatten(2)[0].T)
    torch.testing.assert_close(directions, expected)


def test_camera_round_trip_has_identity_jacobian(cameras):
    def convert_round_trip(rows):
        return adapter.from_camera(adapter.to_camera(rows, 32)).to_tensor()

    jacobian = torch.autograd.functional.jacobian(convert_round_trip, cameras[:1]).view(7, 7)
    torch.testing.assert_close(jacobian, torch.eye(7, device=cameras.device), atol=1e-4, rtol=0)


def test_iou_matches_kaolin_except_for_empty_union(grids):
    prediction = torch.cat([grids, grids[:1], torch.zeros_like(grids[:1])])
    target = torch.cat([grids.flip(0), grids[:1].roll(1, 2), torch.zeros_like(grids[:1])])
    actual = layers.voxel_iou(prediction.float(), target)
    expected = kaolin.metrics.voxelgrid.iou(prediction, target)
    torch.testing.assert_close(actual[:3], expected[:3])
    assert actual[3] == 1 and expected[3].isnan()
    metric = layers.VoxelIoU().to(grids.device)
    metric.update(prediction[:3].float(), target[:3])
    torch.testing.assert_close(metric.compute().float(), expected[:3].mean())


def test_point_metrics_match_kaolin_reference_distances(grids):
    # kaolin's public point metrics need CUDA; its tests compare them with `_sided_distance`.
    compute_distances = kaolin.metrics.pointcloud._sided_distance
    prediction, target = get_voxel_centers(grids[0])[None], get_voxel_centers(grids[1])[None, 9:]
    squared = compute_distances(prediction, target), compute_distances(target, prediction)
    torch.testing.assert_close(
        layers.chamfer_distance(prediction, target, squared=True),
        sum(distances.mean(1) for distances in squared),
    )
    precision, recall = ((distances < 0.1**2).float().mean(1) for distances in squared)
    expected = 2 * precision * recall / (precision + recall)
    torch.testing.assert_close(layers.f_score(prediction, target, 0.1), expected)


@pytest.mark.usefixtures("kaolin_cuda_build")
def test_point_metrics_match_kaolin_cuda_operations(grids):
    metrics = kaolin.metrics.pointcloud
    # Mirror images match equally many points in each direction, so the two recalls agree.
    prediction, target = (get_voxel_centers(grid)[None].cuda() for grid in grids)
    for squared in False, True:
        torch.testing.assert_close(
            layers.chamfer_distance(prediction, target, squared=squared),
            metrics.chamfer_distance(prediction, target, squared=squared),
        )
    torch.testing.assert_close(
        layers.f_score(prediction, target, 0.1), metrics.f_score(target, prediction, 0.1)
    )


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: adapter.to_spc(torch.ones(1, 6, 6, 6)), r"probabilities.*\(1, 6, 6, 6\)"),
        (lambda: adapter.to_spc(torch.ones(1, 8, 4, 8)), r"probabilities.*\(1, 8, 4, 8\)"),
        (lambda: adapter.to_spc(torch.full((4, 4, 4), -2.0)), "probabilities.*-2"),
        (lambda: adapter.from_spc(torch.ones(4, 4, 4)), "spc.*Tensor"),
        (lambda: adapter.from_spc(adapter.to_spc(torch.ones(4, 4, 4)), 3), "level.*3"),
        (lambda: adapter.from_spc(Spc.make_dense(2, "cpu"), features=True), "spc.features"),
        (lambda: adapter.from_surface_mesh(box()), "mesh.*Trimesh"),
        (lambda: adapter.to_camera(torch.ones(1, 7), 8, extent=math.nan), "extent.*nan"),
        (lambda: adapter.from_camera(torch.ones(1, 7)), "camera.*Tensor"),
    ],
)
def test_invalid_argument_is_named(call, argument):
    with pytest.raises(ssp3d.InputError, match=argument):
        call()


def test_adapter_imports_no_recipe_dependency():
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; import kaolin, torch\n"
        "loaded_by_kaolin = set(sys.modules)\n"
        "import ssp3d.kaolin as adapter\n"
        "spc = adapter.to_spc(torch.ones(1, 4, 4, 4))\n"
        "assert adapter.from_surface_mesh(adapter.to_surface_mesh(spc), 4).all()\n"
        "packages = {'pydantic', 'skimage', 'timm', 'trimesh', 'tyro'}\n"
        "assert not packages & set(sys.modules) - loaded_by_kaolin"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("mesh", [icosphere(2), torus(1, 0.45), capsule(1, 0.5), box((3, 2, 1.5))])
def test_backends_agree_on_solids(mesh):
    rotated = mesh.copy().apply_transform(trimesh.transformations.euler_matrix(0.3, 0.5, 0.2))
    exact, sampled = (voxelise(rotated, backend=name) for name in ("builtin", "kaolin"))
    assert not (sampled & ~exact).any()
    assert np.sum(exact & sampled) / np.sum(exact | sampled) >= 0.95


def test_prepare_records_backend_and_uses_kaolin_only_on_request(tmp_path):
    source = tmp_path / "meshes"
    source.mkdir()
    box().export(source / "box.stl")
    options = {"resolution": 8, "views": 1, "image_size": 16, "workers": 1}
    ssp3d.prepare(source, tmp_path / "a", backend="kaolin", **options)
    assert json.loads((tmp_path / "a" / "dataset.json").read_text())["backend"] == "kaolin"
    with pytest.raises(ssp3d.InputError, match=r"backend.*'kaolin'"):
        ssp3d.prepare(source, tmp_path / "a", backend="builtin", **options)
    assert ssp3d.prepare(source, tmp_path / "a", **options).backend == "kaolin"
    assert ssp3d.prepare(source, tmp_path / "b", **options).backend == "builtin"


def test_documentation_snippet_runs():
    page = (Path(__file__).parents[1] / "docs" / "kaolin.md").read_text("utf-8")
    (snippet,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    namespace = {}
    exec(snippet, namespace)
    assert namespace["grids"].shape == (2, 64, 64, 64)


def test_example_beats_mean_shape(monkeypatch):
    path = Path(__file__).parents[1] / "examples" / "kaolin_mesh_to_spc.py"
    monkeypatch.setattr(sys, "argv", [path.name])
    with torch.random.fork_rng(devices=[]):
        results = runpy.run_path(str(path), run_name="__main__")
    assert isinstance(results["spc"], Spc) and results["spc"].batch_size == 32
    assert results["iou"] > results["mean_shape_iou"] + 0.1
