"""The teacher as an exponential moving average of the student (Eq. 8)."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ssp3d_layers import reparametrization, teacher_state
from ssp3d_layers.checks import HALF_DTYPES, disable_autocast, require_choice, require_fraction
from ssp3d_layers.module_copy import copy_module, unwrap_module
from ssp3d_layers.teacher_state import get_local_tensors, has_values, upcast_half

_Pair = tuple[Tensor, Tensor]  # the teacher's tensor and the student's
_PLAIN_TENSOR_TYPES = (nn.Parameter, Tensor)
_EXPECTED_NETWORK = "expected the network that this teacher was created from."


class EMATeacher(nn.Module):
    """An exponential moving average of the student, always in eval mode and without gradients.

    The average stays in float32 (or float64) even if the student or a parent module is cast to
    half precision, where an average at momentum 0.9996 would never change.

    Args:
        student: any module. It may be wrapped, sharded, reparametrized, lazy or on the meta
            device, before or after this call.
        momentum: α in [0, 1], or a function from the number of completed updates to α.
        buffers: whether floating-point buffers, such as batch-norm statistics, are averaged or
            copied. Other buffers are always copied.

    Attributes:
        module: the averaged network, with the `state_dict` keys of the unwrapped student.
        momentum: the argument of that name, which may be reassigned.
        step: the number of completed updates.

    >>> student = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(student.weight)
    >>> teacher = EMATeacher(student, momentum=0.75)
    >>> _ = nn.init.ones_(student.weight)
    >>> teacher.update(student)
    >>> teacher(torch.ones(1))
    tensor([0.2500])
    """

    def __init__(
        self,
        student: nn.Module,
        momentum: float | Callable[[int], float] = 0.9996,
        *,
        buffers: Literal["average", "copy"] = "average",
    ) -> None:
        super().__init__()
        if not callable(momentum):
            require_fraction(momentum, "momentum")
        require_choice(buffers, "buffers", ("average", "copy"))
        self.momentum = momentum
        self.step = 0
        self.module = teacher_state.copy_frozen(student)
        reparametrization.record_addresses(self.module, student)
        self._buffer_mode = buffers
        self._is_buffer_averaged: dict[str, bool] = {}
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            self._classify_buffer(name, buffer)
        self._mark_uninitialized()
        self.train(False)

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the averaged network.

        Args:
            *args: the student's arguments. Half-precision tensors are cast to float32.
            **kwargs: the student's keyword arguments, cast in the same way.

        Returns:
            The network's output, without gradient.
        """
        kwargs = {name: upcast_half(value) for name, value in kwargs.items()}
        return self.module(*map(upcast_half, args), **kwargs)

    @torch.no_grad()
    def update(self, student: nn.Module) -> None:
        """Apply Eq. 8, θ_t ← α θ_t + (1 - α) θ_s, in place. Call it after each optimizer step.

        Args:
            student: the network that this teacher was created from. If it is sharded, every rank
                must make this call.

        Raises:
            ValueError: if the student's tensors have other names or shapes, or no values.
        """
        momentum = self.momentum(self.step) if callable(self.momentum) else self.momentum
        require_fraction(momentum, f"momentum at step {self.step}")
        with ExitStack() as contexts:
            update = _Update(self, momentum, contexts)
            update.pair_modules(self.module, student, "")
            update.write_tensors()
        self.step += 1

    @contextmanager
    def substitute_weights(self, student: nn.Module) -> Iterator[None]:
        """Give `student` the averaged parameters and buffers for the duration of a `with` block.

        Args:
            student: as in `update`. It keeps its dtype, wrappers and training mode.

        Returns:
            A context manager, which restores the student's values on exit.
        """
        with self._pair_for_writing(student) as pairs:
            backups = [destination.clone() for destination, _ in pairs]
            for destination, average in pairs:
                destination.copy_(average)
        try:
            yield
        finally:
            with self._pair_for_writing(student) as pairs:
                for (destination, _), backup in zip(pairs, backups, strict=True):
                    destination.copy_(backup)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode.

        Args:
            mode: ignored, so that a parent's `train()` does not affect the teacher.

        Returns:
            This teacher.
        """
        return super().train(False)

    def get_extra_state(self) -> Tensor:
        """Add `step` to `state_dict`.

        Returns:
            `step` as a scalar tensor, which safetensors can store.
        """
        return torch.tensor(self.step, device="cpu")  # reading a buffer would sync the device

    def set_extra_state(self, state: Tensor) -> None:
        """Restore `step` in `load_state_dict`.

        Args:
            state: the scalar tensor from `get_extra_state`.
        """
        self.step = int(state)
        # The loaded buffers may contain infinities, so the averaged ones are classified again.
        self._is_buffer_averaged = {k: v for k, v in self._is_buffer_averaged.items() if not v}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        if id(self.module) not in memo:
            memo[id(self.module)] = copy_module(self.module)
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype in HALF_DTYPES else result

        super()._apply(keep_precision, recurse)
        self._mark_uninitialized()
        return self

    @contextmanager
    def _pair_for_writing(self, student: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Yield this rank's shard of each student tensor, with the teacher's values for it."""
        with torch.no_grad(), ExitStack() as contexts:
            update = _Update(self, 0, contexts)
            update.pair_modules(self.module, student, "")
            pairs = [pair for pair in update.pairs.values() if not is_lazy(pair[1])]
            yield [teacher_state.align_tensors(source, tensor) for tensor, source in pairs]

    def _mark_uninitialized(self) -> None:
        for part in self.module.modules():
            names = [name for name, x in get_local_tensors(part).items() if not has_values(x)]
            teacher_state.mark_uninitialized(part, names)

    def _classify_buffer(self, name: str, buffer: Tensor) -> bool:
        """Return whether a buffer is averaged. Only the first call with values reads them."""
        if name not in self._is_buffer_averaged and has_values(buffer):
            # Interpolating between infinities, as in an attention mask, would give NaN.
            self._is_buffer_averaged[name] = (
                self._buffer_mode == "average"
                and buffer.is_floating_point()
                and bool(buffer.isfinite().all())
            )
        return self._is_buffer_averaged.get(name, False)


