"""Take a loss apart into its terms, and follow their numbers back to the line that computed them."""

from collections.abc import Callable

from rldiag.evidence.updates import Crossing
from rldiag.sources.jax.nodes import MOVES, WRITES, JaxNode, heads_behind, own_part, since_last_layers, unbroadcast
from rldiag.sources.jax.regressions import find_regressions
from rldiag.sources.jax.rows import RowIds, chosen_rows, inner_axes
from rldiag.sources.jax.surrogates import find_surrogates


class LossGraph:
    """The operations between a loss and the last layers of its networks. One that is broadcast has no terms."""

    def __init__(self, loss: JaxNode, rows: RowIds, are_actions: Callable[[JaxNode], bool]) -> None:
        """`are_actions` says whether an array holds continuous actions that the env got."""
        self.loss, self.nodes, self.heads = loss, since_last_layers(loss), heads_behind(loss)
        self.batch_size = max(
            (len(chosen_rows(ids)) for ids in map(rows.ids_of, self.heads) if ids is not None), default=0
        )
        self.crossing = next(filter(None, (_crossing_at(node, rows) for node in self.nodes)), None)
        own = [] if self.crossing else [node for node in self.nodes if node.grad and node.layer is None]
        self.surrogates = find_surrogates(own, rows)
        in_densities = set(own_part(*(one.log_probs for one in self.surrogates)))
        self.regressions = find_regressions([node for node in own if node not in in_densities], rows, are_actions)


def _crossing_at(node: JaxNode, rows: RowIds) -> Crossing | None:
    """Recognise an operation that broadcasts a network's rows, on one axis, against as many numbers on another."""
    if node.name not in ("add", "sub", "mul", "div") or node.layer is not None or not node.is_learned:
        return None
    first, second = node.inputs
    if len(first.shape) != len(second.shape) or (node.name == "add" and first.grad and second.grad):
        return None  # The mean of two losses that are added so is the sum of their means.
    pairs = list(zip(first.shape, second.shape, strict=True))
    sizes = {one for one, two in pairs if one > two == 1} & {two for one, two in pairs if two > one == 1}
    if sizes and any(one.is_learned and not sizes.isdisjoint(_sizes_of_batch(one, rows)) for one in node.inputs):
        return Crossing(node.name, (_as_written(first).shape, _as_written(second).shape, node.shape), node.location())
    return None


def _sizes_of_batch(node: JaxNode, rows: RowIds) -> list[int]:
    """The lengths of the axes along which its rows lie."""
    ids = rows.ids_of(node)
    return [] if ids is None else [size for axis, size in enumerate(ids.shape) if axis not in inner_axes(ids)]


def _as_written(operand: JaxNode) -> JaxNode:
    """An operand before JAX gave it as many axes as the other has."""
    return operand.inputs[0] if operand.name == "broadcast_in_dim" and operand.shape[0] == 1 else operand


def stages_of(numbers: JaxNode) -> tuple[list[tuple[JaxNode, JaxNode]], JaxNode]:
    """Go back through the shuffles of some advantages or targets, and through each scale, shift or clip of them all.

    Returns each such change as its result and its input, the latest first; and the operation that computed them.
    """
    changes, node = list[tuple[JaxNode, JaxNode]](), numbers
    while node.inputs and node.layer is None:
        arrays = [one for one in node.inputs if unbroadcast(one).size == node.size]
        if node.name in WRITES:  # Only its last row can be followed, so nothing further can be undone.
            return changes, stages_of(node.inputs[WRITES[node.name]])[1]
        if node.name in MOVES or node.is_reshape:
            node = node.inputs[0]
        elif node.name in ("add", "sub", "mul", "div", "neg", "max", "min") and len(arrays) == 1 and node.size > 1:
            changes.append((node, arrays[0]))
            node = arrays[0]
        else:
            break
    return changes, node
