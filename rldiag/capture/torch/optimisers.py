"""See each step of every torch optimiser."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from rldiag.capture.torch.modules import uncompiled


def watching(stepped: Callable[[Any, float], None]) -> AbstractContextManager[Any]:
    """`stepped` gets the optimiser and its lowest learning rate, just before the step."""

    def hook(optimiser: Any, args: Any, kwargs: Any) -> None:
        stepped(optimiser, min([float(group.get("lr") or 0) for group in optimiser.param_groups], default=0.0))

    return register_optimizer_step_pre_hook(uncompiled(hook))
