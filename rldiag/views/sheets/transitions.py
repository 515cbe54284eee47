"""Consecutive rows of a replay memory, one env at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from matplotlib.axes import Axes

from rldiag.checks import replay
from rldiag.checks.advantages.wording import first_cell
from rldiag.evidence.arrays import Array, Parts, brief, brief_apart, pick
from rldiag.evidence.transitions import Transitions
from rldiag.views import style
from rldiag.views.sheets.images import thumbnails
from rldiag.views.sheets.sheet import Binder, Column, Sheet, yes_no

TRUTH, STORED = "what the env did", "what sampling gives"


def binder(batches: Sequence[Transitions]) -> Binder:
    by_index = {steps.index: steps for steps in batches}

    @lru_cache(maxsize=4)
    def marks(index: int) -> dict[str, Array]:
        return replay.differences(by_index[index])

    wrong = ((index, np.logical_or.reduce(list(marks(index).values()))) for index in by_index)
    first = next(((index, first_cell(cells)[1]) for index, cells in wrong if cells.any()), None)
    pages: list[tuple[int, ...]] = [(steps.index, env) for steps in batches for env in range(steps.rewards.shape[1])]
    return Binder(
        "replay", ("batch", "env"), pages, lambda index, env: _sheet(by_index[index], marks(index), env), first
    )


def _sheet(steps: Transitions, marks: dict[str, Array], env: int) -> Sheet:
    def of(held: Parts | Array) -> Callable[[int], str]:
        parts = held if isinstance(held, dict) else {"": held}
        return lambda row: brief(pick(parts, (row, env)), 3)

    stored = steps.stored
    columns = [
        Column(TRUTH, "obs", of(steps.observations)),
        Column(TRUTH, "action", of(steps.actions)),
        Column(TRUTH, "reward", of(steps.rewards)),
        Column(TRUTH, "next obs", of(steps.next_observations)),
        Column(TRUTH, "ending", lambda row: steps.ending(row, env) or "·"),
        Column(STORED, "obs", of(stored.observations), marks["observation"][:, env]),
        Column(STORED, "action", of(stored.actions), marks["action"][:, env]),
        Column(STORED, "reward", of(stored.rewards), marks["reward"][:, env]),
        Column(STORED, "next obs", of(stored.next_observations), marks["next observation"][:, env]),
        Column(STORED, "terminal", lambda row: yes_no(stored.terminal[row, env]), marks["terminal"][:, env]),
    ]
    for place, name in enumerate(marks, 5):
        if name in steps.unread:
            columns[place] = Column(STORED, columns[place].label, lambda row: "not read")
    if steps.spans is not None:
        columns.append(Column(STORED, "n-step reward", of(steps.spans.rewards)))

    def explain(row: int) -> list[str]:
        at = row, env

        def target(reward: float, terminal: bool, following: str) -> str:
            return brief(reward) + (
                "" if terminal else f" + {'γ' if np.isnan(steps.gamma) else brief(steps.gamma)} × value({following})"
            )

        true, kept = brief_apart(pick(steps.next_observations, at), pick(stored.next_observations, at))
        how = {"terminated": "ends the task", "truncated": "is cut by a time limit", "": "doesn't end its episode"}
        wrong = [name for name, cells in marks.items() if cells[at]]
        sampled = target(stored.rewards[at], stored.terminal[at], kept)
        verdict = "The row is stored as it happened."
        if steps.unread:
            verdict = f"What was read is as it happened. Not read: {', '.join(steps.unread)}."
        return [
            f"Row {row}, at buffer index {steps.buffer_indices[row]:,}, {how[steps.ending(*at)]}.",
            f"right target   = {target(steps.rewards[at] * steps.reward_scale, steps.terminated[at], true)}",
            f"sampled target = {'not read' if set(steps.unread) - {'action'} else sampled}",
            f"What differs: {', '.join(wrong)}." if wrong else verdict,
        ]

    def draw(axes: Axes) -> None:
        name = next((name for name, cells in marks.items() if cells[:, env].any()), "")
        pairs = {
            "observation": (steps.observations, stored.observations),
            "action": ({"": steps.actions}, {"": stored.actions}),
            "next observation": (steps.next_observations, stored.next_observations),
            "terminal": ({"": steps.terminated}, {"": stored.terminal}),
        }
        lines = pairs.get(name, ({"": steps.rewards * steps.reward_scale}, {"": stored.rewards}))
        for label, role, parts in zip(
            ("truth", "sampled"), ("truth", "broken" if name else "fixed"), lines, strict=True
        ):
            flat = np.hstack([part[:, env].reshape(len(part), -1) for part in parts.values()])
            if label == "truth" or (name or "reward") not in steps.unread:
                axes.plot(flat.mean(axis=1), label=label, **style.line(role, len(flat)))
        axes.set_ylabel((name or "reward") + (" (mean)" if flat.shape[1] > 1 else ""))

    def pictures(row: int) -> list[tuple[str, str]]:
        at = row, env
        return thumbnails(
            obs=pick(steps.observations, at),
            sampled_obs=pick(stored.observations, at),
            next_obs=pick(steps.next_observations, at),
            sampled_next_obs=pick(stored.next_observations, at),
        )

    title = f"Replay, batch {steps.index}, env {env + steps.first_env}"
    return Sheet(title, columns, steps.ended[:, env], explain, draw, pictures)
