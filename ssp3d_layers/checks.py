"""Input validation and conversion shared by the layers. Grids are (B, X, Y, Z), y up."""

from collections.abc import Sequence

import torch
from torch import Tensor

UNKNOWN_CATEGORY = -1
THRESHOLD = 0.3  # the paper's δ: a voxel is occupied above this probability
HALF_DTYPES = (torch.float16, torch.bfloat16)
LOGITS_HINT = " If these are logits, pass from_logits=True."
SIGMOID_HINT = " Apply a sigmoid to logits first."
ENCODER_HINT = " For shapes other than occupancy grids, pass encoder=."

Resolution = int | Sequence[int]


def as_dense(values: Tensor, name: str) -> Tensor:
    """Return `values` as a strided tensor, converting a sparse one."""
    require_tensor(values, name)
    return values if values.layout == torch.strided else values.to_dense()


def as_grid_size(resolution: Resolution) -> tuple[int, int, int]:
    """Expand one integer, or a sequence of three, to `(X, Y, Z)`."""
    sizes = resolution if isinstance(resolution, Sequence) else (resolution,) * 3
    if len(sizes) != 3:
        raise ValueError(f"resolution is {resolution}; expected an integer or (X, Y, Z).")
    return sizes[0], sizes[1], sizes[2]


def as_channel_grids(grids: Tensor, name: str, resolution: Resolution, channels: int) -> Tensor:
    """View grids as `(B, channels, X, Y, Z)`. A single channel's axis is optional."""
    grids, size = as_dense(grids, name), as_grid_size(resolution)
    batch = grids[:, None] if grids.ndim == 4 else grids
    if batch.shape[1:] != (channels, *size):
        raise _build_layout_error(grids, name, f"{size[0]}, {size[1]}, {size[2]}", channels)
    return batch


def as_cubes(grids: Tensor, name: str) -> Tensor:
    """View `(B, N, N, N)` or `(B, 1, N, N, N)` grids as dense `(B, N, N, N)`."""
    grids = as_dense(grids, name)
    batch = grids.squeeze(1) if grids.ndim == 5 else grids
    if batch.ndim != 4 or not batch.shape[1] == batch.shape[2] == batch.shape[3]:
        raise _build_layout_error(grids, name, "N, N, N", channels=1)
    return batch


def as_matching_pair(
    first: Tensor, second: Tensor, names: tuple[str, str] = ("prediction", "target")
) -> tuple[Tensor, Tensor]:
    """View two `(B, ...)` tensors in the shape of `first`. Only a singleton axis 1 may differ."""
    first, second = as_dense(first, names[0]), as_dense(second, names[1])
    aligned = _align_channel_axis(second, first.ndim)
    if min(first.ndim, second.ndim) < 2 or first.shape != aligned.shape:
        raise ValueError(
            f"{names[0]} has shape {tuple(first.shape)} and {names[1]} {tuple(second.shape)}; "
            "expected the same (B, ...) in both."
        )
    return first, aligned


def as_elementwise(values: Tensor, name: str, prediction: Tensor, hint: str = "") -> Tensor:
    """Expand `values` to the shape of `prediction`, along singleton axes other than the batch."""
    aligned = as_dense(values, name)
    # Elsewhere axis 1 may be spatial, and `(B, N, N)` values would silently repeat along x.
    if aligned.ndim > prediction.ndim or prediction.ndim == 5 or prediction.shape[1] == 1:
        aligned = _align_channel_axis(aligned, prediction.ndim)
    sizes = zip(aligned.shape, prediction.shape, strict=False)
    if (
        aligned.ndim != prediction.ndim
        or len(aligned) != len(prediction)
        or any(size != 1 and size != expected for size, expected in sizes)
    ):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; expected {hint}{tuple(prediction.shape)}, "
            "one value per element of prediction."
        )
    return aligned.expand_as(prediction)


