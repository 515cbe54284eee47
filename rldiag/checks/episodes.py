"""Was each episode counted, at what the env paid, and was it a new one?"""

from collections import OrderedDict
from math import isclose

import pandas as pd

from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import brief_pair
from rldiag.evidence.episodes import Episode
from rldiag.findings import Fault

EPISODES_NOT_LOGGED = Fault(
    "episodes-not-logged",
    "warning",
    "episodes",
    harm="The logged mean leaves out every episode that was ended above the monitor, often the longest ones.",
    fix="put Monitor outside the time limit, and outside any other wrapper that ends episodes",
    unless="the monitor counts whole games on purpose, under a wrapper that ends an episode at each life",
    notebook="04_episode_metrics",
    within="in",
)
MONITOR_REWARD_TRANSFORMED = Fault(
    "monitor-reward-transformed",
    "note",
    "logged episodes",
    harm="The curve is in the wrappers' units, and can't be set against scores on the env's own rewards.",
    fix="to log the env's own return, put Monitor inside the wrappers that change rewards",
    unless="the changed reward is the one that you mean to report",
    notebook="04_episode_metrics",
    within="in",
)
SEEDS_DUPLICATED = Fault(
    "seeds-duplicated",
    "warning",
    "random episodes",
    harm="Episodes repeat each other's luck, so the agent sees far less of the task than its step count suggests.",
    fix="seed once, each env with a number of its own, and let reset(seed=None) carry on from there",
    unless="you train on a fixed set of levels on purpose",
    notebook="07_silent_today",
    within="in",
)
FAULTS = [EPISODES_NOT_LOGGED, MONITOR_REWARD_TRANSFORMED, SEEDS_DUPLICATED]
REMEMBERED_DRAWS = 4096


class EpisodeCheck:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._draws: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def forget_draws(self) -> None:
        """A run that is seeded afresh is meant to repeat the one before."""
        self._draws.clear()

    def examine(self, episode: Episode) -> None:
        ledger = self._ledger
        if episode.logged is not None or episode.discarded:
            ledger.examined(EPISODES_NOT_LOGGED, 1)
        if episode.logged is None and episode.discarded:
            how = "a time limit" if episode.timed_out else "a termination"
            said = f"ended the episode by {how} above the monitor, which was then reset and dropped it"
            self._enter(EPISODES_NOT_LOGGED, "the monitor misses the ending", episode, {"env did": said})
        if episode.logged is not None and episode.paid:
            self._examine_return(episode, episode.logged)
        if episode.draws:
            self._examine_draws(episode)

    def _examine_return(self, episode: Episode, logged: float) -> None:
        self._ledger.examined(MONITOR_REWARD_TRANSFORMED, 1)
        # Monitor rounds to six decimals, and VecMonitor sums in float32.
        slack = 1e-6 + 1e-4 * episode.magnitude
        if not any(isclose(logged, paid, abs_tol=slack) for paid in episode.paid):
            paid, shown = brief_pair(episode.paid[0], logged)
            summary = "the logged return is of scaled, clipped or normalised rewards"
            self._enter(MONITOR_REWARD_TRANSFORMED, summary, episode, {"env paid": paid, "logged": shown})

    def _examine_draws(self, episode: Episode) -> None:
        self._ledger.examined(SEEDS_DUPLICATED, bool(self._draws))
        if episode.draws in self._draws:
            env, step = self._draws[episode.draws]
            twin = f"the episode that env {env} ended at step {step:,}"
            summary = "the env's generator is in a state that another episode began from"
            return self._enter(SEEDS_DUPLICATED, summary, episode, {"repeats": twin})
        self._draws[episode.draws] = episode.env, episode.step
        if len(self._draws) > REMEMBERED_DRAWS:
            self._draws.popitem(last=False)

    def _enter(self, fault: Fault, summary: str, episode: Episode, details: dict[str, str]) -> None:
        if not self._ledger.count_if_well_known(fault, 1):
            evidence = pd.DataFrame([{"step": episode.step, "env": episode.env, **details}])
            details = {"first at": f"the episode that env {episode.env} ended at step {episode.step:,}", **details}
            self._ledger.found(fault, Sighting(summary, 1, details, evidence))
