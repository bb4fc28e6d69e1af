"""Identifies a model's training objects by content, so that evaluation can exclude them."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ssp3d.data.samples import CatalogSamples, DatasetSplits, Sample, SampleDataset, Subset
from ssp3d.images.io import ImageRecord


def compute_training_digests(data: DatasetSplits) -> set[str]:
    """Hash the labelled grids, and the first image file of each training object.

    Digests that held-out objects share are omitted: Pix3D's test photos show its training shapes.
    """
    splits = [data.labelled]
    if isinstance(data.unlabelled, CatalogSamples):  # a user's dataset would decode every image
        splits.append(data.unlabelled)
    return _hash_splits(*splits) - _hash_splits(data.val, data.test)


def exclude_training_samples(
    samples: SampleDataset, training_digests: Collection[str]
) -> SampleDataset:
    """Return the samples that match none of the `training_digests`."""
    if not training_digests:
        return samples
    excluded = frozenset(training_digests)
    return Subset(
        samples, [i for i in range(len(samples)) if excluded.isdisjoint(_hash_sample(samples[i]))]
    )


def _hash_splits(*splits: SampleDataset) -> set[str]:
    samples = (split[index] for split in splits for index in range(len(split)))
    return {digest for sample in samples for digest in _hash_sample(sample)}


def _hash_sample(sample: Sample) -> Iterator[str]:
    if sample.voxels is not None:
        yield _hash_bytes(np.packbits(sample.voxels.numpy()).tobytes())
    view = sample.views[0]
    path, box = (view.path, view.box) if isinstance(view, ImageRecord) else (view, None)
    if isinstance(path, str | Path):
        with suppress(OSError):  # the file was removed during the run
            # The box distinguishes several objects in one photo.
            yield _hash_bytes(Path(path).read_bytes() + repr(box).encode())


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
