"""What a script's networks said of which observations, and which of those rows got a gradient."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from rldiag.capture.loop.rows import keys_of, reduced
from rldiag.checks.ledger import Ledger
from rldiag.evidence.arrays import Array

MOST_CALLS = 200_000
RECENT_OUTPUTS = 16


@dataclass(slots=True)
class Batch:
    """A module's input whose rows are observations that an env gave."""

    keys: Array  # (B,)
    entry: Any  # the module
    like: torch.Tensor  # one row, in the shape, dtype and device that it takes


@dataclass(slots=True)
class Output:
    """A narrow output, such as a critic's or an actor's."""

    head: tuple[Any, int]  # the module, and the place among what it returned
    clock: int  # of the last env step before it
    version: int  # how many optimiser steps came before it
    batch: Batch | None
    rows: int
    values: torch.Tensor | None  # (B,) if it is one number for each row
    trained: Array | None = None  # (B,) got a gradient


class NetworkTap:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.outputs: deque[Output] = deque(maxlen=MOST_CALLS)
        self.known: set[int] = set()  # the keys of observations
        self.widths: set[int] = set()  # theirs
        self.widest_output = 1
        self.clock = self.version = 0
        self._batch: Batch | None = None
        self._input: Any = None
        self._inside_entry = self._listening = False
        self._recent: deque[tuple[torch.Tensor, Batch | None]] = deque(maxlen=RECENT_OUTPUTS)
        self._handles = ExitStack()

    def listen(self, wanted: bool) -> None:
        if wanted and not self._listening:
            self._handles.enter_context(register_module_forward_pre_hook(self._before))
            self._handles.enter_context(register_module_forward_hook(self._after))
        elif not wanted:
            self._handles.close()
        self._listening = wanted

    def detach(self) -> None:
        self.listen(False)
        self.outputs.clear()
        self.known.clear()
        self.stepped(self.clock)

    def stepped(self, clock: int) -> None:
        self.clock, self._batch, self._input = clock, None, None
        self._recent.clear()

    def _before(self, module: Any, args: tuple[Any, ...]) -> None:
        if not args or not isinstance(tensor := args[0], torch.Tensor) or not _is_plain(tensor):
            return
        with self._ledger.guarded("recording a network"):
            for output, batch in self._recent:
                if output is tensor:
                    self._batch = batch
                    return
            if tensor is self._input and self._batch is not None:
                if not self._inside_entry:
                    self._batch, self._inside_entry = replace(self._batch, entry=module), True
                return
            for axis in reversed(range(tensor.ndim + 1)):
                if (width := tensor.shape[axis:].numel()) in self.widths and tensor.numel():
                    keys = keys_of(reduced(tensor.detach().reshape(-1, width)).float().cpu().numpy())
                    if not self.known.isdisjoint(keys[[0, -1]].tolist()):
                        row = tensor.shape[axis:] if axis < tensor.ndim or tensor.ndim < 2 else tensor.shape[-1:]
                        self._batch, self._input = Batch(keys, module, tensor.new_empty(row)), tensor
                        self._inside_entry = True
                    return

    def _after(self, module: Any, args: tuple[Any, ...], result: Any) -> None:
        with self._ledger.guarded("recording a network"):
            self._inside_entry &= self._batch is not None and module is not self._batch.entry
            for place, tensor in enumerate(_tensors(result)):
                if not (_is_plain(tensor) and tensor.is_floating_point()):
                    continue
                if any(tensor is output for output, _ in self._recent):
                    continue
                self._recent.append((tensor, self._batch))
                self._enter((module, place), tensor)

    def _enter(self, head: tuple[Any, int], tensor: torch.Tensor) -> None:
        batch, size = self._batch, tensor.numel()
        # One number for each of many more rows comes from some later input, which we didn't recognise.
        if batch and (size % len(batch.keys) or (tensor.shape[-1:] == (1,) and size != len(batch.keys))):
            batch = None
        rows = len(batch.keys) if batch else size // max(1, tensor.shape[-1]) if tensor.ndim else 1
        if not rows or size // rows > self.widest_output or (batch is None and not tensor.ndim):
            return
        values = tensor.detach().reshape(-1).clone() if size == rows else None
        if values is None and not tensor.requires_grad:
            return
        output = Output(head, self.clock, self.version, batch, rows, values)
        self.outputs.append(output)
        if tensor.requires_grad:
            tensor.register_hook(partial(_note_gradient, output))

    def ask(self, head: tuple[Any, int], batch: Batch, observations: Array) -> Array | None:
        """(B,) what a head says of (B, D) observations, if it can be reached from the module that reads them."""
        said: list[torch.Tensor] = []
        module, place = head
        given = torch.as_tensor(observations).to(batch.like).reshape(-1, *batch.like.shape)
        self.listen(False)
        try:
            with (
                _untouched(batch.entry, module, given.device),
                module.register_forward_hook(lambda _, __, result: said.append(_tensors(result)[place])),
                suppress(Exception),  # It may need more arguments, which only the script knows.
            ):
                features = batch.entry(given)
                if not said:
                    module(features)
        finally:
            self.listen(True)
        return said[-1].double().cpu().numpy().ravel() if said and said[-1].numel() == len(given) else None


def _is_plain(tensor: torch.Tensor) -> bool:
    """Not a stand-in made by vmap or a compiler, whose numbers can't be read."""
    return not (torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def _tensors(result: Any) -> list[torch.Tensor]:
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else [result]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _note_gradient(output: Output, gradient: torch.Tensor | None) -> None:
    if gradient is not None and _is_plain(gradient):
        moved = (gradient.detach().reshape(output.rows, -1) != 0).any(dim=1).cpu().numpy()
        output.trained = moved if output.trained is None else np.logical_or(output.trained, moved)


@contextmanager
def _untouched(entry: Any, head: Any, device: torch.device) -> Iterator[None]:
    training = [module for root in (entry, head) for module in root.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        for module in training:
            module.training = True
