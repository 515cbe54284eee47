"""Ask a policy's critic for values, and leave the policy and the random generators as they were."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rldiag.evidence.arrays import Array, Parts, from_parts

# A recurrent critic's hidden and cell state, each (layers, envs, size). None for any other critic.
Memory = tuple[torch.Tensor, ...] | None


@contextmanager
def untouched(policy: Any) -> Iterator[None]:
    """In training mode, batch norm would learn from our questions; a noisy layer would draw numbers."""
    training = [module for module in policy.modules() if module.training] if policy.training else []
    devices = [policy.device] if policy.device.type == "cuda" else []
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=devices):
            yield
    finally:
        for module in training:
            module.training = True


def values_of(policy: Any, observations: Parts, memory: Memory, starts: Array | None = None) -> Array:
    """(B,) for B observations. `starts` (B,) marks those that begin an episode, and so clear the memory."""
    tensor = policy.obs_to_tensor(from_parts(observations))[0]
    if memory is None:
        values = policy.predict_values(tensor)
    else:
        flags = np.zeros(memory[0].shape[1]) if starts is None else starts
        values = policy.predict_values(tensor, memory, torch.tensor(flags, dtype=torch.float32, device=policy.device))
    return values.cpu().numpy().astype(np.float64).ravel()


def memory_of_envs(memories: Sequence[Memory], envs: Sequence[int]) -> Memory:
    """Gather one env's part from each memory into a batch."""
    columns = [[part[:, [env]] for part in memory] for memory, env in zip(memories, envs, strict=True) if memory]
    return tuple(torch.cat(parts, dim=1) for parts in zip(*columns, strict=True)) or None
