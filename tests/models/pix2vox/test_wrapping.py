"""Pix2Vox-style networks through `wrap_pix2vox`, `fit` and `load`."""

import copy
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ssp3d
from ssp3d_layers import PrototypeBank


class MultiViewEncoder(nn.Module):
    """Like Pix2Vox's: a view axis, a fixed image size and a frozen stem."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4)).requires_grad_(False)
        self.head = nn.Conv2d(4, 4, 1)

    def forward(self, views):
        return torch.stack([self.head(self.stem(x)) for x in views.permute(1, 0, 2, 3, 4)], 1)


class MultiViewDecoder(nn.Module):
    def __init__(self, sigmoid):
        super().__init__()
        self.upsample, self.sigmoid = nn.ConvTranspose3d(8, 1, 4, 4), sigmoid

    def forward(self, features):
        grids = self.upsample(features.view(-1, 8, 2, 2, 2))
        return grids, self.sigmoid(grids)


def build_plain_parts():
    encoder = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten())
    return encoder, nn.Sequential(nn.Linear(64, 512), nn.Unflatten(1, (8, 8, 8)))


def wrap_parts(encoder, decoder, bank=None):
    return ssp3d.wrap_pix2vox(encoder, decoder, bank, image_size=16, embed_dim=8)


def get_bank(model):
    return next(module for module in model.modules() if isinstance(module, PrototypeBank))


def get_projection_weight(model):
    """Return the prior's output weight, which is initialized to zero."""
    return list(model.parameters())[-2]


@pytest.mark.parametrize("sigmoid", [nn.Sigmoid(), torch.sigmoid, lambda x: x.sigmoid()])
def test_wrap_preserves_output_and_saturated_gradients(sigmoid):
    encoder, decoder, images = (
        MultiViewEncoder().eval(),
        MultiViewDecoder(sigmoid),
        torch.randn(3, 3, 16, 16),
    )
    model = wrap_parts(encoder, decoder, PrototypeBank(torch.rand(2, 8, 8, 8)))
    assert torch.equal(model(images).sigmoid(), decoder(encoder(images[:, None]))[1][:, 0])
    nn.init.constant_(model.decoder.upsample.bias, 200)
    model(images).mean().backward()
    assert model.decoder.upsample.bias.grad.item() == pytest.approx(1, abs=1e-3)


def test_wrap_preserves_logits():
    (encoder, decoder), images = build_plain_parts(), torch.randn(3, 3, 16, 16)
    assert torch.equal(wrap_parts(encoder, decoder)(images), decoder(encoder(images)))


def test_wrap_rejects_image_size_that_changes_batch_size():
    with pytest.raises(ssp3d.InputError, match=r"\(8, 1, 8, 8, 8\).*image_size=32"):
        ssp3d.wrap_pix2vox(MultiViewEncoder(), MultiViewDecoder(nn.Sigmoid()), image_size=32)


class RandomImageDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        grid = np.zeros((8, 8, 8))
        grid[: index + 1] = 1
        return torch.rand(3, 20, 24), grid, index % 2


