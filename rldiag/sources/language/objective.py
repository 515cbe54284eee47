"""Experiment on a language model's loss, as a function of the n log-probabilities that it holds.

The advantages are the stored numbers that those are multiplied by. With all of them made one size, the gradient shows
each token's mask and weight. With all of them 0, it shows the other terms, such as a KL.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from rldiag.evidence.arrays import Array
from rldiag.evidence.completions import SideTerm
from rldiag.evidence.objectives import PolicyGradient
from rldiag.evidence.updates import Crossing
from rldiag.infer.surrogates import SMALL_SHIFT, swept
from rldiag.sources.language.scored import Scored
from rldiag.sources.torch import operations as ops
from rldiag.sources.torch.lifting import Replay
from rldiag.sources.torch.loss_forms import crossed_shapes
from rldiag.sources.torch.nodes import Node, ancestors

Change = Callable[[torch.Tensor], torch.Tensor]  # of the advantages
TINY = 2.0**-10  # an advantage that leaves every comparison with a stored number as it was
SIDE_SHIFTS = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
NEGLIGIBLE = 1e-7  # a push, in units of the advantage


class Objective:
    """Replays a loss from its log-probabilities on, with other advantages and ratios, and measures the gradient."""

    def __init__(self, loss: Node, scored: Scored) -> None:
        self._loss, self._scored, self._graph = loss, scored, scored.graph
        self._after = scored.graph.after(*scored.forms)
        self.products = self._products()  # each with the stored numbers that it multiplies by
        before = set(ancestors(self.products))
        self._between = [node for node in self._after if node in before and node not in self.products]
        self._ratios = self._ratio_nodes()

    def _products(self) -> dict[Node, Node]:
        """Find where the loss first multiplies by advantages: each multiplication, with its tensor of advantages.

        Advantages are told from masks and averaging weights by their numbers: only they have both signs.
        """
        stored = {
            node: part for node in self._after if node.operation == "mul" for part in node.inputs if not part.grad
        }
        signed = {node.site for node, part in stored.items() if (part.numbers() < 0).any()}
        graded = {node.site for node, part in stored.items() if not np.isin(part.numbers(), (0, 1)).all()}
        rows = len(self._scored.rows)
        by_row = {node.site for node, part in stored.items() if part.size == rows and part.dtype.is_floating_point}
        chosen = [node for node in stored if node.site in (signed or graded or by_row)]
        later = set(self._graph.after(*chosen))
        return {node: stored[node] for node in chosen if node not in later}

    @cached_property
    def _advantages(self) -> list[Node]:
        """The tensors of advantages that an experiment replaces: in the products, and as operands of a min or max."""
        own = {part.numbers().tobytes() for part in self.products.values()}
        bounds = (part for node in self._after if node.operation in ops.EXTREMES for part in node.inputs)
        return [*self.products.values(), *(one for one in bounds if not one.grad and one.numbers().tobytes() in own)]

    def _ratio_nodes(self) -> list[Node]:
        """Find the probability ratios: the last exponentials or quotients before the advantages, best unclipped."""
        clamped = set(self._graph.after(*(node for node in self._between if node.operation == "clamp")))
        ratios = [node for node in self._between if node.operation == "exp" or _is_quotient_of_probabilities(node)]
        ratios = [node for node in ratios if node not in clamped] or ratios
        return [node for node in ratios if node.site == ratios[-1].site]

    @property
    def location(self) -> str | None:
        return next(iter(self.products), self._loss).site.location()

    @property
    def mask(self) -> Node | None:
        """The first stored 0s and 1s that set some tokens' terms to 0, or pick the others."""
        stored = (part for node in self._after for part in node.inputs if not part.grad)
        masks = (
            part for part in stored if part.size > len(self._scored.rows) and np.isin(part.numbers(), (0, 1)).all()
        )
        return next(masks, None)

    @property
    def clip_at(self) -> str | None:
        extremes = [node for node in self._graph.after(*self.products) if node.operation in ops.EXTREMES]
        clips = [node for node in self._between if node.operation == "clamp"] + extremes[:1]
        return clips[-1].site.location() if clips else None

    @property
    def has_ratio(self) -> bool:
        return bool(self._ratios)

    @property
    def ratio_at(self) -> str | None:
        return self._ratios[0].site.location() if self._ratios else None

    def crossing(self) -> Crossing | None:
        """The first operation that sets each completion against every other."""
        rows = len(self._scored.rows)
        for node in (*self._between, *self.products):
            shapes = crossed_shapes(node)
            # With as many tokens as rows, a row's advantage meets its tokens in such a shape too, but adds no numbers.
            if shapes and shapes[-1].count(rows) > 1 and node.size > max(part.size for part in node.inputs):
                return Crossing(node.operation, shapes, node.site.location())
        return None

    def other_outputs(self) -> list[Node]:
        """Outputs of a network that reach the loss, but not through the log-probabilities."""
        own = self._scored.forms
        return [
            node for node in ancestors([self._loss], lambda node: node not in own) if node.is_layer and node not in own
        ]

    def _replay(self, shifts: Array | float, change: Change | None, unclamped: bool) -> tuple[Replay, torch.Tensor]:
        tensor = torch.tensor(np.broadcast_to(shifts, self._scored.size), dtype=torch.float32, requires_grad=True)
        given = self._scored.shifted(tensor)
        if change is not None:
            given |= {part: change(self._graph.recorded(part).float()) for part in self._advantages}
        return self._graph.replay(given, unclamped=unclamped), tensor

    def _pushes(self, shifts: Array | float = 0.0, change: Change | None = None, unclamped: bool = True) -> Array:
        """Compute the (n,) pushes of the policy's term, with shifted log-probabilities or changed advantages.

        With no advantages, they are those of the whole loss.
        """
        replay, tensor = self._replay(shifts, change, unclamped)
        return -replay.gradients(self._loss, [tensor], via=list(self.products) or None)[0]

    @cached_property
    def pushes(self) -> Array:
        """The (n,) pushes of the policy's term on the log-probabilities, as if nothing were clipped."""
        return self._pushes()

    @cached_property
    def weights(self) -> Array:
        """(n,) the size of the push that an advantage of 1 would give: 0 for a token that is masked."""
        if not self.products:
            return np.abs(self.pushes)
        return np.abs(self._pushes(change=lambda numbers: torch.where(numbers < 0, -TINY, TINY))) / TINY

    def _shifts(self, cells: Array, amounts: Array | float) -> Array:
        shifts = np.zeros(self._scored.size)
        shifts[cells] = amounts
        return shifts

    def ratios_at(self, cells: Array) -> tuple[Array, Array] | None:
        """(R,) each, for one cell of each of R completions: the logarithm of its ratio, and the slope of that.

        A ratio may be a token's or a whole completion's, so it is found as the number that moves with the cell.
        """
        if not self._ratios:
            return None
        replays = (self._replay(self._shifts(cells, amount), None, True)[0] for amount in (0.0, SMALL_SHIFT))
        low, high = (np.concatenate([replay.numbers(node).ravel() for node in self._ratios]) for replay in replays)
        moved = np.flatnonzero((low != high) & (low > 0) & (high > 0) & np.isfinite(low + high))
        if len(moved) != len(cells):
            return None
        return np.log(low[moved]), np.log(high[moved] / low[moved]) / SMALL_SHIFT

    def sweep(self, cells: Array, advantages: Array, ratios: tuple[Array, Array] | None) -> PolicyGradient:
        """Measure the push on these (R,) cells, one for each completion, at other ratios. `ratios` is `ratios_at`'s."""
        log_ratios, slopes = ratios or (None, np.zeros(len(cells)))
        # Advantages that all have one sign show only one side of a clip, so they are tried with the other too.
        changes: list[Change | None] = [None] if advantages.min() < 0 < advantages.max() else [None, torch.neg]

        def pushes_at(ratio: float) -> Array:
            amounts = np.log(ratio) if log_ratios is None else (np.log(ratio) - log_ratios) / slopes
            shifts = self._shifts(cells, amounts)
            return np.concatenate([self._pushes(shifts, change, unclamped=False)[cells] for change in changes])

        by_ratio, sides = swept(pushes_at), len(changes)
        return PolicyGradient(
            location=self.location,
            ratios=np.array(list(by_ratio)),
            pushes=np.array(list(by_ratio.values())),
            factors=np.concatenate([advantages, -advantages][:sides]),
            other_factors=self._other_factors(advantages),
            log_probs=np.tile(self._scored.log_probs()[cells], sides),
            log_ratios=None if log_ratios is None else np.tile(log_ratios, sides),
            counted=np.ones(sides * len(cells), bool),
            ratio_slope=round(float(np.sign(np.median(slopes)) * np.abs(slopes).max()), 3),
            is_fresh=True,
            has_old=any(_takes_stored_numbers(node) for node in self._between),
            ratio_at=self.ratio_at,
            clip_at=self.clip_at,
        )

    def _other_factors(self, advantages: Array) -> Array | None:
        """Return (R,) ones if one branch of the clip's min or max lacks the advantage; else None."""
        weighted = {*self.products, *self._graph.after(*self.products)}
        of_ratios = {*self._ratios, *self._graph.after(*self._ratios)} - weighted
        for node in weighted:
            if node.operation in ops.EXTREMES and not of_ratios.isdisjoint(node.inputs):
                return np.ones(len(advantages))
        return None

    def side_term(self, cells: Array) -> SideTerm | None:
        """Measure any term beside the policy's, such as a KL, as the push on these (R,) cells at advantages of 0."""
        pushes = []
        for amount in SIDE_SHIFTS if self.products else ():
            replay, tensor = self._replay(self._shifts(cells, amount), torch.zeros_like, True)
            pushes.append(-replay.gradients(self._loss, [tensor])[0][cells] / self.weights[cells])
        if not (np.abs(pushes) > NEGLIGIBLE).any():
            return None
        own = {*self._between, *self.products, *self._graph.after(*self.products)}
        side = [node for node in self._after if node not in own] or [self._loss]
        has_reference = any(map(_takes_stored_numbers, side))
        location = self._graph.joining(side[0], list(self.products)).site.location()
        return SideTerm(
            location=location,
            shifts=SIDE_SHIFTS,
            pushes=np.array(pushes),
            log_probs=self._scored.log_probs()[cells],
            has_reference=has_reference,
        )


def _is_quotient_of_probabilities(node: Node) -> bool:
    if node.operation != "div" or len(node.inputs) < 2 or node.inputs[1].grad or node.inputs[1].size != node.size:
        return False
    return all(part.numbers().min() > 0 and part.numbers().max() <= 1 for part in node.inputs)


def _takes_stored_numbers(node: Node) -> bool:
    """Whether this operation compares log-probabilities with stored ones: the old policy's, or a reference's."""
    stored = (part for part in node.inputs if not part.grad and part.dtype.is_floating_point)
    is_comparison = node.operation in ("sub", "add") or _is_quotient_of_probabilities(node)
    return is_comparison and any(part.size == node.size and part.numbers().any() for part in stored)
