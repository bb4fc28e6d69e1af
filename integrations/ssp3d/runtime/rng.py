"""Seeds generators from (seed, stage, step, rank), so that resuming needs no stored RNG state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def derive_seed(*key: object) -> int:
    """Return a 63-bit seed that depends only on `key`, and is equal across processes."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


def seed_global_generators(seed: int) -> None:
    """Seed `random`, NumPy and torch's CPU generator, any of which a user's dataset may use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and the current `device`. `torch.manual_seed` would reseed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def preserve_rng_state(device: torch.device | None = None) -> Iterator[None]:
    """Restore the global RNG states of `random`, NumPy, the CPU and `device` on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class RandomGenerator:
    """Samples tensors from one seeded `torch.Generator`.

    Args:
        key: the values from which the seed is derived.
        device: where the samples are created.
        generator: an existing generator to reseed and use. By default a new one is created.
    """

    def __init__(
        self,
        *key: object,
        device: torch.device | str = "cpu",
        generator: torch.Generator | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.generator = (generator or torch.Generator(self.device)).manual_seed(derive_seed(*key))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.generator)

    def bernoulli(self, probability: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def sample_permutations(self, *shape: int) -> Tensor:
        """Sample independent permutations of `range(shape[-1])` along the last dimension."""
        return self.uniform(0, 1, *shape).argsort(-1)
