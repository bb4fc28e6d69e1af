"""The input path of inference: each image is decoded once, masked and cropped."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ssp3d.errors import InputError
from ssp3d.geometry.pinhole import PinholeCamera
from ssp3d.images.crop import (
    CropWindow,
    Framing,
    crop_image,
    extract_crop,
    find_crop_window,
    validate_box,
)
from ssp3d.images.io import ImageSource, apply_mask, convert_to_srgb, decode_image, find_mask_file
from ssp3d.images.mask_cache import CachedMask, has_alpha_mask
from ssp3d.images.preprocessing import (
    Preprocessing,
    as_image_source,
    as_mask_source,
    has_no_mask,
    prefix_errors_with_path,
    to_float,
)
from ssp3d.images.segmenter import Segmenter, SegmenterError
from ssp3d.runtime.workers import count_reader_threads
from ssp3d_layers import Camera

Source = ImageSource | Tensor

THUMBNAIL_SIZE = 192
_TEXTURE_SIZE = 256
_BACKGROUND_BRIGHTNESS = 0.3  # of a thumbnail, outside the mask
_MIN_PERSPECTIVE = 1e-3  # a pinhole camera's approximation of an orthographic one


class ImageRequest(NamedTuple):
    """An image to load, with the caller's mask and box."""

    source: Source
    mask: Source | None = None
    box: Sequence[float] | None = None
    cache: CachedMask | None = None  # where a predicted mask is read from and written to


