from rldiag.envs.toy import Toy


class Gauge(Toy):
    """Shows a reading of 99 or 101, by turns. Action 1 is right when it is high, and 0 when it is low.

    A right action pays 1. It never ends by itself, so give it a time limit.
    """

    best_reward = 1.0

    def __init__(self, centre: float = 100.0) -> None:
        super().__init__(centre - 1, centre + 1, 1)
        self.centre = centre

    def observe(self) -> list[float]:
        return [self.centre + (1 if self.steps_taken % 2 else -1)]

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        return float(action == (self.steps_taken - 1) % 2), False, False
