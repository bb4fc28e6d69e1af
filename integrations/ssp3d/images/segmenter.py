"""Segmenting the object in a photo with a pretrained SAM 2."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy import ndimage
from torch import Tensor

from ssp3d.config.settings import DEFAULT_SEGMENTER
from ssp3d.errors import InputError
from ssp3d.images.crop import Box, copy_region, validate_box
from ssp3d.runtime.device import has_native_bfloat16

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BOX_MARGIN = 0.35  # context around a box, as a fraction of its width and height
# Margins of the candidate prompts for a photo without a box, as fractions of the image size. With
# the whole image as its prompt, SAM 2 segments the background.
_PROMPT_INSETS, _MIN_PROMPT_INSET = (0.045, 0.08, 0.13), 0.03
_WHOLE_OBJECT_OUTPUTS = slice(0, 3, 2)  # of SAM 2's three masks; the second is usually a part
_BORDER_PENALTY, _INVERSE_TEMPERATURE = 3.0, 10.0
_COLOR_TOLERANCE = 10  # in 8-bit levels, above JPEG noise
_MAX_SMALL_OBJECT_EXTENT = 0.55  # as a fraction of the image size
_LOGIT_THRESHOLD = -0.25  # slightly below probability 0.5, which preserves thin parts
_MIN_RECTANGLE_FILL = 0.85  # the fraction of its bounding box that a rectangular mask covers
_MIN_COMPONENT_AREA = 0.02  # relative to the largest connected component

_LOAD_LOCK = threading.Lock()  # not an attribute, so that a `Predictor` can be pickled


class SegmenterError(InputError):
    """The segmentation model cannot be loaded. Unlike an error in one image, it ends a batch."""


class Segmenter:
    """Predicts object masks. The model is downloaded and loaded on first use.

    Args:
        name: a SAM 2 model's name on the Hugging Face Hub, or its directory.
        device: where the model runs.
        image_size: the model's input size in pixels, a multiple of 64.
    """

    def __init__(
        self,
        name: str | Path = DEFAULT_SEGMENTER,
        device: torch.device | str = "cpu",
        image_size: int = 448,
    ) -> None:
        self.name, self.device, self.image_size = str(name), torch.device(device), image_size
        self._bfloat16 = has_native_bfloat16(self.device)
        self._model: Any = None

    def load_model(self) -> None:
        """Load the model unless it is loaded. Thread-safe."""
        with _LOAD_LOCK:
            if self._model is None:
                self._model = _load_sam2(self.name, self.image_size).to(self.device)

    @torch.no_grad()
    def predict_mask(self, photo: Image.Image, box: Sequence[float] | None = None) -> Image.Image:
        """Segment the object in `box`, or the central object without one.

        Returns:
            A mode "L" image of the photo's size that is 255 on the object. If there is no object,
            the whole searched region is 255.
        """
        self.load_model()
        bounds = _find_small_object(photo) if box is None else validate_box(box, photo.size)
        window = (0, 0, *photo.size) if bounds is None else _expand_box(bounds, photo.size)
        left, top, right, bottom = window
        size = right - left, bottom - top
        region = copy_region(photo, window)
        embeddings = self._encode_image(region)
        if bounds is None:
            prompt = self._estimate_prompt(embeddings)
        else:
            prompt = (np.subtract(bounds, (left, top) * 2) / (size * 2)).clip(0, 1)
        # Uncertain regions have checkerboard artifacts, which averaging with the flip cancels.
        x0, y0, x1, y1 = prompt
        flipped_embeddings = self._encode_image(ImageOps.mirror(region))
        logits, _ = self._decode_masks(embeddings, [prompt])
        flipped_logits, _ = self._decode_masks(flipped_embeddings, [(1 - x1, y0, 1 - x0, y1)])
        logits = torch.cat([logits, flipped_logits.flip(2)]).mean(0) - _LOGIT_THRESHOLD
        region_mask = _binarize_logits(logits.numpy(force=True), size)
        mask = Image.new("L", photo.size)
        mask.paste(255 if _is_background(region, region_mask) else region_mask, window)
        return mask

    def _encode_image(self, photo: Image.Image) -> list[Tensor]:
        size = self.image_size, self.image_size
        resized = photo.convert("RGB").resize(size, Image.Resampling.BILINEAR)
        pixels = torch.from_numpy((np.asarray(resized) / 255 - _MEAN) / _STD).float()
        with self._enable_autocast():
            return self._model.get_image_embeddings(pixels.permute(2, 0, 1)[None].to(self.device))

    def _decode_masks(self, embeddings: list[Tensor], boxes: list[Any]) -> tuple[Tensor, Tensor]:
        """Return logits `(M, H, W)` and IoU scores `(M,)` for box prompts in [0, 1]."""
        prompts = torch.tensor(np.array([boxes]) * self.image_size, dtype=torch.float32)
        with self._enable_autocast():
            output = self._model(image_embeddings=embeddings, input_boxes=prompts.to(self.device))
        return (
            output.pred_masks[0, :, _WHOLE_OBJECT_OUTPUTS].flatten(0, 1).float(),
            output.iou_scores[0, :, _WHOLE_OBJECT_OUTPUTS].flatten().float(),
        )

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._bfloat16)

    def _estimate_prompt(self, embeddings: list[Tensor]) -> np.ndarray:
        """Return the bounding box of a vote among masks, weighted against those at the border."""
        candidates = [np.array([inset, inset, 1 - inset, 1 - inset]) for inset in _PROMPT_INSETS]
        logits, scores = self._decode_masks(embeddings, candidates)
        border = torch.cat([logits[:, [1, -2]], logits.mT[:, [1, -2]]], dim=1) > 0
        scores = scores - _BORDER_PENALTY * border.float().mean((1, 2))
        weights = (_INVERSE_TEMPERATURE * scores).softmax(0)
        vote = (logits.sigmoid() * weights[:, None, None]).sum(0).numpy(force=True) > 0.4
        bounds = Image.fromarray(vote).getbbox()
        if bounds is None:
            return candidates[1]
        return (np.array(bounds) / len(vote)).clip(_MIN_PROMPT_INSET, 1 - _MIN_PROMPT_INSET)


def _find_small_object(photo: Image.Image) -> Box | None:
    """Return the box of an object on a uniform background, if the default prompts are too large.

    The box is only a prompt, so parts that have the background's color are still segmented.
    """
    factor = -(-max(photo.size) // 256)
    pixels = np.asarray(photo.reduce(factor).convert("RGB"), np.int16)
    border = np.ones(pixels.shape[:2], bool)
    border[1:-1, 1:-1] = False
    foreground = np.abs(pixels - np.median(pixels[border], axis=0)).max(2) > _COLOR_TOLERANCE
    foreground &= np.asarray(photo.convert("RGBA").getchannel("A").reduce(factor)) == 255
    bounds = Image.fromarray(foreground).getbbox()
    if bounds is None or foreground[border].any():
        return None
    left, top, right, bottom = (edge * factor for edge in bounds)
    if min((right - left) / photo.width, (bottom - top) / photo.height) >= _MAX_SMALL_OBJECT_EXTENT:
        return None
    return left - factor, top - factor, right + factor, bottom + factor


def _expand_box(box: Box, size: tuple[int, int]) -> tuple[int, int, int, int]:
    low, high = np.array(box[:2]), np.array(box[2:])
    margin = _BOX_MARGIN * (high - low)
    left, top = np.floor(low - margin).clip(0, size).astype(int).tolist()
    right, bottom = np.ceil(high + margin).clip(0, size).astype(int).tolist()
    return left, top, right, bottom


def _binarize_logits(logits: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Remove small connected components, resize to `size` and threshold at 0."""
    labels, _ = ndimage.label(logits > 0, np.ones((3, 3)))
    areas = np.bincount(labels.ravel(), logits.ravel() > 0)
    is_retained = ndimage.binary_dilation((areas > _MIN_COMPONENT_AREA * areas.max())[labels])
    quantized = (np.where(is_retained, logits, -8) * 16 + 128).clip(0, 255).astype(np.uint8)
    resized = Image.fromarray(quantized).resize(size, Image.Resampling.BILINEAR)
    return resized.point([0] * 128 + [255] * 128)


