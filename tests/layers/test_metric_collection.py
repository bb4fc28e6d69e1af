import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchmetrics import MetricCollection

from ssp3d_layers import ChamferDistance, FScore, VoxelIoU


def make_points(*x_coordinates):
    return torch.tensor([[[x, 0.0, 0.0]] for x in x_coordinates])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"threshold": 0.5}, 1), ({"threshold": 0.400001}, 1), ({"from_logits": True}, 1 / 2)],
)
def test_iou_metrics_with_different_arguments_keep_separate_states(arguments, expected):
    metrics = MetricCollection({"base": VoxelIoU(0.3), "other": VoxelIoU(**arguments)})
    metrics.update(torch.ones(1, 4), torch.ones(1, 4))  # both states are now equal
    metrics.reset()
    metrics.update(torch.tensor([[0.9, 0.9, 0.4, 0.0]]), torch.tensor([[1, 1, 0, 0]]))
    assert metrics.compute() == pytest.approx({"base": 2 / 3, "other": expected})


def test_surface_metrics_keep_separate_states_and_average_over_objects():
    metrics = MetricCollection(
        {
            "chamfer": ChamferDistance(),
            "squared": ChamferDistance(squared=True),
            "near": FScore(0.1),
            "far": FScore(2.5),
        }
    )
    metrics.update(make_points(0), make_points(1))  # the two distances are equal
    metrics.update(make_points(0, 0), make_points(2, 3))
    expected = {"chamfer": 4, "squared": 28 / 3, "near": 0, "far": 2 / 3}
    assert metrics.compute() == pytest.approx(expected)
    metrics.reset()
    assert metrics(make_points(0, 0), make_points(2, 3))["far"].tolist() == [1, 0]
    assert metrics.compute() == pytest.approx({"chamfer": 5, "squared": 13, "near": 0, "far": 0.5})


def test_calling_surface_metric_invalidates_cached_result():
    metric = ChamferDistance()
    assert metric(make_points(0), make_points(1)) == metric.compute() == 2
    assert metric(make_points(0), make_points(3)) == 6
    assert metric.compute() == 4


def test_cast_of_parent_does_not_overflow_totals():
    metric = ChamferDistance()
    metric.update(make_points(0), make_points(50_001))
    nn.Sequential(metric).to(torch.float16).half()
    assert_close(metric.compute(), torch.tensor(100_002.0), atol=0, rtol=0)


def test_persistent_metric_saves_only_its_totals():
    metric = VoxelIoU()
    metric.persistent(True)
    assert list(metric.state_dict()) == ["total", "count"]


@pytest.mark.parametrize("threshold", [0.3, [0.3, 0.5]])
@pytest.mark.parametrize("average", ["sample", "none"])
def test_plot_shows_computed_values(threshold, average):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    metric = VoxelIoU(threshold, num_categories=2, average=average)
    metric.update(torch.tensor([[0.9, 0.4], [0.9, 0.1]]), torch.ones(2, 2), [0, 1])
    expected = metric.compute().flatten().tolist()
    _, axes = metric.plot(ax=figure.add_subplot())
    assert [float(y) for line in axes.lines for y in line.get_ydata()] == expected
    _, axes = metric.plot([metric.compute()] * 3, ax=figure.add_subplot())
    assert [float(line.get_ydata()[2]) for line in axes.lines] == expected


def test_f_score_of_cloud_with_nan_is_nan():
    scores = FScore(0.5)(make_points(0, torch.nan, 0), make_points(0, 0, torch.nan))
    assert_close(scores, torch.tensor([1, torch.nan, torch.nan]), equal_nan=True)


@pytest.mark.filterwarnings("error:The tensor attribute")
def test_chamfer_loss_does_not_accumulate_under_vmap_or_export():
    metric, clouds = ChamferDistance(), (make_points(0, 0), make_points(1, 2))
    assert torch.vmap(metric)(*(cloud[:, None] for cloud in clouds)).tolist() == [2, 4]
    assert torch.export.export(metric, clouds).module()(*clouds) == 3
    assert metric(make_points(0), make_points(5)) == metric.compute() == 10


def test_chamfer_loss_keeps_no_graph_and_no_saved_state():
    parent, points = nn.Sequential(ChamferDistance()), make_points(0).requires_grad_()
    assert parent[0](points, make_points(1)).requires_grad
    assert not any(getattr(value, "requires_grad", False) for value in vars(parent[0]).values())
    assert not parent.state_dict()


def test_surface_metric_rejects_dist_sync_on_step():
    with pytest.raises(ValueError, match="dist_sync_on_step"):
        FScore(dist_sync_on_step=True)
