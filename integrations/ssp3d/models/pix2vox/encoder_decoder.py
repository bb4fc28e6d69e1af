"""Run a third-party encoder and decoder as one network, whatever their calling conventions."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ssp3d.errors import InputError
from ssp3d.models.pix2vox.logits import (
    DISTRIBUTIONS,
    OutputType,
    compute_logits,
    detect_output_type,
    get_output_tensor,
)
from ssp3d.runtime.rng import preserve_rng_state
from ssp3d_layers import copy_module

KeyPath = tuple[str | int, ...]  # of a tensor in nested lists, tuples and mappings
PartCaller = Callable[..., Any]  # (name, part, *inputs) -> output

_TRIAL_BATCH_SIZE = 2
_HIDDEN_STATE_KEY, _FEATURE_MAPS_KEY = "last_hidden_state", "feature_maps"  # Hugging Face's
_SHAPE_ERROR = re.compile(r"\bshapes?\b|\bsizes?\b|\bheight\b", re.IGNORECASE)


@dataclass(frozen=True)
class CallingConvention:
    """The arguments of `wrap_pix2vox` that say how to call the parts and read their outputs."""

    bgr: bool
    feature_key: str | int | KeyPath
    call_decoder: Callable[..., Any] | None
    occupied_channel: int | None
    returns_probabilities: bool | None


def _call_part(name: str, part: Callable[..., Any], *inputs: Any) -> Any:
    return part(*inputs)


class EncoderDecoder(nn.Module):
    """Copies of a network's parts, split at the features that the decoder takes.

    The constructor detects, in trial passes, whatever `convention` does not specify.
    """

    encoder: nn.Module
    decoder: nn.Module
    merger: nn.Module | None
    refiner: nn.Module | None
    feature_merger: Callable[[Tensor], Tensor] | None
    query_points: Tensor | None  # (N, N, N, 3)

    def __init__(
        self,
        parts: Mapping[str, Any],
        query_points: Tensor | None,
        convention: CallingConvention,
        image_size: int,
    ) -> None:
        super().__init__()
        for name, part in _copy_parts(parts).items():
            setattr(self, name, part)
        self.convention = convention
        self.register_buffer("query_points", query_points, persistent=False)
        device = next((weight.device for weight in self.parameters()), torch.device("cpu"))
        self.to(device).eval()
        shape = (_TRIAL_BATCH_SIZE, 3, image_size, image_size)
        images = torch.linspace(-1, 1, torch.Size(shape).numel(), device=device).view(shape)
        call = partial(_call_part_in_trial, device, image_size)
        with torch.no_grad(), ExitStack() as hooks:
            callables = [*parts.values(), convention.call_decoder]
            if not all(part is None or isinstance(part, nn.Module) for part in callables):
                hooks.enter_context(register_module_forward_pre_hook(self._reject_foreign_module))
            encoder_output, features = self._probe_encoder(images, call)
            self.feature_shape = features.shape[1:]
            try:
                self._probe_decoder(encoder_output, features, image_size, call)
            except InputError as error:
                if self.merger is not None and self.feature_merger is None:
                    error.add_note("merger runs after the decoder, feature_merger before it.")
                raise

    def encode_images(self, images: Tensor, call: PartCaller = _call_part) -> tuple[Any, Tensor]:
        """Return the encoder's whole output, and the features that the prior is added to.

        `images` is `(B, 3, H, W)` or `(B, V, 3, H, W)`. The features have B rows, or B·V if the
        views are folded into the batch.
        """
        images = (images.flip(-3) if self.convention.bgr else images).contiguous()
        if images.ndim == 4 and (self.requires_views or self.feature_merger is not None):
            images = images[:, None]
        folds_views = images.ndim == 5 and not self.accepts_views
        output = call("encoder", self._run_encoder, images.flatten(0, 1) if folds_views else images)
        features = _get_item(output, self.feature_path)
        if self.feature_merger is not None:
            features = features.unflatten(0, images.shape[:2]) if folds_views else features
            features = call("feature_merger", self.feature_merger, features)
        return output, features

    def decode_logits(self, encoder_output: Any, features: Tensor) -> Tensor:
        """Return logits `(rows, N, N, N)`: a row for each object, or for each unmerged view."""
        output_type = self.output_type
        if output_type == "sigmoid" and features.shape[1:] != self.feature_shape:
            # With several views, the sigmoid may no longer be the last operation.
            output_type = "probabilities"
        occupied = self.convention.occupied_channel
        element_count = features.shape[0] * self.resolution**3 * (1 if occupied is None else 2)
        logits = compute_logits(
            lambda: self._as_grids(self._run_decoder(encoder_output, features)),
            output_type,
            element_count,
        )
        if occupied is None:
            return logits
        if output_type == "logits":  # softmax(x)[1] == sigmoid(x[1] - x[0])
            return logits[:, occupied] - logits[:, 1 - occupied]
        return logits[:, occupied]

    def _run_encoder(self, images: Tensor) -> Any:
        return (
            self.encoder(pixel_values=images) if self.takes_pixel_values else self.encoder(images)
        )

    def _run_decoder(
        self, encoder_output: Any, features: Tensor, call: PartCaller = _call_part
    ) -> Any:
        """Run the decoder, the merger and the refiner, and return the last one's output."""
        inputs = [_replace_item(encoder_output, self.decoder_path, features)]
        if self.query_points is not None:
            inputs.insert(0, self.query_points.flatten(0, 2).repeat(features.shape[0], 1, 1))
        call_decoder = self.convention.call_decoder
        decoder = self.decoder if call_decoder is None else partial(call_decoder, self.decoder)
        output = call("decoder", decoder, *inputs)
        if self.merger is not None:
            outputs = output if isinstance(output, tuple | list) else [output]
            output = call("merger", self.merger, *outputs)
        if self.refiner is not None:
            output = call("refiner", self.refiner, self._as_grids(output))
        return output

    def _as_grids(self, output: Any) -> Any:
        """Reshape `output` to `(rows, N, N, N)`, or `(rows, 2, N, N, N)` for two channels.

        What has no such shape is returned as it is, for `_validate_grids` to report.
        """
        values = get_output_tensor(output)
        points = self.query_points
        spatial_ndim = 3 if points is None else 1
        if not isinstance(values, Tensor) or values.ndim <= spatial_ndim:
            return values
        channel_count = 1 if self.convention.occupied_channel is None else 2
        if values.ndim > spatial_ndim + 1 and values.shape[-1] == channel_count:
            values = values.movedim(-1, -spatial_ndim - 1)
        if points is not None and values.shape[-1] == points.shape[:3].numel():
            values = values.unflatten(-1, points.shape[:3])
        row_ndim = values.ndim - (3 if channel_count == 1 else 4)
        return values.flatten(0, row_ndim - 1) if row_ndim > 0 else values

    def _reject_foreign_module(self, module: nn.Module, inputs: Any) -> None:
        """Raise if a closure or bound method calls a trainable module that was not copied."""
        is_trainable = any(weight.requires_grad for weight in module.parameters(recurse=False))
        if is_trainable and module not in self.modules():
            raise ValueError(
                f"it calls a {type(module).__name__} outside the wrapped copies, which would be "
                "neither trained nor saved. Pass each part as a module, and let call_decoder use "
                "only its arguments"
            )

    def _probe_encoder(self, images: Tensor, call: PartCaller) -> tuple[Any, Tensor]:
        """Detect the encoder's input and the path to its features; return as `encode_images`."""
        self.takes_pixel_values = _has_parameter(self.encoder, "pixel_values")

        def run_trial(inputs: Tensor) -> KeyPath | InputError:
            try:
                output = call("encoder", self._run_encoder, inputs)
            except InputError as error:
                return error
            path = _resolve_feature_path(output, self.convention.feature_key)
            return _find_row_error("encoder", _get_item(output, path)) or path

        result = run_trial(images)
        self.requires_views = isinstance(result, InputError)
        if isinstance(result, InputError):
            first_error, result = result, run_trial(images[:, None])
            if isinstance(result, InputError):
                cause = first_error.__cause__ or result.__cause__
                raise InputError(f"{first_error}\nWith a view axis, {result}") from cause
        self.feature_path = result
        two_views = torch.stack([images, images], dim=1)
        self.accepts_views = self.requires_views or run_trial(two_views) == result

        output, features = self.encode_images(images, call)
        if error := _find_row_error("feature_merger", features):
            raise error
        if features.dtype != images.dtype and not torch.is_autocast_enabled(images.device.type):
            raise InputError(
                f"encoder: its features are {features.dtype}; expected {images.dtype}, the prior's "
                "dtype. Call .float() on the parts, and use autocast for mixed precision."
            )
        return output, features

    def _probe_decoder(
        self, encoder_output: Any, features: Tensor, image_size: int, call: PartCaller
    ) -> None:
        """Detect the decoder's input, its resolution and its output type."""

        def run_trial(inputs: Tensor) -> Any:
            return self._run_decoder(encoder_output, inputs.clone(), call)

        # `decoder_path` locates the features in the decoder's input; () is the features alone.
        self.decoder_path: KeyPath = self.feature_path if self.feature_merger is None else ()
        try:
            output = run_trial(features)
        except InputError as first_error:
            if not self.decoder_path:
                raise
            self.decoder_path = ()
            try:
                output = run_trial(features)
            except InputError as error:
                message = f"{error}\nWith the encoder's whole output, {first_error}"
                raise InputError(message) from error.__cause__
        grids = self._validate_grids(output, image_size)
        self.resolution = grids.shape[-1]

        def compute_grids(inputs: Tensor) -> Tensor:
            return self._as_grids(run_trial(inputs))

        if self.decoder_path and not _depends_on_input(compute_grids, features):
            raise InputError(
                f"feature_key: no gradient reaches item {list(self.decoder_path)} of the encoder's "
                "output, so the prior would not train there. Select an item that the decoder uses "
                f"from {_describe_value(encoder_output)}."
            )

        declared = self.convention.returns_probabilities
        self.output_type: OutputType
        if declared is False or _is_distribution(output):
            self.output_type = "logits"
        elif self.convention.occupied_channel is not None and _is_normalized(grids):
            self.output_type = "probabilities"
        else:
            self.output_type = detect_output_type(compute_grids, features)
            if declared and self.output_type == "logits":
                self.output_type = "probabilities"

    def _validate_grids(self, output: Any, image_size: int) -> Tensor:
        """Return `_as_grids(output)` if it has a cubic grid for each trial image."""
        name = next(n for n in ("refiner", "merger", "decoder") if getattr(self, n) is not None)
        values, grids = get_output_tensor(output), self._as_grids(output)
        if not isinstance(grids, Tensor) or not grids.is_floating_point():
            raise InputError(
                f"{name}: returns {_describe_value(values)}; expected a floating-point tensor, a "
                "tuple that ends in one, a Bernoulli distribution, or a mapping with 'logits'. "
                "call_decoder can select it."
            )
        channels = () if self.convention.occupied_channel is None else (2,)
        cube = grids.shape[-1:] * 3 if self.query_points is None else self.query_points.shape[:3]
        if grids.shape == (_TRIAL_BATCH_SIZE, *channels, *cube):
            return grids

        point_count = None if self.query_points is None else self.query_points.shape[:3].numel()
        spatial = ("N", "N", "N") if point_count is None else (point_count,)
        expected = ", ".join(map(str, (_TRIAL_BATCH_SIZE, *channels, *spatial)))
        has_channels = values.ndim == len(spatial) + 2
        if values.shape[:1] != (_TRIAL_BATCH_SIZE,):
            cause = f"The batch size changes: is the network built for image_size={image_size}?"
        elif name == "merger" and not self.accepts_views and values.ndim == len(spatial):
            cause = "The encoder takes no view axis, so merger receives none: use feature_merger."
        elif channels:
            cause = "occupied_channel applies to two channels only."
        elif has_channels and 2 in (values.shape[1], values.shape[-1]):
            cause = "It has two channels: pass occupied_channel=0 or occupied_channel=1."
        elif point_count is None and values.ndim >= 4 and len(set(values.shape[-3:])) > 1:
            cause = "The grid is not cubic."
        else:
            cause = "call_decoder can reshape it, or select a channel."
        raise InputError(
            f"{name}: returns {tuple(values.shape)} for {_TRIAL_BATCH_SIZE} images; expected "
            f"({expected}). {cause}"
        )


