from rldiag.envs.toy import Toy


class Recall(Toy):
    """Shows a cue of -1 or 1 on the first step only. The last action pays 1 if it names the cue (0 or 1).

    The observation is [cue or 0, whether this is the last step]. The seed fixes the cues.
    """

    best_return = 1.0
    chance_return = 0.5

    def __init__(self, length: int = 5) -> None:
        super().__init__(-1, 1, 2)
        self.length = length
        self.answer = 0

    def begin(self) -> None:
        self.answer = int(self.np_random.integers(2))

    def observe(self) -> list[float]:
        cue = 2 * self.answer - 1 if self.steps_taken == 0 else 0
        return [cue, float(self.steps_taken == self.length - 1)]

    def outcome(self, action: int) -> tuple[float, bool, bool]:
        last = self.steps_taken >= self.length
        return float(last and action == self.answer), last, False
