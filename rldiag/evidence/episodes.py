"""What was seen of a training env from inside its vector env."""

from dataclasses import dataclass

from rldiag.evidence.arrays import Parts


@dataclass(slots=True)
class Episode:
    """One that has just ended."""

    env: int
    step: int  # the training step of its end
    timed_out: bool
    logged: float | None  # the return that a monitor gave the learner
    discarded: bool  # a monitor began afresh without having reported it
    paid: tuple[float, ...]  # the innermost env's own return, by each way of counting; empty if it wasn't followed
    magnitude: float  # the sum of those rewards' sizes
    draws: str  # a digest of the state in which it found the generators that it drew from; empty if none is known
    final: Parts | None  # its last observation, if the learner uses that and the next episode's first is another
    overwritten: Parts | None  # what that very array held after the reset, if it changed


@dataclass(slots=True)
class Cast:
    """An observation that didn't survive the cast to its space's dtype."""

    env: int
    step: int
    given: Parts
    kept: Parts


@dataclass(slots=True)
class Resumption:
    """A training step that didn't directly follow the one before it, or the learner's own reset."""

    step: int
    evaluated: bool  # an evaluation ran in between
    shared: bool  # on the training env, and the learner wasn't told
    believed: Parts  # (N, ...) the observation that the learner went on from
    shown: Parts  # (N, ...) the one that the env had last returned
