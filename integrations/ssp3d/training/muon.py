"""The Muon optimizer (Jordan et al., 2024): Nesterov momentum with orthogonalized updates.

`torch.optim.Muon` rejects convolution weights, and always computes in bfloat16, which is very slow
on a CPU without bfloat16 instructions.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ssp3d.runtime.device import has_native_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
# The five iterations, grouped by shared Gram matrix. In bfloat16, a group of three can diverge.
_ITERATION_GROUPS = {torch.float32: (5,), torch.bfloat16: (2, 2, 1)}
_MOMENTUM = 0.9
_ADAM_UPDATE_RMS = 0.2  # updates are scaled to Adam's, so that both share one learning rate
_MIN_MATRIX_DIM, _MAX_NUMEL = 16, 2**21


class Muon(torch.optim.Optimizer):
    """Muon with decoupled weight decay. The learning rate is 0 until the caller sets it.

    Parameters of one shape are updated as a batch, whose momentum is the first one's state.
    """

    def __init__(self, params: list[Tensor], weight_decay: float) -> None:
        super().__init__(params, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        decay_factor = 1 - group["lr"] * group["weight_decay"]  # `lr` is a tensor in a CUDA graph
        parameters_by_shape = defaultdict(list)
        for parameter in group["params"]:
            parameters_by_shape[parameter.shape].append(parameter)
        for parameters in parameters_by_shape.values():
            gradients = torch.stack([_flatten_gradient(parameter) for parameter in parameters])
            state = self.state[parameters[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalize(gradients.lerp_(momentum, _MOMENTUM))
            updates *= group["lr"] * (_ADAM_UPDATE_RMS * max(updates.shape[1:]) ** 0.5)
            for parameter, update in zip(parameters, updates, strict=True):
                channels_last = parameter.movedim(1, -1).mul_(decay_factor)
                channels_last.sub_(update.reshape(channels_last.shape))


def is_muon_parameter(parameter: Tensor) -> bool:
    """Exclude narrow matrices (heads and stems train better with Adam) and slow, large ones."""
    if parameter.ndim < 2 or parameter.numel() >= _MAX_NUMEL:
        return False
    return min(len(parameter), parameter[0].numel()) >= _MIN_MATRIX_DIM


def orthogonalize(matrices: Tensor) -> Tensor:
    """Map the singular values of `matrices` `(K, M, N)` close to 1, by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-9)
    x = x.bfloat16() if has_native_bfloat16(x.device) else x.float()
    for iteration_count in _ITERATION_GROUPS[x.dtype]:
        x = _compute_newton_schulz_factor(x @ x.mT, iteration_count) @ x
    return x.float()


def _compute_newton_schulz_factor(gram: Tensor, iteration_count: int) -> Tensor:
    """Return the left factor that `iteration_count` iterations apply to X, given `gram` = X Xᵀ."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    if iteration_count == 1:
        return factor
    return _compute_newton_schulz_factor(factor @ gram @ factor, iteration_count - 1) @ factor


def _flatten_gradient(parameter: Tensor) -> Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return gradient.movedim(1, -1).flatten(1)  # a view for a channels-last kernel
