"""Find the terms of a loss: where a value is set against its target, and a log-probability is weighted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.evidence.updates import Crossing
from rldiag.sources.jax.lifting import as_recorded, gradients
from rldiag.sources.jax.nodes import (
    MOVES,
    WRITES,
    Node,
    ancestors,
    heads_behind,
    own_part,
    since_last_layers,
    unbroadcast,
    unmoved,
)
from rldiag.sources.jax.rows import Rows, chosen_rows, inner_axes

SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
LOGARITHMS, SUMS = ("log", "log1p"), ("add", "sub", "reduce_sum")
ROUNDING = 1e-6  # of the log-probability of an action that is certain
Summands = list[tuple[int, Node]]


@dataclass(eq=False)
class Regression:
    """One critic's values, and the target that a penalty on their error draws them to."""

    errors: list[Node]  # The second is that of a clipped value, if there is one.
    prediction: Node
    target: Summands  # each part with its sign; one, unless the loss adds the parts up itself
    rows: Array  # (B,) places in a flat copy of the error

    @property
    def heads(self) -> list[Node]:
        return [head for head in heads_behind(self.prediction) if head.grad]


@dataclass(eq=False)
class Surrogate:
    """The log-probabilities of some actions, and their products with the advantages: two, if the ratio is clipped."""

    log_probs: Node
    sign: int  # -1 if that node holds their negatives
    rows: Array  # (B,) places in a flat copy of it
    ratio: Node | None = None
    old: Node | None = None  # the stored log-probabilities, in the ratio
    products: list[Node] = field(default_factory=list)
    factors: list[Node] = field(default_factory=list)  # of each product
    clip: Node | None = None

    @property
    def heads(self) -> list[Node]:
        return [head for head in heads_behind(self.log_probs) if head.grad]


