"""What was seen of a learner's updates."""

from dataclasses import dataclass
from typing import Literal

from rldiag.evidence.arrays import Array


@dataclass(slots=True)
class OptimiserStep:
    """One call of an optimiser's `step`; or, between windows, several whose rates aren't negative."""

    step: int  # of training
    rate: float  # the lowest of its groups'; NaN for several calls
    location: str | None = None
    calls: int = 1


@dataclass
class ResetRows:
    """R calls of `step` that only reset an env, and whether their rows got a gradient."""

    calls: Array  # (R,)
    envs: Array  # (R,)
    finals: Array  # (R, d) the observations that they acted on
    firsts: Array  # (R, d) those that they returned
    trained: bool
    location: str | None = None


@dataclass
class Crossing:
    """An operation that set each row of a batch against every other."""

    operation: str
    shapes: tuple[tuple[int, ...], ...]  # of its operands, and then of its result
    location: str | None


@dataclass
class Loss:
    """The form of one loss."""

    step: int  # of training
    rows: int  # of its batch; 0 if it has no network's output for a batch
    crossing: Crossing | None = None
    harmless: Crossing | None = None  # a sum of two terms that is then only averaged


@dataclass
class Logits:
    """What one loss, or one choice of an action, took for logits."""

    step: int
    used_at: str | None
    made_by_softmax: bool
    sample: Array  # (A,) one row of them
    location: str | None  # where they were made
    made_by_relu: bool = False


@dataclass
class TargetGradient:
    """One use of a bootstrapped target, or of an advantage in a policy's loss."""

    step: int
    role: Literal["target", "advantage"]
    moves_weights: bool  # a gradient went through it, to weights that the next step moved
    location: str | None


@dataclass
class Accumulation:
    """One step of an optimiser, after an earlier one."""

    step: int
    weights: int  # the tensors that have a gradient
    carried: int  # those to which the earlier step's gradient still contributes
    location: str | None
    backward_at: str | None


@dataclass
class Weight:
    """One tensor of weights over a whole run."""

    name: str  # "a (64, 4) tensor of the layer at train.py:31"
    chooses: bool  # an action or a value is computed from it
    is_policy_head: bool  # it is of the last layer before the actions
    gradients: int  # how many of the traced losses gave it one
    optimiser: int | None  # which holds it, in order of their making
    stepped: bool  # an optimiser was seen to step while it had a gradient
    changed: bool
    location: str | None  # where it is used
    is_fitted: bool = False  # it is of a last layer whose output is fitted to a target
    is_copy: bool = False  # it began as a copy of weights that are trained
    idle_optimiser: str | None = None  # where an optimiser was made that holds it and never stepped
    idle_losses: int = 0  # how many traced losses reached it, from a line whose losses move no weight at all
    ran_without_gradient_at: str | None = None  # for a loss, with gradients off, while it was still as initialised


@dataclass
class Optimiser:
    """One optimiser over a whole run."""

    steps: int
    traced_steps: int
    location: str | None  # where it was made
    is_redundant: bool = False  # another that steps held all its weights already
    compared_steps: int = 0  # whose gradients were compared with those of the step before


@dataclass
class Weights:
    """What became of a learner's weights."""

    weights: list[Weight]
    optimisers: list[Optimiser]
    losses: int  # that were traced
    is_functional: bool = False  # an update returns new weights, as in JAX, and no optimiser holds any


@dataclass
class UnreadCopy:
    """Weights that are kept up to date with a critic's last layer, and were never seen to be used."""

    is_blend: bool  # and no hard copy
    location: str | None  # where they are written
    writes: int = 0


@dataclass
class TargetNetwork:
    """The last layer of a network behind a learner's bootstraps, over a whole run."""

    updates: int
    finished: bool  # the program ended by itself
    is_online: bool  # the same weights are fitted to the targets, or an optimiser moves them
    changed: bool
    copied_onto_itself: str | None  # where; "" if the line isn't known, and None if it never was
    interval_to_come: int | None  # the env steps between copies that the learner declares, if it took fewer
    location: str | None  # where it is called
    twin_updates: int = 0  # the most that were seen of another target network of its shape
    copy_to_come: str | None = None  # what may yet update it, if it hasn't changed
    unread_copy: UnreadCopy | None = None
    may_act: bool = False  # it gives a value for each action, so that copy could serve as a policy


@dataclass
class Finiteness:
    """How many steps and losses were looked at, and the first number among them that isn't finite."""

    looked_at: int
    entered: Literal["observation", "reward", "action", "loss", "gradient"] | None = None
    step: int = 0
    what: str = ""  # "entry 2 of env 0's observation is nan"
    location: str | None = None
    skipped: int = 0  # losses in a row, up to the end of the run, that weren't finite and moved no weight
