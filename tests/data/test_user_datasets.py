from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn

import ssp3d
from ssp3d.data.user_datasets import read_datasets

NAMES = ["chair", "table"]


class MappingWithUnreadableValues(UserDict):
    """Fails the test if a value of None is read."""

    def __getitem__(self, key):
        assert self.data[key] is not None, f"{key} was read"
        return self.data[key]


class LinearNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 8**3)

    def forward(self, images, categories):
        return self.linear(images.mean((2, 3))).unflatten(1, (8, 8, 8))


def make_tuples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(count, 3, 16, 16, generator=generator)
    grids = torch.rand(count, 8, 8, 8, generator=generator) < 0.3
    return [(images[index], grids[index], index % 2) for index in range(count)]


def as_dicts(items):
    return [dict(zip(("image", "voxels", "category"), item, strict=True)) for item in items]


def test_tuples_and_dicts_have_equal_fingerprints():
    labelled, unlabelled, val, test = (make_tuples(3, seed) for seed in range(4))
    pairs = [(image, category) for image, _, category in unlabelled]
    expected = read_datasets(labelled, pairs, val, test, NAMES)
    actual = read_datasets(*map(as_dicts, (labelled, unlabelled, val, test)), NAMES)
    assert actual.fingerprint == expected.fingerprint
    assert all(map(np.array_equal, actual.compute_fingerprint(), expected.compute_fingerprint()))
    changed = read_datasets(*map(as_dicts, (labelled, unlabelled, test, val)), NAMES)
    assert changed.fingerprint != expected.fingerprint


@pytest.mark.parametrize("key", ["image", "images"])
@pytest.mark.parametrize("collate", [list, torch.stack])
def test_dict_item_has_several_views_and_no_category(key, collate):
    (first, grid, _), (second, *_) = make_tuples(2)
    item = {key: collate([first, second]), "voxels": grid}
    sample = read_datasets([item], (), (), (), None).labelled[0]
    assert sample.category == -1 and torch.equal(sample.voxels, grid)
    expected = torch.stack([first, second]).permute(0, 2, 3, 1).mul(255).round()
    assert np.array_equal(sample.views, expected)


def test_extra_keys_and_unlabelled_voxels_are_not_read():
    (item,) = as_dicts(make_tuples(1))
    labelled = MappingWithUnreadableValues(item | {"points": None})
    unlabelled = MappingWithUnreadableValues(item | {"voxels": None})
    sample = read_datasets([labelled], [unlabelled], (), (), NAMES).unlabelled[0]
    assert (sample.category, len(sample.views), sample.voxels) == (0, 1, None)


@pytest.mark.parametrize(
    ("split_name", "keys"),
    [
        ("labelled", ["image", "volume"]),
        ("val", ["rgb", "voxels"]),
        ("test", ["image", "images", "voxels"]),
        ("unlabelled", ["rgb"]),
    ],
)
def test_wrong_keys_raise_error_with_item_and_keys(split_name, keys):
    datasets = {
        name: as_dicts(make_tuples(2)) for name in ("labelled", "unlabelled", "val", "test")
    }
    datasets[split_name][1] = dict.fromkeys(keys)
    with pytest.raises(ssp3d.InputError, match=rf"^{split_name}\[1\]: ") as error:
        read_datasets(**datasets, categories=NAMES)
    actual, expected = str(error.value).split("expected")
    assert str(keys) in actual and "'image' or 'images'" in expected
    assert ("'voxels'" in expected) == (split_name != "unlabelled")


@pytest.mark.parametrize(
    ("key", "value"),
    [("voxels", None), ("voxels", 1), ("image", None), ("category", "chair"), ("category", -2)],
)
def test_invalid_value_raises_error_with_item_and_key(key, value):
    (item,) = as_dicts(make_tuples(1))
    with pytest.raises(ssp3d.InputError, match=rf"^labelled\[0\]: .*{key}"):
        read_datasets([item | {key: value}], (), (), (), NAMES)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("shape", [(8, 8, 8), (1, 8, 8, 8)])
def test_sparse_voxels_equal_dense_voxels(dtype, shape):
    ((image, grid, _),) = make_tuples(1)
    sparse_grid = grid.to(dtype).view(shape).to_sparse()
    sparse = read_datasets([{"image": image, "voxels": sparse_grid}], (), (), (), None)
    assert torch.equal(sparse.labelled[0].voxels, grid)
    assert sparse.fingerprint == read_datasets([(image, grid)], (), (), (), None).fingerprint


def test_fit_gives_equal_weights_for_tuples_and_dicts(tmp_path, make_tiny_fit_settings):
    labelled, unlabelled = make_tuples(4), make_tuples(4, seed=1)
    datasets = {
        "tuples": (labelled, [(image, category) for image, _, category in unlabelled]),
        "dicts": (as_dicts(labelled), as_dicts(unlabelled)),
    }
    settings = make_tiny_fit_settings(warmup_steps=2, mutual_steps=2)
    initial_state, weights = LinearNetwork().state_dict(), []
    for name, splits in datasets.items():
        model = LinearNetwork()
        model.load_state_dict(initial_state)
        ssp3d.fit(model, *splits, out=tmp_path / name, settings=settings)
        weights.append(model.linear.weight)
    assert torch.equal(*weights) and not torch.equal(weights[0], initial_state["linear.weight"])
