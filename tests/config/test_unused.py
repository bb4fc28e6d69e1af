"""A setting counts as unused exactly if changing it leaves the trained weights as they were."""

import pytest
import torch

import ssp3d
from ssp3d.config.unused import RunConditions, find_unused_settings
from ssp3d.training.run_directory import RunDirectory
from ssp3d.training.train import open_data, plan_training
from ssp3d.training.trainer import Trainer

# Another value for each setting that only some runs use.
ALTERNATIVE_VALUES = {
    "mutual.unlabelled_share": 0.6,
    "mutual.weight": 2.0,
    "mutual.threshold": 1.0,
    "mutual.loss": "bce",
    "mutual.confidence": "none",
    "mutual.silhouette_weight": 0.7,
    "mutual.momentum": 0.5,
    "adversarial_weight": 0.5,
    "category_dropout": 0.9,
    "drawing.stretch": 0.9,
    "drawing.follow": 0.001,
    "drawing.flaws": 0.1,
    "drawing.strangers": 0.9,
    "network.prototypes": 1,
    "network.prior_dim": 32,
    "network.prototype_resolution": 8,
}
PAPER_METHODS = "ssp3d", "mean-teacher", "fixmatch", "mixmatch", "supervised-matched"


@pytest.mark.parametrize(
    ("preset", "method"),
    [("fast", "silhouettes"), ("fast", "ssp3d"), *(("paper", name) for name in PAPER_METHODS)],
)
def test_setting_is_unused_exactly_if_weights_are_unchanged(
    tmp_path, furniture_dataset, make_tiny_settings, preset, method
):
    changes = {"warmup_steps": 1, "mutual_steps": 3, "batch_size": 6, "autoencoder_steps": 0}
    base = make_tiny_settings(preset, method=method, mutual={"threshold": 0.1}, **changes)
    data = open_data(furniture_dataset, None, base)

    def train_weights(settings):
        # A table's row may have unused overrides.
        trainer = Trainer(plan_training(settings, data, RunDirectory(tmp_path), is_table_row=True))
        trainer.fit_prototypes()
        for stage_plan in trainer.plan.warmup, trainer.plan.mutual:
            stage, batches = trainer.build_stage(stage_plan)
            for step in range(stage_plan.steps):
                stage.run_step(batches[step], step)
        return torch.cat([weight.flatten() for weight in stage.objective.result.parameters()])

    base_weights = train_weights(base)
    for name, value in ALTERNATIVE_VALUES.items():
        # Only the group `mutual` depends on the method.
        if method == ssp3d.preset(preset).method or name.startswith("mutual"):
            changed = ssp3d.preset(base, **{name: value})
            is_unchanged = changed == base or torch.equal(train_weights(changed), base_weights)
            unused = find_unused_settings(RunConditions.from_settings(changed))
            assert is_unchanged == (name in unused), name
