"""The two ways in which an episode ends."""

from functools import cached_property

from rldiag.evidence.arrays import Array


class Endings:
    terminated: Array  # (T, N)
    truncated: Array  # (T, N)

    @cached_property
    def ended(self) -> Array:
        """(T, N) step t ended an episode, in either way."""
        return self.terminated | self.truncated

    @cached_property
    def timed_out(self) -> Array:
        """(T, N) step t was cut by a time limit. A step that also terminates is a termination."""
        return self.truncated & ~self.terminated

    def ending(self, row: int, env: int) -> str:
        if self.terminated[row, env]:
            return "terminated"
        return "truncated" if self.truncated[row, env] else ""
