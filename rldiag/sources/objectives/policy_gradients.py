"""Try a policy's loss at other probabilities of its actions: how hard is each pushed, and where does the push stop?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rldiag.evidence.arrays import Array
from rldiag.evidence.objectives import PolicyGradient
from rldiag.infer.surrogates import MAX_ROWS, SMALL_SHIFT, swept
from rldiag.sources.objectives.log_probs import ScoredRows
from rldiag.sources.torch import operations as ops
from rldiag.sources.torch.lifting import LiftedGraph, Replay
from rldiag.sources.torch.losses import TracedTerm
from rldiag.sources.torch.nodes import Node, ancestors, since_last_layer, unshaped

MAX_PROBABILITY = 0.99


@dataclass
class Surrogate:
    """The part of a loss between the log-probabilities of some rows and their products with the advantages."""

    graph: LiftedGraph
    loss: Node
    scored: ScoredRows
    terms: Sequence[TracedTerm]  # all that weight a log-probability in this loss

    def __post_init__(self) -> None:
        after = {*self.scored.nodes, *self.graph.after(*self.scored.nodes)}
        own = [one for term in self.terms for one in (term, *term.twins) if one.output in after and _is_weighting(one)]
        later = set(self.graph.after(*(term.at for term in own)))
        self.terms = [term for term in own if term.at not in later]  # A later factor is a mask or a sample's weight.
        self.products = list(dict.fromkeys(term.at for term in self.terms))
        before = set(since_last_layer(*(term.output for term in self.terms))) if self.terms else after
        self._between = [node for node in self.graph.nodes if node.grad and node in after and node in before]
        self.ratios = self._ratio_nodes()

    def _ratio_nodes(self) -> list[Node]:
        """For each scoring, the last exponential or quotient that the loss makes of it row by row, if any."""
        found: dict[bytes, Node] = {}
        clamped = set(self.graph.after(*(node for node in self._between if node.operation == "clamp")))
        # The clip may come before the exponential, and then the other branch has the plain ratio.
        for node in sorted(self._between, key=lambda node: node not in clamped):
            is_quotient = node.operation == "div" and len(node.inputs) == 2 and node.inputs[1].size == node.size
            is_of_probabilities = node.inputs[0].value is not None and bool((node.inputs[0].value > 0).all())
            is_ratio = node.operation == "exp" or (is_quotient and is_of_probabilities and not node.inputs[1].grad)
            if is_ratio and node.rows is not None and node.value is not None:
                found[node.rows.tobytes()] = node
        return list(found.values())

    @property
    def _takes_logarithm(self) -> bool:
        return any(node.operation in ("log", "log2", "log10", "xlogy") for node in self._between)

    @property
    def _has_old(self) -> bool:
        """Whether numbers with no gradient, one for each row, join the log-probabilities on their way to the ratio."""
        steps = set(self._between).intersection(since_last_layer(*self.ratios)).difference(self.scored.nodes)
        joins = (node for node in steps if node.operation in ("sub", "div"))
        return any(not part.grad and part.size == node.size for node in joins for part in node.inputs)

    def _by_row(self, ids: Sequence[Array], numbers: Sequence[Array]) -> Array:
        """(B,) the numbers of these rows, in the order of the scored ones; NaN for any that is missing."""
        by_id = dict(zip(np.concatenate(ids).tolist(), np.concatenate(numbers).tolist(), strict=True))
        return np.array([by_id.get(row, np.nan) for row in self.scored.ids.tolist()])

    def _log_ratios(self, replay: Replay) -> Array:
        """(B,) of each row's first cell, which is the one that a shift moves."""
        firsts = [replay.numbers(node).reshape(len(node.ids), -1)[:, 0] for node in self.ratios]
        return np.log(np.maximum(self._by_row([node.ids for node in self.ratios], firsts), np.finfo(np.float32).tiny))

    def _shifted(self, shifts: Array | float, is_mirrored: bool = False) -> tuple[Replay, torch.Tensor]:
        numbers = np.nan_to_num(np.broadcast_to(shifts, len(self.scored.ids)))
        tensor = torch.tensor(numbers, dtype=torch.float32, device=self.scored.nodes[0].device, requires_grad=True)
        given = self.scored.shifted(self.graph, tensor)
        if is_mirrored:
            given |= {term.sources[0]: -self.graph.recorded(term.sources[0]) for term in self.terms}
        return self.graph.replay(given), tensor

    def pushes(self, shifts: Array | float = 0.0, is_mirrored: bool = False) -> Array:
        """(B,) minus the loss's gradient at the shifted log-probabilities; through the products alone, if any.

        If it `is_mirrored`, each advantage has the other sign.
        """
        replay, tensor = self._shifted(shifts, is_mirrored)
        return -replay.gradients(self.loss, [tensor], via=self.products or None)[0]

    def read(self) -> PolicyGradient:
        """Sweep the ratio. Call it only if there are `terms`."""
        log_probs, (log_ratios, slope), (factors, other_factors) = self.scored.values(), self._ratio(), self._factors()
        # A batch whose advantages all have one sign shows only one side of a clip, so it is tried with the other too.
        is_one_sided = not ((factors > 0).any() and (factors < 0).any())
        mirrors = [False, True] if is_one_sided and len(self._branches()) == 2 and other_factors is None else [False]

        def pushes_at(ratio: float) -> Array:
            shifts = np.full(len(log_probs), np.log(ratio))
            if log_ratios is not None and slope > 0:
                shifts = (shifts - log_ratios) / slope
            # A program may clamp a probability below 1, only to guard a logarithm. That would look like a clip.
            is_possible = (log_probs + shifts < np.log(MAX_PROBABILITY)) | (self.scored.first.form != "probability")
            sides = [np.where(is_possible, self.pushes(shifts, mirror), np.nan) for mirror in mirrors]
            return np.concatenate([side[:MAX_ROWS] for side in sides])

        def for_each_side(numbers: Array, mirrored: Array) -> Array:
            return np.concatenate([side[:MAX_ROWS] for side in (numbers, mirrored)[: len(mirrors)]])

        by_ratio, counted = swept(pushes_at), self._counted_rows()
        clips = [node for node in self._between if node.operation == "clamp"] + self._extremes()
        return PolicyGradient(
            location=self.products[0].site.location(),
            ratios=np.array(list(by_ratio)),
            pushes=np.array(list(by_ratio.values())),
            factors=for_each_side(factors, -factors),
            other_factors=None if other_factors is None else other_factors[:MAX_ROWS],
            log_probs=for_each_side(log_probs, log_probs),
            log_ratios=None if log_ratios is None else for_each_side(log_ratios, log_ratios),
            counted=None if counted is None else for_each_side(counted, counted),
            ratio_slope=slope,
            has_old=self._has_old,
            ratio_at=self.ratios[0].site.location() if self.ratios else None,
            clip_at=clips[-1].site.location() if clips else None,
        )

    def _ratio(self) -> tuple[Array | None, float]:
        """(B,) the logarithms of what the loss takes for ratios, and their slope against the log-probabilities."""
        if self.ratios:
            low, high = (self._log_ratios(self._shifted(shift)[0]) for shift in (0.0, SMALL_SHIFT))
            return low, round(float(np.nanmedian(high - low) / SMALL_SHIFT), 3)
        if self.scored.first.form == "probability" and not self._takes_logarithm:
            return self.scored.values(), 1.0
        return None, 0.0

    def _has_unweighted_branch(self, product: Node) -> bool:
        """Whether the minimum's other input follows the ratio too, and is multiplied by no advantage."""
        after, weighted = set(self.graph.after(*self.scored.nodes)), set(self.graph.after(*self.products))
        others = [unshaped(part) for part in self._extremes()[0].inputs if unshaped(part) is not product]
        return any(
            part.grad and part in after and part not in weighted and not _meets_data(part, after) for part in others
        )

    def _counted_rows(self) -> Array | None:
        """(B,) the rows of a minimum's result that the loss uses, and doesn't mask; None if there is no minimum."""
        extreme = next(iter(self._extremes()), None)
        if extreme is None or extreme.rows is None or extreme.width != 1:
            return None
        (slopes,) = self.graph.replay_from([extreme]).gradients(self.loss, [extreme])
        return np.nan_to_num(self._by_row([extreme.ids], [slopes.ravel()])) != 0

    def _branches(self) -> list[TracedTerm]:
        """The terms whose products a minimum or a maximum takes as they are."""
        inputs = {unshaped(part) for extreme in self._extremes() for part in extreme.inputs}
        return [term for term in self.terms if term.at in inputs and term.sources]

    def _extremes(self) -> list[Node]:
        """The minima and maxima that choose between the products."""
        return [node for node in self.graph.after(*self.products) if node.operation in ops.EXTREMES][:1]

    def _factors(self) -> tuple[Array, Array | None]:
        """(B,) the first product's factors; and those of the other branch of a minimum, if they differ."""
        own = [term for term in self.terms if term.at.site == self.terms[0].at.site]
        factors = self._by_row([term.ids for term in own], [term.numbers for term in own])
        branches = self._branches()
        for numbers in (self._by_row([term.ids], [term.numbers]) for term in branches if len(branches) == 2):
            if not np.allclose(numbers, factors, rtol=1e-4, atol=0, equal_nan=True):
                return factors, numbers
        if len(branches) == 1 and self._has_unweighted_branch(branches[0].at):
            return factors, np.ones(len(factors))
        return factors, None


def _meets_data(node: Node, after: set[Node]) -> bool:
    """Whether a product or a choice with some row's own numbers lies between the ratio and this node."""
    between = ancestors([node], lambda part: part in after and part.operation != "exp")
    return any(part.operation in ("mul", "where") and any(one not in after for one in part.inputs) for part in between)


def _is_weighting(term: TracedTerm) -> bool:
    """Whether its factors could be advantages, and aren't a mask or one coefficient for all rows."""
    if len(term.numbers) == 1:
        return abs(term.numbers[0]) != 1 or bool(term.sources)
    return not np.isin(term.numbers, (0, 1)).all()
