import json
import shutil

import numpy as np
import pytest
import torch
import trimesh

import ssp3d
from ssp3d.cli import main


def test_embedded_library_round_trips(trained_run_directory, cad_dataset, tmp_path, capsys):
    run = shutil.copytree(trained_run_directory / "model", tmp_path / "model")
    with pytest.raises(ssp3d.InputError, match="no CAD models"):
        ssp3d.load_cad(run)
    assert main(["embed", str(run), "--data", str(cad_dataset)]) == 0
    stored, prepared = ssp3d.load_cad(tmp_path), ssp3d.load_cad(cad_dataset)
    assert stored.names == prepared.names and torch.equal(stored.grids, prepared.grids)
    for actual, expected in zip(stored.load_mesh(1), prepared.load_mesh(1), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert main(["embed", str(run), "--data", str(cad_dataset)]) == 1
    assert "cad.npz: exists" in capsys.readouterr().err
    (run / "cad.npz").write_bytes((run / "cad.npz").read_bytes()[:500])
    with pytest.raises(ssp3d.InputError, match=r"cad\.npz: corrupt"):
        ssp3d.load_cad(run)


def test_load_cad_rejects_changed_and_missing_meshes(cad_dataset, tmp_path):
    copy = shutil.copytree(cad_dataset.parent, tmp_path / "copy")
    manifest = json.loads((cad_dataset / "sources.json").read_text())
    for entry in manifest["objects"].values():
        entry["folder"] = str(copy / "meshes")
    (copy / "data/sources.json").write_text(json.dumps(manifest))
    trimesh.creation.box().export(copy / "meshes/other/slab.stl")
    with pytest.raises(ssp3d.InputError, match=r"slab\.stl: has changed"):
        ssp3d.load_cad(copy / "data").load_mesh(2)
    (copy / "meshes/other/slab.stl").unlink()
    with pytest.raises(ssp3d.InputError, match=r"slab\.stl: missing"):
        ssp3d.load_cad(copy / "data")
    (copy / "data/sources.json").unlink()
    with pytest.raises(ssp3d.InputError, match="prepare again"):
        ssp3d.load_cad(copy / "data")


@pytest.fixture
def load_libraries(trained_run_directory, cad_dataset, tmp_path):
    """Load a copy of the dataset with another split.json, and the library embedded from it."""

    def load_with_split(split):
        data = shutil.copytree(cad_dataset, tmp_path / "data")
        run = shutil.copytree(trained_run_directory / "model", tmp_path / "run")
        (data / "split.json").write_text(json.dumps(split))
        ssp3d.embed_cad(run, data)
        return ssp3d.load_cad(data), ssp3d.load_cad(run)

    return load_with_split


def test_objects_removed_from_split_are_not_searched_or_embedded(load_libraries, tmp_path):
    split = [
        {"taxonomy_id": "chair", "test": ["ball"]},
        {"taxonomy_id": "other", "taxonomy_name": "prototypes", "train": []},
    ]
    for library in load_libraries(split):
        assert library.names == ("chair/ball",)
    with np.load(tmp_path / "run/cad.npz") as archive:
        assert set(archive) == {"format_version", "names", "grids", "vertices-0", "faces-0"}


def test_split_without_prepared_objects_is_rejected(load_libraries):
    with pytest.raises(ssp3d.InputError, match=r"split\.json"):
        load_libraries([{"taxonomy_id": "chair", "train": ["unknown"]}])


def test_category_is_selected_by_taxonomy_name(load_libraries):
    split = [
        {"taxonomy_id": "chair", "taxonomy_name": "other", "train": ["=wide", "ball"]},
        {"taxonomy_id": "other", "taxonomy_name": "table/top", "train": ["slab"]},
    ]
    expected = {"other": [0, 1], "table/top": [2], "chair": [0, 1], None: [0, 1, 2]}
    for library in load_libraries(split):
        assert {name: library.select_category(name).tolist() for name in expected} == expected
