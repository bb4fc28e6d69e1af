"""Each optimized computation against its reference implementation, gradients included."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import ssp3d
from ssp3d.models import backbone as backbones
from ssp3d.models import paper as encoders
from ssp3d.models.blocks import PointwiseLinear, SeedDeconvolution, concat_mirrored
from ssp3d.models.paper import VoxelDecoder
from ssp3d.training import muon
from ssp3d_layers import PrototypeBank


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def assert_outputs_and_gradients_close(actual, expected, leaves, **tolerance):
    assert_close(actual, expected, **tolerance)
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, leaves, upstream) for output in (actual, expected))
    assert_close(*gradients, **tolerance)


def measure_saved_bytes(function):
    """Return the result of `function`, and the bytes that it saves for the backward pass."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
    ):
        return function(), sum(sizes)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_seed_deconvolution_matches_conv_transpose(layout):
    layer = SeedDeconvolution(5, 3).to(memory_format=layout)
    x = torch.randn(2, 5, 2, 2, 2, requires_grad=True)
    expected = F.conv_transpose3d(x, layer.weight, stride=2, padding=1)
    assert_outputs_and_gradients_close(layer(x), expected, [x, layer.weight])


def test_voxel_decoder_matches_convolutions():
    decoder = VoxelDecoder(40, (6, 4, 3), 16).double()
    features = grid = torch.randn(3, 40, dtype=torch.float64, requires_grad=True)
    grid = grid.view(3, 5, 2, 2, 2)
    for layer in *decoder.layers, *decoder.last_activation:
        is_upsampling = isinstance(layer, nn.ConvTranspose3d)
        grid = F.conv_transpose3d(grid, layer.weight, None, 2, 1) if is_upsampling else layer(grid)
    expected = F.conv3d(grid, decoder.occupancy.weight.view(1, 3, 1, 1, 1))[:, 0]
    assert_outputs_and_gradients_close(
        decoder(features), expected, [features, *decoder.parameters()]
    )


@pytest.mark.parametrize("name", ["resnet50", "resnet10t"])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_checkpointed_backbone_is_exact_and_saves_memory(name, bfloat16, monkeypatch):
    reference = backbones.Backbone(name, pretrained=False, image_size=32, stride=8)
    for weight in reference.parameters():  # timm zero-initializes each block's last norm
        weight.data += 0.1 * torch.randn_like(weight)
    checkpointed, images, saved_bytes = copy.deepcopy(reference), torch.randn(2, 3, 32, 32), []
    for network, threshold in (reference, 10**9), (checkpointed, 0):
        monkeypatch.setattr(backbones, "_MIN_CHECKPOINTING_PIXELS", threshold)
        for _ in range(2):
            with torch.autocast("cpu", enabled=bfloat16):
                features, size = measure_saved_bytes(lambda module=network: module(images)[0])
            for retain_graph in True, False:
                features.float().square().mean().backward(retain_graph=retain_graph)
        saved_bytes.append(size)
    assert saved_bytes[1] < saved_bytes[0] / 4
    assert_close(checkpointed.state_dict(), reference.state_dict(), atol=0, rtol=0)
    gradients = (
        [weight.grad for weight in network.parameters()] for network in (checkpointed, reference)
    )
    assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.parametrize("training", [False, True])
def test_chunked_encoder_matches_single_batch(make_tiny_settings, training, monkeypatch):
    encoder = make_tiny_settings("paper").network.build_network(32).encoder.train(training)
    monkeypatch.setattr(encoders, "_CPU_CHUNK_PIXELS", 2 * 32**2)
    images = torch.randn(5, 3, 32, 32, requires_grad=True)
    expected = encoder.head(encoder.backbone(images)[0]).flatten(1)
    sizes = []
    encoder.head.register_forward_hook(lambda _module, _inputs, output: sizes.append(len(output)))
    assert_outputs_and_gradients_close(encoder(images), expected, [images])
    assert sizes == ([5] if training else [2, 2, 1])


