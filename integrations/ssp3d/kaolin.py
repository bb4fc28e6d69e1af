"""Conversions between this library's grids and cameras and kaolin's objects.

All functions are batched and return tensors on their input's device, on a CPU or a GPU. Grids are
`(B, X, Y, Z)`, y up, and cover the cube [-0.5, 0.5]³ of mesh coordinates. Importing this module
imports kaolin, and raises an `ImportError` that names the cause if that fails.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ssp3d.errors import InputError
from ssp3d.geometry.backends import diagnose_kaolin_import
from ssp3d.geometry.grids import (
    THRESHOLD,
    Grid,
    as_grids,
    binarize_grid,
    decode_octree,
    rasterize_octrees,
)
from ssp3d.geometry.meshes import TensorMesh
from ssp3d.geometry.operations import check_resolution, unbatch_meshes, voxelise, voxels_to_mesh
from ssp3d_layers import Camera

if diagnosis := diagnose_kaolin_import():
    raise ImportError(diagnosis, name="kaolin")

from kaolin.ops.spc import feature_grids_to_spc, uint8_bits_sum
from kaolin.render import camera as kaolin_camera
from kaolin.rep import Spc, SurfaceMesh

__all__ = ["from_camera", "from_spc", "from_surface_mesh", "to_camera", "to_spc", "to_surface_mesh"]

_OPENCV_TO_OPENGL = (1.0, -1.0, -1.0)  # the signs of the camera's axes; it is its own inverse
_DEFAULT_FAR_PLANE = 100.0  # kaolin's
_MAX_OVERHANG = 0.5  # in voxels; how far a mesh may extend beyond the grid


def to_spc(probabilities: Grid, threshold: float = THRESHOLD) -> Spc:
    """Convert grids to a structured point cloud.

    Args:
        probabilities: Values in [0, 1], dense or sparse, `([B, [1,]] N, N, N)`. N is a power of 2.
        threshold: A voxel is occupied if its probability is above this.

    Returns:
        B octrees of depth log₂ N, whose deepest points are the occupied voxels' indices. `features`
        `(P, 1)` holds their probabilities in float32, with gradients. `pyramids`, `exsum` and
        `point_hierarchies` are precomputed, because kaolin computes them only with CUDA.
    """
    grids = _as_tensor(probabilities)
    grids = grids.reshape(-1, *grids.shape[-3:]).float()
    resolution = grids.shape[-1]
    depth = resolution.bit_length() - 1
    if not len(grids) or depth < 1 or grids.shape[1:] != (2**depth,) * 3:
        # kaolin would pad such a grid at the far end of each axis, which moves its center.
        raise InputError(
            f"probabilities: got shape {tuple(grids.shape)}; an octree needs (B, N, N, N) with B "
            "at least 1 and N a power of 2, so pad or resample the grids first"
        )
    occupied = binarize_grid(grids, threshold)
    octrees, lengths, features = feature_grids_to_spc(grids[:, None], occupied)

    points, prefix_sums = [], []
    pyramids = torch.zeros(len(grids), 2, depth + 2, dtype=torch.int32, device="cpu")
    for octree, pyramid in zip(octrees.split(lengths.tolist()), pyramids, strict=True):
        levels = decode_octree(octree)
        pyramid[0, : len(levels)] = pyramid.new_tensor([len(level) for level in levels])
        pyramid[1, 1:] = pyramid[0, :-1].cumsum(0)
        points += levels
        prefix_sums.append(F.pad(uint8_bits_sum(octree).cumsum(0), (1, 0)))
    exsum, point_hierarchies = torch.cat(prefix_sums).int(), torch.cat(points).short()
    return Spc(octrees, lengths, depth, pyramids, exsum, point_hierarchies, features)


def from_spc(spc: Spc, level: int | None = None, *, features: bool = False) -> Tensor:
    """Convert a structured point cloud to dense grids.

    Args:
        spc: B octrees of equal depth.
        level: The octree level to convert, by default the deepest. N is `2**level`.
        features: Whether to return `spc.features` `(P, C)`, which has one row for each point of
            that level, in place of the occupancy.

    Returns:
        Bool occupancy `(B, N, N, N)`; or features `(B, C, N, N, N)`, zero in empty voxels.
    """
    _require_type(spc, Spc, "spc")
    occupied = rasterize_octrees(spc, level)
    if not features:
        return occupied
    level = occupied.shape[-1].bit_length() - 1
    indices = torch.cat(
        [
            F.pad(points, (1, 0), value=index)
            for index, octree in enumerate(spc.octrees.split(spc.lengths.tolist()))
            for points in decode_octree(octree)[level : level + 1]
        ]
        or [spc.octrees.new_zeros(0, 4, dtype=torch.long)]
    )
    if spc.features is None or spc.features.shape[:-1] != (len(indices),):
        shape = None if spc.features is None else tuple(spc.features.shape)
        raise InputError(f"spc.features: got {shape}; expected ({len(indices)}, C) at {level=}")
    grids = spc.features.new_zeros(*occupied.shape, spc.features.shape[1])
    return grids.index_put(indices.unbind(1), spc.features).movedim(-1, 1)


def to_surface_mesh(
    probabilities: Grid, threshold: float = THRESHOLD, *, smooth: bool = False
) -> SurfaceMesh:
    """Convert grids to closed, outward-facing meshes in the cube [-0.5, 0.5]³.

    Args:
        probabilities: Values in [0, 1], dense or sparse, `([B, [1,]] X, Y, Z)`; or an `Spc`.
        threshold: A voxel is occupied if its probability is above this.
        smooth: Whether to extract the isosurface at `threshold`, which needs scikit-image, or else
            the voxels' faces.

    Returns:
        A mesh with float32 vertices `(V, 3)` and int64 faces `(F, 3)`. A batch gives a list of B
        of each (`SurfaceMesh.Batching.LIST`). An empty grid gives V = F = 0.
    """
    grids = _as_tensor(probabilities)
    meshes = voxels_to_mesh(grids, threshold, smooth=smooth)
    if grids.ndim == 3:
        return SurfaceMesh(*meshes)
    return SurfaceMesh([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes])


def from_surface_mesh(
    mesh: SurfaceMesh, resolution: int = 32, *, solid: bool = True, fit: bool = True
) -> Tensor:
    """Voxelize triangle meshes exactly: a voxel is occupied if a triangle intersects it.

    Args:
        mesh: B meshes, in any batching.
        resolution: The number of voxels N along each axis.
        solid: Whether to fill the interior.
        fit: Whether to center each mesh and scale its longest side to the grid. Otherwise the
            grid covers the cube [-0.5, 0.5]³ of the mesh's coordinates, and must contain the mesh.

    Returns:
        Bool occupancy `(B, N, N, N)`. B is 1 for an unbatched mesh. A mesh without faces gives an
        empty grid.
    """
    _require_type(mesh, SurfaceMesh, "mesh")
    check_resolution(resolution)
    meshes = [TensorMesh(*pair) for pair in unbatch_meshes(mesh)[0]]
    shape = (len(meshes), resolution, resolution, resolution)
    grids = meshes[0].vertices.new_zeros(shape, dtype=torch.bool)
    for index, item in enumerate(meshes):
        if not len(item.faces):
            continue
        try:
            grids[index] = voxelise(item, resolution, solid=solid, fit=fit)
        except InputError as error:
            raise InputError(f"mesh[{index}]: {str(error).removeprefix('mesh: ')}") from error
        if not fit:
            _check_inside_grid(item, resolution, f"mesh[{index}]")
    return grids


def to_camera(
    camera: Camera | Tensor, image_size: int | Sequence[int], *, extent: float = 1.0
) -> kaolin_camera.Camera:
    """Convert cameras to kaolin's, which project each point to the same pixel. Differentiable.

    Args:
        camera: B cameras, or their `(B, 6)` or `(B, 7)` tensor. Either all have a perspective
            above 0, or all are orthographic.
        image_size: Pixels, as one integer or `(height, width)`.
        extent: The grid's side length in kaolin's world, where it is centered on the origin: 1
            for `to_surface_mesh`, and 2 for kaolin's ray tracing of an `Spc`.

    Returns:
        A batch of B pinhole or orthographic cameras.
    """
    _check_extent(extent)
    camera = camera if isinstance(camera, Camera) else Camera.from_tensor(camera)
    is_orthographic = bool((camera.perspective == 0).all())
    if is_orthographic:  # a pinhole camera at distance 1 has the same axes, scale and shifts
        camera = camera._replace(perspective=torch.ones_like(camera.perspective))
    extrinsics, intrinsics = camera.to_matrices(image_size)
    height, width = image_size if isinstance(image_size, Sequence) else (image_size, image_size)
    focal_lengths = intrinsics.diagonal(dim1=1, dim2=2)[:, :2]
    offsets = intrinsics[:, :2, 2] - intrinsics.new_tensor([width / 2, height / 2])
    signs = extrinsics.new_tensor(_OPENCV_TO_OPENGL)

    # `Camera`'s grid spans [-1, 1]³, so one of its units is `extent / 2` in kaolin's world.
    if is_orthographic:
        pixel_size = extent / 2 / focal_lengths[:, :1]
        translation = F.pad(offsets * pixel_size, (0, 1), value=2 * extent)
        intrinsics_type, parameters = kaolin_camera.OrthographicIntrinsics, pixel_size * height / 2
    else:
        translation = extrinsics[:, :3, 3] * extent / 2
        intrinsics_type = kaolin_camera.PinholeIntrinsics
        parameters = torch.cat([offsets * signs[:2], focal_lengths], dim=1)
    pose = torch.cat([extrinsics[:, :3, :3], translation[..., None]], dim=2) * signs[:, None]
    view_matrix = torch.cat([pose, extrinsics[:, 3:]], dim=1)
    far = max(_DEFAULT_FAR_PLANE, translation[:, 2].max().item() + extent)
    return kaolin_camera.Camera(
        kaolin_camera.CameraExtrinsics.from_view_matrix(
            view_matrix,
            dtype=view_matrix.dtype,
            device=view_matrix.device,
            requires_grad=view_matrix.requires_grad,
            backend="matrix_se3",
        ),
        intrinsics_type(width, height, parameters, far=far),
    )


def from_camera(
    camera: kaolin_camera.Camera, *, extent: float = 1.0, max_error: float = 0.5
) -> Camera:
    """Convert kaolin's cameras to this library's. Differentiable.

    The result is exact for orthographic cameras, and for pinhole cameras with square pixels that
    look at the origin. `Camera.from_matrices` approximates the others.

    Args:
        camera: A batch of B pinhole or orthographic cameras.
        extent: The grid's side length in kaolin's world, as for `to_camera`.
        max_error: Raise if the approximation moves a point of the grid by more pixels than this.

    Returns:
        B cameras with a roll. For a non-square image, they describe the image padded to a square.
    """
    _require_type(camera, kaolin_camera.Camera, "camera")
    _check_extent(extent)
    view_matrix = camera.extrinsics.view_matrix()
    signs = view_matrix.new_tensor(_OPENCV_TO_OPENGL)
    rotation, translation = (view_matrix[:, :3] * signs[:, None]).split((3, 1), dim=2)
    translation = translation[..., 0] * 2 / extent
    is_orthographic = isinstance(camera.intrinsics, kaolin_camera.OrthographicIntrinsics)
    if is_orthographic:  # converted through the pinhole camera at distance 1
        focal_lengths = (camera.height * extent / 4 / camera.fov_distance)[:, None].expand(-1, 2)
        offsets = translation[:, :2] * focal_lengths
        translation = F.pad(torch.zeros_like(offsets), (0, 1), value=1.0)
    else:
        focal_lengths = torch.stack([camera.focal_x, camera.focal_y], dim=1)
        offsets = torch.stack([camera.x0, camera.y0], dim=1) * signs[:2]
    principal_point = offsets + offsets.new_tensor([camera.width / 2, camera.height / 2])
    last_column = F.pad(principal_point, (0, 1), value=1.0)[..., None]
    converted = Camera.from_matrices(
        torch.cat([rotation, translation[..., None]], dim=2),
        torch.cat([F.pad(focal_lengths.diag_embed(), (0, 0, 0, 1)), last_column], dim=2),
        (camera.height, camera.width),
        max_error=math.inf if is_orthographic else max_error,
    )
    if is_orthographic:
        return converted._replace(perspective=torch.zeros_like(converted.perspective))
    return converted


def _as_tensor(probabilities: Grid) -> Tensor:
    grids = as_grids(probabilities, "probabilities")
    # The copy is because torch rejects negative strides and read-only arrays.
    return grids if isinstance(grids, Tensor) else torch.from_numpy(grids.copy())


def _require_type(value: object, expected_type: type, name: str) -> None:
    if not isinstance(value, expected_type):
        raise InputError(
            f"{name}: expected {expected_type.__module__}.{expected_type.__name__}, "
            f"got {type(value).__module__}.{type(value).__name__}"
        )


def _check_inside_grid(mesh: TensorMesh, resolution: int, name: str) -> None:
    """Reject a mesh that the grid would crop, such as one in kaolin's [-1, 1]³ or [0, N]³."""
    low, high = (bound.item() for bound in mesh.vertices[mesh.faces].aminmax())
    if max(-low, high) > 0.5 + _MAX_OVERHANG / resolution:
        raise InputError(
            f"{name}: its coordinates span {low:.4g} to {high:.4g}, but with fit=False the grid "
            "covers [-0.5, 0.5]³; rescale the vertices, or pass fit=True"
        )


def _check_extent(extent: float) -> None:
    if not 0 < extent < math.inf:
        raise InputError(f"extent: got {extent!r}; expected a length above 0")
