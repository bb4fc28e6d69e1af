import pytest
import torch
from torch.testing import assert_close

from ssp3d_layers import VoxelIoU, voxel_iou

THRESHOLDS = [0.0, 0.3, 0.5, 1.0]


def make_inputs(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(shape, generator=generator), torch.rand(shape, generator=generator) > 0.6


def compute_reference_iou(prediction, target, threshold):
    pairs = zip(prediction.float() > threshold, target, strict=True)
    return torch.stack([(p & t).sum() / (p | t).sum() for p, t in pairs])


@pytest.mark.parametrize("shape", [(3, 5, 7, 3), (4, 32, 32, 32), (1, 128, 128, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_iou_matches_equation_13(shape, dtype):
    prediction, target = make_inputs(*shape)
    prediction = prediction.to(dtype)
    expected = torch.stack([compute_reference_iou(prediction, target, t) for t in THRESHOLDS], 1)
    assert torch.equal(voxel_iou(prediction, target, THRESHOLDS), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_iou_accepts_any_target_dtype_and_strides(dtype):
    prediction, target = make_inputs(3, 8, 8, 8)
    prediction, target = prediction.mT[1:], target.transpose(1, 3)[1:]
    assert torch.equal(
        voxel_iou(prediction, target.to(dtype)), compute_reference_iou(prediction, target, 0.3)
    )


def test_iou_works_as_auxiliary_output_of_torch_func():
    prediction, target = make_inputs(3, 4, 4, 4)
    _, iou = torch.func.grad(lambda p: (p.sum(), voxel_iou(p, target)), has_aux=True)(prediction)
    assert torch.equal(iou, compute_reference_iou(prediction, target, 0.3))


def test_iou_from_logits_matches_probabilities():
    prediction, target = make_inputs(3, 4, 4, 4)
    from_logits = voxel_iou(prediction.logit(), target, THRESHOLDS, from_logits=True)
    assert torch.equal(from_logits, voxel_iou(prediction, target, THRESHOLDS))


def test_iou_handles_empty_and_full_grids():
    empty, full = torch.zeros(1, 32, 32, 32), torch.ones(1, 32, 32, 32)
    iou = voxel_iou(torch.cat([empty, empty, full, full]), torch.cat([empty, full, empty, full]))
    assert iou.tolist() == [1, 0, 0, 1]


def test_metric_averages_by_sample_and_category():
    prediction, target = make_inputs(5, 3, 3, 3)
    iou = voxel_iou(prediction, target, [0.3, 0.5])
    first, third = iou[:3].mean(0), iou[3]
    for average, expected in {
        "sample": iou.mean(0),
        "category": (first + third) / 2,
        "none": torch.stack([first, torch.full((2,), torch.nan), third]),
    }.items():
        metric = VoxelIoU([0.3, 0.5], num_categories=3, average=average)
        metric.update(prediction, target, [0, 0, 0, 2, -1])
        assert_close(metric.compute(), expected, equal_nan=True)


def test_metric_is_independent_of_batch_size():
    prediction, target = make_inputs(50, 3, 3, 3)
    results = set()
    for size in 1, 7, 50:
        metric = VoxelIoU()
        for batch in zip(prediction.split(size), target.split(size), strict=True):
            metric.update(*batch)
        results.add(metric.compute().item())
    assert len(results) == 1


def test_metric_ignores_empty_batch():
    prediction, target = make_inputs(2, 3, 3, 3)
    metric = VoxelIoU()
    metric.update(prediction, target)
    metric.update(prediction[:0], target[:0])
    assert_close(metric.compute(), voxel_iou(prediction, target).mean())


def test_iou_matches_kaolin_on_binary_grids():
    # PyPI's "kaolin" is a placeholder that raises ImportError.
    kaolin = pytest.importorskip("kaolin.metrics.voxelgrid", exc_type=ImportError)
    prediction, target = make_inputs(6, 32, 32, 32)
    prediction = (prediction > torch.linspace(0.1, 0.9, 6).view(6, 1, 1, 1)).float()
    expected = kaolin.iou(prediction, target)
    assert torch.equal(voxel_iou(prediction, target), expected)
    assert_close(VoxelIoU()(prediction, target), expected.mean())


def test_iou_rejects_invalid_input():
    prediction, target = make_inputs(2, 3, 3, 3)
    with pytest.raises(ValueError, match="from_logits=True"):
        VoxelIoU().update(prediction.logit(), target)
    with pytest.raises(ValueError, match="NaN"):
        voxel_iou(prediction * torch.nan, target, from_logits=True)
    with pytest.raises(ValueError, match="target has values from 0 to 255"):
        voxel_iou(prediction, target.byte() * 255)
    with pytest.raises(ValueError, match="threshold is 30"):
        VoxelIoU(30)
    with pytest.raises(ValueError, match="needs num_categories"):
        VoxelIoU(average="category")
    with pytest.raises(ValueError, match=r"\[2\]; expected 0 to 1"):
        VoxelIoU(num_categories=2).update(prediction, target, [0, 2])
    with pytest.raises(ValueError, match="categories is None"):
        VoxelIoU(num_categories=2, average="none").update(prediction, target)
