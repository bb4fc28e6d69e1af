"""`fit` and `load` with compiled, wrapped, reparametrized and partly frozen networks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import ssp3d
from ssp3d.training import loop
from tests.training.helpers import (
    IMAGE,
    LABELLED,
    RecordingMethod,
    SmallNetwork,
    assert_identical,
    read_weights,
)

# Two steps in each stage. The second has a teacher, which moves far enough to matter.
SHORT_RUN = {"warmup_steps": 2, "mutual_steps": 2, "adversarial_weight": 0, "test": LABELLED[:1]}
SHORT_RUN["mutual"] = {"momentum": 0.5}


class CountingBackend:
    """A `torch.compile` backend that runs graphs unchanged, and counts the calls with gradients."""

    call_count = 0

    def __call__(self, graph, example_inputs):
        def run_graph(*inputs):
            self.call_count += torch.is_grad_enabled()
            return graph(*inputs)

        return run_graph


class RegularizedModel(SmallNetwork, ssp3d.Model):
    """Trains to other weights unless its `estimate` is called."""

    def estimate(self, images, categories, truth=None):
        output = super().estimate(images, categories, truth)
        return output._replace(losses={"decay": self.decoder.weight.square().sum()})


def make_network(seed=0):
    torch.manual_seed(seed)
    return RegularizedModel()


def compile_root(network, backend):
    return torch.compile(network, backend=backend)


def compile_children(network, backend):
    network.encoder = torch.compile(network.encoder, backend=backend)
    network.decoder = torch.compile(network.decoder, backend=backend)
    return network


def compile_in_place(network, backend):
    network.compile(backend=backend)
    return network


def compile_forward(network, backend):
    network.forward = torch.compile(network.forward, backend=backend)
    return network


def wrap_data_parallel(network, backend):
    return nn.DataParallel(compile_root(network, backend)).cpu()  # it moves to a single GPU


def describe_structure(network):
    return [
        (name, module, vars(module).get("forward"), module._compiled_call_impl)
        for name, module in network.named_modules()
    ]


@pytest.mark.parametrize(
    "transform",
    [compile_root, compile_children, compile_in_place, compile_forward, wrap_data_parallel],
)
def test_compiled_network_trains_resumes_and_loads_as_uncompiled(
    run_fit, tmp_path, interrupt_at_step, transform
):
    torch.compiler.reset()
    backend, plain, inner = CountingBackend(), make_network(), make_network(1)
    run_fit(plain, out="plain", **SHORT_RUN)
    for network, is_interrupted in (
        (transform(make_network(), backend), True),
        (
            transform(inner, backend),
            False,
        ),
    ):
        structure, backend.call_count = describe_structure(network), 0
        if is_interrupted:
            with interrupt_at_step("mutual", 1):
                run_fit(network, **SHORT_RUN)
            assert backend.call_count >= 3  # in each of its steps
        else:
            run_fit(network, **SHORT_RUN)
        assert describe_structure(network) == structure
    assert_identical(read_weights(tmp_path / "run"), read_weights(tmp_path / "plain"))
    assert_identical(list(inner.parameters()), list(plain.parameters()))

    expected = ssp3d.load(tmp_path / "plain", make_network(2), device="cpu").predict(IMAGE)
    for blank in make_network(2), transform(make_network(2), "eager"):
        assert_identical(ssp3d.load(tmp_path / "run", blank, device="cpu").predict(IMAGE), expected)


def test_compiled_model_has_its_estimate_called(run_fit):
    method = RecordingMethod(lambda step: set(step.supervise(step.pairs()).losses))
    run_fit(compile_root(make_network(), "eager"), method=method, warmup_steps=1, mutual_steps=1)
    assert method.records == [{"decay", "reconstruction"}]


def test_compiled_plain_module_is_saved_under_its_own_keys(run_fit, tmp_path):
    run_fit(compile_root(SmallNetwork(), "eager"), **SHORT_RUN)
    assert read_weights(tmp_path / "run").keys() == SmallNetwork().state_dict().keys()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
    ids=["weight norm hook", "weight norm", "spectral norm hook", "spectral norm", "pruning"],
)
def test_reparametrized_network_trains_resumes_and_loads(
    run_fit, tmp_path, interrupt_at_step, reparametrize
):
    def make_reparametrized(seed=0):
        network = make_network(seed)
        reparametrize(network.decoder)
        return network

    trained = make_reparametrized()
    run_fit(trained, out="uninterrupted", **SHORT_RUN)
    with interrupt_at_step("mutual", 1):
        run_fit(make_reparametrized(), **SHORT_RUN)
    for _ in "resumed", "finished":
        network = make_reparametrized(1)
        run_fit(network, **SHORT_RUN)
        assert_identical(network.state_dict(), trained.state_dict())

    loaded = ssp3d.load(tmp_path / "run", make_reparametrized(2), device="cpu")
    assert loaded.config.reference_logits
    expected = trained(trained.preprocessing(loaded.frame(IMAGE)[None]), None).sigmoid()
    torch.testing.assert_close(loaded.examine(IMAGE).probabilities, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, affine=False),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.Dropout(),
    ],
    ids=["batch norm", "batch norm without affine", "instance norm", "dropout"],
)
def test_frozen_submodule_computes_same_features_throughout(run_fit, monkeypatch, layer):
    # Validation switches the student's mode within the warm-up.
    monkeypatch.setattr(loop, "_MIN_STEPS_BETWEEN_VALIDATIONS", 1)
    network, images = SmallNetwork(copy.deepcopy(layer)), torch.randn(2, 3, 16, 16)
    expected, modes = network.encoder.requires_grad_(False).eval()(images), set()
    network.encoder[1].register_forward_hook(lambda module, *_: modes.add(module.training))
    initial_weight = network.decoder.weight.detach().clone()
    run_fit(network, val=LABELLED[:1], **SHORT_RUN)
    assert_identical(network.encoder(images), expected)
    assert modes == {False}
    assert not torch.equal(network.decoder.weight, initial_weight)


@pytest.mark.parametrize("affine", [True, False])
def test_network_in_eval_mode_still_trains_its_statistics(run_fit, affine):
    network = SmallNetwork(nn.BatchNorm2d(4, affine=affine)).eval()
    run_fit(network, **SHORT_RUN)
    assert network.encoder[1].running_mean.all()
