"""Generates the demo dataset: procedural furniture, rendered from its voxels."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image

from ssp3d.config.settings import CameraRange
from ssp3d.data.layouts.directory import FORMAT_VERSION
from ssp3d.data.splits import create_seeded_split, write_split
from ssp3d.errors import InputError
from ssp3d.geometry.voxel_files import write_voxels
from ssp3d.runtime.io import write_json
from ssp3d.runtime.rng import RandomGenerator
from ssp3d.synthesis.camera_sampling import sample_cameras
from ssp3d_layers import Appearance, aim_cameras, render_voxels

_RESOLUTION, _IMAGE_SIZE, _VIEW_COUNT = 32, 72, 2

# A box's (low, high) along x (back to front), y (up) and z (across), in any unit.
Span = tuple[float, float]
Box = tuple[Span, Span, Span]


def write_furniture(
    folder: str | Path, per_category: int = 200, labelled_ratio: float = 0.1
) -> None:
    """Write a dataset of procedural chairs, shelves, sofas and tables, unless it already exists.

    Each object has a 32³ grid and two 72×72 RGBA renderings. The result is deterministic.

    Args:
        folder: the dataset's directory, which must be new, empty or written by this function.
        per_category: the number of objects in each of the four categories.
        labelled_ratio: the fraction of the training objects that split.json lists as labelled.

    Raises:
        InputError: `folder` contains other files.
    """
    root = Path(folder).absolute()
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_name(f".{root.name}.lock")):  # under torchrun, every rank calls this
        first_grids = [root / "voxels" / category / "000.binvox" for category in _SHAPE_SAMPLERS]
        if all(path.exists() for path in [root / "split.json", *first_grids]):
            return
        if root.is_file() or any(root.glob("*")):
            raise InputError(
                f"{root}: contains files other than the demo dataset; choose another --out, "
                "or train on them with --data"
            )
        temporary_root = root.with_name(f".partial-{root.name}")
        shutil.rmtree(temporary_root, ignore_errors=True)
        _write_dataset(temporary_root, per_category, labelled_ratio)
        if root.exists():
            root.rmdir()
        temporary_root.rename(root)


def _write_dataset(root: Path, per_category: int, labelled_ratio: float) -> None:
    names = [f"{index:03d}" for index in range(per_category)]
    for category, sample_boxes in _SHAPE_SAMPLERS.items():
        shape_rng, rng = random.Random(category), RandomGenerator(category)
        grids = torch.from_numpy(
            np.stack([_voxelize_boxes(sample_boxes(shape_rng)) for _ in names])
        )
        for name, grid in zip(names, grids, strict=True):
            write_voxels(root / "voxels" / category / f"{name}.binvox", grid)
        appearance = Appearance.random(per_category, rng.device, rng.generator)
        for view in range(_VIEW_COUNT):
            cameras = aim_cameras(grids, sample_cameras(CameraRange(), per_category, rng), 1.25)
            images = render_voxels(grids, cameras, _IMAGE_SIZE, appearance).mul(255).round().byte()
            for name, image in zip(names, images.permute(0, 2, 3, 1).numpy(), strict=True):
                path = root / "images" / category / name / f"{view:02d}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(path, compress_level=1)
    write_json(
        root / "dataset.json", {"format_version": FORMAT_VERSION}
    )  # marks the images as renderings
    split = create_seeded_split(
        dict.fromkeys(_SHAPE_SAMPLERS, names), labelled_ratio=labelled_ratio
    )
    write_split(root / "split.json", split)


def _voxelize_boxes(boxes: list[Box]) -> np.ndarray:
    """Center the boxes, scale their longest extent to the grid, and fill each voxel they touch."""
    spans = np.array(boxes)
    low, high = spans[..., 0].min(0), spans[..., 1].max(0)
    scale = (_RESOLUTION - 0.01) / (high - low).max()
    cells = ((spans - (low + high)[:, None] / 2) * scale + _RESOLUTION / 2).astype(int)
    grid = np.zeros((_RESOLUTION,) * 3, bool)
    for box in cells:
        grid[tuple(slice(first, last + 1) for first, last in box)] = True
    return grid


def _make_side_pair(x: Span, y: Span, width: float, thickness: float) -> list[Box]:
    return [(x, y, (0, thickness)), (x, y, (width - thickness, width))]


def _sample_legs(rng: random.Random, depth: float, height: float, width: float) -> list[Box]:
    """Sample four legs, two side panels or a pedestal."""
    leg, style = rng.uniform(3, 8), rng.random()
    if style < 0.6:
        ends = (0, leg), (depth - leg, depth)
        return [box for x in ends for box in _make_side_pair(x, (0, height), width, leg)]
    if style < 0.8:
        return _make_side_pair((0, depth), (0, height), width, leg)
    column = (depth / 2 - leg, depth / 2 + leg), (0, height), (width / 2 - leg, width / 2 + leg)
    return [column, ((depth * 0.15, depth * 0.85), (0, 3), (width * 0.15, width * 0.85))]


def _sample_chair(rng: random.Random) -> list[Box]:
    depth, width, seat = rng.uniform(40, 60), rng.uniform(40, 65), rng.uniform(30, 55)
    top, pad = seat + rng.uniform(30, 60), rng.uniform(4, 12)
    back = seat + rng.choice([0, 0, 0.5]) * (top - seat)
    boxes: list[Box] = [
        ((0, depth), (seat - pad, seat), (0, width)),
        ((0, pad), (back, top), (0, width)),
    ]
    boxes += _make_side_pair((0, pad), (seat, top), width, 5)
    if rng.random() < 0.4:
        boxes += _make_side_pair((0, depth), (seat + 16, seat + 20), width, 5)
        boxes += _make_side_pair((depth - 5, depth), (seat, seat + 20), width, 5)
    return boxes + _sample_legs(rng, depth, seat, width)


def _sample_table(rng: random.Random) -> list[Box]:
    depth, height = rng.uniform(45, 90), rng.uniform(35, 80)
    width = depth * rng.uniform(1, 2)
    boxes: list[Box] = [((0, depth), (height - rng.uniform(4, 14), height), (0, width))]
    if rng.random() < 0.3:
        boxes.append(((0, depth), (height * 0.3, height * 0.3 + 3), (0, width)))
    return boxes + _sample_legs(rng, depth, height, width)


def _sample_sofa(rng: random.Random) -> list[Box]:
    depth, width, seat = rng.uniform(65, 100), rng.uniform(90, 220), rng.uniform(30, 45)
    top, pad = seat + rng.uniform(25, 55), rng.uniform(12, 25)
    boxes: list[Box] = [((0, depth), (0, seat), (0, width)), ((0, pad), (0, top), (0, width))]
    if rng.random() < 0.75:
        boxes += _make_side_pair((0, depth), (0, rng.uniform(seat + 12, top)), width, pad)
    return boxes


def _sample_shelf(rng: random.Random) -> list[Box]:
    depth, width, height = rng.uniform(25, 50), rng.uniform(50, 130), rng.uniform(70, 180)
    levels = np.linspace(0, height - 5, rng.randint(3, 5))
    boxes: list[Box] = [((0, depth), (level, level + 5), (0, width)) for level in levels]
    if rng.random() < 0.6:
        boxes.append(((0, 3), (0, height), (0, width)))
    return boxes + _make_side_pair((0, depth), (0, height), width, 5)


_SHAPE_SAMPLERS: dict[str, Callable[[random.Random], list[Box]]] = {
    "chair": _sample_chair,
    "shelf": _sample_shelf,
    "sofa": _sample_sofa,
    "table": _sample_table,
}
