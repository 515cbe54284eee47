"""See what a policy is given outside training, and what training would have given it."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rldiag.capture.sb3 import stacks
from rldiag.capture.sb3.env_state import running_statistics
from rldiag.capture.sb3.env_tap import Step
from rldiag.checks import conditions
from rldiag.evidence.arrays import Array, Parts, as_parts, same
from rldiag.evidence.conditions import Clues, Viewing
from rldiag.recording import Recording

MOST_NUMBERS = 256  # of each part of an observation
BATCH_ROWS = 256
FIRST_STEPS, THEN_EVERY = 512, 16


@dataclass
class Scale:
    """A normaliser's statistics at one moment, by part."""

    parts: dict[str, tuple[Array, Array]]  # mean, standard deviation
    clip: float

    @classmethod
    def of(cls, normaliser: VecNormalize | None) -> "Scale":
        if normaliser is None:
            return cls({}, np.inf)
        held = running_statistics(normaliser).items()
        parts = {key: (np.array(one.mean), np.sqrt(one.var + normaliser.epsilon)) for key, one in held}
        return cls(parts, normaliser.clip_obs)

    def equals(self, other: "Scale") -> bool:
        alike = self.clip == other.clip and self.parts.keys() == other.parts.keys()
        return alike and all(np.array_equal(pair, other.parts[key]) for key, pair in self.parts.items())

    def apply(self, raw: Parts) -> Array:
        """(N, D)"""
        columns = []
        for key, part in sorted(raw.items()):
            flat = part.reshape(len(part), -1)[:, :MOST_NUMBERS].astype(np.float64)
            if key in self.parts:
                # Repeated, for frames that are stacked above the normaliser.
                mean, deviation = (np.resize(one, flat.shape[1]) for one in self.parts[key])
                flat = np.clip((flat - mean) / deviation, -self.clip, self.clip)
            columns.append(flat)
        return np.hstack(columns)


RAW = Scale({}, np.inf)


@dataclass
class Source:
    """An env that the policy is tried on."""

    normaliser: Any  # a weak reference
    other_wrappers: bool
    scale: Scale = field(default_factory=lambda: RAW)  # as the statistics were last set from outside
    fresh: bool = False
    count: float | None = None  # of the statistics, as evaluation left them
    shown: Parts | None = None  # (N, ...) last returned
    raw: Parts | None = None
    returns: Array | float = 0.0  # (N,) of the episodes in progress
    steps: int = 0
    offers_masks: bool | None = None
    rows: list[tuple[Array, Array, Array | None, Array]] = field(default_factory=list)