class _Update:
    """One update. Tensors are paired by name each time, because modules may replace them."""

    def __init__(self, teacher: EMATeacher, momentum: float, contexts: ExitStack) -> None:
        self.teacher, self.momentum, self.contexts = teacher, momentum, contexts
        self.is_buffer_averaged = teacher._is_buffer_averaged
        self.averaged: list[_Pair] = []
        self.copied: list[_Pair] = []
        # The keys of these two are ids of the teacher's tensors.
        self.pairs: dict[int, _Pair] = {}
        self.is_derived_buffer_copied: dict[int, bool] = {}  # those of reparametrizations
        self.reparametrized: list[nn.Module] = []

    def write_tensors(self) -> None:
        """Modify the tensors that `pair_modules` collected."""
        if self.averaged:
            tensors, sources = zip(*self.averaged, strict=True)
            torch._foreach_lerp_(tensors, sources, 1 - self.momentum)
        if self.copied:
            tensors, sources = zip(*self.copied, strict=True)
            torch._foreach_copy_(tensors, sources)
        for module in reversed(self.reparametrized):
            with disable_autocast(next(module.parameters(), torch.empty(0))):
                reparametrization.refresh_weights(module, power_iteration=0 < self.momentum < 1)

    def pair_modules(self, module: nn.Module, source: nn.Module, prefix: str) -> None:
        """Collect the tensors of the teacher's `module` and the student's `source`, recursively."""
        # A wrapper has children and an FSDP2 module has hooks, so most layers skip these calls.
        if module._modules or module._forward_pre_hooks:
            module = unwrap_module(module, self.contexts)
        if source._modules or source._forward_pre_hooks:
            source = unwrap_module(source, self.contexts)
        children, source_children = module._modules, source._modules
        if (
            module._forward_pre_hooks
            or source._forward_pre_hooks
            or "parametrizations" in children
            or "parametrizations" in source_children
        ):
            self._match_structure(module, source)
        if module._parameters or source._parameters:
            self._pair_tensors(module, module._parameters, source._parameters, prefix)
        if module._buffers or source._buffers:
            self._pair_tensors(module, module._buffers, source._buffers, prefix)
        if not (children or source_children):
            return
        if children.keys() != source_children.keys():
            source_children = _match_names(children, source_children, prefix)
        for name, child in children.items():
            if child is not None and (source_child := source_children[name]) is not None:
                self.pair_modules(child, source_child, f"{prefix}{name}.")

    def _match_structure(self, module: Any, source: Any) -> None:
        """Follow the student's initialization and reparametrizations since the last update."""
        was_uninitialized = teacher_state.is_uninitialized(module)
        if was_uninitialized:
            teacher_state.initialize_tensors(module, source)
        teacher_state.finalize_lazy_module(module, source)
        if reparametrization.match_reparametrizations(module, source, teacher_state.copy_frozen):
            teacher_state.freeze_module(module)
            if was_uninitialized:  # there is no average to convert
                for part in module, *getattr(module, "parametrizations", nn.Module()).modules():
                    teacher_state.mark_uninitialized(part, get_local_tensors(part))
                return self._match_structure(module, source)
        if "parametrizations" in module._modules:
            reparametrization.record_addresses(module.parametrizations, source.parametrizations)
        self.reparametrized.append(module)
        for buffer in reparametrization.get_structural_buffers(module):
            self.is_derived_buffer_copied[id(buffer)] = True
        for vector in reparametrization.get_singular_vectors(module):
            self.is_derived_buffer_copied[id(vector)] = self.momentum == 0

    def _pair_tensors(self, module: nn.Module, tensors: Any, sources: Any, prefix: str) -> None:
        if tensors.keys() != sources.keys():
            sources = _match_names(tensors, sources, prefix)
        pairs, are_parameters = self.pairs, tensors is not module._buffers
        for name, tensor in tensors.items():
            source, key = sources[name], id(tensor)
            if tensor is None and source is None:
                continue
            if key in pairs:
                if pairs[key][1] is source:  # tied weights are updated once
                    continue
                teacher_state.replace_tensor(module, name, tensor)  # the student untied them
                key = id(tensor := tensors[name])
            pair = pairs[key] = tensor, source
            if not (
                type(tensor) is type(source) in _PLAIN_TENSOR_TYPES
                and tensor.shape == source.shape
                and tensor.dtype is source.dtype
                and tensor.device == source.device
            ):
                if is_lazy(tensor) and is_lazy(source):
                    continue
                _validate_pair(prefix + name, tensor, source)
                pair = teacher_state.align_tensors(tensor, source)
            if are_parameters:
                is_averaged = tensor.is_floating_point() or tensor.is_complex()
            elif key in self.is_derived_buffer_copied:
                if not self.is_derived_buffer_copied[key]:
                    continue
                is_averaged = False
            elif (is_averaged := self.is_buffer_averaged.get(prefix + name)) is None:
                is_averaged = self.teacher._classify_buffer(prefix + name, tensor)
            (self.averaged if is_averaged else self.copied).append(pair)


def _match_names(entries: Any, source_entries: Any, prefix: str) -> dict[str, Any]:
    """Return the student's entries under the teacher's names. TorchScript omits None entries."""
    names, source_names = (
        {prefix + name for name, value in mapping.items() if value is not None}
        for mapping in (entries, source_entries)
    )
    if names != source_names:
        raise ValueError(
            f"The student lacks {sorted(names - source_names)} and adds "
            f"{sorted(source_names - names)}; {_EXPECTED_NETWORK}"
        )
    return dict(entries.items()) | dict(source_entries.items())


def _validate_pair(name: str, tensor: Any, source: Any) -> None:
    shape, source_shape = (
        None if x is None or is_lazy(x) else tuple(x.shape) for x in (tensor, source)
    )
    if shape != source_shape:
        raise ValueError(
            f"{name} has shape {source_shape} in the student and {shape} in the teacher; "
            f"{_EXPECTED_NETWORK}"
        )
    if source.is_meta and not tensor.is_meta:
        raise ValueError(f"{name} of the student is on the meta device; expected values.")
