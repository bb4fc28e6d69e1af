import csv

import numpy as np
import pytest
import torch
import trimesh

import ssp3d
from ssp3d.data.samples import Sample
from ssp3d.evaluation.metrics import compute_surface_scores
from ssp3d.evaluation.report import build_score_table


def make_sphere_grid(radius, resolution=48):
    """Return probabilities that cross 0.3 at `radius`."""
    centers = (torch.arange(resolution) + 0.5) / resolution - 0.5
    distances = torch.stack(torch.meshgrid([centers] * 3, indexing="ij")).norm(dim=0)
    return (0.3 + 5 * (radius - distances)).clamp(0, 1)


def test_concentric_spheres_have_analytic_surface_scores(tmp_path):
    (tmp_path / "meshes").mkdir()
    trimesh.creation.icosphere(4).export(tmp_path / "meshes" / "ball.stl")
    ssp3d.prepare(tmp_path / "meshes", tmp_path / "data", resolution=8, views=1, workers=1)
    cube = torch.ones(8, 8, 8, dtype=torch.bool)  # unused, because the sample has a CAD surface
    prepared = Sample(0, [], cube, tmp_path / "data/surfaces/object/ball.npz")
    for sample, radius in (prepared, 0.5), (Sample(0, [], make_sphere_grid(0.4) > 0.3), 0.4):
        chamfer, *scores = compute_surface_scores(make_sphere_grid(radius - 0.035), sample).tolist()
        assert chamfer == pytest.approx(2 * 0.035, abs=0.005) and scores == [0, 0, 1]
    assert compute_surface_scores(torch.zeros(8, 8, 8), prepared).tolist() == pytest.approx(
        [1, 0, 0, 0], abs=0.01
    )


def test_surface_scores_average_over_images_and_objects(
    trained_run_directory, furniture_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr("ssp3d.evaluation.metrics.SURFACE_POINT_COUNT", 300)
    results = ssp3d.evaluate(
        trained_run_directory, furniture_dataset, limit=2, surfaces=True, rows=tmp_path / "r.csv"
    )
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines()))
    for column, mean in (
        ("chamfer", results["chamfer"]),
        ("f_score_0.05", results["f_score"]["0.05"]),
    ):
        assert 0 < mean == pytest.approx(np.mean([float(row[column]) for row in rows]), abs=1e-5)
    assert results["mean_shape_chamfer"] != results["chamfer"]
    assert "F-score at 1%" in build_score_table(results).columns[0].cells