def _copy_parts(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the parts in one call, so that weights which they share stay shared."""
    container = nn.Module()
    for name, part in parts.items():
        setattr(container, name, part)
    copied = copy_module(container)
    return {name: getattr(copied, name) for name in parts}


def _call_part_in_trial(
    device: torch.device, image_size: int, name: str, part: Callable[..., Any], *inputs: Any
) -> Any:
    """Call `part`, and convert any exception to an `InputError` that names it and its inputs.

    The RNG state is restored, so a stochastic part gives the same output in every trial pass.
    """
    try:
        with preserve_rng_state(device):
            return part(*inputs)
    except Exception as error:  # the user's code may raise anything
        advice = ""
        is_arity_error = isinstance(error, TypeError) and "argument" in str(error)
        if is_arity_error and name == "decoder":
            advice = (
                " An implicit decoder needs query_points; for any other signature than "
                "(features) or (points, features), pass call_decoder."
            )
        elif is_arity_error and name == "merger":
            advice = " merger must take all of the decoder's outputs."
        elif name in ("encoder", "decoder") and _SHAPE_ERROR.search(str(error)):
            advice = f" (The trial images have image_size={image_size}.)"
        raise InputError(
            f"{name}: raises {type(error).__name__} on {', '.join(map(_describe_value, inputs))}: "
            f"{str(error).rstrip('.')}.{advice}"
        ) from error


def _has_parameter(module: nn.Module, name: str) -> bool:
    """Return whether `module.forward` has a parameter `name`. TorchScript has no signature."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code is not None and name in inspect.getargs(code).args


def _resolve_feature_path(output: Any, feature_key: str | int | KeyPath) -> KeyPath:
    """Follow `feature_key` into `output`, then the default keys until a tensor is reached."""
    path = feature_key if isinstance(feature_key, tuple) else (feature_key,)
    while True:
        try:
            item = _get_item(output, path)
        except (LookupError, TypeError) as error:
            raise InputError(
                f"feature_key: got {feature_key!r}, but the encoder returns "
                f"{_describe_value(output)}."
            ) from error
        if isinstance(item, Tensor):
            return path
        if isinstance(item, Mapping) and _HIDDEN_STATE_KEY in item:
            path = (*path, _HIDDEN_STATE_KEY)
        elif isinstance(item, Mapping) and _FEATURE_MAPS_KEY in item:
            path = (*path, _FEATURE_MAPS_KEY)
        elif (isinstance(item, list) or path[-1:] == (_FEATURE_MAPS_KEY,)) and item:
            path = (*path, -1)
        elif isinstance(item, Mapping | tuple):
            raise InputError(
                f"encoder: returns {_describe_value(output)}; pass feature_key to select the "
                "tensor that the prior is added to, with a tuple of keys if it is nested."
            )
        else:
            raise InputError(
                f"encoder: returns {_describe_value(output)}; expected a tensor, or a list, tuple "
                "or mapping of tensors."
            )


def _get_item(container: Any, path: KeyPath) -> Any:
    for key in path:
        if isinstance(container, Tensor):  # indexing it would select a sample
            raise TypeError(f"a tensor has no item {key!r}")
        container = container[key]
    return container


def _replace_item(container: Any, path: KeyPath, value: Tensor) -> Any:
    """Return a shallow copy of `container`, of the same type, with `value` at `path`."""
    if not path:
        return value
    key: Any = path[0]
    if isinstance(container, Mapping) and key not in container:  # a ModelOutput takes indices
        key = list(container)[key]
    items = list(container) if isinstance(container, tuple) else copy.copy(container)
    items[key] = _replace_item(container[key], path[1:], value)
    return getattr(container, "_make", tuple)(items) if isinstance(container, tuple) else items


def _find_row_error(name: str, features: Any) -> InputError | None:
    """Return an error unless `features` has the batch axis first, and at least one more axis."""
    if isinstance(features, Tensor) and features.ndim > 1 and len(features) == _TRIAL_BATCH_SIZE:
        return None
    return InputError(
        f"{name}: returns {_describe_value(features)} for {_TRIAL_BATCH_SIZE} images; expected "
        f"features ({_TRIAL_BATCH_SIZE}, ...), with the batch axis first."
    )


@torch.enable_grad()
def _depends_on_input(function: Callable[[Tensor], Tensor], inputs: Tensor) -> bool:
    """Return whether the autograd graph connects `function`'s output to `inputs`."""
    inputs = inputs.detach().requires_grad_()
    total = function(inputs).sum()
    return total.requires_grad and (
        torch.autograd.grad(total, inputs, allow_unused=True)[0] is not None
    )


def _is_distribution(output: Any) -> bool:
    return isinstance(output[-1] if isinstance(output, Sequence) else output, DISTRIBUTIONS)


def _is_normalized(grids: Tensor) -> bool:
    """Return whether the channels of `grids` `(B, 2, N, N, N)` are a softmax's probabilities."""
    return bool((grids >= 0).all() and ((grids.sum(1) - 1).abs() < 1e-4).all())


def _describe_value(value: Any) -> str:
    """Format the shapes of the tensors in `value` for an error message."""
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)}" if value.is_floating_point() else f"a {value.dtype} tensor"
    if isinstance(value, Mapping):
        items = [f"{key!r}: {_describe_value(item)}" for key, item in value.items()]
    elif isinstance(value, tuple | list):
        items = [_describe_value(item) for item in value]
    else:
        return f"a {type(value).__name__}"
    return f"a {type(value).__name__} [{', '.join(items)}]"
