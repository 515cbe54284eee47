"""Watch a whole program: its own loop, or any SB3 model that it trains or asks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from rldiag.capture.hooks import Hooks
from rldiag.capture.loop.tap import LoopTap
from rldiag.recording import Recording

SB3 = "stable_baselines3"


@contextmanager
def watching(recording: Recording, most_updates: int | None = None) -> Iterator[None]:
    with LoopTap(recording, most_updates) as loop, ExitStack() as undo:
        models = Models(recording, loop, undo)
        if SB3 in sys.modules:
            models.follow()
        else:
            finder = AfterImport(SB3, models.follow)
            sys.meta_path.insert(0, finder)
            undo.callback(finder.withdraw)
        yield


class AfterImport(MetaPathFinder):
    """Importing SB3 ourselves would cost seconds, and might come before the script's own settings."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._finding = name, then, False

    def withdraw(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self.withdraw()
                self._then()

            loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


class Models:
    """One is watched at a time: the last to have been used."""

    def __init__(self, recording: Recording, loop: LoopTap, undo: ExitStack) -> None:
        self._recording, self._loop, self._undo = recording, loop, undo
        self._model: Any = None
        self._watcher: Any = None
        self._current = undo.enter_context(ExitStack())

    def follow(self) -> None:
        with self._recording.ledger.guarded("attaching to Stable-Baselines3"):
            from stable_baselines3.common.base_class import BaseAlgorithm
            from stable_baselines3.common.vec_env import VecEnv

            hooks = Hooks()
            self._undo.callback(hooks.remove)
            hooks.on_family(BaseAlgorithm, "learn", self._learn, self._is_new, and_later=True)
            hooks.on_family(BaseAlgorithm, "predict", self._predict, self._is_new_and_alone, and_later=True)
            self._loop.follow(VecEnv)

    def _is_new(self, model: Any) -> bool:
        return model is not self._model and not (self._watcher and self._watcher.is_learning)

    def _is_new_and_alone(self, model: Any) -> bool:
        """Two models that play each other mustn't take turns at being watched."""
        return self._model is None

    def _adopt(self, model: Any) -> None:
        from rldiag.capture.sb3.watcher import Watcher

        self._loop.pause()
        self._current.close()
        self._recording.forget_reasons()
        self._model, self._watcher = model, self._current.enter_context(Watcher(model, self._recording))

    def _learn(self, model: Any, learn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adopt(model)
        with self._watcher.learning():
            return learn(*args, **kwargs)

    def _predict(self, model: Any, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adopt(model)
        return predict(*args, **kwargs)
