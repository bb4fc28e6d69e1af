import pytest
import torch
from torch.testing import assert_close

import ssp3d
from ssp3d.models.priors import AveragedPrior, LSTMPrior
from ssp3d.training.muon import Muon
from ssp3d_layers import PrototypeBank


def test_paper_preset_has_published_parameter_counts():
    network = ssp3d.preset("paper").network.build_network(32)
    counts = [sum(p.numel() for p in part.parameters()) for part in network.children()]
    assert counts == [5_576_768, 35_250_560, 64_243_032]


@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize(
    ("backbone", "resolution"),
    [
        ("test_resnet", 128),
        ("test_vit", 32),
        ("test_convnext", 20),
        ("swin_tiny_patch4_window7_224", 8),
    ],
)
def test_network_supports_any_backbone_and_resolution(
    make_tiny_settings, preset, backbone, resolution
):
    settings = make_tiny_settings(preset, network={"backbone": backbone, "image_size": 56})
    network = settings.network.build_network(resolution)
    logits = network(network.preprocessing(torch.randint(256, (2, 4, 56, 56), dtype=torch.uint8)))
    assert logits.shape == (2, *[resolution] * 3) and not torch.equal(*logits)


def test_unknown_backbone_error_names_it(make_tiny_settings):
    with pytest.raises(ssp3d.InputError, match="backbone 'resnet19'"):
        make_tiny_settings(network={"backbone": "resnet19"}).network.build_network(32)


def test_ablation_priors_pool_prototypes_of_category():
    bank = PrototypeBank(torch.rand(5, 8, 8, 8), [0, 1, 1, 0, 1])
    average, lstm = AveragedPrior(bank, 6, (2, 2, 2, 8)), LSTMPrior(bank, 6, (2, 2, 2, 8), 3)
    reference = torch.nn.LSTM(6, 6)
    reference.load_state_dict({f"{k}_l0": v for k, v in lstm.cell.state_dict().items()})
    for prior, pool in (average, lambda v: v.mean(0)), (lstm, lambda v: reference(v)[0][-1]):
        values = prior.value(prior.encoder(bank.voxels))
        expected = torch.stack([pool(values[[1, 2, 4]]), pool(values[[0, 3]])])
        assert_close(prior(torch.zeros(2, 1), torch.tensor([1, 0])), expected)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch.optim.Muon needs torch 2.9")
@pytest.mark.parametrize("shape", [(24, 16, 3, 3), (40, 16)])
def test_muon_matches_torch_on_flattened_kernel(shape, monkeypatch):
    monkeypatch.setattr("ssp3d.training.muon.has_native_bfloat16", lambda _: False)
    torch.manual_seed(0)
    kernel = torch.randn(shape).requires_grad_()
    matrix = kernel.detach().flatten(1).clone().requires_grad_()
    initial = matrix.detach().clone()
    optimizer = Muon([kernel], weight_decay=0.1)
    optimizer.param_groups[0]["lr"] = 0.1
    reference = torch.optim.Muon([matrix], 0.1, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        kernel.grad = torch.randn(shape)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (matrix - initial).norm()