def as_masked_pair(
    prediction: Tensor, target: Tensor, mask: Tensor | None, from_logits: bool, validate_args: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `prediction`, `target` and a bool `mask` in one `(B, ...)` shape.

    Excluded elements are zeroed before validation, so they may hold NaN or an ignore label.
    """
    prediction, target = as_matching_pair(prediction, target)
    if mask is not None:
        mask = as_elementwise(mask, "mask", prediction)
        if validate_args:
            require_binary(mask, "mask")
        mask = mask.bool()
        prediction, target = prediction.masked_fill(~mask, 0), target.masked_fill(~mask, 0)
    if validate_args:
        if not from_logits:
            require_probabilities(prediction, "prediction", LOGITS_HINT)
        require_probabilities(target, "target")
    return prediction, target, mask


def as_probability_pair(
    prediction: Tensor, target: Tensor, mask: Tensor | None, from_logits: bool, validate_args: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `as_masked_pair`, with both tensors converted to probabilities in at least float32."""
    prediction, target, mask = as_masked_pair(prediction, target, mask, from_logits, validate_args)
    prediction = promote_to_float32(prediction)
    if from_logits:
        prediction = prediction.sigmoid() if mask is None else prediction.sigmoid() * mask
    return prediction, target.to(prediction.dtype), mask


def as_occupied(grids: Tensor) -> Tensor:
    """Convert occupancy to bool, thresholding floating-point values at 0.5."""
    return grids > 0.5 if grids.is_floating_point() else grids.bool()


def as_categories(categories: Tensor | Sequence[int], size: int, device: torch.device) -> Tensor:
    """Return `size` category indices as an int64 tensor on `device`."""
    try:
        indices = torch.as_tensor(categories, device=device)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"categories is {categories!r:.60}; expected integer indices, not names."
        ) from error
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise TypeError(f"categories has dtype {indices.dtype}; expected integer indices.")
    if indices.shape != (size,):
        raise ValueError(
            f"categories has shape {tuple(indices.shape)}; expected ({size},), one per sample."
        )
    return indices.long()


def promote_to_float32(values: Tensor) -> Tensor:
    """Cast to float32, unless float64: sums and thresholds are inaccurate in half precision."""
    return values if values.dtype == torch.float64 else values.float()


def is_capturing_graph() -> bool:
    """Whether a graph is being captured, which would record values read here as constants."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_sequence(value: object) -> bool:
    """Whether `value` is a sequence or an array, as opposed to a scalar."""
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context that disables autocast on the device of `tensor`."""
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; expected a torch.Tensor "
            "(torch.as_tensor converts arrays)."
        )


def require_shape(values: Tensor, name: str, *shape: int | str) -> None:
    """Raise unless `values` has `shape`, in which a string matches any size."""
    require_tensor(values, name)
    if values.ndim != len(shape) or any(
        not isinstance(expected, str) and size != expected
        for size, expected in zip(values.shape, shape, strict=True)
    ):
        expected_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected ({expected_shape}).")


def require_positive(**values: int) -> None:
    for name, value in values.items():
        if value < 1:
            raise ValueError(f"{name} is {value}; expected at least 1.")


def require_fraction(value: float, name: str) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}; expected a number in [0, 1].")


def require_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {choices}.")


# The checks below read values, which synchronizes with the device and would break a compiled graph.


def require_probabilities(values: Tensor, name: str, hint: str = "") -> None:
    if values.dtype == torch.bool or values.numel() == 0 or torch.compiler.is_compiling():
        return
    low, high = (bound.item() for bound in values.detach().aminmax())
    if low != low:
        raise ValueError(f"{name} contains NaN; expected values in [0, 1].")
    if low < 0 or high > 1:
        raise ValueError(
            f"{name} has values from {low:.4g} to {high:.4g}; expected values in [0, 1].{hint}"
        )


def require_binary(values: Tensor, name: str) -> None:
    if values.dtype == torch.bool or torch.compiler.is_compiling():
        return
    invalid = values[(values != 0) & (values != 1)]
    if len(invalid):
        raise ValueError(f"{name} contains {invalid[0].item():.4g}; expected bools, or 0 and 1.")


def require_finite(values: Tensor, name: str) -> None:
    if not torch.compiler.is_compiling() and not values.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity; expected finite values.")


def require_no_nan(values: Tensor, name: str) -> None:
    if values.numel() and not torch.compiler.is_compiling() and values.detach().amax().isnan():
        raise ValueError(f"{name} contains NaN; expected logits.")


def require_known_categories(categories: Tensor, num_categories: int) -> None:
    if torch.compiler.is_compiling():
        return
    invalid = {
        index for index in categories.tolist() if not UNKNOWN_CATEGORY <= index < num_categories
    }
    if invalid:
        raise ValueError(
            f"categories contains {sorted(invalid)}; "
            f"expected 0 to {num_categories - 1}, or {UNKNOWN_CATEGORY} for unknown."
        )


def _align_channel_axis(values: Tensor, ndim: int) -> Tensor:
    """Add or remove a singleton axis 1, if that gives `values` `ndim` axes."""
    if values.ndim == ndim + 1 and ndim > 0:
        return values.squeeze(1)
    return values.unsqueeze(1) if values.ndim == ndim - 1 and ndim > 2 else values


def _build_layout_error(grids: Tensor, name: str, size: str, channels: int) -> ValueError:
    expected = f"(B, {size}) or (B, 1, {size})" if channels == 1 else f"(B, {channels}, {size})"
    hint = " For a single grid, pass grid[None]." if grids.ndim == 3 else ""
    return ValueError(f"{name} has shape {tuple(grids.shape)}; expected {expected}.{hint}")
