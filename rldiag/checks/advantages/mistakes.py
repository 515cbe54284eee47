"""The known mistakes in an advantage estimate: what each means, and the ways in which it gets written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.rollout import Rollout
from rldiag.findings import Fault

TRUNCATION_AS_TERMINATION = Fault(
    "truncation-as-termination",
    "warning",
    "time limits",
    harm="The critic learns that the future is worth nothing wherever the clock happens to run out.",
    fix="at a time limit, bootstrap from the value of the final observation",
    unless="the task has a finite horizon, and the agent can see the time left: then this is right",
    notebook="06_time_limits",
)
TERMINATION_BOOTSTRAPPED = Fault(
    "termination-bootstrapped",
    "error",
    "terminations",
    harm="Ending the task seems to lead somewhere, so neither failure nor success looks final.",
    fix="multiply the next value by (1 - terminated); a step that also hits the time limit still terminates",
    unless="the env reports a time limit as terminated: then fix the env",
    notebook="06_time_limits",
)
LAST_VALUE_STALE = Fault(
    "last-value-stale",
    "error",
    "rollout ends",
    harm="The tail of every rollout is valued one step behind. The shorter the rollout, the more it matters.",
    fix="after the last step, evaluate the critic on the observation that the step returned",
    unless="",
    notebook="01_dones_shift",
)
BOUNDARY_IGNORED = Fault(
    "boundary-ignored",
    "error",
    "episode ends",
    harm="Actions get credit for rewards from the next episode.",
    fix="cut the recursion wherever a step is terminated or truncated",
    unless="several episodes form one trial on purpose, as in meta-learning",
    notebook="01_dones_shift",
)
DONES_SHIFTED = Fault(
    "dones-shifted",
    "error",
    "episode ends",
    harm="A reward at an episode's edge is cut off from the actions that earned it, and goes to others.",
    fix="give writer and reader one convention: if flag[t] means 'row t starts an episode', store the done "
    "of the step before and read flag[t + 1]; if it means 'row t ended one', read flag[t]",
    unless="",
    notebook="01_dones_shift",
)
RESET_OBS_AS_NEXT_OBS = Fault(
    "reset-obs-as-next-obs",
    "error",
    "time limits",
    harm="An episode's last step seems to lead to the next episode's start.",
    fix="use the final observation in the step's info, not the observation that the vector env returned",
    unless="",
    notebook="06_time_limits",
)
BOOTSTRAP_ROUNDED = Fault(
    "bootstrap-rounded",
    "error",
    "time limits",
    harm="The bootstrap is added in place to an integer array, which drops its fraction.",
    fix="return float(reward) from the env",
    unless="",
    notebook="07_silent_today",
)
REWARDS_SHIFTED = Fault(
    "rewards-shifted",
    "error",
    "steps",
    harm="Each action is credited with its neighbour's reward.",
    fix="store each action with the reward that the same env.step call returned",
    unless="",
    notebook="01_dones_shift",
)
DISCOUNT_MISMATCH = Fault(
    "discount-mismatch",
    "error",
    "steps",
    harm="The agent plans over another horizon than the one that you set and tune.",
    fix="pass the declared gamma and lambda to the code that computes advantages; in SB3, setting "
    "model.gamma later doesn't reach model.rollout_buffer.gamma",
    unless="",
    notebook="01_dones_shift",
)
UNEXPLAINED_MISMATCH = Fault(
    "unexplained-mismatch",
    "error",
    "steps",
    harm="The learner trains on numbers that don't follow from what the env did.",
    fix="step through the first row that differs, and compare it with the code that stores it",
    unless="you change these numbers on purpose, as with an intrinsic reward or another estimator than GAE",
    notebook="01_dones_shift",
)


@dataclass(frozen=True, eq=False)
class Mistake:
    """One way of writing a fault."""

    fault: Fault
    summary: str
    changes: dict[str, Any]  # to a Recipe


@dataclass(frozen=True)
class Family:
    """A fault, and all the known ways of writing it."""

    fault: Fault
    mistakes: list[Mistake]  # the commonest first
    chances: Callable[[Rollout], Array]  # (T, N) the cells that the fault's unit counts
    no_chance: str


def _family(
    fault: Fault, chances: Callable[[Rollout], Array], no_chance: str, *ways: tuple[str, dict[str, Any]]
) -> Family:
    return Family(fault, [Mistake(fault, summary, changes) for summary, changes in ways], chances, no_chance)


def _every_row(rollout: Rollout) -> Array:
    return np.ones_like(rollout.ended)


def _last_row(rollout: Rollout) -> Array:
    cells = np.zeros_like(rollout.ended)
    cells[-1] = True
    return cells


def _masks_that_ignore(kind: str) -> list[dict[str, Any]]:
    return [{"mask_ignores": kind, "reads_next_row": True}, {"mask_ignores": kind}, {}]


_AFTER_THE_END = "a value is added after a true ending"
_NEXT_START = "the next episode's first value is added after a true ending"
_NO_TIME_LIMIT = "no episode reached a time limit"
_NO_ENDING = "no episode ended"

# Where several fit the same numbers, the earliest is named: it claims the least about the learner's code.
FAMILIES = [
    _family(
        TRUNCATION_AS_TERMINATION,
        lambda rollout: rollout.timed_out,
        _NO_TIME_LIMIT,
        ("a cut-off episode is treated as finished, with no bootstrap,", {"bootstraps_time_limits": False}),
        ("an episode that the rollout's end cuts off gets no bootstrap,", {"drops_last_value": True}),
    ),
    _family(
        TERMINATION_BOOTSTRAPPED,
        lambda rollout: rollout.terminated,
        "no episode terminated",
        (_AFTER_THE_END, {"bootstraps_terminations": "always"}),
        (f"{_AFTER_THE_END} that falls on the time limit", {"bootstraps_terminations": "at the limit"}),
        (_AFTER_THE_END, {"bootstraps_terminations": "before the limit"}),
        (_NEXT_START, {"mask_ignores": "terminated"}),
        (_NEXT_START, {"mask_ignores": "ended"}),
        (_NEXT_START, {"mask_ignores": "ended", "reads_next_row": True}),
    ),
    _family(
        LAST_VALUE_STALE,
        _last_row,
        "",
        ("the last row bootstraps from its own value", {"stale_last_value": True}),
    ),
    _family(
        BOUNDARY_IGNORED,
        lambda rollout: rollout.ended,
        _NO_ENDING,
        *(
            (f"the recursion runs on into the next episode{when}", {"trace_ignores": kind, **mask})
            for kind, when in [("ended", ""), ("timed_out", " after a time limit"), ("terminated", "")]
            for mask in _masks_that_ignore(kind)
        ),
    ),
    _family(
        DONES_SHIFTED,
        lambda rollout: rollout.ended,
        _NO_ENDING,
        *(
            (f"episodes are cut one step {when}", changes)
            for shift, when in [(1, "early"), (-1, "late")]
            for changes in [
                {"mask_shift": shift, "trace_shift": shift},
                {"mask_shift": shift, "trace_shift": shift, "reads_next_row": True},
                {"trace_shift": shift},
                {"mask_shift": shift},
            ]
        ),
    ),
    _family(
        RESET_OBS_AS_NEXT_OBS,
        lambda rollout: rollout.timed_out,
        _NO_TIME_LIMIT,
        ("the bootstrap comes from the next episode's first observation", {"bootstraps_reset": True}),
    ),
    _family(
        BOOTSTRAP_ROUNDED,
        lambda rollout: rollout.timed_out,
        _NO_TIME_LIMIT,
        ("integer rewards swallow the bootstrap's fraction", {"rounds_bootstrap": True, "folds": True}),
    ),
    _family(
        REWARDS_SHIFTED,
        _every_row,
        "",
        *(
            (f"rewards sit one row {when} their action", {"reward_shift": shift, "reward_shift_moves": moves})
            for moves in ["reward", "reward and bootstrap", "within episodes"]
            for shift, when in [(-1, "after"), (1, "before")]
        ),
    ),
    # Its gamma and lambda are fitted to the data. Only the folded bootstrap may still use the declared gamma.
    _family(
        DISCOUNT_MISMATCH,
        lambda rollout: _every_row(rollout) & (not rollout.fitted),
        "gamma and lambda were read from the script's numbers, so there is nothing to set them against",
        ("", {}),
    ),
]

FAULTS = [*(family.fault for family in FAMILIES), UNEXPLAINED_MISMATCH]
