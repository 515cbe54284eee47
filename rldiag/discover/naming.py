"""Say which of a script's variables were taken for what."""

import numpy as np

from rldiag.discover.advantages import Identified
from rldiag.discover.holdings import Holdings


def of_rollout(found: Identified, holdings: Holdings, width: int) -> str:
    candidate, layout = found.candidate, found.candidate.layout
    relation, steps = candidate.relation, candidate.layout.steps[layout.rows]
    role = "standardised " * relation.standardised + ("returns" if candidate.holds_returns else "advantages")
    lambda_text = f" and lambda {relation.gae_lambda:.6g}" if candidate.critic.head else ""
    taken = [f"`{candidate.held.name}` for the {role}, with gamma {relation.gamma:.6g}{lambda_text}"]
    if candidate.critic.head:
        taken.append(f"the output of a {type(candidate.critic.head[0]).__name__} module for the critic's values")
    if relation.reward_scale != 1:
        taken.append(f"the rewards to be scaled by {relation.reward_scale:.6g}")
    if found.own_rewards:
        taken.append(f"`{found.own_rewards.name}` for the rewards, which the script changes at endings")
    began = steps.first & (steps.clock > 1)
    roles = {
        "the observations": steps.acted_on if steps.acted_on.shape[1] == width else np.empty(0),
        "the actions": steps.actions,
        "the rewards": steps.rewards * relation.reward_scale,
        "the values": candidate.critic.values[layout.rows],
        "the flags of either ending": steps.ended,
        "the terminated flags": steps.terminated,
        "the flags of the row after an ending": steps.only_reset if steps.only_reset.any() else began,
    }
    named: set[str] = set()
    for role, truth in roles.items():
        alike = (held for held in holdings.arrays if held.size == truth.size and truth.any())
        name = next((held.name for held in alike if np.allclose(held.numbers, truth.ravel(), rtol=2e-7, atol=0)), None)
        if name is not None and name not in named:
            named.add(name)
            taken.append(f"`{name}` for {role}")
    return "; ".join(taken)
