import pytest
import torch
from scipy.spatial.distance import cdist
from torch.testing import assert_close

from ssp3d_layers import ChamferDistance, FScore, chamfer_distance, f_score, point_metrics


def make_clouds(*sizes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(2, size, 3, generator=generator) for size in sizes]


@pytest.mark.parametrize("sizes", [(1, 5), (90, 70), (1100, 1000)], ids=["one", "pairs", "tree"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_metrics_match_pairwise_distance_matrix(sizes, offset, monkeypatch):
    monkeypatch.setattr(point_metrics, "_MAX_PAIRS_PER_CHUNK", 1000)
    prediction, target = (cloud + offset for cloud in make_clouds(*sizes))
    for row, distances in enumerate(map(cdist, prediction, target)):
        accuracy, completeness = distances.min(1), distances.min(0)
        for power in 1, 2:
            actual = chamfer_distance(prediction, target, squared=power == 2)[row]
            assert actual == pytest.approx(
                (accuracy**power).mean() + (completeness**power).mean(), rel=1e-5
            )
        precision, recall = (accuracy < 0.08).mean(), (completeness < 0.08).mean()
        expected = 2 / (1 / precision + 1 / recall) if precision else 0
        assert f_score(prediction, target, 0.08)[row] == pytest.approx(expected, rel=1e-5)


def test_chamfer_gradients_are_correct_and_finite_at_zero():
    prediction, target = (cloud.double().requires_grad_() for cloud in make_clouds(6, 5))
    assert torch.autograd.gradcheck(chamfer_distance, (prediction, target))
    (gradient,) = torch.autograd.grad(
        ChamferDistance()(prediction, prediction.detach()), prediction
    )
    assert_close(gradient, torch.zeros_like(gradient))


def test_chamfer_handles_empty_batch_and_propagates_nan():
    prediction, target = make_clouds(1100, 1000)
    assert ChamferDistance()(prediction[:0], target[:0]) == 0
    prediction[0, 0, 0] = torch.nan
    assert chamfer_distance(prediction, target).isnan().tolist() == [True, False]


def test_metrics_reject_invalid_input():
    prediction, target = make_clouds(6, 5)
    with pytest.raises(ValueError, match=r"prediction has shape \(2, 3, 6\); expected \(B, P, 3\)"):
        chamfer_distance(prediction.mT, target)
    with pytest.raises(ValueError, match="2 clouds and target 1"):
        f_score(prediction, target[:1])
    with pytest.raises(ValueError, match="threshold is 0"):
        FScore(0)
