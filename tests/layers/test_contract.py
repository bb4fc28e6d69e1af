"""The contract of every layer: gradients, serialization, precision, compilation and devices."""

import copy
import io
import pickle
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ssp3d_layers
from ssp3d_layers import (
    CameraFinder,
    CameraHead,
    CameraLoss,
    ChamferDistance,
    ConfidenceWeightedBrierLoss,
    EMATeacher,
    FeatureLifting,
    FScore,
    MutualLearningLoss,
    PointRasterizer,
    PrototypeAdapter,
    PrototypeAttention,
    PrototypeBank,
    RandomDeformation,
    ShapeNaturalnessDiscriminator,
    SilhouetteLoss,
    SoftIoULoss,
    VoxelEncoder,
    VoxelIoU,
    VoxelProjection,
    VoxelRenderer,
    WarmUpLoss,
    cosine_momentum,
)

RESOLUTION = 8
WIDTHS = (4, 4, 8, 8)
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_grids(batch):
    return torch.rand(batch, RESOLUTION, RESOLUTION, RESOLUTION)


def make_attention(**options):
    bank = PrototypeBank(make_grids(4) > 0.5, [0, 0, 2, 2])
    return PrototypeAttention(6, bank, embed_dim=8, encoder_widths=WIDTHS, **options)


def make_adapter(**options):
    bank = PrototypeBank(make_grids(4) > 0.5, [0, 0, 2, 2])
    adapter = PrototypeAdapter(6, bank, 1, embed_dim=8, encoder_widths=WIDTHS, **options)
    nn.init.normal_(adapter.projection.weight, std=0.1)
    return adapter


