"""Speeds up a training step with `torch.compile` and CUDA graphs."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ssp3d.errors import TrainingError

StepFunction = Callable[..., dict[str, Tensor]]

# Before capture, libraries must select their kernels and optimizers must allocate their state.
_WARMUP_CALL_COUNT = 2
_compilation_counter = itertools.count(1)


class SubmoduleCompiler:
    """Compiles the children of `networks` in place, reversibly.

    Each child is compiled separately because a `Model` is not always called through `forward`.
    """

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        children = (child for network in networks for child in network.children())
        self._original_calls = {child: child._compiled_call_impl for child in children}
        self._compilation_count = next(_compilation_counter) if self._original_calls else 0
        for child in self._original_calls:
            child.compile(dynamic=False)  # or the teacher's batch size makes the shapes symbolic

    def allow_eager_fallback(self) -> AbstractContextManager[Any]:
        """Return a context in which a submodule that fails to compile runs eagerly."""
        if not self._original_calls:
            return nullcontext()
        config: Any = torch._dynamo.config
        # Earlier stages' graphs count against the limits, and a reset would drop the caller's too.
        count = self._compilation_count
        return config.patch(
            suppress_errors=True,
            recompile_limit=config.recompile_limit * count,
            accumulated_recompile_limit=config.accumulated_recompile_limit * count,
        )

    def restore_modules(self) -> None:
        """Restore each submodule's original call implementation."""
        for child, call in self._original_calls.items():
            child._compiled_call_impl = call


class CudaGraphRunner:
    """Captures a function as a CUDA graph after a few warm-up calls, and then replays it.

    A training step is thousands of small kernels, whose launch overhead exceeds their run time. A
    replay is a single launch.

    The function must not synchronize with the host, and its only side effects may be in-place
    tensor updates. Its random numbers must come from the default CUDA generator, whose seed a
    replay follows.
    """

    def __init__(self) -> None:
        self._stream, self._call_count = torch.cuda.Stream(), 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: dict[str, Tensor] = {}

    def __call__(self, function: StepFunction, *inputs: Tensor) -> dict[str, Tensor]:
        self._call_count += 1
        if self._graph is None and self._call_count > _WARMUP_CALL_COUNT:
            self._capture_graph(function, inputs)
        if self._graph is None or [x.shape for x in inputs] != [x.shape for x in self._inputs]:
            return self._run_without_graph(function, inputs)
        for static_input, value in zip(self._inputs, inputs, strict=True):
            static_input.copy_(value)
        self._graph.replay()
        return {name: output.clone() for name, output in self._outputs.items()}

    def _run_without_graph(
        self, function: StepFunction, inputs: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Run on the capture stream, since libraries allocate their workspaces per stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture_graph(self, function: StepFunction, inputs: Sequence[Tensor]) -> None:
        graph, self._inputs = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
        # The data loader's thread keeps pinning memory, which the default error mode forbids.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        try:
            # The outer context restores the current stream, which a failed capture does not.
            with torch.cuda.stream(self._stream), capture:
                self._outputs = function(*self._inputs)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise TrainingError(
                f"the step cannot be captured as a CUDA graph ({cause}); use "
                "--hardware.compile False to train without one"
            ) from error
        self._graph = graph
