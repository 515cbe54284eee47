"""The public functions. Each imports what it needs when called, so `import rldiag` loads no framework."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from rldiag.capture.arrays import rollout_from_arrays
from rldiag.recording import DEFAULT_BUDGET_MB, Recording
from rldiag.report import Report

if TYPE_CHECKING:
    from rldiag.views.stepper import Stepper


def watch(
    model: Any, eval_env: Any = None, *, budget_mb: float = DEFAULT_BUDGET_MB
) -> AbstractContextManager[Recording]:
    """Record what an SB3 model's env does, and what the model stores, logs and predicts, within a `with`.

    Every env that the model is evaluated on inside the block is seen, `eval_env` among them. All of the run
    is checked; `budget_mb` bounds only what is kept for `step_through`.
    """
    _require_model(model, "model must be a Stable-Baselines3 or sb3-contrib model, such as PPO(...)")
    if not (isinstance(budget_mb, int | float) and budget_mb > 0):
        raise ValueError(f"budget_mb must be a positive number of megabytes, but it is {budget_mb!r}.")
    from rldiag.capture.sb3.watcher import Watcher

    recording = Recording(budget_mb)
    watcher = Watcher(model, recording, eval_env)

    @contextmanager
    def watching() -> Iterator[Recording]:
        with watcher:
            yield recording

    return watching()


def check(subject: Recording) -> Report:
    """Report on a recording made by `watch`."""
    return Report(_recording_of(subject).outcome())


def check_rollout(
    *,
    rewards: Any,
    terminated: Any,
    truncated: Any,
    values: Any,
    next_values: Any,
    advantages: Any,
    gamma: float,
    gae_lambda: float,
) -> Report:
    """Check the advantages of one rollout from any framework. Arrays are (T,) or (T, N), NumPy or torch.

    Row t of each describes the t-th step. `rewards`, `terminated` and `truncated` are as the env gave them.
    `values[t]` is the critic on the observation that step t acted on, and `next_values[t]` is the critic on
    the observation that it produced: at an ending that is the final one, not the next episode's first.
    """
    arrays = {
        "rewards": rewards,
        "terminated": terminated,
        "truncated": truncated,
        "values": values,
        "next_values": next_values,
        "advantages": advantages,
    }
    rollout = rollout_from_arrays(arrays, gamma, gae_lambda)
    recording = Recording()
    recording.ledger.seen.update(
        steps=rollout.rewards.size,
        terminations=int(rollout.terminated.sum()),
        truncations=int(rollout.timed_out.sum()),
    )
    recording.add_rollout(rollout)
    return check(recording)


def step_through(subject: Recording) -> "Stepper":
    """A widget that shows, row by row, what the env did beside what was stored."""
    from rldiag.views.sheets import sheets_of
    from rldiag.views.stepper import Stepper

    recording = _recording_of(subject)
    recording.catch_up()
    return Stepper(sheets_of(recording))


def _recording_of(subject: Any) -> Recording:
    if isinstance(subject, Recording):
        return subject
    raise TypeError(f"subject must be a recording from rldiag.watch, but it is {_kind(subject)}.")


def _require_model(model: Any, expected: str) -> None:
    # No model can exist unless SB3 is loaded, so refusing one needn't load it.
    base = sys.modules.get("stable_baselines3.common.base_class")
    if base is None or not isinstance(model, base.BaseAlgorithm):
        raise TypeError(f"{expected}, but it is {_kind(model)}.")


def _kind(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"of type {type(value).__name__}"
