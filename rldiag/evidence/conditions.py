"""The conditions under which a policy was evaluated, beside those under which it trained."""

from dataclasses import dataclass, field

from rldiag.evidence.arrays import Array
from rldiag.evidence.saved import saved


@saved("Clues")
@dataclass
class Clues:
    """What a model without its training env still shows of it. Arrays are (N, D)."""

    had_normaliser: bool | None  # None if it doesn't say
    last_seen: Array | None  # the last observations that the policy got in training
    last_raw: Array | None  # some from below the normaliser, if there was one
    outside_space: bool  # the raw env can't have given `last_seen`
    input_sizes: Array | None = None  # (D,) the root mean square of each input, as the optimiser's state shows it


@saved("Viewing")
@dataclass
class Viewing:
    """B observations that a policy acted on outside training, each flattened to D numbers. Arrays are (B, D)."""

    raw: Array  # below any normaliser
    given: Array  # with the statistics that the evaluation began with
    trained: Array | None  # as training would have shown them, if that is known
    ended: Array  # (B,)
    normalised: bool  # by the evaluation env
    fresh: bool = False  # with statistics of far fewer observations than the policy trained on
    other_wrappers: bool = False  # which might be applying the statistics themselves
    clues: Clues | None = None


@dataclass
class Habits:
    """How the policy was asked, counted in steps that used its answer."""

    steps: int = 0
    modes: int = 0  # took the likeliest action, though training samples
    scores: dict[str, tuple[float, int]] = field(default_factory=dict)  # by how it acted: mean return, episodes


@dataclass
class Rung:
    change: str  # what differs from the rung before
    detail: str
    scores: Array  # (episodes,) episode k has the same seed on every rung
    paired: bool = True  # the rung before is of those seeds too


@dataclass
class Ladder:
    """From training conditions to the evaluation's, a change at a time."""

    rungs: list[Rung]
    stacks: list[tuple[str, str]]  # training's layers beside the evaluation's, the outermost first