class LossGraph:
    """The operations between a loss and the last layers of its networks."""

    def __init__(self, loss: Node, rows: Rows, are_actions: Callable[[Node], bool]) -> None:
        """`are_actions` says whether an array holds continuous actions that the env got."""
        self.loss, self._rows, self._are_actions = loss, rows, are_actions
        self.nodes = since_last_layers(loss)
        self.heads = heads_behind(loss)
        self.crossing = next(filter(None, map(self._crossing_at, self.nodes)), None)
        self.surrogates = [] if self.crossing else self._surrogates()
        self.regressions = [] if self.crossing else self._regressions()

    @property
    def batch_size(self) -> int:
        return max((len(chosen_rows(ids)) for ids in map(self._rows.ids_of, self.heads) if ids is not None), default=0)

    def _has_one_number_a_row(self, node: Node) -> bool:
        ids = self._rows.ids_of(node)
        return ids is not None and not inner_axes(ids)

    def _crossing_at(self, node: Node) -> Crossing | None:
        """Recognise an operation that broadcasts a network's rows, on one axis, against as many numbers on another."""
        if node.name not in ("add", "sub", "mul", "div") or node.layer is not None or not node.is_learned:
            return None
        first, second = node.inputs
        if len(first.shape) != len(second.shape) or (node.name == "add" and first.grad and second.grad):
            return None  # The mean of two losses that are added so is the sum of their means.
        pairs = list(zip(first.shape, second.shape, strict=True))
        sizes = {one for one, two in pairs if one > two == 1} & {two for one, two in pairs if two > one == 1}
        for ids in (self._rows.ids_of(one) for one in node.inputs if sizes and one.is_learned):
            if ids is not None and any(
                size in sizes and axis not in inner_axes(ids) for axis, size in enumerate(ids.shape)
            ):
                shapes = (*(_as_written(one).shape for one in node.inputs), node.shape)
                return Crossing(node.name, shapes, node.location())
        return None

    # Policies

    def _surrogates(self) -> list[Surrogate]:
        found: dict[Node, Surrogate] = {}
        weighted: set[Node] = set()  # A later factor is a mask, or a sample's weight.
        for node in self.nodes:
            if not weighted.isdisjoint(node.inputs):
                weighted.add(node)
            elif node.name == "mul" and node.grad and node.layer is None and self._has_one_number_a_row(node):
                for score, factor in (node.inputs, node.inputs[::-1]):
                    if _may_be_advantages(factor, node) and (new := self._surrogate_behind(score)) is not None:
                        surrogate = found.setdefault(new.log_probs, new)
                        surrogate.products.append(node)
                        surrogate.factors.append(factor)
                        surrogate.clip = new.clip or surrogate.clip
                        weighted.add(node)
                        break
        return list(found.values())

    def _surrogate_behind(self, node: Node) -> Surrogate | None:
        """Go back through any clip, scale and ratio, and see whether log-probabilities are behind these numbers."""
        ratio = old = clip = None
        while node.grad and node.layer is None and len(learned := [one for one in node.inputs if one.grad]) == 1:
            (earlier,), others = learned, [one for one in node.inputs if not one.grad]
            is_by_row = any(unbroadcast(one).size == node.size > 1 for one in others)
            if earlier.size != node.size or old is not None:
                break
            if node.name == "exp" and ratio is None:
                ratio = node
            elif node.name in ("max", "min", "clamp"):
                clip = clip or node
            elif node.name in ("sub", "add") and (is_by_row or node.size == 1) and (ratio or clip):
                old = others[0]
            elif not (
                node.is_reshape or node.name in ("neg", "transpose") or (node.name in ("mul", "div") and not is_by_row)
            ):
                break
            node = earlier
        while node.layer is None and (node.is_reshape or node.name == "neg") and node.grad:
            node = node.inputs[0]
        ids = self._rows.ids_of(node)
        if not node.grad or ids is None or not (sign := sign_of_log_probs(node)):
            return None
        return Surrogate(node, sign, chosen_rows(ids), ratio, old, clip=clip)

    # Critics

    def _regressions(self) -> list[Regression]:
        in_densities = set(own_part(*(one.log_probs for one in self.surrogates)))
        found: list[Regression] = []
        for node in self.nodes:
            error = _squared(node) or (node.inputs[0] if node.name == "abs" else None)
            if error is None or node in in_densities or not (error.grad and error.is_learned) or node.layer is not None:
                continue
            if (new := self._regression_of(_unscaled(error))) is None:
                continue
            same = next((one for one in found if one.heads == new.heads and _share_a_part(one, new)), None)
            if same is None:
                found.append(new)
            elif new.errors[0] not in same.errors:
                same.errors += new.errors
        return found

    def _regression_of(self, error: Node) -> Regression | None:
        """Take an error apart into a prediction and its target, if it has one number of each for a row."""
        if error.name not in ("add", "sub") or error.layer is not None or (ids := self._rows.ids_of(error)) is None:
            return None
        parts = list(_summands(error, 1, is_whole=True))
        learned = [(sign, part) for sign, part in parts if part.grad]
        # A target with a gradient has a discount or a mask on the way from its network, and the prediction has none.
        sign, prediction = min(learned, key=lambda pair: _is_weighted(pair[1]))
        target = [(-sign * own, part) for own, part in parts if part is not prediction]
        if not target or (ids := self._rows.ids_of(prediction)) is None or prediction.size != error.size:
            return None
        inner = inner_axes(ids)  # Several critics may share one target, but each quantile or action has its own.
        if any(np.ptp(np.broadcast_to(part.numbers(), error.shape), axis=inner).any() for _, part in target if inner):
            return None
        if not any(part.is_learned or unbroadcast(part).size >= len(chosen_rows(ids)) for _, part in target):
            return None  # It keeps an output near to a constant.
        if any(self._are_actions(part) or self._is_drawn_around(part, prediction) for _, part in target):
            return None  # It is a Gaussian policy's density.
        return Regression([error], prediction, target, chosen_rows(ids))

    def _is_drawn_around(self, sample: Node, mean: Node) -> bool:
        """Whether one array was made from the other's own output, for the same rows."""
        shares_a_head = sample.grad and not set(heads_behind(sample)).isdisjoint(heads_behind(mean))
        return shares_a_head and np.array_equal(self._rows.ids_of(sample), self._rows.ids_of(mean))  # type: ignore[arg-type]