def test_fit_and_load_round_trip_without_changing_original_modules(
    tmp_path, make_tiny_fit_settings
):
    encoder, decoder = MultiViewEncoder(), MultiViewDecoder(nn.Sigmoid())
    before = copy.deepcopy([encoder.state_dict(), decoder.state_dict()])
    model, images = (
        wrap_parts(encoder, decoder),
        [Image.new("RGB", (30, 20), c) for c in ("red", "tan")],
    )
    replica, unlabelled = copy.deepcopy(model), [(image, 1) for image in images]
    options = {
        "test": RandomImageDataset(),
        "categories": ["flat", "deep"],
        "settings": make_tiny_fit_settings(autoencoder_steps=2, network={"prototypes": 2}),
    }
    results = ssp3d.fit(model, RandomImageDataset(), unlabelled, out=tmp_path / "a", **options)
    assert set(results["category_iou"]) == {"flat", "deep"} and len(get_bank(model)) == 4
    torch.testing.assert_close([encoder.state_dict(), decoder.state_dict()], before, atol=0, rtol=0)
    torch.testing.assert_close(model.encoder.stem.state_dict(), encoder.stem.state_dict())
    assert get_projection_weight(model).any() and encoder.training

    with pytest.raises(ssp3d.InputError, match="network"):
        ssp3d.load(tmp_path / "a")
    loaded = ssp3d.load(tmp_path / "a", wrap_parts(encoder, decoder), device="cpu")
    weights = loaded.copy_network().state_dict()
    torch.testing.assert_close(weights, model.state_dict(), atol=0, rtol=0)
    assert loaded.predict(images, "flat").shape == (2, 8, 8, 8)
    with pytest.raises(ssp3d.InputError, match="flat, deep"):
        loaded.predict(images)

    ssp3d.fit(
        replica,
        RandomImageDataset(),
        unlabelled,
        out=tmp_path / "b",
        hardware={"workers": 1},
        **options,
    )
    torch.testing.assert_close(replica.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_fit_uses_unlabelled_masks_without_camera_head(tmp_path, make_tiny_fit_settings):
    model = wrap_parts(*build_plain_parts())
    models = [model, copy.deepcopy(model)]
    for index, model in enumerate(models):
        images = [torch.ones(4, 9, 9).triu(index)]
        ssp3d.fit(
            model,
            RandomImageDataset(),
            images,
            out=tmp_path / str(index),
            settings=make_tiny_fit_settings("fast", autoencoder_steps=0),
        )
    assert not torch.equal(*map(get_projection_weight, models))
    with pytest.raises(ssp3d.InputError, match="data"):
        ssp3d.fit(
            model,
            RandomImageDataset(),
            images,
            out=tmp_path / "0",
            settings=make_tiny_fit_settings("fast", autoencoder_steps=0),
        )


def test_fit_rejects_model_that_returns_probabilities(tmp_path):
    model = wrap_parts(*build_plain_parts())
    model.decoder.append(nn.Sigmoid())
    with pytest.raises(ssp3d.InputError, match="probabilities"):
        ssp3d.fit(model, RandomImageDataset(), out=tmp_path)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((torch.randn(3, 9, 9), torch.ones(8, 8, 8)), r"labelled\[0\].*normali[sz]"),
        ((torch.rand(3, 9, 9), torch.rand(8, 8, 8)), r"labelled\[0\].*0 and 1"),
        ((torch.rand(3, 9, 9), torch.ones(8, 8, 8), "chair"), r"labelled\[0\].*chair"),
        ((torch.rand(3, 9, 9),), r"labelled\[0\].*voxels"),
        ((torch.rand(3, 9, 9), torch.ones(4, 4, 4)), r"model: .*\(2, 4, 4, 4\)"),
    ],
)
def test_fit_rejects_invalid_item(tmp_path, item, message):
    with pytest.raises(ssp3d.InputError, match=message):
        ssp3d.fit(wrap_parts(*build_plain_parts()), [item], out=tmp_path)


class Merger(nn.Module):
    """A softmax over the views, and a clamp."""

    def forward(self, raw, grids):
        return (grids * raw.softmax(1)).sum(1).clamp(0, 1)


class Refiner(nn.Module):
    """The mean of the coarse probabilities and new ones."""

    def __init__(self):
        super().__init__()
        self.correction = nn.Sequential(nn.Conv3d(1, 1, 3, padding=1), nn.Sigmoid())

    def forward(self, grids):
        return (grids + self.correction(grids[:, None])[:, 0]) / 2


class Chain(nn.Module):
    def __init__(self, decoder, merger, refiner):
        super().__init__()
        self.decoder, self.merger, self.refiner = decoder, merger, refiner or nn.Identity()

    def forward(self, features):
        return self.refiner(self.merger(*self.decoder(features)))


