"""Follow each value from a logger's `record` to the dump that writes it, if one does."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Protocol

import numpy as np
import torch
from stable_baselines3.common.logger import DISABLED, Logger

from rldiag.capture.hooks import Gate, Hooks
from rldiag.capture.sb3.metric_reads import MetricReads
from rldiag.evidence.logged import LoggedValue
from rldiag.recording import Recording


class Context(Protocol):
    """Who is running when a value is recorded."""

    @property
    def algorithm_is_running(self) -> bool: ...
    @property
    def evaluation_to_report(self) -> int | None: ...


class LoggerTap:
    def __init__(self, hooks: Hooks, recording: Recording, model: Any, context: Context, reads: MetricReads) -> None:
        self._recording, self._model, self._context = recording, model, context
        self._reads = reads
        self._algorithms_keys: set[str] = set()
        self._gate = Gate()
        self._logger: Logger | None = None
        self._pending: dict[str, list[LoggedValue]] = {}  # several only where record_mean averages them
        self._everyday_keys: set[str] = set()  # recorded outside evaluations too, so no evaluation's result
        hooks.on_family(Logger, "record", self._record, self._is_the_models)
        hooks.on_family(Logger, "record_mean", self._record_mean, self._is_the_models)
        hooks.on_family(Logger, "dump", self._dump, self._is_the_models)

    def _is_the_models(self, logger: Logger) -> bool:
        return logger is vars(self._model).get("_logger") and not self._gate.busy

    def _call(self, logger: Logger, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if logger is not self._logger:
            self._logger, self._pending = logger, {}  # learn() made a new logger, and dropped the old one's.
        return self._gate.call(method, args, kwargs)

    def _record(self, logger: Logger, record: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._call(logger, record, *args, **kwargs)
        with self._recording.ledger.guarded("recording the logger"):
            self._note(*_key_and_value(*args, **kwargs), averaged=False)
        return result

    def _record_mean(self, logger: Logger, record: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._call(logger, record, *args, **kwargs)
        with self._recording.ledger.guarded("recording the logger"):
            self._note(*_key_and_value(*args, **kwargs), averaged=True)
        return result

    def _dump(self, logger: Logger, dump: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._call(logger, dump, *args, **kwargs)
        with self._recording.ledger.guarded("recording the logger"):
            step = int(next(iter(args), kwargs.get("step", 0)))
            for key, values in self._pending.items():
                self._reads.written(key)
                for value in values:
                    value.fate, value.written_step = "written", step
                    if logger.level == DISABLED:
                        value.evaluation = None  # Nothing is meant to be written.
                    elif value.evaluation is None:
                        self._recording.add_value(value)
            self._pending = {}
        return result

    def _note(self, key: str, given: Any, averaged: bool) -> None:
        number = _as_number(given)
        if number is None:
            return
        evaluation = self._context.evaluation_to_report
        if self._context.algorithm_is_running:
            self._algorithms_keys.add(key)
        users = evaluation is None and key not in self._algorithms_keys
        if evaluation is None:
            self._everyday_keys.add(key)
        elif key in self._everyday_keys:
            evaluation = None
        value = LoggedValue(key, number, self._model.num_timesteps, self._context.algorithm_is_running, evaluation)
        value.users = users and not averaged
        if users:
            self._reads.recorded(value)
        earlier = self._pending.pop(key, [])
        for old in earlier:
            if evaluation is None or old.evaluation == evaluation:
                old.evaluation = None
            if not averaged:
                old.fate = "overwritten"
                if old.users and value.users and old.value != number and not math.isnan(number):
                    self._recording.add_value(old)
        kept = [old for old in earlier if old.evaluation is not None] if averaged else []
        self._pending[key] = [*kept, value]
        if evaluation is not None:
            self._recording.evaluated.append(value)


def _key_and_value(key: str, value: Any, *rest: Any, **options: Any) -> tuple[str, Any]:
    return key, value


def _as_number(value: Any) -> float | None:
    """None for what has no place on a curve: text, a video, a histogram."""
    if isinstance(value, float | Real) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 0):
        return float(value.item() if isinstance(value, torch.Tensor) else value)
    return None
