"""Ask the critic of an sbx model about the observations that have no row in the buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.sources.sb3.critic import ACROSS_BATCHES, CriticInput, CriticValues
from rldiag.sources.torch.tracer import Tracer


def has_jax_critic(model: Any) -> bool:
    """Whether its policy keeps a critic as sbx's do: a Flax module, and its weights apart."""
    return hasattr(model.policy, "vf") and hasattr(model.policy, "vf_state")


class SbxCriticValues(CriticValues):
    """Calls the critic itself, as sbx does at a time limit. It is a pure function, so that changes nothing."""

    def __init__(self, tracer: Tracer, model: Any) -> None:
        super().__init__(tracer)
        self._model = model

    def of(self, inputs: Sequence[CriticInput]) -> Array:
        policy, values = self._model.policy, []
        for one in inputs:
            observation = policy.prepare_obs(one.observation.get("", one.observation))[0]
            values.append(np.asarray(policy.vf.apply(policy.vf_state.params, observation)).item())
        self.rounding = max(self.rounding, ACROSS_BATCHES * np.abs(values).max(initial=0))
        return np.array(values, np.float64)
