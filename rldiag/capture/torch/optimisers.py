"""See each step of every torch optimiser."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

# A compiler traces hooks too, and must find nothing in them. The public name came with torch 2.3.
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", None) or getattr(
    torch._utils, "is_compiling", lambda: False
)


def watching(stepped: Callable[[Any, float], None]) -> AbstractContextManager[Any]:
    """`stepped` gets the optimiser and its lowest learning rate, just before the step."""

    def hook(optimiser: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            stepped(optimiser, min([float(group.get("lr") or 0) for group in optimiser.param_groups], default=0.0))

    return register_optimizer_step_pre_hook(hook)
