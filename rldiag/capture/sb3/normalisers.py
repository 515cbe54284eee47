"""An env's observation statistics: VecNormalize's, or those that a wrapper keeps in each env."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rldiag.capture.envs.beside import Beside
from rldiag.capture.envs.layers import is_vector, layers_of, running_statistics
from rldiag.evidence.arrays import Array, Parts, as_parts

MAX_NUMBERS = 256  # of each part of an observation
# Statistics of fewer observations than this share of the model's steps aren't the ones that it trained with.
FRESH = 0.1


@dataclass
class Scale:
    """A normaliser's statistics at one moment. K is 1, or the number of envs that each have their own."""

    parts: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # mean and standard deviation, each (K, D)
    clip: float = np.inf
    count: float = 0.0
    per_env: bool = False

    def equals(self, other: "Scale") -> bool:
        alike = self.clip == other.clip and self.parts.keys() == other.parts.keys()
        return alike and all(np.array_equal(pair, other.parts[key]) for key, pair in self.parts.items())

    def is_fresh(self, model: Any) -> bool:
        return bool(self.parts) and self.count * (model.n_envs if self.per_env else 1) < FRESH * model.num_timesteps

    def each(self) -> list["Scale"]:
        rows = range(max((len(mean) for mean, _ in self.parts.values()), default=1))
        return [Scale({key: (pair[0][[k]], pair[1][[k]]) for key, pair in self.parts.items()}, self.clip) for k in rows]

    def apply(self, raw: Parts) -> Array:
        """(..., N, D) from parts that are each (..., N, d)."""
        columns = []
        for key, flat in sorted(raw.items()):
            if key in self.parts:
                mean, deviation = (_repeated(numbers, flat) for numbers in self.parts[key])
                flat = np.clip((flat - mean) / deviation, -self.clip, self.clip)
            columns.append(flat)
        return np.concatenate(columns, axis=-1)


def flattened(observations: Parts) -> Parts:
    """Each part as (N, d) float64."""
    return {key: part.reshape(len(part), -1)[:, :MAX_NUMBERS].astype(np.float64) for key, part in observations.items()}


def _repeated(numbers: Array, like: Array) -> Array:
    """For frames that are stacked above the normaliser."""
    return numbers[:, np.arange(like.shape[-1]) % numbers.shape[1]]


def observation_statistics(layers: list[Any]) -> tuple[Any, float] | None:
    """Those of a wrapper that have the shape of its observations, and its epsilon."""
    for layer in layers:
        for statistics in running_statistics(layer) if not isinstance(layer, VecNormalize) else ():
            shape = np.shape(statistics.mean)
            if shape and shape == (layer.observation_space.shape or ())[-len(shape) :]:
                return statistics, vars(layer).get("epsilon", 0.0)
    return None


def vec_normalisers(env: Any) -> list[VecNormalize]:
    return [layer for layer in layers_of(env) if isinstance(layer, VecNormalize)]


def observation_normaliser(env: Any) -> VecNormalize | None:
    return next((layer for layer in vec_normalisers(env) if layer.norm_obs), None)


class EnvStatistics:
    """Beside some plain envs, it reads their wrappers' statistics."""

    def __init__(self, envs: list[Any], first: int, own_process: bool) -> None:
        self._stacks = list(map(layers_of, envs))

    def read(self) -> list[tuple[Any, float] | None]:
        return list(map(observation_statistics, self._stacks))

    def close(self) -> None:
        pass


class Normaliser:
    """Reads an env's statistics, wherever they are."""

    def __init__(self, env: Any) -> None:
        self.env, self.vector = env, observation_normaliser(env)
        self._beside = None if self.vector else Beside(env, EnvStatistics)
        if self._beside and not self.scale().parts:
            self.close()

    def close(self) -> None:
        beside, self._beside = self._beside, None
        if beside is not None:
            beside.close()

    def scale(self) -> Scale:
        if self.vector is not None:
            held, clip = self.vector.obs_rms, self.vector.clip_obs
            by_part = held if isinstance(held, dict) else {"": held}
            found = {key: [(statistics, self.vector.epsilon)] for key, statistics in by_part.items()}
        elif self._beside is not None:
            outer = observation_statistics(layers_of(self.env)) if is_vector(self.env) else None
            each = [outer] if outer else [entry for answer in self._beside.call("read") for entry in answer]
            found, clip = {"": each} if each and all(each) else {}, np.inf
        else:
            return Scale()
        parts = {
            key: (
                np.array([np.ravel(statistics.mean) for statistics, _ in entries]),
                np.array([np.sqrt(np.ravel(statistics.var) + epsilon) for statistics, epsilon in entries]),
            )
            for key, entries in found.items()
        }
        count = max((float(statistics.count) for entries in found.values() for statistics, _ in entries), default=0.0)
        return Scale(parts, clip, count, per_env=self.vector is None and bool(parts))

    def raw(self, shown: Parts, scale: Scale) -> Parts:
        """The flattened observations from below the normaliser. A wrapper keeps none, so they are worked back."""
        flat = flattened(shown if self.vector is None else as_parts(self.vector.old_obs))
        if scale.per_env and "" in flat:
            mean, deviation = (_repeated(numbers, flat[""]) for numbers in scale.parts[""])
            return {"": flat[""] * deviation + mean}
        return flat


def had_normaliser(model: Any) -> bool | None:
    """An off-policy model sets `_last_original_obs` with a VecNormalize or without."""
    if getattr(model, "replay_buffer", None) is not None and model.num_timesteps:
        return None
    return model._last_original_obs is not None


def env_trained_on(model: Any) -> VecEnv | None:
    """The model's env, unless it was attached after training and lacks what the model shows it trained under."""
    if model.env is None or not model.num_timesteps or model._last_obs is not None:
        return model.env
    normaliser = Normaliser(model.env)
    is_fresh = normaliser.scale().is_fresh(model)
    normaliser.close()
    return None if is_fresh or not (vec_normalisers(model.env) or had_normaliser(model) is False) else model.env