@pytest.mark.parametrize("refiner", [None, Refiner()])
@pytest.mark.parametrize("chained", [False, True])
def test_wrap_preserves_output_with_merger_and_refiner(refiner, chained):
    encoder, decoder = MultiViewEncoder().eval(), MultiViewDecoder(nn.Sigmoid())
    nn.init.normal_(decoder.upsample.weight, std=0.02)
    nn.init.constant_(decoder.upsample.bias, 0.5)  # the logits lie in [0, 1]
    chain, mean = Chain(decoder, Merger(), refiner), (0.1, 0.4, 0.7)
    parts = {} if chained else {"merger": Merger(), "refiner": refiner}
    model = ssp3d.wrap_pix2vox(
        encoder, chain if chained else decoder, **parts, bgr=True, mean=mean, image_size=16
    )
    pixels = torch.randint(256, (2, 4, 16, 16), dtype=torch.uint8).index_fill(
        1, torch.tensor(3), 255
    )
    bgr = (pixels[:, [2, 1, 0]] / 255 - torch.tensor(mean).view(3, 1, 1)) / 0.5
    for gain in 1, 50:
        actual = model(model.preprocessing(pixels) * gain).sigmoid()
        torch.testing.assert_close(actual, chain(encoder(gain * bgr[:, None])))


@pytest.mark.parametrize(
    ("activation", "returns_probabilities"), [(nn.Hardsigmoid(), True), (nn.Tanh(), False)]
)
def test_wrap_detects_output_type(activation, returns_probabilities):
    (encoder, decoder), images = build_plain_parts(), torch.randn(3, 3, 16, 16)
    logits = wrap_parts(encoder, decoder.append(activation))(images)
    actual = logits.sigmoid() if returns_probabilities else logits
    torch.testing.assert_close(actual, decoder(encoder(images)))


class CustomNetwork(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.encoder, self.activation, self.decoder = (
            nn.Conv2d(3, 4, 8, 8),
            activation,
            nn.Linear(16, 512),
        )
        self.preprocessing = ssp3d.Preprocessing(16, ssp3d.Framing(16, "centre"))

    def forward(self, images, categories):
        return self.decoder(self.activation(self.encoder(images)).flatten(1)).view(-1, 8, 8, 8)


@pytest.mark.parametrize(
    ("activation", "other_activation"), [(nn.ReLU(), nn.Tanh()), (torch.relu, torch.tanh)]
)
def test_fit_and_load_reject_different_network_with_same_shapes(
    tmp_path, make_tiny_fit_settings, interrupt_at_step, activation, other_activation
):
    def run_fit(model):
        settings = make_tiny_fit_settings("paper", hardware={"checkpoint_seconds": 0})
        return ssp3d.fit(model, RandomImageDataset(), out=tmp_path, settings=settings)

    other_network = CustomNetwork(other_activation)
    before = copy.deepcopy(other_network.state_dict())
    with interrupt_at_step("warm-up", 2):
        run_fit(CustomNetwork(activation))
    for _ in "unfinished", "finished":
        with pytest.raises(ssp3d.InputError, match=re.escape(str(tmp_path))):
            run_fit(other_network)
        run_fit(CustomNetwork(activation))
    with pytest.raises(ssp3d.InputError, match=re.escape(str(tmp_path))):
        ssp3d.load(tmp_path, other_network)
    torch.testing.assert_close(other_network.state_dict(), before, atol=0, rtol=0)


def test_fit_resumes_after_unlabelled_image_is_removed(
    tmp_path, make_tiny_fit_settings, interrupt_at_step, capsys
):
    images = [torch.full((3, 9, 9), level / 4) for level in range(4)]
    options = {
        "out": tmp_path,
        "settings": make_tiny_fit_settings("paper", hardware={"checkpoint_seconds": 0}),
    }
    with interrupt_at_step("mutual", 1):
        ssp3d.fit(CustomNetwork(nn.ReLU()), RandomImageDataset(), images, **options)
    ssp3d.fit(CustomNetwork(nn.ReLU()), RandomImageDataset(), images[1:], **options)
    assert "Resuming the mutual stage" in capsys.readouterr().err
