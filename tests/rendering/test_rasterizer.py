import numpy as np

from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.pinhole import PinholeCamera
from ssp3d.rendering.rasterizer import rasterize_mesh


def test_rasterize_mesh_matches_ray_intersection():
    rng = np.random.default_rng(0)
    triangles = rng.uniform(-1, 1, (12, 3, 3)) + np.array([0, 0, 2.5])  # some leave the image
    intrinsics = np.array([[30, 0, 10], [0, 30, 7], [0, 0, 1]])
    mesh = Mesh(triangles.reshape(-1, 3), np.arange(36).reshape(-1, 3))
    fragments = rasterize_mesh(mesh, PinholeCamera(intrinsics, np.eye(3, 4), (20, 14)))
    actual = np.zeros((14, 20, 3))
    actual[fragments.rows, fragments.columns] = np.einsum(
        "pk,pkc->pc", fragments.weights, triangles[fragments.faces]
    )

    expected = np.zeros_like(actual)
    for row, column in np.ndindex(14, 20):
        ray = np.linalg.solve(intrinsics, [column + 0.5, row + 0.5, 1])
        solutions = [np.linalg.solve(corners.T, ray) for corners in triangles]
        expected[row, column] = ray * min(
            (1 / s.sum() for s in solutions if s.min() > 0), default=0
        )
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert 0.5 < expected.any(2).mean() < 1
