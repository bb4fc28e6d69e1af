import json

import numpy as np
import pytest
from PIL import Image

from ssp3d.data.layouts.pix3d import Pix3DLayout
from ssp3d.images.io import read_image

BOX = (8, 4, 20, 10)


def create_layout(root, img_size, bbox, name="img/chair/0001.png", orientation=1):
    """A dataset of one 40×30 photo that is white in BOX, as stored."""
    photo, exif = Image.new("L", (40, 30)), Image.Exif()
    photo.paste(255, BOX)
    exif[274] = orientation
    (root / name).parent.mkdir(parents=True)
    photo.save(root / name, exif=exif)
    record = {"img": name, "img_size": img_size, "bbox": bbox}
    (root / "pix3d.json").write_text(json.dumps([record]))
    return Pix3DLayout(root)


@pytest.mark.parametrize("scale", [0.5, 1, 1.5])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_box_follows_resize_and_exif_orientation(tmp_path, scale, orientation):
    bbox = np.multiply(BOX, scale).tolist()
    layout = create_layout(tmp_path, [40 * scale, 30 * scale], bbox, orientation=orientation)
    (image,) = layout.get_images("chair", "0001")
    assert image.box == read_image(image.path).convert("L").getbbox()


def test_box_annotated_on_upright_image_is_unchanged(tmp_path):
    layout = create_layout(tmp_path, [30, 40], [20, 8, 26, 20], orientation=6)
    assert layout.get_images("chair", "0001")[0].box == (20, 8, 26, 20)


def test_aspect_ratio_mismatch_is_reported(tmp_path):
    (problem,) = create_layout(tmp_path, [40, 40], BOX).problems
    assert "0001.png): img_size is 40×40, but the photo is 40×30" in problem.cause


def test_known_misannotated_image_has_no_box(tmp_path):
    layout = create_layout(tmp_path, [40, 40], BOX, "img/table/0045.png")
    assert not layout.problems and layout.get_images("table", "0045")[0].box is None