class InputImage(NamedTuple):
    """The parts of an image that a `Reconstruction` retains, in place of its full resolution."""

    path: Path | None
    size: tuple[int, int]  # of the original, after EXIF rotation
    window: CropWindow  # the region that the network's input shows
    crop: Tensor  # (4, S, S) uint8: that region, as the network's input
    texture: np.ndarray  # (T, T, 4) uint8: that region in sRGB, with the mask as its alpha
    thumbnail: Image.Image  # the whole image, padded to a square and darkened outside the mask

    @classmethod
    def from_image(cls, image: Image.Image, request: ImageRequest, framing: Framing) -> Self:
        """The `convert` argument of `load_inputs` for a reconstruction."""
        window = find_crop_window(image, framing, request.box)
        colors, alpha = (
            ImageOps.pad(channels, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
            for channels in (image.convert("RGB"), image.getchannel("A"))
        )
        darkened = colors.point(lambda level: round(level * _BACKGROUND_BRIGHTNESS))
        return cls(
            Path(request.source) if isinstance(request.source, str | Path) else None,
            image.size,
            window,
            to_crop(image, request, framing),
            convert_to_srgb(extract_crop(image, window, _TEXTURE_SIZE), image),
            Image.composite(colors, darkened, alpha),
        )

    @property
    def has_mask(self) -> bool:
        return not has_no_mask(to_float(self.crop[None, 3:]))

    def to_texture_camera(self, camera: PinholeCamera) -> PinholeCamera:
        """Convert the original image's camera to the pixels of `texture`."""
        return camera.crop_to_window(self.window, _TEXTURE_SIZE)

    def to_thumbnail_camera(self, camera: PinholeCamera) -> PinholeCamera:
        """Convert the original image's camera to the pixels of `thumbnail`."""
        width, height = self.size
        return camera.crop_to_window((width / 2, height / 2, max(self.size)), THUMBNAIL_SIZE)


class _UnmaskedImage(NamedTuple):
    image: Image.Image  # RGBA at full resolution, to be segmented


def load_inputs[Output](
    requests: Iterable[ImageRequest],
    preprocessing: Preprocessing,
    segmenter: Segmenter,
    convert: Callable[[Image.Image, ImageRequest, Framing], Output],
) -> Iterator[Output | InputError]:
    """Decode, mask and crop images. Yield a result or the image's error, in the order of requests.

    The mask is the first that exists of: the request's, `STEM.mask.png`, the image's alpha, the
    cached one, and the segmenter's. The last two apply only with `preprocessing.mask_channel`.

    Files are decoded in threads, with one request in flight per thread, so memory does not grow
    with the number of requests. The segmenter runs in the caller's thread, because torch already
    uses every core.

    Args:
        convert: reduces a masked RGBA image to the result: `to_crop` or `InputImage.from_image`.
    """

    def convert_image(image: Image.Image, request: ImageRequest) -> Output:
        with prefix_errors_with_path(request.source):
            return convert(image, request, preprocessing.framing)

    def read_input(request: ImageRequest) -> Output | _UnmaskedImage:
        image = _decode_and_mask(request, preprocessing)
        return image if isinstance(image, _UnmaskedImage) else convert_image(image, request)

    def finish_input(
        request: ImageRequest, future: Future[Output | _UnmaskedImage] | None
    ) -> Output | InputError:
        try:
            result = read_input(request) if future is None else future.result()
            if not isinstance(result, _UnmaskedImage):
                return result
            mask = segmenter.predict_mask(result.image, request.box)
            if request.cache:
                request.cache.write_mask(mask)
            apply_mask(result.image, mask)
            return convert_image(result.image, request)
        except SegmenterError:
            raise
        except InputError as error:
            return error

    thread_count = count_reader_threads()
    with ThreadPoolExecutor(thread_count) as pool:
        # An open PIL image, which may be listed twice, cannot be read by two threads at once.
        submissions = (
            (request, pool.submit(read_input, request) if _has_only_files(request) else None)
            for request in requests
        )
        in_flight = deque(islice(submissions, thread_count))
        while in_flight:
            yield finish_input(*in_flight.popleft())
            in_flight.extend(islice(submissions, 1))


def to_crop(image: Image.Image, request: ImageRequest, framing: Framing) -> Tensor:
    """The `convert` argument of `load_inputs` for the `(4, S, S)` uint8 crop alone."""
    return torch.from_numpy(crop_image(image, framing, request.box)).permute(2, 0, 1)


def to_pinhole_camera(
    parameters: Tensor, window: CropWindow, size: tuple[int, int]
) -> PinholeCamera:
    """Convert the `(7,)` `Camera` parameters of a crop to the camera of the whole image.

    The result projects meshes in the cube [-0.5, 0.5]³, whereas a `Camera`'s grid spans [-1, 1]³.
    """
    camera, (x, y, extent) = Camera.from_tensor(parameters[None]), window
    distance = 1 / max(float(camera.perspective), _MIN_PERSPECTIVE)
    focal_length = float(camera.zoom) * distance * extent / 2
    intrinsics = np.diag([focal_length, focal_length, 1])
    intrinsics[0, 2] = x + float(camera.shift_x) * extent / 2
    intrinsics[1, 2] = y + float(camera.shift_y) * extent / 2
    right, down, back = camera.compute_axes()[0].double().numpy()
    extrinsics = np.column_stack([np.stack([right, down, -back]), (0, 0, distance / 2)])
    return PinholeCamera(intrinsics, extrinsics, size)


def _decode_and_mask(
    request: ImageRequest, preprocessing: Preprocessing
) -> Image.Image | _UnmaskedImage:
    """The thread-safe part of `load_inputs`: everything but the segmenter."""
    source, mask, box, cache = request
    image, transpose = decode_image(as_image_source(source))
    if box is not None:  # before an invalid box can evict the cached mask
        with prefix_errors_with_path(source):
            validate_box(box, image.size)
    if mask is None and isinstance(source, str | Path):
        mask_path = cache.find_input_mask() if cache else find_mask_file(source)
        mask = preprocessing.filter_mask_file(mask_path)
    if mask is None and preprocessing.mask_channel and not has_alpha_mask(image):
        mask = cache.find_valid_file() if cache else None
        if mask is None:
            return _UnmaskedImage(image)
    if mask is not None:
        apply_mask(image, as_mask_source(mask), transpose)
    return image


def _has_only_files(request: ImageRequest) -> bool:
    return isinstance(request.source, str | Path) and isinstance(request.mask, str | Path | None)
