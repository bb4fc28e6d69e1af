"""Copies a module without its wrappers and sharding, and with no reference to the original."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from ssp3d_layers.closures import Memo, rebind_closures

_DATA_PARALLEL_TYPES = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# torch.compile, Fabric, activation checkpointing and FSDP1, recognized without importing them.
_WRAPPED_CHILD_NAMES = frozenset(
    ["_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"]
)
_DISTRIBUTED_ATTRIBUTE_PREFIXES = ("__composable_api", "_is_fsdp", "_fsdp", "_distribute_module")


def unwrap_module(module: Any, contexts: ExitStack) -> nn.Module:
    """Return the module inside any wrappers, with current parameters until `contexts` closes."""
    if isinstance(module, _DATA_PARALLEL_TYPES):
        return unwrap_module(module.module, contexts)
    children = module._modules
    for name in _WRAPPED_CHILD_NAMES.intersection(children.keys()):
        if name == "_fsdp_wrapped_module":
            contexts.enter_context(module.summon_full_params(module, recurse=False))
        return unwrap_module(children[name], contexts)
    if "_is_fsdp_managed_module" in module.__dict__ and hasattr(module, "reshard"):
        module.reshard()  # FSDP2's gathered parameters may be stale, or in half precision
    return module


def gather_tensor(tensor: Any) -> Tensor:
    """Return all of a `DTensor`, which is a collective call, and any other tensor unchanged."""
    if not hasattr(tensor, "device_mesh"):
        return tensor
    if tensor.is_meta:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded


@torch.inference_mode(False)
@torch.no_grad()
def copy_module(module: nn.Module) -> nn.Module:
    """Deep-copy a module, also where `copy.deepcopy` fails or keeps references to the original.

    Args:
        module: any module. It may be wrapped, compiled, pruned or reparametrized. If it is sharded,
            every rank must make this call.

    Returns:
        An unsharded, uncompiled copy in which each wrapper, at any depth, is replaced by the module
        inside it. Its hooks refer to the copy.

    Raises:
        ValueError: if `module` was traced in training mode, or one of its functions reads it
            through an object that is not copied.

    >>> from torch.nn.utils import prune
    >>> pruned = prune.l1_unstructured(nn.Linear(2, 2), "weight", amount=0.5)
    >>> torch.equal(copy_module(pruned).weight, pruned.weight)
    True
    """
    memo: Memo = {}
    with ExitStack() as contexts:
        unwrapped = {part: unwrap_module(part, contexts) for part in module.modules()}
        parts = [part for part in reversed(unwrapped) if unwrapped[part] is part]
        for part in parts:
            if type(part).__name__ == "TopLevelTracedModule" and part.training:
                raise ValueError(
                    "The module was traced in training mode, which torch.jit.trace makes "
                    "permanent, so its copy cannot run in eval mode. Copy it, or create its "
                    "teacher, before tracing."
                )
        # Allocated first and filled last, because any other object may refer to them.
        patched = {part: _allocate_module(part) for part in parts if _is_patched(part)}
        memo.update({id(part): copied for part, copied in patched.items()})
        with _TensorCopyMode():
            for part, inner in reversed(unwrapped.items()):
                if inner is not part:
                    memo[id(part)] = copy.deepcopy(inner, memo)
            for part, copied in patched.items():
                copied.__setstate__(copy.deepcopy(_get_local_state(part), memo))
            result = copy.deepcopy(module, memo)
        rebind_closures(memo)
    return result


class _TensorCopyMode(TorchFunctionMode):
    """Extends `deepcopy` to sharded, uninitialized and non-leaf tensors, wherever they are held."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            tensor, memo = args
            if is_lazy(tensor):
                lazy_type: Any = type(tensor)  # its stub has the signature of `Parameter`
                return lazy_type(False, tensor.device, tensor.dtype)
            if not tensor.is_leaf and isinstance(base := tensor._base, nn.Parameter):
                offset = tensor.storage_offset() - base.storage_offset()  # a view stays a view
                return copy.deepcopy(base, memo).data.as_strided(
                    tensor.shape, tensor.stride(), offset
                )
            if not tensor.is_leaf or hasattr(tensor, "device_mesh"):
                copied = gather_tensor(tensor).detach().clone()
                return nn.Parameter(copied, False) if isinstance(tensor, nn.Parameter) else copied
        return func(*args, **(kwargs or {}))


def _is_patched(module: nn.Module) -> bool:
    """Whether `parametrize` or `torch.distributed` has modified `module` in place."""
    return _get_original_class(module) is not type(module) or any(
        name.startswith(_DISTRIBUTED_ATTRIBUTE_PREFIXES)
        or (name.endswith("_hooks") and _drop_distributed_hooks(value) is not value)
        for name, value in vars(module).items()
    )


def _get_original_class(module: nn.Module) -> Any:
    """Skip the subclasses that `parametrize`, `fully_shard` and `replicate` generate."""
    cls = type(module)
    while _is_distributed(vars(cls).get("__deepcopy__")) or (
        getattr(vars(cls).get("__getstate__"), "__module__", None) == parametrize.__name__
    ):
        cls = cls.__bases__[-1]
    return cls


def _allocate_module(module: Any) -> nn.Module:
    allocated: nn.Module = object.__new__(_get_original_class(module))
    if parametrize.is_parametrized(module):
        # A class of its own: the original's shares the original's entries in
        # `parametrize.cached()`, and loses its properties in `remove_parametrizations`.
        parametrize._inject_new_class(allocated)
        for name in module.parametrizations:
            parametrize._inject_property(allocated, name)
    return allocated


def _get_local_state(module: nn.Module) -> dict[str, Any]:
    """Return the pickled state of `module`, without what `torch.distributed` added."""
    return {
        name: _drop_distributed_hooks(value) if name.endswith("_hooks") else value
        for name, value in _get_original_class(module).__getstate__(module).items()
        if not name.startswith(_DISTRIBUTED_ATTRIBUTE_PREFIXES)
    }


def _drop_distributed_hooks(hooks: Any) -> Any:
    if isinstance(hooks, dict) and any(map(_is_distributed, hooks.values())):
        return type(hooks)((key, hook) for key, hook in hooks.items() if not _is_distributed(hook))
    return hooks


def _is_distributed(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torch.distributed.")
