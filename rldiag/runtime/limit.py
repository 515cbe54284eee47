"""Count a program's updates, so that `--updates` can stop it whatever it learns from."""

# With no env step to end it, an update of more losses than this counts once for each so many.
MAX_LOSSES = 2048


class Enough(BaseException):
    """Raised inside a script to stop it. Its own `except Exception` mustn't catch this."""


class LossLimit:
    """Stops a program that steps no env, or steps none any more, at the loss that would begin one update too many."""

    def __init__(self, max_updates: int | None) -> None:
        self._max_updates = max_updates
        self.updates = 0  # before the first env step, or in one long stretch after the last
        self._stretch, self._losses = -1, 0

    def after_update_without_env(self) -> None:
        self._count(self.updates + 1)

    def before_updates(self, updates: int | None) -> None:
        """Note a call that makes so many updates, or an unknown number, and that can't be stopped in between."""
        if self._max_updates is not None and (updates is None or self.updates + updates > self._max_updates):
            self.updates = self._max_updates
            raise Enough
        self.updates += updates or 0

    def before_loss(self, env_calls: int) -> None:
        """Note a loss of a program that has made so many calls on its envs."""
        self._losses, self._stretch = self._losses + 1 if env_calls == self._stretch else 0, env_calls
        if self._losses >= MAX_LOSSES:
            self._count(self._losses // MAX_LOSSES)

    def _count(self, updates: int) -> None:
        self.updates = updates
        if self._max_updates is not None and updates >= self._max_updates:
            raise Enough
