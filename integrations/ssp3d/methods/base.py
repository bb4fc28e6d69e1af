"""The base class of every method, and the JSON description that identifies a custom one."""

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ssp3d.errors import InputError
from ssp3d.methods.step import Step

_MAX_LISTED_ELEMENTS = 16  # a larger array is described by its hash


class Method(nn.Module):
    """Turns a training `Step` into named losses, which are summed and minimized.

    Its parameters are trained with the student, and are saved in checkpoints with its buffers. Its
    public attributes identify the run, so keep anything that changes in a buffer. Submodules stay
    in the mode, train or eval, that you put them in.

    Attributes:
        unlabelled_views: the images that a step loads of each unlabelled object; 0 for no objects.
        momentum: keep a moving average of the student as `step.teacher`, whose momentum rises from
            this to 1 (Eq. 8). A function of the step is used as it is.
        trains_discriminator: let gradients reach the discriminator.
    """

    unlabelled_views: int = 1
    momentum: float | Callable[[int], float] | None = None
    trains_discriminator: bool = False

    def forward(self, step: Step) -> dict[str, Tensor]:
        """Compute one step's losses.

        Args:
            step: the batch, the networks and the augmentations.

        Returns:
            Scalar tensors by name.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a forward(self, step)")


def validate_method(method: object) -> None:
    """Raise an `InputError` for mistakes that would otherwise show only after the warm-up."""
    if not isinstance(method, Method):
        raise InputError(f"method: got {method!r:.80}; expected a name or an ssp3d.Method object")
    if getattr(method.forward, "__func__", None) is Method.forward:
        raise InputError(f"method: {type(method).__name__} has no forward(self, step)")
    momentum, view_count = method.momentum, method.unlabelled_views
    initial = momentum(0) if callable(momentum) else momentum
    if momentum is not None and not (isinstance(initial, Real) and 0 <= float(initial) <= 1):
        raise InputError(f"method.momentum: got {initial!r}; expected a number in [0, 1]")
    if not isinstance(view_count, Integral) or view_count < 0:
        raise InputError(f"method.unlabelled_views: got {view_count!r}; expected an integer from 0")


def describe_value(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Convert `value` to JSON: an object to its class and public attributes, code to its name."""
    describe_child = functools.partial(describe_value, ancestor_ids=(*ancestor_ids, id(value)))
    if id(value) in ancestor_ids:
        return "..."
    if isinstance(value, Enum | PurePath | torch.dtype | bytes | complex):
        return str(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_small = math.prod(value.shape) <= _MAX_LISTED_ELEMENTS
        return describe_child(value.tolist()) if is_small else hash_array(value)
    if isinstance(value, float) and not math.isfinite(value):  # NaN would differ from itself
        return repr(value)
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): describe_child(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(describe_child, value), key=repr)
    if isinstance(value, Sequence):
        return list(map(describe_child, value))
    if isinstance(value, functools.partial):
        return describe_child([value.func, value.args, value.keywords])
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return value.__name__
    return {"class": type(value).__name__} | describe_child(_get_public_attributes(value))


def hash_array(values: Tensor | np.ndarray | np.generic) -> str:
    if isinstance(values, Tensor):  # NumPy has no bfloat16
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    content = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return hashlib.sha256(repr(values.shape).encode() + content).hexdigest()[:16]


def _get_public_attributes(value: Any) -> dict[str, Any]:
    """A module's include its class attributes and its submodules."""
    attributes = dict(getattr(value, "__dict__", {}))
    if is_dataclass(value):
        attributes |= {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, nn.Module):
        for name in set(dir(type(value))) - set(dir(nn.Module)):
            member = inspect.getattr_static(value, name)
            if isinstance(member, staticmethod) or not hasattr(member, "__get__"):  # not a method
                attributes[name] = getattr(value, name)
        attributes |= dict(value.named_children())
        del attributes["training"]
    return {name: attributes[name] for name in sorted(attributes) if not name.startswith("_")}
