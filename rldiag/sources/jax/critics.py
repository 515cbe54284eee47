"""Try a critic's loss on other errors, and its target on other next values."""

from collections.abc import Iterator

import numpy as np

from rldiag.evidence.objectives import ActionUse, CriticFit, Entropy, LossPart, NextValue
from rldiag.sources.jax.bootstraps import NextValuePart, choice_among, count_critics, takes_actions, temperature_in
from rldiag.sources.jax.lifting import as_recorded, gradients
from rldiag.sources.jax.nodes import JaxNode
from rldiag.sources.jax.policies import actions_used
from rldiag.sources.jax.regressions import CriticTerm
from rldiag.sources.jax.rows import RowIds

TRIED_ERRORS = (1.0, 1e3)  # The second is past the bend of any Huber loss.
SAME_PUSH = 1e-3  # relative


def read_regression(regression: CriticTerm, loss: JaxNode, policy_scale: float, rows: RowIds) -> Iterator[LossPart]:
    """Read one critic's fit, and the actions whose values it fits. `policy_scale` is NaN beside no policy's term."""
    errors, heads = regression.errors, regression.heads
    near, far = (
        sum(one.ravel()[regression.rows] for one in gradients(loss, {one: np.full(one.shape, size) for one in errors}))
        / size
        for size in TRIED_ERRORS
    )
    reading = CriticFit(location=errors[0].location(), pull=float(np.sum(near)) or np.nan)
    reading.is_squared = np.allclose(near, far, rtol=SAME_PUSH, atol=0)
    if np.isfinite(policy_scale) and reading.is_squared:
        reading.coefficient = float(np.mean(near)) / 2 / policy_scale
    reading.takes_actions = bool(np.isnan(policy_scale)) and takes_actions(heads[0])
    widest = max(heads, key=lambda head: head.size)
    if widest.layer is not None and widest.layer.width > 1:
        reading.action_choice = choice_among(regression.prediction, [widest], rows)
        used = actions_used(regression.prediction, widest, 1, rows) if reading.action_choice == "fixed" else None
        # One layer may give both a value and a policy's logits, and then every row uses the same column.
        reading.has_action_values = used is None or len(np.unique(used[1])) > 1 or np.isnan(policy_scale)
        if used is not None and len(np.unique(used[1])) > 1:
            yield ActionUse(
                location=regression.prediction.location(), user="critic", is_discrete=True, keys=used[0], used=used[1]
            )
    yield reading


def read_bootstrap(bootstrap: NextValuePart, batch_size: int, rows: RowIds, fitted: set[int]) -> Iterator[LossPart]:
    """Say what a next value is made of. `fitted` has the checksums of the layers that its loss fits."""
    node, widest = bootstrap.node, max(bootstrap.values, key=lambda head: head.size)
    heads = [head for head in bootstrap.values if head.shape == widest.shape]
    slopes = gradients(node, as_recorded(*heads), through_detach=True) if node.is_float else []
    # By their weights, since a recurrent network has an output for each step.
    networks = {head.layer.checksum for head in heads if head.layer}
    valued = {head.layer.checksum for head, slope in zip(heads, slopes, strict=False) if head.layer and slope.any()}
    reading = NextValue(
        location=node.location(), rows=batch_size, critics=len(valued), takes_actions=takes_actions(widest)
    )
    reading.is_index = not valued
    reading.is_shared_by_rows = node.size == 1 < batch_size
    reading.copies = len(networks - fitted)
    if valued and widest.layer is not None and widest.layer.width > 1:
        reading.action_choice, reading.is_double = choice_among(node, heads, rows), len(valued) < len(networks)
    elif valued:
        # A lesser critic has no gradient in a batch in which it is never the least.
        reading.critics = count_critics(heads, rows)
        reading.critic_choice = choice_among(node, heads, rows) if reading.critics > 1 else "fixed"
        if (temperature := temperature_in(node, heads)) is not None:
            reading.temperature = temperature[0]
            yield Entropy(location=temperature[1].location(), coefficient=temperature[0], place="target")
    yield reading
