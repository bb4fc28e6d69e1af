import threading

import pytest
import torch

import ssp3d_layers as layers

WIDTHS = (4, 4, 4, 4)


def make_discriminator():
    return layers.ShapeNaturalnessDiscriminator(8, WIDTHS)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda grids: layers.ConfidenceWeightedBrierLoss()(grids, grids.detach(), torch.ones(0)),
        lambda grids: layers.silhouette_loss(grids, torch.ones(0, 6), torch.ones(0, 9, 9)),
        lambda grids: layers.soft_iou_loss(grids, grids.detach()),
        lambda grids: layers.camera_loss(grids[:, 0, 0, :6], torch.ones(0, 6), grids[:, 0, 0]),
        lambda grids: make_discriminator().generator_loss(grids),
        lambda grids: make_discriminator().discriminator_loss(grids, grids),
    ],
)
def test_empty_batch_has_zero_loss(compute_loss):
    loss = compute_loss(torch.ones(0, 8, 8, 8, requires_grad=True))
    loss.backward()
    assert loss == 0


def test_last_exit_of_overlapping_frozen_contexts_clears_cache():
    torch.manual_seed(0)
    attention = layers.PrototypeAttention(
        5, layers.PrototypeBank(torch.rand(2, 8, 8, 8)), 8, 2, WIDTHS
    )
    first, second, features = attention.frozen(), attention.frozen(), torch.randn(2, 5)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not attention(features).requires_grad
    second.__exit__(None, None, None)
    attention(features).sum().backward()
    assert attention.value.bias.grad.any()


@pytest.mark.parametrize("method", ["score", "generator_loss"])
def test_concurrent_calls_restore_discriminator_weights(method):
    discriminator, grids = make_discriminator(), torch.rand(1, 8, 8, 8)
    call, inside, first_done = getattr(discriminator, method), threading.Event(), threading.Event()
    second = threading.Thread(target=call, args=[grids])

    def interleave_threads(*_):
        if threading.current_thread() is second:
            inside.set()
            first_done.wait(5)
        else:
            second.start()
            inside.wait(0.3)

    discriminator.head.register_forward_hook(interleave_threads)
    call(grids)
    first_done.set()
    second.join()
    assert all(weight.requires_grad for weight in discriminator.parameters())
