"""See what a policy is given outside training, and what training would have given it."""

import inspect
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env

from rldiag.capture.envs.layers import is_transparent, layers_of, local_layers
from rldiag.capture.envs.track import Track
from rldiag.capture.sb3.normalisers import Normaliser, Scale, env_trained_on, flattened, had_normaliser
from rldiag.evidence.arrays import Array, Parts, as_parts, same, stack
from rldiag.evidence.evaluation import ActionModes, EvalObservations, MaskUse, StatisticsCount, TrainingClues
from rldiag.evidence.feed import Feed
from rldiag.evidence.steps import Step

BATCH_ROWS, MAX_SOURCES = 256, 8
FIRST_STEPS, THEN_EVERY = 512, 16
KNOWN_WRAPPERS = (vec_env.VecNormalize, vec_env.VecFrameStack, vec_env.VecTransposeImage)
UNSEEN = "no evaluation was seen"


@dataclass
class Source:
    """An env that the policy is tried on, and a batch of its observations under one pair of statistics."""

    normaliser: Normaliser
    other_wrappers: bool
    returns: Array | float = 0.0  # (N,) of the episodes in progress
    count: float | None = None  # of the statistics, as evaluation left them
    raw: Parts = field(default_factory=dict)  # what the next step acts on
    steps: int = 0
    offers_masks: bool | None = None
    rows: list[tuple[Parts, Array]] = field(default_factory=list)  # raw observations, and (N,) endings
    scale: Scale = field(default_factory=Scale)  # as the statistics were last set from outside
    trained: Scale | None = None
    training_step: int = -1
    fresh: bool = False
    clues: TrainingClues | None = None
    location: str | None = None


class ConditionTap:
    """It is told of each prediction, and of each step that follows one."""

    def __init__(self, feed: Feed, model: Any) -> None:
        self._feed, self._model = feed, model
        self.train_env: Any = None  # in place of the model's own
        self.modes = ActionModes()
        self._sources: OrderedDict[int, Source] = OrderedDict()
        self._calls: deque[tuple[int, dict[str, Any], str | None]] = deque(maxlen=BATCH_ROWS)
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self.trains_masked = masks_in_buffer(model)
        feed.expect(UNSEEN, ActionModes, EvalObservations, StatisticsCount)
        feed.expect("no evaluation of a policy that trained with masks was seen", MaskUse, applies=self._takes_masks)

    def predicted(self, at: int, asked: dict[str, Any], location: str | None) -> None:
        self._calls.append((at, asked, location))

    def close(self, spared: int = 0) -> None:
        while len(self._sources) > spared:
            source = self._sources.popitem(last=False)[1]
            source.normaliser.close()
            self._flush(source)

    def before_step(self, track: Track, env: Any) -> None:
        model = self._model
        if id(env) not in self._sources:
            self.close(spared=MAX_SOURCES - 1)
            training = self.train_env or env_trained_on(model)
            others = _unknown_wrappers(env) - (set() if training is None else _unknown_wrappers(training))
            self._sources[id(env)] = Source(Normaliser(env), bool(others))
            self._feed.expect("the evaluation env keeps no statistics", StatisticsCount, applies=False)
        source = self._sources[id(env)]
        scale = source.normaliser.scale()
        if scale.count != source.count or model.num_timesteps != source.training_step:
            self._flush(source)
            source.scale, source.fresh, source.count, source.steps = scale, scale.is_fresh(model), scale.count, 0
        if model.num_timesteps != source.training_step:
            source.training_step, source.trained = model.num_timesteps, None
            if (training := self.train_env or env_trained_on(model)) is None:
                source.clues = _clues(model)
            else:
                source.trained = (normaliser := Normaliser(training)).scale()
                normaliser.close()
        source.raw = source.normaliser.raw(track.shown, scale) if track.shown else {}

    def stepped(self, track: Track, step: Step, disturbs_training: bool) -> None:
        source, now = self._sources[id(track.env())], self._model.num_timesteps
        if not (calls := [call for call in self._calls if call[0] >= track.used_at]):
            return
        asked, source.location = [call[1] for call in calls], calls[-1][2]
        self._enter_modes(source, step, asked)
        self._enter_masks(source, asked)
        if source.scale.parts and source.count is not None:
            before, source.count = source.count, source.normaliser.scale().count
            if not disturbs_training:
                self._feed.add(StatisticsCount(now, before, source.count, source.scale.per_env, source.location))
        source.steps += 1
        if source.raw and (source.steps <= FIRST_STEPS or source.steps % THEN_EVERY == 0):
            self._enter_observations(source, step, asked)

    def _enter_modes(self, source: Source, step: Step, calls: list[dict[str, Any]]) -> None:
        modes = self.modes
        if not modes.steps:
            modes.location, self._samples = source.location, samples_in_training(self._model)
            self._feed.add(modes)
        deterministic = self._samples and all(call["deterministic"] for call in calls)
        modes.steps += 1
        modes.deterministic += deterministic
        source.returns = returns = source.returns * ~step.first + step.rewards.astype(np.float64)
        for env, ending in step.endings.items():
            score = returns[env] if ending.logged is None else ending.logged
            mean, number = modes.scores.get(how := "deterministic" if deterministic else "sampled", (0.0, 0))
            modes.scores[how] = mean + (float(score) - mean) / (number + 1), number + 1
            if logged := self._model.ep_info_buffer:
                modes.scores["in the training log"] = float(np.mean([report["r"] for report in logged])), len(logged)

    def _enter_masks(self, source: Source, calls: list[dict[str, Any]]) -> None:
        if not self._takes_masks or self.trains_masked is False:
            return
        if source.offers_masks is None:
            envs = source.normaliser.env, self.train_env or self._model.env
            source.offers_masks = any(env is not None and offers_masks(env) for env in envs)
        if self.trains_masked or source.offers_masks:
            masked = any(call["action_masks"] is not None for call in calls)
            self._feed.add(MaskUse(self._model.num_timesteps, masked, bool(self.trains_masked), source.location))

    def _enter_observations(self, source: Source, step: Step, calls: list[dict[str, Any]]) -> None:
        given = [as_parts(call["observation"]) for call in calls]
        one_by_one = {key: np.concatenate([parts[key].ravel() for parts in given]) for key in given[0]}
        if not any(same(step.acted_on, parts) for parts in (*reversed(given), one_by_one)):
            reason = "the script changes each observation before predict, in a way that rldiag can't follow"
            return self._feed.expect(reason, EvalObservations)
        source.rows.append((source.raw, np.isin(range(len(step.rewards)), list(step.endings))))
        return self._flush(source) if len(source.rows) >= BATCH_ROWS else None

    def _flush(self, source: Source) -> None:
        rows, source.rows = source.rows, []
        if not rows:
            return

        def by_env(array: Array) -> Array:
            return np.concatenate(array.swapaxes(0, 1))

        raw = stack([parts for parts, _ in rows])
        given, trained, clues = by_env(source.scale.apply(raw)), None, source.clues
        if source.trained is not None:
            # Where each training env has statistics of its own, any of them is right.
            options = (by_env(scale.apply(raw)) for scale in source.trained.each())
            trained, clues = min(options, key=lambda shown: np.abs(shown - given).mean(axis=0).max()), None
            if source.trained.equals(source.scale):
                trained = given
        elif clues is not None and clues.last_seen is not None and clues.last_seen.shape[1] != given.shape[1]:
            clues = TrainingClues(clues.had_normaliser, None, None, clues.outside_space)
        if clues is not None and clues.last_raw is not None and clues.last_raw.shape[1] != given.shape[1]:
            clues = TrainingClues(clues.had_normaliser, clues.last_seen, None, clues.outside_space)
        batch = EvalObservations(
            raw=by_env(Scale().apply(raw)),
            given=given,
            trained=trained,
            ended=by_env(np.array([ended for _, ended in rows])),
            normalised=bool(source.scale.parts),
            fresh=source.fresh,
            other_wrappers=source.other_wrappers,
            clues=clues,
            per_env=(source.trained or source.scale).per_env,
            location=source.location,
        )
        self._feed.add(batch)