def sign_of_log_probs(node: Node) -> int:
    """1 if an array with a number for each row holds log-probabilities, -1 if their negatives, and 0 if neither."""
    own = {one for one in own_part(node) if one.is_learned and one.layer is None and one.grad == node.grad}
    # A square inside a logarithm is no Gaussian's: it corrects for a tanh.
    outer = [one for one in ancestors([node], lambda one: one in own and one.name not in LOGARITHMS) if one in own]
    squares, names = [one for one in outer if _squares_a_distance(one)], {one.name for one in own}
    if not squares and node.name in SUMS:  # A sample's density may be worked out from the noise that it was drawn with.
        noise = ancestors([node], lambda one: one.name in (*SUMS, "mul", "neg") or one.is_reshape)
        squares = [one for one in noise if not one.is_learned and _squared(one) is not None and one.size >= node.size]
    if squares and node.name in SUMS:
        return -int(np.sign(gradients(node, as_recorded(squares[0]), through_detach=True)[0].sum()))
    if squares or "tanh" in names or names.isdisjoint(LOGARITHMS) or names.isdisjoint(("exp", "logistic")):
        return 0
    return 1 if (node.value <= ROUNDING).all() else -1 if (node.value >= -ROUNDING).all() else 0


def _as_written(operand: Node) -> Node:
    """An operand before JAX gave it as many axes as the other has."""
    return operand.inputs[0] if operand.name == "broadcast_in_dim" and operand.shape[0] == 1 else operand


def _may_be_advantages(factor: Node, product: Node) -> bool:
    """Whether it has a number of its own for each row, and is no mask."""
    has_rows = unbroadcast(factor).size == product.size and (
        product.size > 1 or factor.operation is not None or not factor.has_ids
    )
    return has_rows and not np.isin(factor.value, (0, 1)).all()


def _squared(node: Node) -> Node | None:
    """The node whose square this one is."""
    if node.operation is None:
        return None
    is_power = node.name == "integer_pow" and node.operation.params["y"] == 2
    is_power |= node.name == "pow" and bool((node.inputs[1].value == 2).all())
    is_product = node.name == "mul" and node.inputs[0] is node.inputs[1]
    return node.inputs[0] if node.name == "square" or is_power or is_product else None


def _squares_a_distance(node: Node) -> bool:
    """Whether it is the square of a difference, which may have been scaled. A variance is a square too."""
    base = _squared(node)
    while base is not None and base.layer is None and (base.is_reshape or base.name in ("div", "mul", "neg")):
        base = next((one for one in base.inputs if unmoved(one).name in ("add", "sub")), base.inputs[0])
    return base is not None and base.layer is None and base.name in ("add", "sub")


def _unscaled(node: Node) -> Node:
    """What an error was before it was reshaped, scaled or masked."""
    while node.layer is None and len(learned := [one for one in node.inputs if one.grad]) == 1:
        is_scaled = node.name in ("mul", "neg", "select_n") or (node.name == "div" and learned[0] is node.inputs[0])
        if not (node.is_reshape or is_scaled) or learned[0].size != node.size:
            break
        node = learned[0]
    return node


def _summands(node: Node, sign: int, is_whole: bool = False) -> Iterator[tuple[int, Node]]:
    """Take a sum apart, as far as it mixes a gradient with each row's own data."""
    has_data = any(not one.grad and unbroadcast(one).size == node.size for one in node.inputs)
    if node.name in SIGNS and node.grad and node.layer is None and (is_whole or has_data):
        for own, part in zip(SIGNS[node.name], node.inputs, strict=True):
            yield from _summands(part, sign * own)
    else:
        yield sign, node


def _is_weighted(node: Node) -> bool:
    """Whether a product lies between this array of one number for each row, and its network."""
    return any(one.name == "mul" and one.size == node.size for one in own_part(node) if one.layer is None and one.grad)


def _share_a_part(first: Regression, second: Regression) -> bool:
    return not {part for _, part in first.target}.isdisjoint(part for _, part in second.target)


def stages_of(numbers: Node) -> tuple[list[tuple[Node, Node]], Node]:
    """Go back through the shuffles of some advantages or targets, and through each scale, shift or clip of them all.

    Returns each such change as its result and its input, the latest first; and the operation that computed them.
    """
    changes, node = [], numbers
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