def _is_background(photo: Image.Image, mask: Image.Image) -> bool:
    """Detect SAM 2's output for a uniform texture: the prompt box, with no contrast at its edge."""
    pixels, coverage = (
        np.asarray(image.resize((48, 48), Image.Resampling.BOX), float)
        for image in (photo.convert("RGB"), mask)
    )
    inside = coverage > 127
    boundary = inside & ~ndimage.binary_erosion(inside, border_value=1)
    if not boundary.any():
        return bool(inside.all()) or mask.getbbox() is None

    def compute_local_mean(region: np.ndarray) -> np.ndarray:
        weights = ndimage.gaussian_filter(region.astype(float), 2)[..., None]
        return ndimage.gaussian_filter(pixels * region[..., None], (2, 2, 0)) / (weights + 1e-6)

    difference = np.abs(compute_local_mean(inside) - compute_local_mean(~inside))
    contrast = difference.max(2)[boundary].mean()
    is_rectangle = inside[ndimage.find_objects(inside.astype(int))[0]].mean() > _MIN_RECTANGLE_FILL
    return bool(is_rectangle and contrast < _COLOR_TOLERANCE)


def _load_sam2(name: str, image_size: int) -> Any:
    from transformers import Sam2Config, Sam2Model

    try:
        with _suppress_transformers_logging(), torch.random.fork_rng(devices=[]):
            config: Any = Sam2Config.from_pretrained(name)
            config.prompt_encoder_config.image_size = image_size
            vision = config.vision_config
            vision.backbone_feature_sizes = [[image_size // stride] * 2 for stride in (4, 8, 16)]
            # Attention windows that tile the last two stages need no padding.
            window_sizes = [8, 4, image_size // 32, image_size // 64]
            vision.backbone_config.window_size_per_stage = window_sizes
            loaded: Any = Sam2Model.from_pretrained(
                name, config=config, use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # huggingface_hub and transformers have no common exception type
        cause = str(error).partition("\n")[0]
        raise SegmenterError(
            f"segmenter {name!r}: could not be loaded ({cause}). It is required for photos without "
            f"a mask. Run `hf download {DEFAULT_SEGMENTER} --local-dir DIR` on a machine with "
            "network access and pass --segmenter DIR, or put STEM.mask.png next to each photo"
        ) from error
    model, loading_info = loaded
    if loading_info["missing_keys"]:
        raise SegmenterError(f"segmenter {name!r}: expected a SAM 2 model like {DEFAULT_SEGMENTER}")
    return model.float().eval()


@contextmanager
def _suppress_transformers_logging() -> Iterator[None]:
    """The published checkpoints also contain a video tracker, whose unused keys would be logged."""
    from transformers.utils import logging

    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
