"""Account for the gap between a training score and an evaluation's, by changing one condition at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from rldiag.capture import generators
from rldiag.capture.sb3 import env_state, stacks, trial
from rldiag.capture.sb3.conditions import Scale, masks_in_buffer, offers_masks, samples_in_training
from rldiag.capture.sb3.members import Members, members_of
from rldiag.capture.sb3.playing import Conditions, Endless, Played, Player
from rldiag.capture.sb3.watcher import Watcher, require_env
from rldiag.checks import conditions, observations, recurrent
from rldiag.evidence.conditions import Ladder, Rung
from rldiag.recording import Recording

Change = tuple[str, str, dict[str, Any]]  # its name, in words, and the conditions that it sets
NO_TRAINING_ENV = (
    "Without the training env, only the actions can be changed, and the rest of the gap is unexplained; "
    "pass train_env= to measure it"
)


def measure(
    model: Any, eval_env: Any, train_env: Any, evaluate: Callable[[Any, Any], Any] | None, **options: Any
) -> tuple[Recording, Ladder | None]:
    evaluation = _as_vector(model, eval_env, "eval_env")
    training = stacks.env_trained_on(model) if train_env is None else _as_vector(model, train_env, "train_env")
    recording, twin = Recording(), copy(model)
    twin.action_space = deepcopy(model.action_space)
    recording.expect_an_evaluation()
    deterministic = options.pop("deterministic")
    with ExitStack() as stack:
        stack.enter_context(generators.global_states_kept())
        stack.enter_context(trial.policy_kept(model.policy))
        reached = {id(env): env for env in (evaluation, training) if env is not None}
        members = {key: stack.enter_context(_borrowed(env, model)) for key, env in reached.items()}
        bar = stack.enter_context(tqdm(desc="check_eval", unit=" episodes", delay=3, leave=False))
        climb = Climb(Player(twin, progress=bar.update, **options), recording, members, training, evaluation)
        try:
            ladder = climb.run(deterministic, None if evaluate is None else lambda: evaluate(twin, eval_env))
        except Endless:
            ladder, cap = None, options["max_steps"]
            recording.ledger.remark(
                f"The gap wasn't measured: an episode hadn't ended after {cap:,} steps. "
                "Give the env a time limit, or raise max_steps"
            )
    if training is not None:
        conditions.examine_sharing(_shares(training, evaluation), observations.EVAL_SHARES_TRAIN_ENV, recording.ledger)
        recording.ledger.remark("Both envs were stepped and reset; a later learn starts new episodes")
    return recording, ladder


def _as_vector(model: Any, env: Any, name: str) -> VecEnv:
    require_env(env, name)
    vector = model._wrap_env(env, monitor_wrapper=False)
    found, wanted = (_shapes(owner.observation_space) for owner in (vector, model))
    if found != wanted:
        raise ValueError(
            f"{name} gives observations of shape {found}, but the policy takes {wanted}; "
            "is a wrapper missing, such as VecFrameStack?"
        )
    return vector


def _shapes(space: Any) -> Any:
    return {key: part.shape for key, part in space.spaces.items()} if hasattr(space, "spaces") else space.shape


def _shares(one: VecEnv, other: VecEnv) -> bool:
    return bool({*map(id, stacks.reachable_layers(one))} & {*map(id, stacks.reachable_layers(other))})


@contextmanager
def _borrowed(env: VecEnv, model: Any) -> Iterator[Members]:
    members = members_of(env) or Members()
    mid_episode = model.env is not None and model._last_obs is not None and _shares(env, model.env)
    members.hush()
    try:
        yield members
    finally:
        if mid_episode:
            trial.restart(model)
        members.unhush(mid_episode)
        members.detach()


class Climb:
    def __init__(
        self,
        player: Player,
        recording: Recording,
        members: dict[int, Members],
        training: VecEnv | None,
        evaluation: VecEnv,
    ) -> None:
        self._player, self._recording, self._members = player, recording, members
        self._model, self._training, self._evaluation = player.model, training, evaluation
        self._rungs: list[Rung] = []

    def _play(self, env: VecEnv, how: Conditions, episodes: int | None = None) -> Played:
        return self._player.play(env, self._members[id(env)], how, episodes)

    def run(self, deterministic: bool, evaluate: Callable[[], Any] | None) -> Ladder:
        target, last = self._evaluate(deterministic, evaluate)
        env = self._training or self._evaluation
        masks = self._takes_masks and offers_masks(env)
        how = Conditions(masks=masks, frozen=None if self._training is None else True)
        first = played = self._play(env, how)
        self._begin(first)
        for name, words, changes in self._changes(how, target):
            played = self._play(env, how := replace(how, **changes))
            self._add(name, words, played.scored)
            if "deterministic" in changes:
                ways = {"sampled": first.scored, "with the likeliest": played.scored}
                self._recording.habits.scores = {way: (float(np.mean(one)), len(one)) for way, one in ways.items()}
        again = self._play(self._evaluation, target, episodes=0)
        if self._training is None:
            return Ladder(self._rungs, stacks.side_by_side([[], []], [last.stack, again.stack]))
        rows = stacks.side_by_side([first.stack, self._play(env, how, episodes=0).stack], [last.stack, again.stack])
        self._cross(env, how, played, last, rows)
        return Ladder(self._rungs, rows)

    @property
    def _takes_masks(self) -> bool:
        buffer = getattr(self._model, "rollout_buffer", None)
        return hasattr(buffer, "action_masks") and masks_in_buffer(self._model) is not False

    def _evaluate(self, deterministic: bool, evaluate: Callable[[], Any] | None) -> tuple[Conditions, Played]:
        """Watch the user's evaluation, or ours, and say what its conditions were."""
        recording, env = self._recording, self._evaluation
        target = Conditions(deterministic, masks=self._takes_masks and offers_masks(env))
        watcher = Watcher(self._model, recording, evaluation_only=True, train_env=self._training)
        if evaluate is None:
            with watcher:
                last = self._play(env, target)
            return target, last
        with env_state.vector_state_kept(env), watcher:
            evaluate()
        if not recording.habits.steps:
            raise ValueError("evaluate must step the env with actions from model.predict, but it took no such step.")
        found = recording.ledger.sightings
        target = replace(
            target,
            deterministic=2 * recording.habits.modes > recording.habits.steps,
            masks=target.masks and conditions.MASK_LOST_IN_EVAL.code not in found,
        )
        if recurrent.STATE_DROPPED.code in found or recurrent.STATE_NOT_RESET.code in found:
            target = replace(target, memory="dropped" if recurrent.STATE_DROPPED.code in found else "never reset")
        return target, self._play(env, target)

    def _begin(self, first: Played) -> None:
        logged = [one["r"] for one in self._model.ep_info_buffer or ()]
        if self._training is not None:
            self._add("training", "today's policy, as it is trained", first.scored)
            if logged:
                lag = "a mean that lags behind the policy"
                self._recording.ledger.remark(
                    f"The training log's last {len(logged)} episodes give {np.mean(logged):.4g}, {lag}"
                )
            return
        self._recording.ledger.remark(NO_TRAINING_ENV)
        if len(logged) < 2:
            return self._add("sampled", "on eval_env; the model holds no training score", first.scored)
        self._add("training", f"the log's last {len(logged)} episodes", logged)
        self._rungs.append(Rung("unexplained", "on eval_env, acting as in training", np.array(first.scored), False))

    def _add(self, change: str, detail: str, scores: list[float]) -> None:
        self._rungs.append(Rung(change, detail, np.array(scores, dtype=np.float64)))

    def _changes(self, start: Conditions, target: Conditions) -> Iterator[Change]:
        if target.deterministic and samples_in_training(self._model):
            yield "action mode", "the likeliest action, not a sampled one", {"deterministic": True}
        if start.masks and not target.masks:
            yield "action masks", "predict isn't given them", {"masks": False}
        if target.memory != "kept":
            yield "recurrent state", f"it is {target.memory}", {"memory": target.memory}
        if self._training is None:
            return
        ours, theirs = (stacks.observation_normaliser(env) for env in (self._training, self._evaluation))
        if not Scale.of(ours).equals(Scale.of(theirs)):
            words = "raw observations" if theirs is None else "eval_env's, not training's"
            yield "normalisation", words, {"statistics_of": self._evaluation}
        if theirs is not None and theirs.training:
            yield "moving statistics", "they go on learning", {"frozen": False}

    def _cross(self, env: VecEnv, how: Conditions, played: Played, last: Played, rows: list[tuple[str, str]]) -> None:
        """From the training env to the other. Between their two ways of scoring, count the env's own rewards."""
        by_paid = not _scored_alike(played, last)
        if by_paid and _transforms(played):
            self._add("reward layer", "the env's own rewards, not the changed ones that training logs", played.paid)
        ours, theirs = self._limit(env, played), self._limit(self._evaluation, last)
        # A limit inside the env itself can be brought forward, but not put off.
        if theirs < ours or (theirs > ours and self._members[id(env)].limit() is not None):
            try:
                played = self._play(env, replace(how, time_limit=theirs))
                words = " steps, not ".join("unlimited" if one == np.inf else f"{one:,.0f}" for one in (theirs, ours))
                self._add("time limit", words, played.paid if by_paid else played.scored)
            except Endless:
                self._recording.ledger.remark("With eval_env's time limit, the training env's episodes don't end")
        others = [
            " → ".join(text or "none" for text in row) for row in rows if row[0] != row[1] and not _accounted(row)
        ]
        scores = last.paid if by_paid else last.scored
        if others:
            self._add("other differences", "; ".join(others), scores)
        self._add("unexplained", "what is left, on eval_env itself", scores)
        if by_paid and _transforms(last):
            self._add("reward layer", "the changed rewards that evaluation adds up, not the env's own", last.scored)

    def _limit(self, env: VecEnv, played: Played) -> float:
        """A wrapper's; or the one length at which the env itself cut episodes."""
        own = played.cut_at[0] if len(set(played.cut_at)) == 1 else np.inf
        return self._members[id(env)].limit() or own


def _transforms(played: Played) -> bool:
    return not np.allclose(played.scored, played.paid, rtol=1e-4, atol=1e-6)


def _scored_alike(one: Played, other: Played) -> bool:
    if not (_transforms(one) and _transforms(other)):
        return not (_transforms(one) or _transforms(other))
    return bool(np.isclose(sum(one.scored) * sum(other.paid), sum(other.scored) * sum(one.paid), rtol=1e-3))


def _accounted(row: tuple[str, str]) -> bool:
    """For the wording only: these layers have rungs of their own, or change no score."""
    known = ("VecNormalize", "VecMonitor", "Monitor", "TimeLimit", "DummyVecEnv", "SubprocVecEnv", "OrderEnforcing")
    return all(text.partition("(")[0] in (*known, "PassiveEnvChecker", "") for text in row)