def make_point_encoder():
    layers = nn.Flatten(), nn.Linear(15, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()
    return nn.Sequential(*layers).eval()


def make_point_attention(**options):
    bank = PrototypeBank(torch.randn(4, 5, 3), [0, 0, 2, 2])
    return PrototypeAttention(6, bank, embed_dim=8, encoder=make_point_encoder(), **options)


def make_point_discriminator(**options):
    return ShapeNaturalnessDiscriminator(encoder=make_point_encoder(), encoder_dim=4, **options)


def make_discriminator(**options):
    return ShapeNaturalnessDiscriminator(RESOLUTION, WIDTHS, **options)


def make_mutual_loss(**options):
    # Ranks depend on the batch, and these tests compare batches with single samples.
    discriminator = make_discriminator(**options).requires_grad_(False)
    return SummedTerms(MutualLearningLoss(discriminator, confidence="score", **options))


def make_queries(batch):
    return torch.randn(batch, 6), torch.tensor([2, 0, -1])[:batch]


def make_cameras(batch):
    return (
        torch.rand(batch, 7) * torch.tensor([6, 0.5, 0.3, 0.2, 0.1, 0.1, 0.2]) + torch.eye(7)[3] / 2
    )


def make_camera_head(**_):
    head = CameraHead(6)
    nn.init.normal_(head.weight, std=0.1)
    head.bias.data[3] = 5  # so that rounding does not change the most probable bin
    return ConcatenatedOutputs(head)


def make_camera_finder(**_):
    finder = CameraFinder().eval()
    nn.init.normal_(finder.head.weight, std=0.1)
    finder.head.bias.data[3] = 5
    return ConcatenatedOutputs(finder)


def sample_eighths(*shape):
    """Sample values that are exact in bfloat16, for layers with discontinuous outputs."""
    return torch.randint(8, shape) / 8


class ConcatenatedOutputs(nn.Module):
    """Concatenates a layer's named outputs."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *inputs):
        return torch.cat([part.flatten(1).float() for part in self.layer(*inputs)], dim=1)


class SummedTerms(nn.Module):
    """Adds the named terms of a loss."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, *inputs):
        return sum(self.loss(*inputs).values())


# name: (the layer, its inputs for a batch size)
LAYERS = {
    "attention": (make_attention, make_queries),
    "encoder": (lambda **_: VoxelEncoder(RESOLUTION, WIDTHS), lambda b: (make_grids(b),)),
    "discriminator": (make_discriminator, lambda b: (make_grids(b),)),
    "adapter": (make_adapter, lambda b: (torch.randn(b, 6, 2, 3), make_queries(b)[1])),
    "point attention": (make_point_attention, make_queries),
    "point discriminator": (make_point_discriminator, lambda b: (torch.randn(b, 5, 3),)),
    "warm-up loss": (
        lambda **options: SummedTerms(WarmUpLoss(make_discriminator(**options), **options)),
        lambda b: (make_grids(b), make_grids(b) > 0.5),
    ),
    "mutual loss": (
        make_mutual_loss,
        lambda b: (make_grids(b), make_grids(b) > 0.5, make_grids(b), make_grids(b)),
    ),
    "teacher": (
        lambda **options: EMATeacher(make_attention(**options), cosine_momentum(0.9, 5)),
        make_queries,
    ),
    "loss": (
        ConfidenceWeightedBrierLoss,
        lambda b: (make_grids(b), make_grids(b) > 0.5, torch.rand(b)),
    ),
    "metric": (
        lambda **options: VoxelIoU([0.3, 0.5], num_categories=3, average="category", **options),
        lambda b: (make_grids(b), make_grids(b) > 0.5, torch.arange(b)),
    ),
    "soft IoU": (SoftIoULoss, lambda b: (make_grids(b), make_grids(b) > 0.5)),
    "chamfer": (
        lambda **_: ChamferDistance(),
        lambda b: (torch.rand(b, 9, 3), torch.rand(b, 7, 3)),
    ),
    "F-score": (
        lambda **_: FScore([0.2, 0.4]),
        lambda b: (sample_eighths(b, 9, 3), sample_eighths(b, 7, 3)),
    ),
    "projection": (lambda **_: VoxelProjection(6), lambda b: (make_grids(b), make_cameras(b))),
    "silhouette": (
        lambda **options: SilhouetteLoss(6, **options),
        lambda b: (make_grids(b), make_cameras(b), torch.rand(b, 12, 12)),
    ),
    "camera head": (make_camera_head, lambda b: (torch.randn(b, 6),)),
    "camera finder": (make_camera_finder, lambda b: (torch.randn(b, 3, 16, 16),)),
    "camera loss": (CameraLoss, lambda b: (make_cameras(b), make_cameras(b), torch.randn(b, 24))),
    "lifting": (
        lambda **_: ConcatenatedOutputs(FeatureLifting(4, block=2)),
        lambda b: (torch.randn(b, 2, 5, 5), make_cameras(b), torch.rand(b, 3)),
    ),
    # Zero strength makes it deterministic.
    "deformation": (
        lambda **_: RandomDeformation(0, 0),
        lambda b: (sample_eighths(b, *[RESOLUTION] * 3),),
    ),
    "renderer": (
        lambda **_: VoxelRenderer(6),
        lambda b: (sample_eighths(b, *[RESOLUTION] * 3), make_cameras(b)),
    ),
    "rasterizer": (
        lambda **_: ConcatenatedOutputs(PointRasterizer(6, margin=1.2)),
        lambda b: (sample_eighths(b, 3, 20), make_cameras(b)),
    ),
}
WITH_WEIGHTS = ["attention", "encoder", "discriminator", "teacher", "camera head", "camera finder"]
WITH_WEIGHTS += ["adapter", "point attention", "point discriminator", "warm-up loss"]
AVERAGES = ["loss", "metric", "soft IoU", "silhouette", "camera loss", "chamfer"]
AVERAGES += ["warm-up loss", "mutual loss"]
ANY_SHAPE = ["loss", "metric", "soft IoU", "warm-up loss", "mutual loss"]
WITHOUT_GRADIENT = ["teacher", "metric", "deformation", "renderer", "rasterizer", "F-score"]
WITHOUT_GRIDS = ["attention", "teacher", "camera head", "camera loss", "lifting", "rasterizer"]
WITHOUT_GRIDS += ["chamfer", "F-score", "camera finder"]
WITHOUT_GRIDS += ["adapter", "point attention", "point discriminator"]
DIFFERENTIABLE = [name for name in LAYERS if name not in WITHOUT_GRADIENT]
TAKE_GRIDS = [name for name in LAYERS if name not in WITHOUT_GRIDS]
every_layer = pytest.mark.parametrize("name", LAYERS)


def build_layer(name, batch=3, seed=0, **options):
    torch.manual_seed(seed)
    layer, inputs = LAYERS[name]
    return layer(**options), inputs(batch)


@contextmanager
def use_default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def compute_gradients(layer, call, inputs):
    first = inputs[0].clone().requires_grad_()
    output = call(first, *inputs[1:])
    weights = [weight for weight in layer.parameters() if weight.requires_grad]
    return torch.autograd.grad(output.float().square().sum(), [first, *weights])


def test_contract_covers_every_public_module():
    public = {getattr(ssp3d_layers, name) for name in ssp3d_layers.__all__}
    modules = {
        value for value in public if isinstance(value, type) and issubclass(value, nn.Module)
    }
    assert modules <= {type(part) for name in LAYERS for part in build_layer(name)[0].modules()}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_backward_reaches_input_and_every_parameter(name):
    layer, inputs = build_layer(name)
    grads = compute_gradients(layer, layer, inputs)
    assert all(grad.isfinite().all() for grad in grads)
    assert grads[0].any()


@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_state_dict_round_trip_preserves_output(name):
    layer, inputs = build_layer(name)
    other, _ = build_layer(name, seed=1)
    assert not torch.equal(other(*inputs), layer(*inputs))
    state = layer.state_dict()
    assert all(tensor.is_contiguous() for tensor in state.values()), "as safetensors requires"
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(other(*inputs), layer(*inputs))


@every_layer
def test_deepcopy_and_pickle_preserve_output(name):
    layer, inputs = build_layer(name)
    expected = layer(*inputs)
    for clone in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(clone(*inputs), expected)


@every_layer
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_autocast_matches_float32(name, device):
    layer, inputs = build_layer(name)
    expected = layer(*inputs)
    layer.to(device)
    inputs = [x.to(device) for x in inputs]
    inputs[0] = inputs[0].bfloat16()
    with torch.autocast(device, torch.bfloat16):
        output = layer(*inputs)
        if name in DIFFERENTIABLE:
            assert all(grad.isfinite().all() for grad in compute_gradients(layer, layer, inputs))
    assert_close(output.float().cpu(), expected, atol=0.02, rtol=0.02)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_default_dtype_does_not_change_output(name, dtype):
    layer, inputs = build_layer(name)
    expected = layer(*inputs)
    with use_default_dtype(dtype):
        assert_close(layer(*inputs), expected, atol=0, rtol=0)


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_output_survives_cast_of_parent_and_inputs(name, dtype):
    layer, inputs = build_layer(name)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    expected = layer(*(x.float() if x.is_floating_point() else x for x in inputs))
    nn.Sequential(layer).to(dtype)
    with use_default_dtype(dtype):  # as under Lightning's "16-true"
        assert_close(layer(*inputs).float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("name", TAKE_GRIDS)
def test_sparse_grids_match_dense_grids(name):
    layer, inputs = build_layer(name)
    # Predictions are dense; the stage losses take ground truth as their second argument.
    indices = [1] if name in ("warm-up loss", "mutual loss") else range(len(inputs))
    sparse = [x.to_sparse() if x.ndim == 4 and i in indices else x for i, x in enumerate(inputs)]
    assert_close(layer(*sparse), layer(*inputs), atol=0, rtol=0)


@pytest.mark.parametrize("resolution", [8, 12, 16, 32, 48])
def test_bfloat16_gradients_follow_float32_at_every_grid_size(resolution):
    torch.manual_seed(0)
    encoder, shapes = VoxelEncoder(resolution, (16,) * 4), torch.rand(8, *[resolution] * 3)
    expected = compute_gradients(encoder, encoder, [shapes])[-2]
    for _ in range(3):  # a kernel that reads unset memory may pass by chance
        with torch.autocast("cpu", torch.bfloat16):
            gradient = compute_gradients(encoder, encoder, [shapes])[-2]
        assert (gradient - expected).norm() < 0.1 * expected.norm()


@every_layer
def test_compiled_layer_matches_eager(name):
    torch.compiler.reset()
    layer, inputs = build_layer(name)
    # torchmetrics' bookkeeping cannot be one graph; the function under it is compiled whole below.
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=name != "metric")
    for _ in range(1 if name == "metric" else 10):  # more calls than recompilations allowed
        output = compiled(*inputs)
    assert_close(output, layer(*inputs))
    if name in DIFFERENTIABLE:
        assert_close(
            compute_gradients(layer, compiled, inputs), compute_gradients(layer, layer, inputs)
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_default_dtype_does_not_change_helpers(dtype):
    torch.manual_seed(0)
    shapes, views, masks = make_grids(6) > 0.5, make_cameras(6), torch.rand(6, 16, 16)

    def call_helpers():
        generator = torch.Generator().manual_seed(0)
        appearance = ssp3d_layers.Appearance.random(6, shapes.device, generator)
        return (
            PrototypeBank.fit(shapes, steps=1, widths=WIDTHS).voxels,
            RandomDeformation()(shapes, generator),
            ssp3d_layers.render_voxels(shapes, views, 6, appearance),
            ssp3d_layers.aim_cameras(shapes, views),
            ssp3d_layers.bounding_extents(shapes),
            ssp3d_layers.expected_iou(masks),
            ssp3d_layers.spare_thin_parts(masks, 4),
            ssp3d_layers.Camera.from_tensor(views).to_matrices(64),
        )

    expected = call_helpers()
    with use_default_dtype(dtype):
        assert_close(call_helpers(), expected, atol=0, rtol=0)


def test_rank_compiles_with_custom_encoder_in_training_mode():
    discriminator, (clouds,) = build_layer("point discriminator")
    compiled = torch.compile(discriminator.train().rank, backend="aot_eager", fullgraph=True)
    assert_close(compiled(clouds), discriminator.rank(clouds))
    assert all(module.training for module in discriminator.modules())


def test_functions_compile_with_fullgraph():
    discriminator, (fake,) = build_layer("discriminator")

    def compute_loss(fake, real):
        losses = discriminator.generator_loss(fake) + discriminator.discriminator_loss(real, fake)
        iou = ssp3d_layers.voxel_iou(fake, ssp3d_layers.binarize(real), [0.3, 0.5])
        return losses + iou.sum() + discriminator.score(fake).sum()

    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    inputs = fake, make_grids(3)
    assert_close(
        compute_gradients(discriminator, compiled, inputs),
        compute_gradients(discriminator, compute_loss, inputs),
    )


@every_layer
def test_single_samples_match_batch(name):
    layer, inputs = build_layer(name)
    per_sample = [layer(*(x[i : i + 1] for x in inputs)) for i in range(3)]
    combined = torch.stack(per_sample).mean(0) if name in AVERAGES else torch.cat(per_sample)
    assert_close(combined, layer(*inputs))


@pytest.mark.parametrize("name", TAKE_GRIDS)
def test_channel_axis_is_optional(name):
    layer, inputs = build_layer(name)
    expected = layer(*inputs)
    assert_close(layer(inputs[0][:, None], *inputs[1:]), expected)
    assert_close(layer(*(x[:, None] if x.ndim == 4 else x for x in inputs)), expected)


@pytest.mark.parametrize("name", TAKE_GRIDS)
def test_layers_reject_wrong_layouts(name):
    layer, (first, *rest) = build_layer(name)
    hint = "" if name in ANY_SHAPE else r".*grid\[None\]"
    with pytest.raises(ValueError, match=r"shape \(8, 8, 8\)" + hint):
        layer(first[0], *rest)
    with pytest.raises(ValueError, match=r"shape \(3, 2, 8, 8, 8\)"):
        layer(torch.stack([first, first], 1), *rest)
    with pytest.raises(TypeError, match=r"ndarray; expected a torch\.Tensor"):
        layer(first.numpy(), *rest)


@every_layer
def test_layers_read_no_values_without_validation(name):
    # Meta tensors have no values, so a host sync or a data-dependent shape would raise.
    layer, inputs = build_layer(name, validate_args=False)
    expected = layer(*inputs)
    assert layer.to("meta")(*(x.to("meta") for x in inputs)).shape == expected.shape


@cuda
@every_layer
def test_cuda_matches_cpu(name):
    layer, inputs = build_layer(name)
    expected = layer(*inputs)
    output = layer.cuda()(*(x.cuda() for x in inputs))
    assert_close(output.cpu(), expected, atol=2e-3, rtol=2e-3)  # convolutions use TF32


def test_discriminator_and_teacher_train_under_ddp(tmp_path, monkeypatch):
    class Objective(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = nn.Linear(RESOLUTION, RESOLUTION)
            self.discriminator = ShapeNaturalnessDiscriminator(RESOLUTION, WIDTHS)

        def forward(self, real):
            fake = self.generator(real).sigmoid()
            discriminator = self.discriminator
            return discriminator.generator_loss(fake) + discriminator.discriminator_loss(real, fake)

    plain, real = Objective(), make_grids(2)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group(
        "gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
        teacher = EMATeacher(wrapped, momentum=0)
        for model in plain, wrapped:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(2):  # DDP notices a missing gradient on the second step
                optimizer.zero_grad()
                model(real).backward()
                optimizer.step()
        teacher.update(wrapped)
    finally:
        torch.distributed.destroy_process_group()
    assert_close(teacher.module.state_dict(), plain.state_dict())


def test_import_skips_recipe_and_slow_libraries():
    excluded = {"ssp3d", "sklearn", "torchmetrics", "timm", "trimesh", "lightning_fabric", "tyro"}
    code = f"import sys, ssp3d_layers; print(sorted({excluded} & set(sys.modules)))"
    root = Path(ssp3d_layers.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"[]"
