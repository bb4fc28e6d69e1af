import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from ssp3d.images.segmenter import Segmenter, SegmenterError


def test_local_model_segments_only_around_box(tmp_path):
    from transformers import Sam2Config, Sam2Model

    config = Sam2Config()
    backbone = config.vision_config.backbone_config
    backbone.hidden_size, backbone.embed_dim_per_stage = 8, [8, 16, 32, 64]
    config.vision_config.backbone_channel_list = [64, 32, 16, 8]
    config.mask_decoder_config.mlp_dim = 16
    Sam2Model(config).save_pretrained(tmp_path)
    state = torch.get_rng_state()
    mask = Segmenter(tmp_path, image_size=128).predict_mask(
        Image.new("RGBA", (200, 90), "red"), (120, 20, 160, 60)
    )
    left, top, right, bottom = mask.getbbox()
    assert mask.size == (200, 90) and set(np.unique(mask)) == {0, 255}
    assert left >= 106 and top >= 6 and right <= 174 and bottom <= 74
    assert torch.equal(torch.get_rng_state(), state)


def test_download_error_names_command(monkeypatch):
    def raise_connection_error(*_):
        raise OSError("no connection")

    monkeypatch.setattr("transformers.Sam2Config.from_pretrained", raise_connection_error)
    with pytest.raises(SegmenterError, match=r"no connection.*hf download facebook/sam2"):
        Segmenter().load_model()


@pytest.fixture(scope="module")
def segmenter():
    segmenter = Segmenter()
    try:
        segmenter.load_model()
    except SegmenterError as error:
        pytest.skip(str(error))
    return segmenter


def test_segmenter_finds_small_object_and_keeps_uniform_image(segmenter):
    photo = Image.new("RGB", (400, 300), "beige")
    assert np.asarray(segmenter.predict_mask(photo)).all()
    ImageDraw.Draw(photo).ellipse((280, 40, 360, 120), "navy")
    assert segmenter.predict_mask(photo).getbbox() == pytest.approx((280, 40, 361, 121), abs=5)


def test_segmenter_keeps_white_parts_on_white_background(segmenter):
    photo = Image.new("RGB", (300, 300), "white")
    draw = ImageDraw.Draw(photo)  # a cupboard with white drawers
    draw.rectangle((70, 50, 230, 250), (120, 80, 45))
    for top in 65, 125, 185:
        draw.rectangle((85, top, 215, top + 50), "white")
        draw.ellipse((145, top + 20, 155, top + 30), "grey")
    mask = np.asarray(segmenter.predict_mask(photo)) > 0
    assert mask[55:245, 75:225].mean() > 0.95 and not mask[:40].any()
