import pytest

import ssp3d
from tests.training.helpers import LABELLED, SINGLE_VIEW, SmallNetwork


@pytest.fixture
def run_fit(tmp_path, make_tiny_fit_settings):
    """`fit` on the CPU, with the small network and datasets, saving a checkpoint at each step."""

    def fit_network(
        model=None,
        unlabelled=SINGLE_VIEW,
        *,
        labelled=LABELLED,
        preset="paper",
        out="run",
        **options,
    ):
        settings = make_tiny_fit_settings(preset, hardware={"checkpoint_seconds": 0})
        model = SmallNetwork() if model is None else model
        options = {"settings": settings, "loggers": None} | options
        return ssp3d.fit(model, labelled, unlabelled, out=tmp_path / out, **options)

    return fit_network
