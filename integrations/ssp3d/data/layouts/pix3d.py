"""Pix3D as published: pix3d.json, img/ and model/. Each photo is one object."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ssp3d.data.layouts.base import Layout, Problem, Views, group_names_by_category
from ssp3d.data.splits import ObjectKey, get_pix3d_key
from ssp3d.errors import InputError
from ssp3d.images.crop import Box, validate_box
from ssp3d.images.io import get_exif_transpose, has_same_aspect_ratio, open_image
from ssp3d.runtime.io import read_json

# These were published with annotations for another image size, and are used without a box.
_MISANNOTATED_IMAGES = ("img/table/0045.png", "img/table/1749.jpg")
# For each EXIF transpose that swaps x and y, whether it then flips (x, y).
_FLIPS_AFTER_AXIS_SWAP = {
    Image.Transpose.TRANSPOSE: (False, False),
    Image.Transpose.ROTATE_270: (True, False),
    Image.Transpose.ROTATE_90: (False, True),
    Image.Transpose.TRANSVERSE: (True, True),
}


class Pix3DLayout(Layout):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        index_path = root / "pix3d.json"
        records = read_json(index_path)
        if not isinstance(records, list):
            raise InputError(f"{index_path}: expected a list with one entry for each photo")
        self._images: dict[ObjectKey, Views] = {}
        self._voxel_paths: dict[ObjectKey, Path] = {}
        for number, record in enumerate(records, 1):
            try:
                self._add_record(record)
            except InputError as error:
                cause = f"entry {number} ({record['img']}): {error}"
                self.problems.append(Problem(index_path, cause))
            except (KeyError, TypeError, ValueError):
                cause = f"entry {number} needs the path img, img_size [width, height] and bbox"
                self.problems.append(Problem(index_path, cause))

    def list_objects(self) -> dict[str, list[str]]:
        return group_names_by_category(self._images)

    def get_images(self, category: str, name: str) -> Views:
        return self._images.get((category, name)) or Views(str(self.root / "pix3d.json"), ())

    def get_voxel_path(self, category: str, name: str) -> Path:
        path = self._voxel_paths.get((category, name))
        return path or self.root / "model" / category / f"{name}.mat"

    def has_voxels(self, category: str, name: str) -> bool:
        # By the index, so that a missing file is reported and does not make the object unlabelled.
        return (category, name) in self._voxel_paths

    def _add_record(self, record: dict[str, Any]) -> None:
        key, path = get_pix3d_key(record["img"]), self.root / record["img"]
        box = _transform_box(record, path)
        if key in self._images:
            raise InputError("an earlier entry has the same category and name")
        # No mask: the paper trains on the real backgrounds.
        self._images[key] = Views(str(path.parent), ((path.name, None, box),))
        if record.get("voxel"):  # not always voxel.mat
            self._voxel_paths[key] = self.root / record["voxel"]


def _transform_box(record: dict[str, Any], path: Path) -> Box | None:
    """Map `bbox` to the pixels of the EXIF-transposed image, which may have been resized."""
    width, height = annotated_size = record["img_size"]
    box = validate_box(record["bbox"], annotated_size)
    try:
        with open_image(path) as image:
            stored_size, transpose = image.size, get_exif_transpose(image)
    except InputError:
        return box  # image validation reports the file if it is used
    size = stored_size[::-1] if transpose in _FLIPS_AFTER_AXIS_SWAP else stored_size
    corners = np.reshape(box, (2, 2))
    if has_same_aspect_ratio(annotated_size, size):
        corners = corners * size / annotated_size
    elif transpose in _FLIPS_AFTER_AXIS_SWAP and has_same_aspect_ratio(annotated_size, stored_size):
        corners = (corners * stored_size / annotated_size)[:, ::-1]  # annotated before transposing
        corners = np.where(_FLIPS_AFTER_AXIS_SWAP[transpose], size - corners, corners)
        corners = np.sort(corners, axis=0)
    elif record["img"] in _MISANNOTATED_IMAGES:
        return None
    else:
        raise InputError(f"img_size is {width}×{height}, but the photo is {size[0]}×{size[1]}")
    return validate_box(corners.ravel().tolist(), size)
