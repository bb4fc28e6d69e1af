"""Fitting CAD models to the known chair."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh

import ssp3d
from ssp3d.geometry.meshes import Mesh
from ssp3d.inference.predict_files import OutputSettings, predict_files
from ssp3d.rendering.vertex_colors import subdivide_mesh


@pytest.fixture(scope="module")
def shape(make_oracle, known_photo):
    return make_oracle().reconstruct(known_photo)


@pytest.fixture(scope="module")
def cad_reconstruction(shape, cad_dataset):
    with torch.inference_mode():
        return shape.fit_cad(ssp3d.load_cad(cad_dataset))


def test_nearest_model_is_deformed_to_fit_and_keeps_edges(
    cad_reconstruction, known_chair, tmp_path
):
    cad_reconstruction.save(tmp_path / "a.stl")
    mesh, truth = trimesh.load_mesh(tmp_path / "a.stl"), trimesh.load_mesh(known_chair)
    np.testing.assert_allclose(mesh.bounds, truth.bounds, atol=1 / 32)
    seat = mesh.triangles_center[np.argmax(mesh.area_faces * mesh.face_normals[:, 1])]
    assert seat[1] == pytest.approx(0, abs=1 / 32)  # it was at 0.12
    assert len(mesh.faces) == len(truth.faces) and np.abs(mesh.face_normals).max(1).min() > 0.9999
    record = json.loads((tmp_path / "a.stl.json").read_text())["cad"]
    assert record["name"] == "chair/=wide" and record["silhouette_iou"] > 0.8
    assert record["stretch"] == pytest.approx([1, 1, 1 / 1.4], abs=0.08)

    cad_reconstruction.save(tmp_path / "a.npy")
    voxels, predicted = np.load(tmp_path / "a.npy"), cad_reconstruction.probabilities.numpy() > 0.3
    assert 0.7 < record["iou"] == round((voxels & predicted).sum() / (voxels | predicted).sum(), 3)


def test_colored_model_is_subdivided_with_same_area(cad_reconstruction, tmp_path):
    cad_reconstruction.save(tmp_path / "a.ply")
    colored, plain = (
        trimesh.load_mesh(tmp_path / "a.ply"),
        trimesh.Trimesh(*cad_reconstruction.mesh()),
    )
    assert colored.area == pytest.approx(plain.area, rel=1e-5) and len(colored.faces) > 1000
    assert (
        colored.visual.vertex_colors[colored.vertices[:, 1] > 0.2, :3].argmax(1) == 2
    ).mean() > 0.9


def test_predict_files_records_cad_model(make_oracle, known_photo, cad_dataset, tmp_path):
    model, output = make_oracle(predicts_cameras=False), OutputSettings(tmp_path, preview=False)
    assert (
        predict_files(model, [known_photo], output, "chair", cad=ssp3d.load_cad(cad_dataset)) == []
    )
    (row,) = csv.DictReader((tmp_path / "predictions.csv").read_text("utf-8-sig").splitlines())
    assert row["cad"] == "chair/=wide" and float(row["cad_iou"]) > 0.7
    predict_files(model, [known_photo], OutputSettings(tmp_path, preview=False, overwrite=True))
    assert "wide" not in (tmp_path / "predictions.csv").read_text("utf-8-sig")


def test_fit_restores_height_of_missing_legs(shape, cad_dataset):
    legless = shape.probabilities.clone()
    legless[:, :12] = 0
    vertices = (
        replace(shape, probabilities=legless).fit_cad(ssp3d.load_cad(cad_dataset)).mesh().vertices
    )
    assert np.ptp(vertices[:, 1]) > 0.95


def test_subdivision_splits_large_faces_among_many_small_ones():
    mixed = trimesh.creation.icosphere(6, radius=0.1) + trimesh.creation.box()
    mesh = trimesh.Trimesh(*subdivide_mesh(Mesh(mixed.vertices, mixed.faces)), process=False)
    assert len(mixed.faces) > 50_000 and mesh.edges_unique_length.max() <= 1 / 16