class ConditionTap:
    def __init__(self, recording: Recording, model: Any, train_env: VecEnv | None) -> None:
        self._recording, self._ledger, self._model, self._train_env = recording, recording.ledger, model, train_env
        self._sources: dict[int, Source] = {}
        self._asked: list[dict[str, Any]] = []
        self._takes_masks = "action_masks" in inspect.signature(model.policy.predict).parameters
        self._samples = samples_in_training(model)
        self.trains_masked = masks_in_buffer(model)

    @property
    def _training(self) -> VecEnv | None:
        return self._train_env or stacks.env_trained_on(self._model)

    def predicted(self, asked: dict[str, Any]) -> None:
        self._asked = [*self._asked[-BATCH_ROWS:], asked]

    def forget_predictions(self) -> None:
        self._asked = []

    def _source(self, env: Any) -> Source:
        if id(env) not in self._sources:
            normaliser, training = stacks.observation_normaliser(env), self._training
            others = stacks.own_wrappers(env) - (set() if training is None else stacks.own_wrappers(training))
            self._sources[id(env)] = Source(weakref.ref(normaliser) if normaliser else lambda: None, bool(others))
            weakref.finalize(env, self._drop, id(env))
        return self._sources[id(env)]

    def _drop(self, key: int) -> None:
        with self._ledger.guarded("recording an evaluation"):
            self._flush(self._sources.pop(key))

    def about_to_use(self, env: Any) -> None:
        source = self._source(env)
        if (normaliser := source.normaliser()) is not None and stacks.count_of(normaliser) != source.count:
            self._flush(source)
            source.scale, source.fresh = Scale.of(normaliser), stacks.is_fresh(normaliser, self._model)
            source.count, source.steps = stacks.count_of(normaliser), 0

    def was_reset(self, env: Any, observations: Parts) -> None:
        source = self._source(env)
        source.returns = 0.0
        self._note_shown(source, observations)

    def _note_shown(self, source: Source, observations: Parts) -> None:
        source.shown = source.raw = observations
        if (normaliser := source.normaliser()) is not None:
            source.raw, source.count = as_parts(normaliser.old_obs), stacks.count_of(normaliser)

    def stepped(self, env: Any, step: Step, infos: Any, disturbs_training: bool) -> None:
        source, calls, self._asked = self._source(env), self._asked, []
        if calls:
            self._enter_habits(env, source, step, infos, calls)
            if (normaliser := source.normaliser()) is not None and source.count is not None and not disturbs_training:
                now = self._model.num_timesteps
                conditions.examine_statistics(source.count, stacks.count_of(normaliser), now, self._ledger)
            source.steps += 1
            if source.steps <= FIRST_STEPS or source.steps % THEN_EVERY == 0:
                self._enter_observations(source, step, calls)
        self._note_shown(source, step.observations)

    def _enter_habits(self, env: Any, source: Source, step: Step, infos: Any, calls: list[dict[str, Any]]) -> None:
        habits, mode = self._recording.habits, self._samples and all(call["deterministic"] for call in calls)
        habits.steps += 1
        habits.modes += mode
        source.returns = source.returns + step.rewards.astype(np.float64)
        for place in np.flatnonzero(step.dones):
            info = infos[place] if isinstance(env, VecEnv) else infos
            score = np.sum(info["episode"]["r"]) if "episode" in info else source.returns[place]
            mean, number = habits.scores.get(how := "with the likeliest" if mode else "sampled", (0.0, 0))
            habits.scores[how] = mean + (float(score) - mean) / (number + 1), number + 1
            source.returns[place] = 0.0
            if logged := self._model.ep_info_buffer:
                habits.scores["in the training log"] = float(np.mean([one["r"] for one in logged])), len(logged)
        if self._takes_masks and self.trains_masked is not False:
            if source.offers_masks is None:
                source.offers_masks = any(one is not None and offers_masks(one) for one in (env, self._training))
            if self.trains_masked or source.offers_masks:
                masked = any(call["action_masks"] is not None for call in calls)
                conditions.examine_mask(masked, bool(self.trains_masked), self._model.num_timesteps, self._ledger)

    def _enter_observations(self, source: Source, step: Step, calls: list[dict[str, Any]]) -> None:
        if not source.shown or source.raw is None:
            return
        given = [as_parts(call["observation"]) for call in calls]
        one_by_one = {key: np.concatenate([one[key].ravel() for one in given]) for key in given[0]}
        if not (same(source.shown, given[-1]) or same(source.shown, one_by_one)):
            reason = "the script changes each observation before predict, in a way that rldiag can't follow"
            return self._ledger.skip([conditions.NORM_STATS_MISSING], reason)
        training = self._training
        trained = None if training is None else Scale.of(stacks.observation_normaliser(training)).apply(source.raw)
        source.rows.append((RAW.apply(source.raw), source.scale.apply(source.raw), trained, step.dones))
        if len(source.rows) >= BATCH_ROWS:
            self._flush(source)
        return None

    def flush(self) -> None:
        for source in list(self._sources.values()):
            self._flush(source)

    def _flush(self, source: Source) -> None:
        rows, source.rows = source.rows, []
        if not rows:
            return

        def by_env(arrays: Any) -> Array:
            return np.concatenate(np.stack(arrays, axis=1))

        raw, given, trained, ended = zip(*rows, strict=True)
        known = all(one is not None for one in trained)
        viewing = Viewing(
            raw=by_env(raw),
            given=by_env(given),
            trained=by_env(trained) if known else None,
            ended=by_env(ended),
            normalised=bool(source.scale.parts),
            fresh=source.fresh,
            other_wrappers=source.other_wrappers,
            clues=None if known else self._clues(raw[0].shape[1]),
        )
        self._recording.add_viewing(viewing)

    def _clues(self, width: int) -> Clues:
        model, had = self._model, stacks.had_normaliser(self._model)
        seen, raw = (None if one is None else as_parts(one) for one in (model._last_obs, model._last_original_obs))
        if seen is not None and raw is not None and had is None and same(seen, raw):
            had = False
        outside = seen is not None and _outside(seen, model.observation_space)
        # An env that strays outside its own space proves nothing by it.
        outside = outside and not (raw is not None and _outside(raw, model.observation_space))
        flat = [None if one is None else RAW.apply(one) for one in (seen, raw)]
        last_seen, last_raw = (one if one is not None and one.shape[1] == width else None for one in flat)
        return Clues(had, last_seen, last_raw, outside, _input_sizes(model.policy, width))


def _input_sizes(policy: Any, width: int) -> Array | None:
    """(D,) A first layer's weight gets its bias's gradient times the input, and Adam keeps the mean square of both."""
    optimisers = [one.optimizer for one in policy.modules() if hasattr(getattr(one, "optimizer", None), "state")]
    squares = {
        id(parameter): state.get("exp_avg_sq", state.get("square_avg"))
        for optimiser in optimisers
        for parameter, state in optimiser.state.items()
    }
    for layer in policy.modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features == width:
            weight, bias = squares.get(id(layer.weight)), squares.get(id(layer.bias))
            if weight is not None and bias is not None and bias.sum() > 0:
                return (weight.sum(dim=0) / bias.sum()).sqrt().cpu().double().numpy()
    return None


def _outside(observations: Parts, space: spaces.Space) -> bool:
    boxes = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    return any(
        isinstance(box := boxes[key], spaces.Box) and bool(((part < box.low - 1e-3) | (part > box.high + 1e-3)).any())
        for key, part in observations.items()
    )


def offers_masks(env: Any) -> bool:
    if isinstance(env, VecEnv) and hasattr(env, "has_attr"):
        return env.has_attr("action_masks")
    return any(hasattr(type(layer), "action_masks") for layer in stacks.reachable_layers(env))


def masks_in_buffer(model: Any) -> bool | None:
    """Whether the last rollout masked any action; None if there is none to look at."""
    buffer = getattr(model, "rollout_buffer", None)
    masks = getattr(buffer, "action_masks", None)
    if masks is None or not masks.all():
        return None if masks is None else True
    return False if buffer is not None and buffer.full else None


def samples_in_training(model: Any) -> bool:
    draws = any("action_dist" in vars(module) for module in model.policy.modules())
    return draws or bool(getattr(model, "exploration_rate", 0)) or getattr(model, "action_noise", None) is not None
