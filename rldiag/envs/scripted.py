from collections.abc import Sequence
from typing import Literal

from rldiag.envs.toy import Toy

Ending = Literal["terminated", "truncated", "both"]
SCRIPT: tuple[tuple[int, Ending], ...] = (
    (3, "terminated"),
    (4, "truncated"),
    (2, "terminated"),
    (5, "truncated"),
    (4, "both"),
    (1, "terminated"),
)


class Scripted(Toy):
    """Plays a list of (length, ending) episodes round and round, whatever the agent does.

    The observation is [place in the script, steps taken], over 10. Step s (from 1) of the episode at place p
    pays scale * (s + p / 10), so a reward in the wrong row is obvious.
    """

    def __init__(self, script: Sequence[tuple[int, Ending]] = SCRIPT, scale: float = 1.0) -> None:
        endings = ("terminated", "truncated", "both")
        if not script or any(length < 1 or ending not in endings for length, ending in script):
            raise ValueError(f"script must list (length, ending) pairs, with an ending from {endings}.")
        super().__init__(0, max(len(script), *(length for length, _ in script)) / 10, 2)
        self.script, self.scale = tuple(script), scale

    def observe(self) -> list[float]:
        return [self.episode % len(self.script) / 10, self.steps_taken / 10]

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        place = self.episode % len(self.script)
        length, ending = self.script[place]
        last = self.steps_taken >= length
        reward = self.scale * (self.steps_taken + place / 10)
        return reward, last and ending != "truncated", last and ending != "terminated"

    def true_return(self, episode: int) -> float:
        place = episode % len(self.script)
        length = self.script[place][0]
        return self.scale * length * ((length + 1) / 2 + place / 10)
