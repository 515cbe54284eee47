"""Set the outputs of a network in a loss beside those that it gave for the same rows as it acted."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.decisions import RecomputedOutputs
from rldiag.sources.jax.nodes import JaxNode, LayerCall, ancestors, unmoved
from rldiag.sources.jax.rows import KNOWN, by_row, chosen_rows
from rldiag.sources.jax.tape import JaxTape

MIN_ACTED_SHARE = 0.9  # of a loss's rows; with fewer, it learns from a memory, whose rows older weights acted on
MAX_REPEATED_SHARE = 0.1  # of the observations, if only their content can tell which step a row is
SAME_OUTPUT = 1e-3  # as a share of the largest
ROUNDINGS = 8  # that may add up, of a half float or of a device's faster products


@dataclass
class ActedOutputs:
    """B rows of one last layer's output in a loss, and as it acted with the same weights."""

    ids: Array  # (B,) in the loss
    acted: Array  # (B, K)
    in_loss: Array  # (B, K)
    differs: Array  # (B,)
    is_same_array: bool  # the loss's rows were traced back to the very arrays that it acted on


def compare_with_acting(heads: Sequence[JaxNode], tape: JaxTape) -> ActedOutputs | None:
    """Compare the calls of one layer in a loss; None unless these weights acted on nearly all of their rows."""
    layer, by_place = heads[0].layer, defaultdict(list)
    assert layer is not None
    for call in tape.calls:
        if not call.is_in_loss and call.weights.shape == layer.weights.shape and call.checksum == layer.checksum:
            by_place[call.output.site, call.output.operation].append(call.output)
    # The first place to go through those rows acts. A later one may be a target network that is still a copy.
    return next(filter(None, (_compared(heads, acting, tape) for acting in by_place.values())), None)


def _compared(heads: Sequence[JaxNode], acting: Sequence[JaxNode], tape: JaxTape) -> ActedOutputs | None:
    if (acted := _rows_of(acting, tape)) is None or (in_loss := _rows_of(heads, tape)) is None:
        return None
    is_same_array = np.isin(in_loss[0], acted[0]).mean() >= MIN_ACTED_SHARE
    acted_names, names = (ids if is_same_array else tape.rows.facts(ids).keys for ids in (acted[0], in_loss[0]))
    distinct, firsts, counts = np.unique(acted_names, return_index=True, return_counts=True)
    nearest = np.minimum(np.searchsorted(distinct, names), len(distinct) - 1)
    is_there = distinct[nearest] == names
    if is_there.mean() < MIN_ACTED_SHARE or acted[1].shape[1] != in_loss[1].shape[1]:
        return None
    if not is_same_array and (in_loss[0].min() < KNOWN or (counts > 1).mean() > MAX_REPEATED_SHARE):
        return None
    rows = is_there & (counts[nearest] == 1)
    before, now = acted[1][firsts[nearest[rows]]], in_loss[1][rows]
    rounding = ROUNDINGS * max(tape.rounding, float(jnp.finfo(heads[0].value.dtype).eps))
    differs = np.abs(before - now).max(axis=1) > max(SAME_OUTPUT, rounding) * np.abs(before).max(initial=0)
    return ActedOutputs(in_loss[0][rows], before, now, differs, bool(is_same_array))


def _rows_of(outputs: Sequence[JaxNode], tape: JaxTape) -> tuple[Array, Array] | None:
    """The (B,) ids and the (B, K) numbers of all the rows of these outputs."""
    pairs = [(ids, node) for node in outputs if (ids := tape.rows.ids_of(node)) is not None and ids.max() >= 0]
    numbers = [by_row(node.numbers(), ids) for ids, node in pairs]
    if len({one.shape[1] for one in numbers}) != 1:
        return None
    return np.concatenate([ids.ravel()[chosen_rows(ids)] for ids, _ in pairs]), np.concatenate(numbers)


def recurrent_layer(heads: Sequence[JaxNode]) -> LayerCall | None:
    """A layer behind these outputs that takes in what it gave itself at an earlier step."""
    behind: dict[JaxNode, frozenset[JaxNode]] = {}  # the weights that each node has been through
    for node in ancestors(heads, lambda one: one.grad):
        behind[node] = frozenset().union(*(behind.get(one, ()) for one in node.inputs))
        if node.layer is not None and node.name != "add":
            weights = ancestors([unmoved(node.layer.weights)], lambda one: one.grad)
            if own := {one for one in weights if one.weight is not None and len(one.shape) > 1}:
                if own <= behind[node]:
                    return node.layer
                behind[node] |= own
    return None


def recomputed(outputs: ActedOutputs, layer: LayerCall, tape: JaxTape, step: int) -> RecomputedOutputs:
    """The evidence on a recurrent network. Of each row, it has the output that differs the most."""
    _, clocks, places, _ = tape.rows.facts(outputs.ids)
    cells = np.arange(len(places)), np.abs(outputs.acted - outputs.in_loss).argmax(axis=1)
    rows = np.unique(clocks, return_inverse=True)[1]
    acted, in_loss = outputs.acted[cells], outputs.in_loss[cells]
    location = layer.output.site.line_in_loss() or layer.output.location()
    return RecomputedOutputs(step, rows, places, acted, in_loss, outputs.differs, location)
