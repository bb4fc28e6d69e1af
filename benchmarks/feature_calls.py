"""The Python calls that `features.py` times, and the files that they are given."""

import shutil
from functools import partial
from pathlib import Path

import torch
from bench import BenchmarkInputs, Measurement
from PIL import Image, ImageOps
from timing import DEVICE, measure_once, measure_repeatedly

import ssp3d
from ssp3d.config.settings import CameraRange
from ssp3d.data.catalog import open_catalog
from ssp3d.data.validation import find_problems
from ssp3d.geometry.mesh_files import MESH_SUFFIXES
from ssp3d.images.io import MASK_SUFFIX, find_images, find_mask_file
from ssp3d.runtime.rng import RandomGenerator
from ssp3d.synthesis.camera_sampling import sample_cameras
from ssp3d_layers import PrototypeBank, aim_cameras, render_voxels

_DISTINCT_PHOTOS = 20


def time_bank_fit(inputs: BenchmarkInputs, count: int) -> Measurement:
    return measure_once(partial(PrototypeBank.fit, *_load_shapes(inputs, count)))


def time_rendering(inputs: BenchmarkInputs, count: int) -> Measurement:
    grids, _ = _load_shapes(inputs, count)
    cameras = sample_cameras(CameraRange(), count, RandomGenerator(0, device=DEVICE))
    return measure_repeatedly(
        lambda: render_voxels(grids, aim_cameras(grids, cameras), 64), inputs.seconds
    )


def time_evaluate(inputs: BenchmarkInputs, limit: int) -> Measurement:
    model = ssp3d.load(inputs.model)
    return measure_once(
        partial(ssp3d.evaluate, model, inputs.data, split=inputs.split, limit=limit)
    )


def time_predict(inputs: BenchmarkInputs, photos: Path, category: str | None) -> Measurement:
    return measure_once(partial(ssp3d.load(inputs.model).predict, photos, category))


def time_reconstruct(inputs: BenchmarkInputs, photos: Path, is_one_object: bool) -> Measurement:
    """A first call, with another photo, loads the segmenter and whatever is imported late."""
    model, files = ssp3d.load(inputs.photo_model), find_images(photos)
    library, out = (
        ssp3d.load_cad(inputs.cad) if is_one_object else None,
        photos.parent / "shape.glb",
    )
    model.reconstruct(Image.open(files[0]).rotate(180)).save(out)

    def reconstruct_all() -> None:
        for images in [files] if is_one_object else files:
            shape = model.reconstruct(images)
            (shape.fit_cad(library) if is_one_object else shape).save(out)

    return measure_once(reconstruct_all)


def copy_photos(source: Path, directory: Path, count: int, with_masks: bool = False) -> None:
    """Evenly spaced ones. Bytes after its end make each differ from a copy of the same photo."""
    files = find_images(source)
    directory.mkdir(parents=True)
    for index in range(count):
        file = files[(2 * index + 1) * len(files) // (2 * count)]
        (directory / f"{index}{file.suffix}").write_bytes(file.read_bytes() + b"%d" % index)
        if with_masks and (mask := find_mask_file(file)):
            shutil.copy(mask, directory / f"{index}{MASK_SUFFIX}")


def time_prepare(meshes: Path, out: Path) -> Measurement:
    return measure_once(partial(ssp3d.prepare, meshes, out, views=8))


def time_check(data: Path, split: Path | None = None) -> Measurement:
    return measure_once(partial(find_problems, data, split))


def write_photos(
    inputs: BenchmarkInputs, directory: Path, count: int, size: tuple[int, int]
) -> str | None:
    """JPEGs of test objects on white, with a sensor's noise. Returns their category."""
    catalog = open_catalog(inputs.data, inputs.split)
    items = [item for item in catalog.test if item.category == catalog.test[0].category]
    items, noise = items[:_DISTINCT_PHOTOS], Image.effect_noise(size, 40).convert("RGB")
    directory.mkdir()
    for index in range(count):
        path = directory / f"{index}.jpg"
        if index >= len(items):
            shutil.copy(directory / f"{index % len(items)}.jpg", path)
            continue
        rgba = ImageOps.pad(Image.open(items[index].images[0].path).convert("RGBA"), size)
        photo = Image.alpha_composite(Image.new("RGBA", size, "white"), rgba).convert("RGB")
        Image.blend(photo, noise, 0.05).save(path, quality=90)
    return catalog.categories[items[0].category] if catalog.categories else None


def link_meshes(source: Path, directory: Path, stride: int, subdirectory: str = "") -> int:
    """Link to every `stride`th mesh, and to all materials and textures. Returns how many meshes."""
    files = sorted(path for path in source.resolve().rglob("*") if path.is_file())
    meshes = [path for path in files if path.suffix.lower() in MESH_SUFFIXES]
    for path in set(files) - set(meshes) | set(meshes[::stride]):
        link = directory / path.parent.relative_to(source.resolve()) / subdirectory / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return len(meshes[::stride])


def _load_shapes(inputs: BenchmarkInputs, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    items = open_catalog(inputs.data, inputs.split).test
    items = [items[index * len(items) // count] for index in range(count)]
    grids = torch.stack([torch.as_tensor(ssp3d.read_voxels(item.voxels)) for item in items])
    return grids.to(DEVICE), torch.tensor([item.category for item in items], device=DEVICE)