def _unknown_wrappers(env: Any) -> set[type]:
    """Those that may change what the policy sees in a way of their own."""
    wrappers = (layer for layer in local_layers(env) if len(layers_of(layer)) > 1 and not is_transparent(layer))
    harmless = gym.RewardWrapper, gym.ActionWrapper
    return {type(layer) for layer in wrappers if not isinstance(layer, harmless)} - set(KNOWN_WRAPPERS)


def _clues(model: Any) -> TrainingClues:
    seen, raw = (None if held is None else as_parts(held) for held in (model._last_obs, model._last_original_obs))
    had = had_normaliser(model)
    if seen is not None and raw is not None and had is None and same(seen, raw):
        had = False
    # An env that strays outside its own space proves nothing by it.
    outside = _outside(seen, model.observation_space) and not _outside(raw, model.observation_space)
    last_seen, last_raw = (None if parts is None else Scale().apply(flattened(parts)) for parts in (seen, raw))
    return TrainingClues(had, last_seen, last_raw, outside)


def _outside(observations: Parts | None, space: spaces.Space) -> bool:
    boxes = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    return any(
        isinstance(box := boxes[key], spaces.Box) and bool(((part < box.low - 1e-3) | (part > box.high + 1e-3)).any())
        for key, part in (observations or {}).items()
    )


def offers_masks(env: Any) -> bool:
    if isinstance(env, vec_env.VecEnv) and hasattr(env, "has_attr"):
        return env.has_attr("action_masks")
    return any(hasattr(type(layer), "action_masks") for layer in local_layers(env))


def masks_in_buffer(model: Any) -> bool | None:
    """Whether the last rollout masked any action; None if there is none to look at."""
    buffer: Any = getattr(model, "rollout_buffer", None)
    masks = getattr(buffer, "action_masks", None)
    return None if masks is None or not (buffer.full or buffer.pos) else not masks.all()


def samples_in_training(model: Any) -> bool:
    """Whether it holds a distribution to draw actions from, or explores in another way."""
    held = (value for module in model.policy.modules() for value in vars(module).values())
    draws = any(callable(getattr(value, "sample", None)) and hasattr(value, "log_prob") for value in held)
    return draws or bool(getattr(model, "exploration_rate", 0)) or getattr(model, "action_noise", None) is not None
