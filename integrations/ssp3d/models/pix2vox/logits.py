"""Convert a third-party network's output (tuple, distribution, probabilities) to logits."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# "sigmoid" is the sigmoid of one tensor. "probabilities" are computed otherwise, as by a refiner.
OutputType = Literal["logits", "sigmoid", "probabilities"]

DISTRIBUTIONS = (Bernoulli, Categorical)
_SIGMOIDS = (torch.sigmoid, torch.sigmoid_, Tensor.sigmoid, Tensor.sigmoid_, torch.special.expit)
_BOUNDED_ACTIVATIONS = (
    *_SIGMOIDS,
    *(torch.softmax, Tensor.softmax, F.softmax, torch.tanh, Tensor.tanh),
    *(torch.clamp, Tensor.clamp, torch.clip, Tensor.clip, F.hardtanh, F.hardsigmoid),
)
_SATURATING_GAIN = 1000
_TOLERANCE = 1e-4
_MIN_PROBABILITY = 1e-7


def get_output_tensor(output: Any) -> Any:
    """Return a tuple's last item, or the `logits` of a distribution or mapping; else `output`."""
    if isinstance(output, tuple | list) and output:
        output = output[-1]
    if isinstance(output, DISTRIBUTIONS):
        return output.logits
    return output.get("logits", output) if isinstance(output, Mapping) else output


def compute_logits(
    run_network: Callable[[], Tensor], output_type: OutputType, element_count: int
) -> Tensor:
    """Call `run_network`, which returns `element_count` values, and convert them to logits."""
    if output_type == "logits":
        return run_network()
    if output_type == "sigmoid":  # inverting it would lose the gradient wherever it saturates
        with _ReplaceSigmoidMode([element_count], lambda logits: logits):
            return run_network()
    with _ReplaceSigmoidMode([element_count], _compute_float32_sigmoid):
        probabilities = run_network().float()
    return (probabilities + _MIN_PROBABILITY).log() - (1 - probabilities + _MIN_PROBABILITY).log()


@torch.no_grad()
def detect_output_type(network: Callable[[Tensor], Tensor], inputs: Tensor) -> OutputType:
    """Classify the output of `network` on `inputs` by replacing its sigmoids in trial passes.

    The range of a single pass is not enough: an untrained network's logits can lie in [0, 1].
    """
    output = network(inputs)
    if ((output < -_TOLERANCE) | (output > 1 + _TOLERANCE)).any():
        return "logits"
    saturated_output = network(inputs * _SATURATING_GAIN)
    # A batch of one would also replace the sigmoid of a learned grid, which has no batch axis.
    element_counts = [output.numel(), output[0].numel()]

    def replace_sigmoids(replacement: Callable[[Tensor], Tensor], gain: float = 1) -> Tensor:
        with _ReplaceSigmoidMode(element_counts, replacement):
            return network(inputs * gain)

    # The saturated pass reveals a clamp that does not affect small logits.
    passes = (1, output), (_SATURATING_GAIN, saturated_output)
    if all(
        _is_close(replace_sigmoids(lambda logits: logits, gain).sigmoid(), expected)
        for gain, expected in passes
    ):
        return "sigmoid"
    fills = torch.zeros_like, torch.ones_like
    if all(_is_close(replace_sigmoids(fill), fill(output)) for fill in fills):
        return "probabilities"  # a convex combination of sigmoids
    outputs = [output, saturated_output]
    if _spans_unit_interval(outputs, min_range=0.5):
        return "probabilities"
    # A normalization layer cancels a gain on `inputs`, so apply it at the activations instead.
    for gain in _SATURATING_GAIN, -_SATURATING_GAIN:
        with _ScaleActivationInputMode(gain):
            outputs.append(network(inputs))
    return "probabilities" if _spans_unit_interval(outputs, min_range=0.9) else "logits"


def _spans_unit_interval(outputs: list[Tensor], min_range: float) -> bool:
    """Return whether all values lie in [0, 1], and their range exceeds `min_range`."""
    minimum, maximum = map(float, torch.cat(outputs).aminmax())
    return minimum >= -_TOLERANCE and maximum <= 1 + _TOLERANCE and maximum - minimum > min_range


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, atol=_TOLERANCE, equal_nan=True)


def _compute_float32_sigmoid(logits: Tensor) -> Tensor:
    """Upcast first: bfloat16 rounds every probability above 0.998 to 1."""
    return logits.float().sigmoid()


class _ReplaceSigmoidMode(TorchFunctionMode):
    """Replaces every sigmoid, module or function, whose input size is in `element_counts`."""

    def __init__(self, element_counts: list[int], replacement: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.element_counts, self.replacement = element_counts, replacement

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _SIGMOIDS or args[0].numel() not in self.element_counts:
            return func(*args, **(kwargs or {}))
        result = self.replacement(args[0])
        is_in_place = func in (torch.sigmoid_, Tensor.sigmoid_) and result is not args[0]
        return args[0].copy_(result) if is_in_place else result


class _ScaleActivationInputMode(TorchFunctionMode):
    """Multiplies the input of every bounded activation by `gain`, which saturates it."""

    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _BOUNDED_ACTIVATIONS and args and args[0].is_floating_point():
            # The clamp keeps an attention mask's -inf from becoming inf, and the softmax NaN.
            scaled = (args[0] * self.gain).clamp(-_SATURATING_GAIN, _SATURATING_GAIN)
            args = (scaled, *args[1:])
        return func(*args, **(kwargs or {}))
