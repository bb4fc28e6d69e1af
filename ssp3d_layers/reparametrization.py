"""Keeps a teacher's parametrizations, weight norm, spectral norm and pruning as its student's."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.parametrizations import _Orthogonal, _SpectralNorm, _WeightNorm
from torch.nn.utils.spectral_norm import SpectralNorm, remove_spectral_norm
from torch.nn.utils.weight_norm import WeightNorm, remove_weight_norm

from ssp3d_layers.module_copy import gather_tensor

_HOOK_REMOVERS: dict[type, Callable[[nn.Module, str], object]] = {
    WeightNorm: remove_weight_norm,
    SpectralNorm: remove_spectral_norm,
    prune.BasePruningMethod: prune.remove,
}
_INITIAL_POWER_ITERATIONS = 15  # as in torch's spectral_norm


def match_reparametrizations(
    teacher: nn.Module, student: nn.Module, copy_frozen: Callable[[nn.Module], nn.Module]
) -> bool:
    """Apply and remove on `teacher` what was on `student`, and return whether anything changed.

    torch's own functions convert the teacher's average, as they converted the student's weight.
    """
    hooks, student_hooks = _get_hooks(teacher), _get_hooks(student)
    types, student_types = _get_chain_types(teacher), _get_chain_types(student)
    if hooks.keys() == student_hooks.keys() and types == student_types:
        return False
    device = next(teacher.parameters(), torch.empty(0)).device
    devices = [] if device.type in ("cpu", "meta") else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # weight_norm's
    ):
        for name, chain_types in types.items():
            if chain_types != student_types.get(name, [])[: len(chain_types)]:
                _remove_chain(teacher, student, name)
        for hook_type, name in reversed(hooks):
            if (hook_type, name) not in student_hooks:
                _HOOK_REMOVERS[hook_type](teacher, name)
        for (hook_type, name), hook in student_hooks.items():
            if (hook_type, name) not in hooks:
                _apply_hook(teacher, student, name, hook)
        for name, chain in _get_chains(student).items():
            _extend_chain(teacher, name, chain, lambda part: copy_frozen(part).to(device))
        for _ in range(_INITIAL_POWER_ITERATIONS if get_singular_vectors(teacher) else 0):
            refresh_weights(teacher, power_iteration=True)
    return True


def record_addresses(teacher: nn.Module, student: nn.Module) -> None:
    """Store the addresses of the student's parametrized tensors, for `_remove_chain`."""
    chains, source_chains = (
        [part for part in module.modules() if isinstance(part, parametrize.ParametrizationList)]
        for module in (teacher, student)
    )
    for chain, source_chain in zip(chains, source_chains, strict=False):
        if (original := getattr(source_chain, "original", None)) is not None:
            vars(chain)["source_address"] = original.data_ptr()


def get_structural_buffers(module: nn.Module) -> list[Tensor]:
    """List pruning masks and parametrizations' buffers: their average is not a mask or a basis."""
    names = [name for hook_type, name in _get_hooks(module) if hook_type is prune.BasePruningMethod]
    parts = [part for chain in _get_chains(module).values() for part in chain]
    masks = [getattr(module, f"{name}_mask") for name in names]
    return masks + [buffer for part in parts for buffer in part.buffers()]


def get_singular_vectors(module: nn.Module) -> list[Tensor]:
    """List spectral norm's u and v, which are a function of the teacher's own weight."""
    names = [name for hook_type, name in _get_hooks(module) if hook_type is SpectralNorm]
    parts = [part for chain in _get_chains(module).values() for part in chain]
    vectors = [getattr(module, name + suffix) for name in names for suffix in ("_u", "_v")]
    return vectors + [
        v for part in parts if isinstance(part, _SpectralNorm) for v in part.buffers()
    ]


def refresh_weights(module: nn.Module, power_iteration: bool) -> None:
    """Recompute the weights that `module` derives from its parameters."""
    for chain in _get_chains(module).values():
        if isinstance(chain[0], _Orthogonal) and chain[0].orthogonal_map.name == "householder":
            diagonal = chain.original.diagonal(dim1=-2, dim2=-1)  # signs, which torch truncates
            diagonal.copy_(torch.ones_like(diagonal).copysign(diagonal))
        if power_iteration and (norms := [p for p in chain if isinstance(p, _SpectralNorm)]):
            nn.ModuleList(norms).train()
            chain()
            nn.ModuleList(norms).eval()
    for (hook_type, name), hook in reversed(_get_hooks(module).items()):
        if hook_type is SpectralNorm:
            setattr(module, name, hook.compute_weight(module, power_iteration))
        else:
            hook(module, ())


def _get_hooks(module: nn.Module) -> dict[tuple[type, str], Any]:
    """Map the type and tensor name of each reparametrizing hook to the hook."""
    return {
        (hook_type, vars(hook).get("_tensor_name") or vars(hook)["name"]): hook
        for hook in module._forward_pre_hooks.values()
        for hook_type in _HOOK_REMOVERS
        if isinstance(hook, hook_type)
    }


def _get_chains(module: Any) -> dict[str, Any]:
    """Map each parametrized tensor's name to its `ParametrizationList`."""
    return dict(module.parametrizations) if parametrize.is_parametrized(module) else {}


def _get_chain_types(module: nn.Module) -> dict[str, list[str]]:
    chains = _get_chains(module)
    return {name: [type(part).__name__ for part in chain] for name, chain in chains.items()}


def _apply_hook(teacher: nn.Module, student: nn.Module, name: str, hook: Any) -> None:
    if isinstance(hook, WeightNorm):
        WeightNorm.apply(teacher, name, hook.dim)
    elif isinstance(hook, SpectralNorm):
        SpectralNorm.apply(teacher, name, hook.n_power_iterations, hook.dim, hook.eps)
        for vector_name in f"{name}_u", f"{name}_v":  # random ones would differ between ranks
            getattr(teacher, vector_name).copy_(gather_tensor(getattr(student, vector_name)))
    else:
        prune.identity(teacher, name)  # the update copies the mask


def _extend_chain(
    teacher: Any, name: str, chain: Any, copy_frozen: Callable[[nn.Module], nn.Module]
) -> None:
    length = len(_get_chains(teacher).get(name, ()))
    for part in list(chain)[length:]:
        parametrize.register_parametrization(teacher, name, copy_frozen(part), unsafe=True)
    is_factorization = not chain.is_tensor and not isinstance(chain[0], _WeightNorm)
    if length == 0 and (is_factorization or isinstance(chain[0], _Orthogonal)):
        # These inverses are not unique, so the teacher's could not be averaged with the student's.
        teacher.parametrizations[name] = copy_frozen(chain)


def _remove_chain(teacher: Any, student: nn.Module, name: str) -> None:
    chain = teacher.parametrizations[name]
    source = student._parameters.get(name, student._buffers.get(name))
    # torch keeps no record of `leave_parametrized`, but only False preserves the tensor's memory.
    leave_parametrized = source is None or source.data_ptr() != vars(chain).get("source_address")
    parametrize.remove_parametrizations(teacher, name, leave_parametrized)
    if chain._parameters and name in teacher._buffers and name not in student._buffers:
        # torch registers a result that needs no gradient as a buffer.
        setattr(teacher, name, nn.Parameter(getattr(teacher, name), requires_grad=False))
