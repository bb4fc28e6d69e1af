"""Calling a user's shape encoder, which may contain batch norm or dropout."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ssp3d_layers.checks import require_tensor


def require_module(encoder: object) -> None:
    if not isinstance(encoder, nn.Module):
        raise TypeError(f"encoder is of type {type(encoder).__name__}; expected a torch.nn.Module.")


def encode_shapes(encoder: nn.Module, shapes: Tensor, fallback: Tensor) -> Tensor:
    """Encode `(B, ...)` shapes to `(B, D)`, in the dtype and on the device of `encoder`.

    An encoder without parameters uses those of `fallback`.
    """
    weights = [weight for weight in encoder.parameters() if weight.is_floating_point()]
    reference = weights[0] if weights else fallback
    features = encoder(shapes.to(reference.device, reference.dtype))
    require_tensor(features, "The output of encoder")
    if features.ndim < 2 or len(features) != len(shapes):
        raise ValueError(
            f"encoder maps shape {tuple(shapes.shape)} to {tuple(features.shape)}; "
            f"expected ({len(shapes)}, D)."
        )
    return features.flatten(1)


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Disable dropout and batch-norm updates, then restore the mode of each submodule."""
    in_training = [submodule for submodule in module.modules() if submodule.training]
    for submodule in in_training:
        submodule.training = False
    try:
        yield
    finally:
        for submodule in in_training:
            submodule.training = True
