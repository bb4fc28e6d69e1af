"""Settings from presets, files, runs and keywords, which all get the same validation."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import ssp3d
from ssp3d.config.settings import CameraRange

INVALID_CHANGES = [
    ({"train_on_all": "false"}, "train_on_all.*'false'"),
    ({"seed": "1"}, "seed.*'1'"),
    ({"seed": 1.5}, r"seed.*1\.5"),
    ({"seed": True}, "seed.*True"),
    ({"warmup_steps": 0}, "warmup_steps.*0"),
    ({"method": "ssp"}, "method.*'ssp'"),
    ({"steps": 3}, "steps"),
    ({"network": 3}, "network.*3"),
    ({"iou_weight": math.inf}, "iou_weight.*inf"),
    ({"learning_rates": (0.1,)}, "learning_rates"),
    ({"mutual": {"momentum": math.nan}}, r"mutual\.momentum.*nan"),
    ({"mutual": {"wait": 1}}, r"mutual\.wait"),
    ({"network": {"architecture": "voxel"}}, r"network\.architecture.*'voxel'"),
    ({"drawing": {"cameras": {"elevation": (30, 10)}}}, r"drawing\.cameras\.elevation.*30"),
]


@pytest.mark.parametrize(("changes", "pattern"), INVALID_CHANGES)
def test_keywords_and_files_reject_same_values(tmp_path, changes, pattern):
    with pytest.raises(ssp3d.InputError, match=pattern):
        ssp3d.preset("paper", **changes)
    (tmp_path / "a.json").write_text(json.dumps({"preset": "paper"} | changes))
    with pytest.raises(ssp3d.InputError, match=rf"a\.json: {pattern}"):
        ssp3d.preset(tmp_path / "a.json")


def test_numpy_and_torch_values_become_builtin_values():
    settings = ssp3d.preset(
        "fast",
        seed=np.int64(3),
        train_on_all=np.True_,
        iou_weight=torch.tensor(0.25),
        learning_rates=np.array([0.5, 0.25], np.float32),
        mutual={"weight": np.float32(0)},  # of another method, but a run records it
    )
    changes = {"iou_weight": 0.25, "learning_rates": (0.5, 0.25), "mutual": {"weight": 0.0}}
    expected = ssp3d.preset("fast", seed=3, train_on_all=True, **changes)
    assert json.dumps(settings.as_dict()) == json.dumps(expected.as_dict())
    assert json.dumps(settings.origin.values) == json.dumps(expected.origin.values)


def test_nested_group_may_be_dataclass():
    cameras = CameraRange(elevation=(0.0, 10.0))
    assert ssp3d.preset("fast", drawing={"cameras": cameras}).drawing.cameras == cameras


def test_replaced_fields_are_validated_and_count_as_overrides():
    settings = ssp3d.preset("paper")
    for changes, pattern in [
        ({"seed": "1"}, "seed.*'1'"),
        ({"mutual": replace(settings.mutual, momentum=2.0)}, r"mutual\.momentum.*2\.0"),
    ]:
        with pytest.raises(ssp3d.InputError, match=pattern):
            ssp3d.preset(replace(settings, **changes))
    changed = ssp3d.preset(replace(settings, method="fixmatch", seed=1))
    assert changed == ssp3d.preset("paper", method="fixmatch", seed=1)
    assert changed.origin.overrides == {"method", "seed"}


def test_selected_architecture_and_method_determine_fields():
    fast, changed = ssp3d.preset("fast"), ssp3d.preset("fast", method="ssp3d")
    assert not hasattr(fast.network, "prior") and not hasattr(fast.mutual, "threshold")
    assert changed.mutual.threshold == 0.45  # the preset's value for that method
    assert ssp3d.preset(changed, method="silhouettes") == fast


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'preset = "fast"\nseed = 3\n[drawing.cameras]\nelevation = [0, 50]\n'),
        ("a.json", '{"preset": "fast", "seed": 3, "drawing": {"cameras": {"elevation": [0, 50]}}}'),
    ],
)
def test_file_equals_keywords(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    cameras = {"elevation": (0, 50)}
    expected = ssp3d.preset("fast", seed=3, batch_size=8, drawing={"cameras": cameras})
    actual = ssp3d.preset(tmp_path / name, batch_size=8)
    assert (actual, actual.origin) == (expected, expected.origin)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("seed = 1", "preset"),
        ("preset = fast", "TOML"),
        ('preset = "fast"\nseed = "one"', "seed.*'one'"),
        ('preset = "fast"\niou_weight = nan', "iou_weight.*nan"),
    ],
)
def test_preset_rejects_invalid_toml_file(tmp_path, text, pattern):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ssp3d.InputError, match=rf"a\.toml: .*{pattern}"):
        ssp3d.preset(tmp_path / "a.toml")


@pytest.mark.parametrize("source", [{"seed": 1}, "quick"])
def test_preset_rejects_invalid_source(source):
    with pytest.raises(ssp3d.InputError, match=re.escape(repr(source))):
        ssp3d.preset(source)
