"""What a replay buffer's own sampling code gives for chosen rows, asked of a stand-in that shares its arrays."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from rldiag.capture import generators
from rldiag.evidence.arrays import Array, Parts, pick, rows_differ
from rldiag.evidence.transitions import Samples

# Enough rounds for nearly every row to be drawn from a stand-in that holds only those rows.
ROUNDS = 12
FIELDS = ("observations", "actions", "rewards", "next_observations", "dones", "discounts")
Batch = dict[str, Parts]  # by field; each array is (rows, ...)


def reshaped(buffer: Any, change: Callable[[Any], Any], **attributes: Any) -> Any:
    """A buffer of the same class, with `change` applied to each array that has a row for every slot and env."""
    layout = (buffer.buffer_size, buffer.n_envs)

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(part) for key, part in value.items()}
        if isinstance(value, (*generators.KINDS, torch.Generator)):
            return deepcopy(value)
        return change(value) if isinstance(value, np.ndarray | torch.Tensor) and value.shape[:2] == layout else value

    twin = object.__new__(type(buffer))
    vars(twin).update(changed(vars(buffer)), **attributes)
    return twin


def samples_at(buffer: Any, slots: Array) -> tuple[Samples, Samples | None]:
    """The one-step samples for (T,) slots and every env, and the n-step ones if the buffer makes those."""
    with generators.global_states_kept():
        batches = [_sampled(buffer, slots, env) for env in range(buffer.n_envs)]
    fields = {
        name: {key: np.stack([batch[name][key] for batch in batches], axis=1) for key in parts}
        for name, parts in batches[0].items()
    }
    shape = (len(slots), buffer.n_envs)
    flat = {name: fields[name][""].reshape(shape) for name in ("rewards", "dones", "discounts") if name in fields}
    sampled = Samples(
        observations=fields["observations"],
        actions=fields["actions"][""],
        rewards=flat["rewards"].astype(np.float64),
        next_observations=fields["next_observations"],
        terminal=flat["dones"] != 0,
        done=_parts(buffer.dones[slots])[""].reshape(shape) != 0,
        discounts=flat.get("discounts"),
    )
    if sampled.discounts is None:
        return sampled, None
    observations, successors = _raw_observations(buffer, slots)
    terminal = sampled.done & (buffer.timeouts[slots] == 0)
    rewards = buffer.rewards[slots].astype(np.float64)
    return Samples(observations, sampled.actions, rewards, successors, terminal, sampled.done), sampled


def _sampled(buffer: Any, slots: Array, env: int) -> Batch:
    # With one env left, the env that sampling draws at random is ours.
    alone = reshaped(buffer, lambda array: array[:, env : env + 1], n_envs=1, device=torch.device("cpu"))
    if hasattr(alone, "_get_real_samples"):  # HER, which relabels the rest
        return _as_batch(alone._get_real_samples(slots, np.zeros_like(slots), None))
    batch = _as_batch(alone._get_samples(slots, env=None))
    if all(_is_sb3s(getattr(type(buffer), name)) for name in ("sample", "_get_samples")):
        return batch
    again = _as_batch(alone._get_samples(slots, env=None))
    if not _is_sb3s(type(buffer).sample):
        # A prioritised buffer's own index doesn't fit the stand-in; what it builds on has been read by now.
        with suppress(Exception):
            batch, again = (_drawn(alone, slots, one) for one in (batch, again))
    for name, raw in zip(("observations", "next_observations"), _raw_observations(alone, slots), strict=True):
        if rows_differ(batch[name], again[name], axes=0):  # It augments at random, so judge what it starts from.
            batch[name] = pick(raw, (slice(None), 0))
    return batch


def _is_sb3s(method: Any) -> bool:
    return method.__module__.startswith("stable_baselines3.")


def _drawn(alone: Any, slots: Array, known: Batch) -> Batch:
    """Draw through the class's own `sample`, with each row's number in place of its action."""
    rows = len(slots)
    held = np.append(slots, (slots[-1] + 1) % alone.buffer_size)
    small = reshaped(alone, lambda array: array[held], buffer_size=rows + 1, pos=rows, full=False)
    small.actions = np.zeros(small.actions.shape, np.float32) + np.arange(rows + 1, dtype=np.float32)[:, None, None]
    batch = deepcopy(known)
    for _ in range(ROUNDS):
        drawn = _as_batch(small.sample(rows))
        numbers = drawn.pop("actions")[""].reshape(rows, -1)[:, 0].astype(int)
        for name, parts in drawn.items():
            for key, part in parts.items():
                batch[name][key][numbers] = part.reshape(batch[name][key].shape)
    return batch


def _raw_observations(buffer: Any, slots: Array) -> tuple[Parts, Parts]:
    def at(stored: Any, rows: Array) -> Parts:
        return _parts(pick(stored, rows) if isinstance(stored, dict) else stored[rows])

    if buffer.optimize_memory_usage:
        return at(buffer.observations, slots), at(buffer.observations, (slots + 1) % buffer.buffer_size)
    return at(buffer.observations, slots), at(buffer.next_observations, slots)


def _as_batch(samples: Any) -> Batch:
    return {name: _parts(value) for name in FIELDS if (value := getattr(samples, name, None)) is not None}


def _parts(value: Any) -> Parts:
    parts = value if isinstance(value, dict) else {"": value}
    return {key: part.detach().cpu().numpy() if torch.is_tensor(part) else part for key, part in parts.items()}
