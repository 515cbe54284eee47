"""What a script's networks said of which observations, and which of those rows got a gradient."""

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from rldiag.capture.torch.modules import eager, uncompiled, untouched
from rldiag.discover.holdings import Batch, NetworkOutput, widened
from rldiag.discover.rows import keys_of, reduced
from rldiag.evidence.arrays import Array

MAX_CALLS = 200_000
RECENT_OUTPUTS = 16
# torch warns that hooks on every module see a compiled one from outside too, which is what we want.
SEEN_TWICE = "Using `torch.compile.module.` when there are global hooks"


class NetworkTap:
    """Hooks on every module, which are most of an audit's cost, so they can be taken off and put on."""

    def __init__(self, guarded: Callable[[], AbstractContextManager[Any]]) -> None:
        self._guarded = guarded
        self.outputs: deque[NetworkOutput] = deque(maxlen=MAX_CALLS)
        self.known: set[int] = set()  # the keys of observations
        self.widths: set[int] = set()  # theirs
        self.widest_output = 1
        self.clock = self.version = 0
        self._batch: Batch | None = None
        self._input: Any = None
        self._inside_entry = self._listening = False
        self._recent: deque[tuple[torch.Tensor, Batch | None]] = deque(maxlen=RECENT_OUTPUTS)
        self._said: dict[Any, Any] | None = None  # by module, while rldiag itself asks
        self._met_compiled = False
        # A compiler starts again whenever these tables change, so each hook has one key for good.
        hooks = uncompiled(self._before), uncompiled(self._after)
        handles = register_module_forward_pre_hook(hooks[0]), register_module_forward_hook(hooks[1])
        self._entries: list[Any] = [
            (handle.hooks_dict_ref(), handle.id, hook) for handle, hook in zip(handles, hooks, strict=True)
        ]
        self.close()

    def listen(self, wanted: bool) -> None:
        if wanted and not self._listening:
            for table, key, hook in self._entries:
                table[key] = hook
            warnings.filterwarnings("ignore", SEEN_TWICE)
        elif self._listening and not (wanted or self._met_compiled):
            self.close()
        self._listening = wanted

    def close(self) -> None:
        for table, key, _ in self._entries:
            table.pop(key, None)
        warnings.filters = [entry for entry in warnings.filters if getattr(entry[1], "pattern", "") != SEEN_TWICE]

    def detach(self) -> None:
        self.listen(False)
        self.outputs.clear()
        self.known.clear()
        self.stepped(self.clock)

    def stepped(self, clock: int) -> None:
        self.clock, self._batch, self._input = clock, None, None
        self._recent.clear()

    def _ignores(self, module: Any) -> bool:
        """A compiler runs a graph module of its own for each shape of input."""
        return not self._listening or self._said is not None or isinstance(module, torch.fx.GraphModule)

    def _before(self, module: Any, args: tuple[Any, ...]) -> None:
        if self._ignores(module):
            return
        if not args or not isinstance(tensor := args[0], torch.Tensor) or not _is_plain(tensor):
            return
        with self._guarded():
            self._met_compiled |= "_orig_mod" in module._modules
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
        if self._said is not None:
            self._said[module] = result
        if self._ignores(module):
            return
        with self._guarded():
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
        output = NetworkOutput(head, self.clock, self.version, batch, rows, values)
        self.outputs.append(output)
        if tensor.requires_grad:
            tensor.register_hook(partial(_note_gradient, output))

    def ask(self, head: tuple[Any, int], batch: Batch, observations: Array) -> Array | None:
        """(B,) what a head says of (B, D) observations, if it can be reached from the module that reads them."""
        entry, (module, place) = eager(batch.entry), head
        said: dict[Any, Any] = {}
        module = eager(module)
        given, self._said = torch.as_tensor(observations).to(batch.like).reshape(-1, *batch.like.shape), said
        # It may need more arguments, which only the script knows.
        with untouched(given.device, entry, module), suppress(Exception):
            said[entry] = features = entry.forward(given)
            said[module] = said[module] if module in said else module.forward(features)
        self._said = None
        values = _tensors(said.get(module))[place : place + 1]
        return widened(values[0]).ravel() if values and values[0].numel() == len(given) else None


def _is_plain(tensor: torch.Tensor) -> bool:
    """Not a stand-in made by vmap or a compiler, whose numbers can't be read."""
    is_real = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not tensor.is_meta
    return is_real and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _tensors(result: Any) -> list[torch.Tensor]:
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else [result]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _note_gradient(output: NetworkOutput, gradient: torch.Tensor | None) -> None:
    if gradient is not None and _is_plain(gradient):
        moved = (gradient.detach().reshape(output.rows, -1) != 0).any(dim=1).cpu().numpy()
        output.trained = moved if output.trained is None else np.logical_or(output.trained, moved)
