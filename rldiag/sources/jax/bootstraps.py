"""Find the next value in a target, and see by experiment what it is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rldiag.evidence.objectives import Choice
from rldiag.sources.jax.lifting import as_recorded, between, gradients
from rldiag.sources.jax.nodes import WRITES, JaxNode, ancestors, heads_behind, since_last_layers, unbroadcast
from rldiag.sources.jax.rows import KNOWN, RowIds, by_row, inner_axes
from rldiag.sources.jax.surrogates import sign_of_log_probs

MAX_NODES = 1024  # between a one-step target and its networks; a recursion over a rollout has more
JOINS = ("add", "sub", "mul", "div", "select_n")


@dataclass
class NextValuePart:
    """The part of a target that networks computed, before any discount, mask or reward."""

    node: JaxNode
    values: list[JaxNode]  # the outputs of the critics in it, and of any network that only picks their action
    target: JaxNode  # the part of the target that it goes into


def value_heads(node: JaxNode) -> list[JaxNode]:
    """The last layers behind a node, but for a policy's whose action goes into another of them."""
    heads = heads_behind(node)
    earlier = set(ancestors([one for head in heads for one in head.inputs], lambda one: one.is_learned))
    return [head for head in heads if head not in earlier]


def bootstrap_in(target: JaxNode) -> NextValuePart | None:
    """Find the last array on the way to a target that no row's own data has joined, if there is just one."""
    if len(since_last_layers(target)) > MAX_NODES or not (heads := value_heads(target)):
        return None
    pure, mixed = set(heads), set[JaxNode]()
    for node in between(heads, target):
        data = [one for one in node.inputs if not one.is_learned and unbroadcast(one).size == node.size > 1]
        is_of_rows = node.size == target.size and node.name in JOINS and node.is_float
        (mixed if (data and is_of_rows) or not mixed.isdisjoint(node.inputs) else pure).add(node)
    lasts = {one for node in mixed for one in node.inputs if one in pure} or {target}
    lasts = {_unscaled(one) for one in lasts}
    if len(lasts) != 1 or (node := lasts.pop()).size not in (1, target.size):
        return None
    return NextValuePart(node, [head for head in heads_behind(node) if head in pure], target)


def _unscaled(node: JaxNode) -> JaxNode:
    """Go back from a next value through reshapes, broadcasts and factors such as gamma, to the bare value."""
    while node.layer is None and len(learned := [one for one in node.inputs if one.is_learned]) == 1:
        if not (node.is_reshape or node.name in ("mul", "neg", "broadcast_in_dim")):
            break
        node = learned[0]
    return node


def gain_of(node: JaxNode, heads: Sequence[JaxNode]) -> float:
    """Measure how far an array moves, on average, when each of these network outputs moves by 1."""
    return sum(one.sum() for one in gradients(node, as_recorded(*heads), through_detach=True)) / node.size


def choice_among(output: JaxNode, heads: Sequence[JaxNode], rows: RowIds) -> Choice:
    """Give the heads random values, and see which of a row's the output follows."""
    draws = np.random.default_rng(0).normal(size=(len(heads), *heads[0].shape))
    is_wide = heads[0].layer is not None and heads[0].layer.width > 1
    if is_wide:  # One network may pick the action whose value another gives, so all must rank the actions alike.
        draws[:] = draws[0]
    slopes = gradients(output, dict(zip(heads, draws, strict=True)), through_detach=True)
    followed = [place for place, slope in enumerate(slopes) if slope.any()][: 1 if is_wide else None]
    if not followed or (ids := rows.ids_of(heads[0])) is None:
        return "fixed"
    values = np.hstack([by_row(draws[place], ids) for place in followed])  # (B, K)
    weights = np.hstack([by_row(slopes[place], ids) for place in followed])
    weights *= np.sign(weights.sum()) or 1
    is_uneven = np.ptp(weights, axis=1) > 1e-3 * np.abs(weights).max(axis=1)
    chosen = weights.argmax(axis=1)[is_uneven]
    if values.shape[1] ** min(len(chosen), 64) < 2**16:  # A fixed choice could agree by chance.
        return "fixed"
    if (chosen == values.argmax(axis=1)[is_uneven]).all():
        return "greatest"
    return "least" if (chosen == values.argmin(axis=1)[is_uneven]).all() else "fixed"


def count_critics(heads: Sequence[JaxNode], rows: RowIds) -> int:
    """How many critics gave these outputs, of one number each. One call may hold several."""
    found = [ids for ids in map(rows.ids_of, heads) if ids is not None]
    return sum(int(np.prod([ids.shape[axis] for axis in inner_axes(ids)])) for ids in found)


def takes_actions(head: JaxNode) -> bool:
    """Whether a critic's input joins an observation to something else, which is stored or comes from a policy."""
    if head.layer is None or head.layer.width > 1:
        return False
    for join in (node for node in ancestors([head], lambda one: one.name not in WRITES) if node.name == "concatenate"):
        kinds = {(part.is_learned, part.ids is not None and part.ids.max() >= KNOWN) for part in join.inputs}
        if len(kinds) > 1:
            return True
    return False


def temperature_in(output: JaxNode, heads: Sequence[JaxNode]) -> tuple[float, JaxNode] | None:
    """The weight of minus a log-probability that is added to these critics' values, and the sum that adds it."""
    of_values = {*heads, *between(heads, output)}
    for total in sorted(of_values, key=lambda node: node.serial):
        others = [one for one in total.inputs if one not in of_values and one.is_learned]
        if total.layer is not None or total.name not in ("add", "sub") or len(others) != 1:
            continue
        (values,), log_probs = (one for one in total.inputs if one in of_values), _unscaled(others[0])
        if sign := sign_of_log_probs(log_probs):
            by_value, by_log_prob = gradients(total, as_recorded(values, log_probs), through_detach=True)
            return float(-sign * by_log_prob.sum() / by_value.sum()), total
    return None
