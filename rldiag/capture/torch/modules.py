"""Ask a user's modules questions without changing them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def eager(module: Any) -> Any:
    """A compiled module would be compiled again for our batch sizes."""
    return getattr(module, "_orig_mod", module)


@contextmanager
def untouched(device: torch.device, *roots: Any) -> Iterator[None]:
    """In training mode, batch norm would learn from our questions; a noisy layer would draw numbers."""
    training = [module for root in roots for module in root.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        for module in training:
            module.training = True
