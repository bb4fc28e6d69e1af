"""A tiny dataset and tiny versions of the presets, shared by the recipe's tests."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import ssp3d
from ssp3d.config.loader import build_settings
from ssp3d.config.presets import PRESETS
from ssp3d.config.settings import Origin
from ssp3d.runtime.schema import flatten_dict

TINY_RUN = {
    "warmup_steps": 4,
    "mutual_steps": 4,
    "batch_size": 4,
    "autoencoder_steps": 2,
    "hardware": {"device": "cpu"},
}
TINY_NETWORK = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 32,
    "encoder_widths": (16, 16, 16),
    "decoder_widths": (16, 16, 8),
    "prior_dim": 16,
    "prototypes": 2,
    "voxel_widths": (4, 4, 4, 4),
}


def build_tiny_settings(name, tiny_values, changes):
    """The tiny values count as the preset's, so a run may leave any of them unused."""
    origin = Origin(name, values=PRESETS[name] | flatten_dict(tiny_values))
    return ssp3d.preset(build_settings(origin), **changes)


@pytest.fixture(scope="session")
def make_tiny_settings():
    """A preset with a tiny network and four steps in each stage, for `train`."""
    values = TINY_RUN | {"network": TINY_NETWORK}
    return lambda name="fast", **changes: build_tiny_settings(name, values, changes)


@pytest.fixture(scope="session")
def make_tiny_fit_settings():
    """The same for `fit`."""
    values = TINY_RUN | {"network": {"voxel_widths": TINY_NETWORK["voxel_widths"]}}
    return lambda name="paper", **changes: build_tiny_settings(name, values, changes)


@pytest.fixture
def interrupt_at_step():
    """Within `interrupt_at_step(stage, step)`, a run must reach that step, and raises `error`.

    The error comes from loading the step's batch, like that of a failing `Dataset`.
    """
    from ssp3d.data.batches import TrainingBatches

    @contextmanager
    def interrupt_run(stage, step, error=EOFError):
        load_batch = TrainingBatches.__getitem__

        def load_or_raise(batches, index):
            if (batches.key[1], index) == (stage, step):
                raise error
            return load_batch(batches, index)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
            patch.setattr(TrainingBatches, "__getitem__", load_or_raise)
            yield

    return interrupt_run


@pytest.fixture(scope="session")
def furniture_dataset(tmp_path_factory):
    """Four categories, each with 3 labelled, 4 unlabelled, 1 validation and 2 test objects."""
    from ssp3d.preparation.furniture import write_furniture

    directory = tmp_path_factory.mktemp("furniture")
    write_furniture(directory, per_category=10, labelled_ratio=0.45)
    return directory


@pytest.fixture(scope="session")
def trained_run_directory(tmp_path_factory, furniture_dataset, make_tiny_settings):
    """The directory of a run that has trained just long enough to predict some voxels."""
    out = tmp_path_factory.mktemp("run")
    ssp3d.train(
        make_tiny_settings(warmup_steps=60, optimiser={"ramp_steps": 0}), furniture_dataset, out
    )
    return out


@pytest.fixture(scope="session")
def dataset_64(tmp_path_factory, furniture_dataset):
    """The furniture at 64³."""
    directory = shutil.copytree(furniture_dataset, tmp_path_factory.mktemp("furniture-64") / "data")
    for path in directory.glob("voxels/*/*.binvox"):
        ssp3d.write_voxels(path, np.kron(ssp3d.read_voxels(path), np.ones((2, 2, 2), bool)))
    return directory
