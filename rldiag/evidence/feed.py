"""All that a source knows of the checks: a place to hand one learner's evidence to, and to say what it lacks."""

import traceback
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, get_args

Stage = Literal["env", "storage", "targets", "update", "logging", "evaluation"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Feed(ABC):
    """A kind of evidence is its class. A check is listed in the report if its kind was expected or added."""

    def __init__(self, budget_bytes: float) -> None:
        self.budget_bytes = budget_bytes
        self.subject = ""  # "PPO on CartPole-v1"
        self.location: str | None = None  # the user's line for a finding that has no nearer one
        self.idle = False  # nothing was done with this learner, so any other's verdict replaces its own
        self.required: tuple[Stage, ...] = ()  # it isn't ok unless one of these was examined
        self.disclaimed: dict[Stage, str] = {}  # not to be called examined, whatever passed in them, and why
        self.out_of_scope = ""  # why a stage has no check at all
        self.clock = "env step"  # what its time is counted in
        self.is_jax = False  # so a fix is worded for JAX
        self.players = 1  # 2 if two players take turns, and what one wins the other loses
        self.seen: Counter[str] = Counter()
        self.remarks: list[str] = []
        self.agents: list[str] = []  # by env, as evidence numbers them: the agent that it stands for, if any
        # For a verdict in mid-run:
        self.env_steps = 0
        self.is_half_read = False  # some of a window's evidence has come, and the rest may overturn what it shows
        self.interim: list[Any] = []  # as it stands, evidence that is added only when the run ends
        self.with_news: dict[Feed, None] = {}  # an ordered set, shared by the feeds of a thread; see `has_news`
        self._absences: dict[type, tuple[bool, str]] = {}  # whether the kind applies, and why there may be none
        self._crashes: dict[str, tuple[str, str, tuple[type, ...]]] = {}  # by part: error, traceback, kinds lost

    @abstractmethod
    def add(self, evidence: Any) -> None: ...

    @abstractmethod
    def catch_up(self) -> None:
        """Check, and let go of, what waits for a batch to fill."""

    @abstractmethod
    def withdraw(self) -> None:
        """This was no learner after all."""

    def has_news(self) -> None:
        """Say that the verdict so far may have changed, for whoever tells of findings while the run goes on."""
        self.with_news[self] = None

    def expect(self, reason: str, *kinds: type, applies: bool = True) -> None:
        """Say why the checks on these kinds will have been skipped, should none come. The last reason stands."""
        self._absences |= dict.fromkeys(kinds, (applies, reason))

    def expected_kinds(self) -> list[type]:
        return list(self._absences)

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def guarded(self, part: str, *kinds: type) -> "Guard":
        """A fault inside rldiag goes to the report, never to the user's program. It spoils the checks on `kinds`."""
        return Guard(self, part, kinds)

    def crashed(self, part: str, error: Exception, *kinds: type) -> None:
        if _follows_an_interrupt(error):
            self.remark(f"The interrupt came in the middle of {part}, so the last steps may not have been checked")
        elif part not in self._crashes:
            self._crashes[part] = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)), kinds


def _follows_an_interrupt(error: BaseException | None) -> bool:
    """It can leave a tap halfway through a step."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _follows_an_interrupt(error.__context__))


@dataclass(slots=True)
class Guard:
    """A class, because it is entered several times a step and a generator costs more."""

    feed: Feed
    part: str
    kinds: tuple[type, ...]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.report(error)
        return True

    def report(self, error: Exception) -> None:
        """For code that runs too often to enter a `with`, and catches its own errors."""
        self.feed.crashed(self.part, error, *self.kinds)
