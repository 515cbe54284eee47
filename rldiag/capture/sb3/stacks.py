"""What an env is made of, and what a model still knows of the env that it trained on."""

import inspect
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from rldiag.capture.sb3.env_state import normalisers_of, running_statistics
from rldiag.capture.sb3.env_tap import vector_layers
from rldiag.capture.sb3.member import layers_of

Layer = tuple[str, dict[str, str], list[str]]  # its class's name, its plain attributes, its constructor's parameters
# Statistics of fewer observations than this share of the model's steps aren't the ones that it trained with.
FRESH = 0.1
LONGEST_SETTING = 40


def reachable_layers(env: Any) -> list[Any]:
    """Every layer that lives in this process."""
    if not isinstance(env, VecEnv):
        return layers_of(env)
    layers = vector_layers(env)
    members = layers[-1].envs if isinstance(layers[-1], DummyVecEnv) else []
    return [*layers, *(layer for member in members for layer in layers_of(member))]


def own_wrappers(env: Any) -> set[type]:
    """Those that may change what the policy sees, besides SB3's."""
    harmless = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, gym.RewardWrapper)
    wrappers = (one for one in reachable_layers(env) if isinstance(one, gym.Wrapper) or "venv" in vars(one))
    kinds = {type(one) for one in wrappers if not isinstance(one, harmless)}
    return {kind for kind in kinds if not kind.__module__.startswith("stable_baselines3.")}


def observation_normaliser(env: Any) -> VecNormalize | None:
    return next((one for one in normalisers_of(env) if one.norm_obs), None)


def count_of(normaliser: VecNormalize) -> float:
    return max(float(one.count) for one in running_statistics(normaliser).values())


def is_fresh(normaliser: VecNormalize, model: Any) -> bool:
    return count_of(normaliser) < FRESH * model.num_timesteps


def had_normaliser(model: Any) -> bool | None:
    """An off-policy model sets `_last_original_obs` with a normaliser or without."""
    if getattr(model, "replay_buffer", None) is not None and model.num_timesteps:
        return None
    return model._last_original_obs is not None


def env_trained_on(model: Any) -> VecEnv | None:
    """The model's env, unless it was attached after training and lacks what the model shows it trained under."""
    if model.env is None or not model.num_timesteps or model._last_obs is not None:
        return model.env
    if normalisers := normalisers_of(model.env):
        return None if normalisers[0].norm_obs and is_fresh(normalisers[0], model) else model.env
    return model.env if had_normaliser(model) is False else None


def described(layer: Any) -> Layer:
    held = {} if isinstance(layer, Monitor) else vars(layer)
    settings = {
        name.lstrip("_"): text
        for name, value in held.items()
        if isinstance(value, bool | int | float | str | tuple)
        and len(text := repr(value)) <= LONGEST_SETTING
        and name != "num_envs"
    }
    return type(layer).__name__, settings, list(inspect.signature(type(layer).__init__).parameters)


def side_by_side(training: list[list[Layer]], evaluation: list[list[Layer]]) -> list[tuple[str, str]]:
    """Each side is described twice, after the same reset. What changed in between is state, and no setting."""
    left, right = (
        [
            (kind, dict(sorted(once.items() & again.items())), named)
            for (kind, once, named), (_, again, _) in zip(*side, strict=True)
        ]
        for side in (training, evaluation)
    )
    rows: list[tuple[str, str]] = []
    ours, theirs = ([layer[0] for layer in side] for side in (left, right))
    for tag, start, stop, other_start, other_stop in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        pairs = zip_longest(left[start:stop], right[other_start:other_stop])
        rows += [_texts(one, other) if tag == "equal" else (_text(one), _text(other)) for one, other in pairs]
    return rows


def _texts(one: Layer, other: Layer) -> tuple[str, str]:
    common = [name for name in one[1] if name in other[1]]
    shown = [name for name in common if one[1][name] != other[1][name]] or [name for name in common if name in one[2]]
    return _text(one, shown), _text(other, shown)


def _text(layer: Layer | None, names: list[str] | None = None) -> str:
    if layer is None:
        return ""
    kind, settings, parameters = layer
    shown = [name for name in (parameters if names is None else names) if name in settings][:3]
    return kind + (f"({', '.join(f'{name}={settings[name]}' for name in shown)})" if shown else "")
