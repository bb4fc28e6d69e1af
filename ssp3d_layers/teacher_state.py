"""A teacher's tensors: frozen, at least float32, unshared, and unused until they have values."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ssp3d_layers.checks import HALF_DTYPES
from ssp3d_layers.module_copy import copy_module, gather_tensor

_GUARD_KEY = -1  # in `_forward_pre_hooks`, where torch's own keys count from 0


def upcast_half(value: Any) -> Any:
    """Return a half-precision tensor in float32, and any other value unchanged."""
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value


@torch.inference_mode(False)
def copy_frozen(student: nn.Module) -> nn.Module:
    """Copy `student` in eval mode, without gradients and in at least float32."""
    module = copy_module(student).eval()
    freeze_module(module)
    return module._apply(upcast_half)


def freeze_module(module: nn.Module) -> None:
    """Disable gradients, and install the hook for `load_state_dict` on every submodule."""
    for parameter in module.parameters():
        parameter.requires_grad = False  # lazy and scripted modules reject `requires_grad_`
    for part in module.modules():
        hooks = part._load_state_dict_pre_hooks.values()
        if not any(getattr(hook, "hook", None) is _prepare_load for hook in hooks):
            nn.Module._register_load_state_dict_pre_hook(part, _prepare_load, with_module=True)


def get_local_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Map names to the parameters and buffers of `module` itself, tied ones included."""
    items = [*module._parameters.items(), *module._buffers.items()]
    return {name: tensor for name, tensor in items if tensor is not None}


@torch.inference_mode(False)
def replace_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    """Set a parameter or buffer to a copy of `value`."""
    value = upcast_half(value.detach()).clone()
    setattr(module, name, nn.Parameter(value, False) if name in module._parameters else value)


class _UninitializedGuard:
    """A forward pre-hook that lists the tensors that came from lazy or meta tensors."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __call__(self, module: nn.Module, args: Any) -> None:
        if not all(getattr(module, name).is_meta for name in self.names):  # shapes need no values
            raise RuntimeError(
                f"The teacher's {type(module).__name__} has no values for {sorted(self.names)}, "
                "which were lazy or on the meta device. Initialize the student and call "
                "teacher.update(student), or load a state_dict, before calling the teacher."
            )


def has_values(tensor: Tensor) -> bool:
    """Whether `tensor` is neither lazy nor on the meta device."""
    return not (is_lazy(tensor) or tensor.is_meta)


def is_uninitialized(module: nn.Module) -> bool:
    """Whether any tensor of `module` itself is marked by `mark_uninitialized`."""
    return _GUARD_KEY in module._forward_pre_hooks


def mark_uninitialized(module: Any, names: Iterable[str]) -> None:
    """Record that the next update must copy these tensors, even after `to_empty`."""
    for name in names:
        module._forward_pre_hooks.setdefault(_GUARD_KEY, _UninitializedGuard()).names.add(name)
        module._forward_pre_hooks.move_to_end(_GUARD_KEY, last=False)  # before a lazy module's


def initialize_tensors(teacher: Any, student: nn.Module) -> None:
    """Copy the marked tensors of `teacher` from `student`, where that has values."""
    tensors = get_local_tensors(teacher)
    for name in sorted(teacher._forward_pre_hooks[_GUARD_KEY].names):  # one order on all ranks
        tensor, source = tensors.get(name), getattr(student, name, None)
        if tensor is None:
            _mark_initialized(teacher, name)  # a reparametrization renamed it
        elif isinstance(source, Tensor) and has_values(source):
            if has_values(tensor):
                destination, source = align_tensors(tensor, source)
                destination.copy_(source)
            else:
                replace_tensor(teacher, name, gather_tensor(source))
            _mark_initialized(teacher, name)


def finalize_lazy_module(teacher: Any, student: nn.Module) -> None:
    """Do the rest of what a lazy module's first call does, once the student's has been made."""
    is_pending = "_initialize_hook" in vars(teacher) and "_initialize_hook" not in vars(student)
    if is_pending and not teacher.has_uninitialized_params():
        vars(teacher).pop("_initialize_hook").remove()
        vars(teacher).pop("_load_hook").remove()
        # Inferred sizes, such as `in_features`.
        vars(teacher).update({k: v for k, v in vars(student).items() if type(v) in (int, tuple)})
        teacher.__class__ = teacher.cls_to_become or type(teacher)


def align_tensors(tensor: Any, source: Any) -> tuple[Tensor, Tensor]:
    """Return this rank's shards of `tensor` and of `source`, with the same dtype and device."""
    if not hasattr(tensor, "device_mesh"):
        return tensor, gather_tensor(source).to(tensor)
    from torch.distributed.tensor import distribute_tensor

    layout = tensor.device_mesh, tensor.placements
    if not hasattr(source, "device_mesh") or (source.device_mesh, source.placements) != layout:
        source = distribute_tensor(gather_tensor(source).detach(), *layout, src_data_rank=None)
    return tensor.to_local(), source.to_local().to(tensor.to_local())


def _mark_initialized(module: Any, name: str) -> None:
    if guard := module._forward_pre_hooks.get(_GUARD_KEY):
        guard.names.discard(name)
        if not guard.names:
            del module._forward_pre_hooks[_GUARD_KEY]


def _prepare_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Record which tensors get values, and keep `assign=True` from sharing the caller's memory."""
    assign = metadata.get("assign_to_params_buffers", False)
    for name, tensor in get_local_tensors(module).items():
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and has_values(value):
            if assign:
                state[prefix + name] = upcast_half(value.detach()).clone()
            if assign or not tensor.is_meta:
                _mark_initialized(module, name)
