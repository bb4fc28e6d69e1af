"""Predicts a dataset's missing masks, for models with a mask channel."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ssp3d.data.catalog import Catalog
from ssp3d.data.samples import DatasetSplits
from ssp3d.images.io import ImageRecord
from ssp3d.images.mask_cache import (
    TRAINING_SEGMENTER_SIZE,
    cache_predicted_masks,
    find_unmasked_images,
)
from ssp3d.images.segmenter import Segmenter

_FIRST_RENDERING_PATTERN = re.compile(r"00+\.png")


def predict_catalog_masks(catalog: Catalog, segmenter: str, device: torch.device) -> None:
    """Write `STEM.mask.png` beside each used photo that has neither a mask nor transparency."""

    def may_contain_photos(images: Sequence[ImageRecord]) -> bool:
        # Renderings are too many to decode, but users add objects with photos to rendered datasets.
        return not (
            catalog.rendered and images and _FIRST_RENDERING_PATTERN.fullmatch(images[0].path.name)
        )

    training = [
        record.images
        for record in (*catalog.labelled, *catalog.unlabelled)
        if record.is_standalone_photo or may_contain_photos(record.images)
    ]
    evaluation = [record.images for record in catalog.paired]
    evaluation += filter(may_contain_photos, catalog.get_evaluation_images())
    cache_predicted_masks(_find_unmasked_views(evaluation), Segmenter(segmenter, device))
    cache_predicted_masks(
        _find_unmasked_views(training), Segmenter(segmenter, device, TRAINING_SEGMENTER_SIZE)
    )


def predict_dataset_masks(data: DatasetSplits, segmenter: str, device: torch.device) -> None:
    """Like `predict_catalog_masks`, for the images that a user's datasets give as paths."""
    splits = data.labelled, data.unlabelled, data.val, data.test
    views = (view for split in splits for index in range(len(split)) for view in split[index].views)
    files = {ImageRecord(Path(view)): None for view in views if isinstance(view, str | Path)}
    cache_predicted_masks(find_unmasked_images(list(files)), Segmenter(segmenter, device))


def _find_unmasked_views(objects: Iterable[Sequence[ImageRecord]]) -> list[ImageRecord]:
    return find_unmasked_images([image for images in objects for image in images])