@pytest.mark.parametrize("bias", [False, True])
def test_pointwise_linear_matches_convolution(bias):
    layer, x = PointwiseLinear(5, 3, bias), torch.randn(2, 5, 4, 3, 2, requires_grad=True)
    expected = F.conv3d(x, layer.weight[..., None, None, None], layer.bias)
    assert_outputs_and_gradients_close(layer(x), expected, [x, *layer.parameters()])


def test_concat_mirrored_matches_flip():
    grid = torch.randn(2, 3, 4, 4, 4, requires_grad=True)
    expected = torch.cat([grid, torch.stack([grid[0].flip(1), grid[1].flip(3)])], dim=1)
    assert_outputs_and_gradients_close(
        concat_mirrored(grid, torch.tensor([0, 2])), expected, [grid]
    )


@pytest.mark.parametrize("rank", [1, 32, 128])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-3), (True, 0.06)])
def test_orthogonalize_matches_iteration_on_singular_values(rank, bfloat16, tolerance, monkeypatch):
    monkeypatch.setattr(muon, "has_native_bfloat16", lambda _: bfloat16)
    matrix = torch.randn(128, rank) @ torch.randn(rank, 512)
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = (values / values.norm())[:rank]
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    result = muon.orthogonalize(matrix[None])[0].double()
    # In the matrix's null space, a half-precision iteration amplifies rounding errors.
    projected = left[:, :rank].T @ result @ right[:rank].T
    assert (projected - values.diag()).norm() < tolerance * values.norm()
    assert torch.linalg.matrix_norm(result, 2) < 1.3


@pytest.mark.parametrize("shape", [(16, 216), (32, 32), (8, 64)])
@pytest.mark.parametrize("decay", [1, 1.5])
def test_orthogonalize_in_bfloat16_bounds_spectral_norm(shape, decay, monkeypatch):
    monkeypatch.setattr(muon, "has_native_bfloat16", lambda _: True)
    left, _, right = torch.linalg.svd(torch.randn(200, *shape), full_matrices=False)
    matrices = left * torch.arange(1.0, shape[0] + 1) ** -decay @ right
    assert torch.linalg.matrix_norm(muon.orthogonalize(matrices), 2).max() < 1.3


@pytest.mark.parametrize("architecture", ["paper", "lifting"])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 0.2)])
def test_frozen_predictor_matches_network(
    make_tiny_settings, trained_run_directory, architecture, bfloat16, tolerance
):
    settings = make_tiny_settings("paper", network={"architecture": architecture})
    network = settings.network.build_network(32)
    preprocessing = network.preprocessing
    voxels = torch.rand(4, *network.prior.bank.voxels.shape[1:]) > torch.rand(4, 1, 1, 1)
    network.prior.bank.load_state_dict(PrototypeBank(voxels, [0, 0, 1, 1]).state_dict())
    crops = torch.randint(256, (6, 4, 4, 4), dtype=torch.uint8).repeat_interleave(8, 2)
    crops, categories = crops.repeat_interleave(8, 3), torch.tensor([1, -1, 0] * 2)
    images = preprocessing(crops)
    # At initialization the output hardly depends on the inputs, so an error would go undetected.
    for weight in network.prior.parameters():
        weight.data *= 2.5
    for _ in range(40):
        network(images, categories)

    config = replace(
        ssp3d.load(trained_run_directory).config, preprocessing=preprocessing, mirror_axis=None
    )
    before = copy.deepcopy(network.state_dict())
    model = ssp3d.Predictor(network, config, torch.device("cpu"), bfloat16)
    assert network.training and all(weight.requires_grad for weight in network.parameters())
    assert_close(model.copy_network().state_dict(), before, atol=0, rtol=0)
    expected = network.eval()(images, categories).sigmoid()
    wrong_category = network(images, categories * 0).sigmoid()
    for predictor in model, pickle.loads(pickle.dumps(model)):
        error = (predictor.infer(crops, categories).probabilities - expected).norm()
        assert error < tolerance * (wrong_category - expected).norm()
