import numpy as np
import pytest
from PIL import Image

from ssp3d.errors import InputError
from ssp3d.images.crop import OBJECT_MARGIN, Framing, crop_image

CENTER, OBJECT = Framing(32, "centre"), Framing(32, "object")


def make_rgba_image(width, height, *boxes):
    """Red rectangles, with green under the transparent pixels around them."""
    pixels = np.full((height, width, 4), (0, 255, 0, 0), np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = (255, 0, 0, 255)
    return Image.fromarray(pixels)


def make_gradient_image(width, height):
    """Opaque, with red and green proportional to x and y."""
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    return Image.fromarray((np.dstack([x, y, x * 0, x * 0 + 1]) * 255).round().astype(np.uint8))


def assert_contains_rectangle(crop, rectangle, window):
    """Compare the alpha's centroid and area with the rectangle's, in the crop window."""
    alpha, (x, y, extent), (x0, y0, x1, y1) = crop[..., 3] / 255, window, rectangle
    scale, centers = len(alpha) / extent, np.arange(len(alpha)) + 0.5 - len(alpha) / 2
    actual = alpha.sum(0) @ centers / alpha.sum(), alpha.sum(1) @ centers / alpha.sum()
    expected = ((x0 + x1) / 2 - x) * scale, ((y0 + y1) / 2 - y) * scale
    assert actual == pytest.approx(expected, abs=0.03)
    assert alpha.sum() == pytest.approx((x1 - x0) * (y1 - y0) * scale**2, rel=0.01)


@pytest.mark.parametrize("zoom", [1, 2, 9])
@pytest.mark.parametrize("size", [32, 224])
def test_center_mode_matches_paper_crop(zoom, size):
    rectangle = tuple(zoom * edge for edge in (30, 41, 100, 115))
    crop = crop_image(make_rgba_image(137 * zoom, 137 * zoom, rectangle), Framing(size, "centre"))
    assert (crop.shape, crop.dtype) == ((size, size, 4), np.uint8)
    assert_contains_rectangle(crop, rectangle, (68.5 * zoom, 68.5 * zoom, 128 * zoom))


@pytest.mark.parametrize("rectangle", [(90, 90, 110, 120), (10, 60, 90, 140)])
def test_center_mode_recenters_small_or_offset_object(rectangle):
    x0, y0, x1, y1 = rectangle
    window = (x0 + x1) / 2, (y0 + y1) / 2, (y1 - y0) / 0.65 * 128 / 137
    assert_contains_rectangle(
        crop_image(make_rgba_image(200, 200, rectangle), CENTER), rectangle, window
    )


def test_center_mode_keeps_paper_crop_for_renderings():
    rectangle = (58, 100, 80, 120)
    assert_contains_rectangle(
        crop_image(make_rgba_image(137, 137, rectangle), CENTER), rectangle, (68.5, 68.5, 128)
    )


@pytest.mark.parametrize("framing", [CENTER, OBJECT])
@pytest.mark.parametrize(("width", "height"), [(60, 40), (41, 61), (1003, 701), (701, 1003)])
def test_opaque_image_is_padded_without_transparent_border(framing, width, height):
    crop = crop_image(make_gradient_image(width, height), framing)
    assert_contains_rectangle(
        crop, (0, 0, width, height), (width / 2, height / 2, max(width, height))
    )
    center_line = crop[16] if width > height else crop[:, 16]
    assert (center_line[:, 3] == 255).all()


@pytest.mark.parametrize("zoom", [1, 10])
@pytest.mark.parametrize(("framing", "margin"), [(CENTER, 1), (OBJECT, OBJECT_MARGIN)])
def test_box_crop_has_subpixel_accuracy(zoom, framing, margin):
    box = np.array([20.5, 16.25, 44.5, 30.75]) * zoom
    crop = crop_image(make_gradient_image(64 * zoom, 48 * zoom), framing, box).astype(float)
    offsets = ((np.arange(32) + 0.5) / 32 - 0.5) * 24 * margin
    assert np.abs(crop[..., 0] - (32.5 + offsets) / 64 * 255).max() < 1.3
    assert np.abs(crop[..., 1].T - (23.5 + offsets) / 48 * 255).max() < 1.3


@pytest.mark.parametrize("zoom", [1, 11])
@pytest.mark.parametrize("rectangle", [(3, 5, 21, 14), (40, 20, 90, 70), (0, 0, 90, 31)])
def test_object_mode_crops_around_object(rectangle, zoom):
    x0, y0, x1, y1 = rectangle = tuple(edge * zoom for edge in rectangle)
    crop = crop_image(make_rgba_image(90 * zoom, 70 * zoom, rectangle), OBJECT)
    window = (x0 + x1) / 2, (y0 + y1) / 2, max(x1 - x0, y1 - y0) * OBJECT_MARGIN
    assert_contains_rectangle(crop, rectangle, window)
    edge = crop[(crop[..., 3] > 0) & (crop[..., 3] < 255)]
    assert len(edge) and (edge[:, :3] == (255, 0, 0)).all()  # not premultiplied, and no green


def test_outliers_and_low_alpha_do_not_move_crop():
    body = (80, 80, 130, 120)
    noisy = make_rgba_image(
        200, 200, body, (2, 3, 4, 5), (190, 100, 191, 101), (100, 198, 102, 199)
    )
    noisy.paste((0, 0, 0, 20), (0, 150, 200, 190))
    assert np.array_equal(
        crop_image(noisy, OBJECT), crop_image(make_rgba_image(200, 200, body), OBJECT)
    )


@pytest.mark.parametrize("part", [(100, 20, 101, 80), (100, 20, 101, 78), (90, 20, 110, 40)])
def test_crop_includes_thin_and_disconnected_parts(part):
    image = make_rgba_image(200, 200, (50, 80, 150, 180), part)
    half = 80 * OBJECT_MARGIN
    expected = crop_image(image, CENTER, (100 - half, 100 - half, 100 + half, 100 + half))
    assert np.array_equal(crop_image(image, OBJECT), expected)


def test_object_mode_uses_alpha_within_box():
    selected = (120, 40, 160, 70)
    crop = crop_image(
        make_rgba_image(200, 100, (5, 5, 60, 90), selected), OBJECT, (100.5, -4, 230, 90)
    )
    assert_contains_rectangle(crop, selected, (140, 55, 40 * OBJECT_MARGIN))


@pytest.mark.parametrize("framing", [CENTER, OBJECT])
def test_context_enlarges_crop_at_same_scale(framing):
    image = make_rgba_image(137, 137, (30, 41, 100, 115))
    wide = crop_image(image, framing, context=1.24)  # 39.68 pixels, rounded
    assert wide.shape == (40, 40, 4)
    assert np.abs(wide[4:-4, 4:-4, 3] - crop_image(image, framing)[..., 3].astype(int)).max() <= 1


@pytest.mark.parametrize("extent", [110, 1000])
def test_downsampling_does_not_alias(extent):
    pixels = np.full((extent, extent, 4), 255, np.uint8)
    pixels[:, ::2, :3] = 0
    assert np.abs(crop_image(Image.fromarray(pixels), OBJECT)[:, 1:-1, :3] - 127.5).max() < 12


def test_crop_handles_extreme_sizes():
    assert crop_image(make_gradient_image(1, 1), OBJECT)[..., 3].min() == 255
    assert crop_image(make_gradient_image(60_000, 6), CENTER).shape == (
        32,
        32,
        4,
    )  # 14 GB if padded to a square
    assert crop_image(make_rgba_image(50, 50, (49, 49, 50, 50)), OBJECT)[16, 16, 3] > 200


@pytest.mark.parametrize("framing", [CENTER, OBJECT])
@pytest.mark.parametrize(
    ("box", "message"),
    [
        ((10, 10, 5, 20), "is empty"),
        ((0, 0, float("nan"), 5), "is empty"),
        ((50, 0, 60, 10), "covers no pixel of the 40×30"),
        ((0.1, 0.1, 0.9, 0.9), "covers no pixel"),
        ((0, 0, float("inf"), 5), "ten times"),
        ((1, 2, 3), "four numbers"),
    ],
)
def test_crop_rejects_invalid_box(framing, box, message):
    with pytest.raises(InputError, match=message):
        crop_image(make_gradient_image(40, 30), framing, box)


def test_crop_rejects_transparent_image_and_unknown_mode():
    for framing in (CENTER, OBJECT):
        with pytest.raises(InputError, match="fully transparent"):
            crop_image(make_rgba_image(137, 137), framing)
    with pytest.raises(InputError, match="transparent within box"):
        crop_image(make_rgba_image(40, 40, (0, 0, 9, 9)), OBJECT, (20, 20, 30, 30))
    with pytest.raises(InputError, match="'center'"):
        Framing(32, "center")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [100, 400])
def test_image_above_pillow_warning_threshold_is_cropped_silently(size, monkeypatch):
    image = make_rgba_image(size, size, (0, 0, size - 5, size))
    expected = crop_image(image, OBJECT)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", size**2 * 5 // 6)
    assert np.array_equal(crop_image(image, OBJECT), expected)
