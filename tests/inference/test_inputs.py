"""The input path, through each of its callers."""

import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import ssp3d
from ssp3d.images.segmenter import Segmenter
from ssp3d.inference.predict_files import OutputSettings, predict_files
from ssp3d.runtime.workers import count_reader_threads

CALLERS = {
    "predict": lambda model, path: model.predict(path),
    "examine": lambda model, path: model.examine(path),
    "reconstruct": lambda model, path: model.reconstruct(path).save(path.with_suffix(".glb")),
    "frame": lambda model, path: model.frame(path),
    "command": lambda model, path: predict_files(
        model, [path], OutputSettings(path.parent / "out", "npy", overwrite=True)
    ),
}


@pytest.fixture(scope="module")
def model(make_oracle):
    return make_oracle(mask_channel=True)


@pytest.mark.parametrize("caller", CALLERS)
def test_unmasked_photo_is_decoded_once(
    caller, model, write_photo, segmenter_calls, tmp_path, monkeypatch
):
    path, opened_paths, open_image = write_photo(tmp_path / "a.png"), [], Image.open

    def record_open(file, **options):
        opened_paths.append(file)
        return open_image(file, **options)

    monkeypatch.setattr(Image, "open", record_open)
    CALLERS[caller](model, path)
    assert opened_paths == [path] and len(segmenter_calls) == 1
    CALLERS[caller](model, path)  # the command now reads its cached mask
    assert opened_paths.count(path) == 2
    assert len(segmenter_calls) == (1 if caller == "command" else 2)


def test_segmenter_runs_only_without_mask(
    model, known_photo, write_photo, segmenter_calls, tmp_path
):
    path = write_photo(tmp_path / "a.png")
    expected = model.frame(path, np.asarray(Image.open(path).convert("L")) < 255)
    model.predict(known_photo)
    assert not segmenter_calls
    assert torch.equal(model.frame(path), expected) and expected[3].min() == 0
    assert len(segmenter_calls) == 1 and list(tmp_path.iterdir()) == [path]


def test_segmenter_runs_in_calling_thread_with_bounded_memory(
    model, write_photo, tmp_path, monkeypatch
):
    references, live_counts, threads, convert = [], [], set(), Image.Image.convert

    def track_conversion(image, mode=None):
        converted = convert(image, mode)
        if mode == "RGBA" and image.size == (64, 64):
            references.append(weakref.ref(converted))
        return converted

    def predict_mask(self, photo, box):
        threads.add(threading.current_thread())
        live_counts.append(sum(reference() is not None for reference in references))
        return Image.new("L", photo.size, 255)

    monkeypatch.setattr(Image.Image, "convert", track_conversion)
    monkeypatch.setattr(Segmenter, "predict_mask", predict_mask)
    assert len(model.predict([write_photo(tmp_path / "a.png")] * 70)) == len(live_counts) == 70
    assert threads == {threading.current_thread()}
    assert 1 <= max(live_counts) <= count_reader_threads() + 1


def test_batches_keep_input_order(model, write_photo, segmenter_calls, tmp_path, monkeypatch):
    def infer_alpha(self, crops, categories):
        return ssp3d.Predictions(crops[:, 3], categories, categories < 0)

    monkeypatch.setattr(ssp3d.Predictor, "infer", infer_alpha)
    paths = [write_photo(tmp_path / f"{variant}.png", variant) for variant in range(3)]
    sources = [*paths, Image.open(paths[0]), paths[2]] * 14
    expected = torch.stack([model.frame(source)[3] for source in sources[:5]]).repeat(14, 1, 1)
    assert torch.equal(model.predict(sources), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize("leading_shape", [(), (1,), (1, 1)])
def test_mask_tensors_and_arrays_match_bool_array(model, dtype, leading_shape):
    photo = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    mask = np.zeros((48, 64), bool)
    mask[10:40, 20:36] = True
    expected = model.frame(photo, mask)
    tensor = torch.from_numpy(mask).to(dtype).view(*leading_shape, 48, 64)
    assert expected[3].min() == 0
    assert torch.equal(model.frame(photo, tensor), expected)
    assert torch.equal(model.frame(photo, tensor.numpy()), expected)


def test_invalid_box_names_file_before_segmenting(model, write_photo, segmenter_calls, tmp_path):
    with pytest.raises(ssp3d.InputError, match=r"a\.png: box \(70, 0, 90, 9\)"):
        model.predict(write_photo(tmp_path / "a.png"), boxes=[(70, 0, 90, 9)])
    assert not segmenter_calls


def test_rgba_input_does_not_import_transformers(trained_run_directory, known_photo):
    code = "import sys, ssp3d; ssp3d.load(sys.argv[1]).predict(sys.argv[2]); "
    code += "sys.exit('transformers' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", code, trained_run_directory, known_photo])
    assert process.returncode == 0
