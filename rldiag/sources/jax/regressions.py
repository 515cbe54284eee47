"""Find where a loss sets a critic's values against targets, and penalises the error."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.sources.jax.nodes import JaxNode, base_of_square, heads_behind, own_part, unbroadcast
from rldiag.sources.jax.rows import RowIds, chosen_rows, inner_axes

SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
Summands = list[tuple[int, JaxNode]]


@dataclass(eq=False)
class CriticTerm:
    """One critic's values, and the target that a penalty on their error draws them to."""

    errors: list[JaxNode]  # The second is that of a clipped value, if there is one.
    prediction: JaxNode
    target: Summands  # each part with its sign; one, unless the loss adds the parts up itself
    rows: Array  # (B,) places in a flat copy of the error

    @property
    def heads(self) -> list[JaxNode]:
        return [head for head in heads_behind(self.prediction) if head.grad]


def find_regressions(
    nodes: Sequence[JaxNode], rows: RowIds, are_actions: Callable[[JaxNode], bool]
) -> list[CriticTerm]:
    """Find a loss's critic terms. `are_actions` says whether an array holds continuous actions that the env got."""
    found: list[CriticTerm] = []
    for node in nodes:
        error = base_of_square(node) or (node.inputs[0] if node.name == "abs" else None)
        if (
            error is None
            or not (error.grad and error.is_learned)
            or (new := _regression_of(_unscaled(error), rows)) is None
        ):
            continue
        if any(are_actions(part) or _is_drawn_around(part, new.prediction, rows) for _, part in new.target):
            continue  # It is a Gaussian policy's density.
        same = next((one for one in found if one.heads == new.heads and _share_a_part(one, new)), None)
        if same is None:
            found.append(new)
        elif new.errors[0] not in same.errors:
            same.errors += new.errors
    return found


def _regression_of(error: JaxNode, rows: RowIds) -> CriticTerm | None:
    """Take an error apart into a prediction and its target, if it has one number of each for a row."""
    if error.name not in ("add", "sub") or error.layer is not None:
        return None
    parts = list(_summands(error, 1, is_whole=True))
    # A target with a gradient has a discount or a mask on the way from its network, and the prediction has none.
    sign, prediction = min((pair for pair in parts if pair[1].grad), key=lambda pair: _is_weighted(pair[1]))
    target = [(-sign * own, part) for own, part in parts if part is not prediction]
    if not target or (ids := rows.ids_of(prediction)) is None or prediction.size != error.size:
        return None
    inner = inner_axes(ids)  # Several critics may share one target, but each quantile or action has its own.
    if any(np.ptp(np.broadcast_to(part.numbers(), error.shape), axis=inner).any() for _, part in target if inner):
        return None
    places = chosen_rows(ids)
    is_constant = not any(part.is_learned or unbroadcast(part).size >= len(places) for _, part in target)
    return None if is_constant or not len(places) else CriticTerm([error], prediction, target, places)


def _is_drawn_around(sample: JaxNode, mean: JaxNode, rows: RowIds) -> bool:
    """Whether `sample` comes from the same network output and rows as `mean`, as a sampled action does."""
    if not sample.grad or set(heads_behind(sample)).isdisjoint(heads_behind(mean)):
        return False
    first, second = map(rows.ids_of, (sample, mean))
    return first is not None and second is not None and np.array_equal(first, second)


def _unscaled(node: JaxNode) -> JaxNode:
    """Go back from a critic's error through reshapes, factors and masks, to the bare difference."""
    while node.layer is None and len(learned := [one for one in node.inputs if one.grad]) == 1:
        is_scaled = node.name in ("mul", "neg", "select_n") or (node.name == "div" and learned[0] is node.inputs[0])
        if not (node.is_reshape or is_scaled) or learned[0].size != node.size:
            break
        node = learned[0]
    return node


def _summands(node: JaxNode, sign: int, is_whole: bool = False) -> Iterator[tuple[int, JaxNode]]:
    """Take a sum apart, as far as it mixes a gradient with each row's own data."""
    has_data = any(not one.grad and unbroadcast(one).size == node.size for one in node.inputs)
    if node.name in SIGNS and node.grad and node.layer is None and (is_whole or has_data):
        for own, part in zip(SIGNS[node.name], node.inputs, strict=True):
            yield from _summands(part, sign * own)
    else:
        yield sign, node


def _is_weighted(node: JaxNode) -> bool:
    """Whether a product lies between this array of one number for each row, and its network."""
    return any(one.name == "mul" and one.size == node.size for one in own_part(node) if one.layer is None and one.grad)


def _share_a_part(first: CriticTerm, second: CriticTerm) -> bool:
    return not {part for _, part in first.target}.isdisjoint(part for _, part in second.target)
