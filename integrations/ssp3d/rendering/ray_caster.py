"""Textured rendering of a mesh by ray casting with Embree, without OpenGL."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ssp3d.config.settings import HAND_HELD
from ssp3d.errors import InputError
from ssp3d.geometry.mesh_files import TexturedMesh
from ssp3d.geometry.meshes import Triangles, compute_area_vectors
from ssp3d.geometry.readers.assets import CUTOUT_ALPHA, REPEAT, Wrap
from ssp3d.geometry.voxelization import expand_ranges, split_by_cost

_MAX_EDGE_RESOLUTION = 1024  # so that a pair of cell indices fits in an int64
_MAX_POINTS_PER_BATCH = 1_000_000

FOCAL_LENGTH = 35 / 32  # in image widths: 3D-R2N2's 35 mm lens on a 32 mm sensor

_CLOSE_UP_PROBABILITY = 0.1  # of a view whose frame crops the object
_SUPERSAMPLING = 2  # rays per pixel along each axis
_MAX_LAYERS = 8  # translucent surfaces that a ray may cross
_MIN_OPACITY = 0.55  # glass is voxelized, so it must also be in the silhouette
_MIN_REFLECTANCE = 0.08  # so that shading is visible on black surfaces
_NORMAL_OFFSET = 2e-5  # above float32's rounding error, and below any wall's thickness


class MeshCamera(NamedTuple):
    """A camera aimed at the origin from `distance · (cos el cos az, sin el, cos el sin az)`."""

    azimuth: float  # degrees
    elevation: float  # degrees, strictly between -90 and 90
    distance: float  # in lengths of the mesh's longest side
    light: tuple[float, float, float] = (-0.4, 0.8, 0.6)  # right, up, towards the eye
    roll: float = 0.0  # degrees, from the camera's right axis towards its up axis
    lens: float = FOCAL_LENGTH  # the focal length in image widths


class MeshRenderer:
    """Renders one mesh from any number of cameras, with two-sided lighting."""

    def __init__(self, mesh: TexturedMesh) -> None:
        check_ray_caster()
        self._mesh = mesh
        self._scene = _build_scene(mesh.vertices, mesh.faces)
        self._get_edge_points = functools.cache(functools.partial(_sample_edge_points, mesh))
        normals = compute_area_vectors(mesh.vertices[mesh.faces])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-30
        self._normals = normals.astype(np.float32)
        self._vertex_attributes = np.concatenate([mesh.colors, mesh.uv], axis=1)
        bounds = np.stack([mesh.vertices.min(0), mesh.vertices.max(0)], axis=1)
        self._box_corners = np.stack(np.meshgrid(*bounds), axis=-1).reshape(8, 3)

    def render(self, camera: MeshCamera, size: int = 137) -> np.ndarray:
        """Return a `(size, size, 4)` uint8 RGBA image with a white, transparent background."""
        angles = 90 - camera.azimuth, -camera.elevation, camera.roll
        axes = Rotation.from_euler("YXZ", angles, degrees=True).as_matrix().T  # right, up, back
        back = axes[2]
        eye = back * camera.distance

        rows, columns = self._compute_pixel_bounds(axes, eye, size, camera.lens)
        sample_count = size * _SUPERSAMPLING
        positions = ((np.arange(sample_count) + 0.5) / sample_count - 0.5) / camera.lens
        offsets = positions.reshape(size, _SUPERSAMPLING).T
        # Axes: (sample row, sample column, row, column), so that a pixel's mean is over planes.
        across = (offsets[None, :, None, columns, None] * axes[0] - back).astype(np.float32)
        down = (offsets[:, None, rows, None, None] * axes[1]).astype(np.float32)
        rays = across - down
        light = (np.array(camera.light) @ axes / np.linalg.norm(camera.light)).astype(np.float32)
        samples, is_hit = self._trace_rays(eye, rays.reshape(-1, 3), light)

        thin_rays, faces = self._find_thin_part_rays(
            axes, eye, size, camera.lens, (rows, columns), is_hit.reshape(rays.shape[:4])
        )
        center = np.full((len(faces), 1), 1 / 3, np.float32)
        colors = self.sample_colors(faces, center, center)
        samples[thin_rays] = self._shade_colors(
            colors, faces, rays.reshape(-1, 3)[thin_rays], light
        )

        pixels = samples.reshape(_SUPERSAMPLING**2, *rays.shape[2:4], 4).mean(0)
        alpha = pixels[..., 3:]
        pixels[..., :3] = np.where(alpha > 0, pixels[..., :3] / alpha.clip(min=1e-6), 1)
        image = np.full((size, size, 4), (255, 255, 255, 0), np.uint8)
        image[rows, columns] = (pixels.clip(0, 1) * 255).round()
        return image

    def _compute_pixel_bounds(
        self, axes: np.ndarray, eye: np.ndarray, size: int, lens: float
    ) -> tuple[slice, slice]:
        """Return the rows and columns that the mesh's bounding box covers."""
        x, y, z = axes @ (self._box_corners - eye).T
        if z.max() >= 0:
            return slice(None), slice(None)
        rows, columns = (
            slice(max(int(edges.min()), 0), int(edges.max()) + 1)
            for edges in (np.stack([y, -x]) / z * lens + 0.5) * size
        )
        return rows, columns

    def _find_thin_part_rays(
        self,
        axes: np.ndarray,
        eye: np.ndarray,
        size: int,
        lens: float,
        window: tuple[slice, slice],
        is_hit: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rays that narrowly miss a rod or an edge-on sheet, and the faces they miss.

        Such parts are voxelized, so they are rendered at least one ray wide.
        """
        points, faces = self._get_edge_points(size * _SUPERSAMPLING)
        x, y, z = axes.astype(np.float32) @ points.T - (axes @ eye).astype(np.float32)[:, None]
        scale, center = lens * size * _SUPERSAMPLING / z.clip(max=-1e-6), size * _SUPERSAMPLING / 2
        top, left = ((part.start or 0) * _SUPERSAMPLING for part in window)
        height, width = (side * _SUPERSAMPLING for side in is_hit.shape[2:])
        row, column, missed = _find_missed_points(
            y * scale + (center - top),
            (center - left) - x * scale,
            -z,
            is_hit.transpose(2, 0, 3, 1).reshape(height, width),
        )
        pixels, subpixels = np.divmod([row, column], _SUPERSAMPLING)
        return np.ravel_multi_index((*subpixels, *pixels), is_hit.shape), faces[missed]

    def _trace_rays(
        self, eye: np.ndarray, rays: np.ndarray, light: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(R, 4)` premultiplied RGBA colors of `rays`, and which of them hit."""
        is_hit = np.zeros(len(rays), bool)
        accumulated = np.zeros((len(rays), 4), np.float32)
        active = np.arange(len(rays))
        origins = np.tile(eye.astype(np.float32), (len(rays), 1))
        transmittance = np.ones(len(rays), np.float32)  # the fraction of light not yet absorbed
        for _ in range(_MAX_LAYERS):
            hits = self._scene.run(origins, rays, output=1)
            hit = np.flatnonzero(hits["geomID"] >= 0)
            active, rays, transmittance = active[hit], rays[hit], transmittance[hit]
            is_hit[active] = True
            points = origins[hit] + rays * hits["tfar"][hit, None]
            faces, u, v = hits["primID"][hit], hits["u"][hit], hits["v"][hit]
            self._select_front_faces(points, rays, faces, u, v)
            colors = self.sample_colors(faces, u[:, None], v[:, None])
            absorbed = transmittance * colors[:, 3]
            shaded = self._shade_colors(colors, faces, rays, light)
            accumulated[active] += shaded * absorbed[:, None]

            transmittance -= absorbed
            remaining = np.flatnonzero(transmittance > 0.02)
            if not len(remaining):
                break
            active, rays = active[remaining], rays[remaining]
            transmittance = transmittance[remaining]
            origins = points[remaining] + rays * np.float32(1e-4)
        return accumulated, is_hit

    def _select_front_faces(
        self, points: np.ndarray, rays: np.ndarray, faces: np.ndarray, u: np.ndarray, v: np.ndarray
    ) -> None:
        """Replace, in place, each back-face hit by a coincident front face if there is one."""
        cosines = np.einsum("ri,ri->r", self._normals.take(faces, axis=0), rays)
        back_facing = np.flatnonzero(cosines > 0)
        if not len(back_facing):
            return
        rays, step_back = rays[back_facing], np.float32(50 * _NORMAL_OFFSET)
        hits = self._offset_scene.run(points[back_facing] - rays * step_back, rays, output=1)
        near = np.flatnonzero((hits["geomID"] >= 0) & (hits["tfar"] < step_back))
        near = near[np.einsum("ri,ri->r", self._normals[hits["primID"][near]], rays[near]) < 0]
        for values, name in ((faces, "primID"), (u, "u"), (v, "v")):
            values[back_facing[near]] = hits[name][near]

    @functools.cached_property
    def _offset_scene(self) -> Any:
        """The faces offset along their normals, which separates the sides of a doubled face."""
        corners = self._mesh.vertices[self._mesh.faces] + _NORMAL_OFFSET * self._normals[:, None]
        return _build_scene(corners.reshape(-1, 3), np.arange(corners.size // 3).reshape(-1, 3))

    def find_unoccluded_rays(self, origins: np.ndarray, rays: np.ndarray) -> np.ndarray:
        """Return a bool `(R,)` mask of the `(R, 3)` rays that hit no face."""
        return self._scene.run(origins.astype(np.float32), rays.astype(np.float32)) < 0

    def sample_colors(self, faces: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the unlit `(R, 4)` colors at barycentric coordinates `u`, `v` `(R, 1)`."""
        a, b, c = self._vertex_attributes.take(self._mesh.faces.take(faces, axis=0).T, axis=0)
        attributes = a + u * (b - a) + v * (c - a)
        colors, textures = attributes[:, :4].copy(), self._mesh.face_textures[faces]
        is_visible = np.ones(len(faces), bool)
        for index, texture in enumerate(self._mesh.textures):
            selected = np.flatnonzero(textures == index)
            wrap_u, wrap_v = self._mesh.wraps[index] if self._mesh.wraps else REPEAT
            rows = _to_texel_index(1 - attributes[selected, 5], texture.shape[0], wrap_v)
            columns = _to_texel_index(attributes[selected, 4], texture.shape[1], wrap_u)
            texels = texture[rows, columns]
            colors[selected] *= texels * np.float32(1 / 255)
            is_visible[selected] = texels[:, 3] > CUTOUT_ALPHA
        colors[:, 3] = colors[:, 3].clip(min=_MIN_OPACITY) * is_visible
        return colors

    def _shade_colors(
        self, colors: np.ndarray, faces: np.ndarray, rays: np.ndarray, light: np.ndarray
    ) -> np.ndarray:
        """Apply the lighting, and return opaque `(R, 4)` colors."""
        irradiance = self._compute_irradiance(faces, rays, light)
        shaded = (colors + _MIN_REFLECTANCE * (1 - colors)) * irradiance[:, None]
        shaded[:, 3] = 1
        return shaded

    def _compute_irradiance(
        self, faces: np.ndarray, rays: np.ndarray, light: np.ndarray
    ) -> np.ndarray:
        """Sum an ambient light, a headlight and a key light, regardless of the faces' winding."""
        normals = self._normals.take(faces, axis=0)
        facing = -np.einsum("ri,ri->r", normals, rays)
        key = np.sign(facing) * np.einsum("ri,i->r", normals, light)
        return 0.3 + 0.2 * np.abs(facing) + 0.55 * key.clip(min=0)


def sample_mesh_cameras(
    mesh: TexturedMesh, count: int, rng: np.random.Generator
) -> list[MeshCamera]:
    """Sample hand-held cameras: varied elevation, distance and roll, with some close-ups."""
    radius = float(np.linalg.norm(np.ptp(mesh.vertices, axis=0))) / 2
    (nearest, farthest), (low, high) = HAND_HELD.distance, HAND_HELD.elevation
    cameras = []
    for _ in range(count):
        distance = 1 / rng.uniform(1 / farthest, 1 / nearest)
        # The fraction of the image's width that the mesh's bounding sphere spans.
        is_close_up = rng.random() < _CLOSE_UP_PROBABILITY
        span = rng.uniform(1.3, 1.6) if is_close_up else rng.uniform(0.75, 1.0)
        camera = MeshCamera(
            azimuth=round(rng.uniform(0, 360), 3),
            elevation=round(rng.triangular(low, HAND_HELD.usual_elevation or low, high), 3),
            distance=round(distance, 3),
            light=(round(rng.uniform(-0.8, 0.8), 3), round(rng.uniform(0.4, 1.2), 3), 0.6),
            roll=round(rng.normal() * HAND_HELD.roll, 3),
            lens=round(span / 2 / math.tan(math.asin(radius / distance)), 4),
        )
        cameras.append(camera)
    return cameras


def check_ray_caster() -> None:
    """Raise `InputError` if embreex cannot be imported."""
    try:
        import embreex.rtcore_scene  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"rendering meshes needs embreex, which cannot be imported ({error}); "
            "try `pip install embreex`"
        ) from error


def _sample_edge_points(mesh: Triangles, resolution: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one edge point `(P, 3)` per cell of a `resolution`³ lattice, and its face `(P,)`."""
    resolution = min(resolution, _MAX_EDGE_RESOLUTION)

    def to_cell_index(points: np.ndarray) -> np.ndarray:
        x, y, z = ((points + 0.5) * resolution).astype(np.int64).clip(0, resolution - 1).T
        return (x * resolution + y) * resolution + z

    vertices = mesh.vertices.astype(np.float32)
    starts, ends = mesh.faces.ravel(), mesh.faces[:, [1, 2, 0]].ravel()
    a, b = to_cell_index(vertices)[np.stack([starts, ends])]
    _, edges = np.unique(np.minimum(a, b) * resolution**3 + np.maximum(a, b), return_index=True)
    origins = vertices[starts[edges]]
    spans = vertices[ends[edges]] - origins
    steps = np.ceil(np.abs(spans).max(1) * resolution).astype(np.int64).clip(min=1)
    spans /= steps[:, None]

    points, faces = vertices[:0], edges[:0]
    for batch in split_by_cost(steps, _MAX_POINTS_PER_BATCH):
        edge, step = expand_ranges(np.zeros_like(steps[batch]), steps[batch])
        positions = origins[batch][edge] + spans[batch][edge] * step[:, None].astype(np.float32)
        points = np.concatenate([points, positions])
        faces = np.concatenate([faces, edges[batch][edge] // 3])
        _, unique_indices = np.unique(to_cell_index(points), return_index=True)
        points, faces = points[unique_indices], faces[unique_indices]
    return points, faces


def _find_missed_points(
    rows: np.ndarray, columns: np.ndarray, depths: np.ndarray, covered: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and column of each ray that misses a projected point, and its point index.

    `covered` `(H, W)` is true where a ray hit the mesh. Rays next to several hits are excluded,
    so that the silhouettes of parts that were hit do not grow.
    """
    height, width = covered.shape
    padded = np.pad(covered, 1).view(np.uint8)
    column_sums = padded[:-2] + padded[1:-1] + padded[2:]
    is_free = ~covered & (column_sums[:, :-2] + column_sums[:, 1:-1] + column_sums[:, 2:] < 2)

    in_view = np.flatnonzero(
        (depths > 0) & (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    )
    rays = rows[in_view].astype(int) * width + columns[in_view].astype(int)
    missed = np.flatnonzero(is_free.take(rays))
    missed = missed[np.argsort(depths[in_view[missed]], kind="stable")]
    rays, nearest = np.unique(rays[missed], return_index=True)
    return rays // width, rays % width, in_view[missed[nearest]]


def _build_scene(vertices: np.ndarray, faces: np.ndarray) -> Any:
    from embreex.mesh_construction import TriangleMesh
    from embreex.rtcore_scene import EmbreeScene

    scene = EmbreeScene()
    TriangleMesh(scene, vertices.astype(np.float32), faces.astype(np.int32))
    return scene


def _to_texel_index(coordinate: np.ndarray, length: int, wrap: Wrap) -> np.ndarray:
    if wrap == "repeat":
        coordinate = coordinate % 1
    elif wrap == "mirror":
        coordinate = 1 - np.abs(coordinate % 2 - 1)
    return (coordinate * length).clip(0, length - 1).astype(int)
