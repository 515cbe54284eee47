from rldiag.envs.toy import Toy


class Drip(Toy):
    """Pays 1 a step for ever, and always looks the same. A time limit cuts it every `limit` steps."""

    def __init__(self, limit: int = 4) -> None:
        super().__init__(0, 1, 1)
        self.limit = limit

    def observe(self) -> list[float]:
        return [1.0]

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        return 1.0, False, self.steps_taken >= self.limit

    def true_value(self, gamma: float) -> float:
        return 1 / (1 - gamma)

    def value_if_cuts_were_endings(self, gamma: float) -> float:
        """Where one-step targets settle: one step in `limit` takes nothing from the next observation."""
        return 1 / (1 - gamma * (1 - 1 / self.limit))
