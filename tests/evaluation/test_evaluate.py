"""`evaluate`, and its agreement with the scores of a training run."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import ssp3d
from ssp3d.data import catalog as catalogs
from ssp3d.data.masks import predict_catalog_masks
from ssp3d.data.samples import Sample
from ssp3d.images.mask_cache import TRAINING_SEGMENTER_SIZE
from ssp3d.images.segmenter import Segmenter
from ssp3d.training.train import open_data
from tests.inference.conftest import read_table


def test_run_caches_masks_resumes_and_scores_paired_photos(
    furniture_dataset, write_photo, segmenter_calls, make_tiny_settings, interrupt_at_step, tmp_path
):
    data, run = shutil.copytree(furniture_dataset, tmp_path / "data"), tmp_path / "run"
    (data / "dataset.json").write_text('{"format_version": 1}')
    first, second = (item.name for item in catalogs.open_catalog(data).test[:2])
    for index, name in enumerate([f"{first}/00.png", f"{first}/01.png", f"{second}/00.png"]):
        write_photo(data / "paired/chair" / name, index)
    write_photo(data / "photos/a.png", 3)
    with interrupt_at_step("warm-up", 2):
        ssp3d.train(make_tiny_settings(hardware={"checkpoint_seconds": 0}), data, run)
    results = ssp3d.train(make_tiny_settings(), data, run)
    assert [size for size, _ in segmenter_calls] == [Segmenter().image_size] * 3 + [
        TRAINING_SEGMENTER_SIZE
    ]
    assert (results["scored_on"], results["paired"]["pictures"]) == ("renderings", 3)

    evaluated = ssp3d.evaluate(
        run, data, rows=tmp_path / "rows.csv", hardware=make_tiny_settings().hardware
    )
    rows = read_table(tmp_path / "rows.csv")
    assert len(rows) == results["pictures"] + 3 and results["pictures"] > results["objects"]
    for key in "iou", "mean_shape_iou":
        a, b, c = (float(row[key]) for row in rows if row["set"] == "paired")
        assert evaluated["paired"][key] == pytest.approx(((a + b) / 2 + c) / 2, abs=1e-5)
        assert (evaluated[key], evaluated["paired"][key]) == pytest.approx(
            (results[key], results["paired"][key])
        )
    with pytest.raises(ssp3d.InputError, match=r"split\.json: exists"):
        ssp3d.evaluate(run, data, rows=data / "split.json")


def test_fused_views_score_like_reconstruction(trained_run_directory, furniture_dataset):
    model, catalog = (
        ssp3d.load(trained_run_directory, device="cpu"),
        catalogs.open_catalog(furniture_dataset),
    )
    results, item = ssp3d.evaluate(model, furniture_dataset, views=2, limit=1), catalog.test[0]
    images = [image.path for image in item.images[:2]]
    occupancy = (
        model.reconstruct(images, catalog.categories[item.category]).probabilities.numpy() > 0.3
    )
    target = ssp3d.read_voxels(item.voxels)
    assert results["iou"] == pytest.approx((occupancy & target).sum() / (occupancy | target).sum())
    assert (results["objects"], results["pictures"]) == (1, 2)
    with pytest.raises(ssp3d.InputError, match="views: got 0"):
        ssp3d.evaluate(model, furniture_dataset, views=0)


def test_finer_grids_score_like_pooled_grids(trained_run_directory, furniture_dataset, tmp_path):
    data = shutil.copytree(furniture_dataset, tmp_path / "data")
    for path in data.glob("voxels/*/*"):
        fine = np.zeros((64,) * 3, bool)
        fine[1::2, ::2, 1::2] = ssp3d.read_voxels(path)
        ssp3d.write_voxels(path, fine)
    coarse, fine = (
        ssp3d.evaluate(trained_run_directory, d, views="first") for d in (furniture_dataset, data)
    )
    assert coarse == fine and fine["pictures"] == fine["objects"]
    cell = torch.zeros(3, 3, 3, dtype=torch.bool)
    cell[1, 0, 0] = True  # straddles two cells of a coarser grid
    assert Sample(0, [], cell).get_grid(2).nonzero().tolist() == [[0, 0, 0], [1, 0, 0]]


def test_predicted_pix3d_masks_require_mask_channel(write_photo, segmenter_calls, tmp_path):
    size = Image.open(write_photo(tmp_path / "img/bed/1.png")).size
    record = {"img": "img/bed/1.png", "img_size": size, "bbox": [0, 0, *size], "voxel": "a.npy"}
    (tmp_path / "pix3d.json").write_text(json.dumps([record]))
    catalog = catalogs.open_catalog(tmp_path)
    predict_catalog_masks(catalog, "unused", torch.device("cpu"))
    assert segmenter_calls == [(TRAINING_SEGMENTER_SIZE, (0, 0, *size))] and not catalog.all_views
    for masked in True, False:
        crops = ssp3d.Preprocessing(mask_channel=masked).load_crops(catalog.labelled[0].images)
        assert bool(crops[0, 3].min() == 0) == masked


def test_train_on_all_leaves_nothing_to_score(furniture_dataset, make_tiny_settings, tmp_path):
    settings = make_tiny_settings(train_on_all=True)
    assert len(open_data(furniture_dataset, None, settings).labelled) == 4 * (3 + 1 + 2)
    results = ssp3d.train(settings, furniture_dataset, tmp_path)
    assert results["iou"] is results["val_iou"] is results["paired"] is None
    with pytest.raises(ssp3d.InputError, match="trained on all"):
        ssp3d.evaluate(tmp_path, furniture_dataset)


def test_stored_split_with_separated_duplicates_is_reused(
    furniture_dataset, make_tiny_settings, interrupt_at_step, tmp_path, monkeypatch
):
    data, run = shutil.copytree(furniture_dataset, tmp_path / "data"), tmp_path / "run"
    (data / "split.json").unlink()
    original, settings = catalogs.open_catalog(data), make_tiny_settings()
    shutil.copy(original.labelled[0].voxels, original.test[0].voxels)
    assert catalogs.open_catalog(data).split_hash != original.split_hash
    with (
        monkeypatch.context() as patch,
        interrupt_at_step("warm-up", 2),
    ):  # a seeded split that does not group duplicates
        patch.setattr(catalogs, "_group_duplicates", lambda layout, seeded, seed: seeded)
        ssp3d.train(make_tiny_settings(hardware={"checkpoint_seconds": 0}), data, run)
    assert ssp3d.train(settings, data, run)["split_hash"] == original.split_hash
    assert ssp3d.evaluate(run, data, views="first")["split_hash"] == original.split_hash
