import json
from dataclasses import replace

import torch

import ssp3d
from ssp3d.evaluation.report import write_model_card
from ssp3d.training.train import open_data
from ssp3d_layers import PrototypeBank


def test_run_writes_card_with_data_and_scores(trained_run_directory):
    card = (trained_run_directory / "model" / "README.md").read_text("utf-8")
    results = json.loads((trained_run_directory / "results.json").read_text())
    assert card.startswith("---\nlibrary_name: ssp3d\n") and "12 shapes and 16 objects" in card
    assert (
        f"| All objects | {100 * results['mean_shape_iou']:.1f} | {100 * results['iou']:.1f} |"
        in card
    )
    assert (
        "| chair | 3 |" in card
        and "as grids" not in card
        and str(trained_run_directory) not in card
    )


def test_card_escapes_names_counts_prototypes_and_is_not_replaced(
    trained_run_directory, furniture_dataset, make_tiny_settings, tmp_path
):
    config = replace(
        ssp3d.load(trained_run_directory).config,
        categories=("<b>[a|b]{c}",),
        mirror_axes=(),
        network=None,
    )
    network = PrototypeBank(torch.ones(2, 8, 8, 8), [0, 0])
    data_and_results = (
        open_data(furniture_dataset, None, make_tiny_settings()),
        {"iou": None, "paired": None},
    )
    write_model_card(tmp_path, network, config, *data_and_results)
    card = (tmp_path / "README.md").read_text("utf-8")
    assert r"| &lt;b&gt;\[a\|b\]{c} | 3 |" in card and "It holds 2 of them as grids" in card
    (tmp_path / "README.md").write_text("mine")
    write_model_card(tmp_path, network, config, *data_and_results)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_card_counts_only_used_data(
    trained_run_directory, furniture_dataset, make_tiny_settings, tmp_path
):
    settings = make_tiny_settings(
        method="supervised-matched", warmup_steps=1, mutual_steps=1, eval_limit=1
    )
    ssp3d.train(settings, furniture_dataset, tmp_path, start_from=trained_run_directory)
    card = (tmp_path / "model" / "README.md").read_text("utf-8")
    assert "12 shapes and 0 objects without one. It began from another model's" in card
