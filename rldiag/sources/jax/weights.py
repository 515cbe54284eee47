"""Follow a JAX learner's weights: which way a step moves them, whether they move, and whether they stay finite."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rldiag.evidence.updates import Finiteness, TargetNetwork, Weight, Weights
from rldiag.sources.jax.lifting import between, evaluate
from rldiag.sources.jax.nodes import JaxNode, ancestors, unmoved

# Gradients may be gathered over several losses before a step, so only this many show that no step comes.
MIN_STILL_LOSSES = 48
MIN_SPAN = 0.1  # of the run; in a warm-up, the program may compute steps and not take them
COPY_UNSEEN = "it may be copied at a longer interval, by code that rldiag doesn't read"


class StepDirection:
    """Follows one loss's gradients into the step. `sign` is then 1 for a step down the loss, and -1 for one up."""

    def __init__(self) -> None:
        self.sign = 0
        self.gradients: dict[JaxNode, JaxNode] = {}  # by the node of the weights, as the program had them

    def look_at(self, total: JaxNode) -> bool:
        """Whether this sum adds a step to weights. If so, compare that with the step for the opposite gradient.

        Momentum is the same in both, so it can't mislead.
        """
        weights, change = total.inputs if unmoved(total.inputs[0]) in self.gradients else total.inputs[::-1]
        gradient = self.gradients.get(unmoved(weights))
        if gradient is None or total.shape != gradient.shape or not between([gradient], total):
            return False
        way = -1 if total.name == "sub" and change is total.inputs[1] else 1
        moved = way * (change.numbers() - evaluate(change, {gradient: -gradient.value}))
        self.sign = -int(np.sign(np.nan_to_num(np.vdot(moved, gradient.numbers()))))
        return True


@dataclass
class TrainedWeights:
    """The weights that one line of the program takes gradients for."""

    shapes: list[tuple[int, ...]]
    checksum: int  # at the first loss
    first_update: int
    losses: int = 0  # with a gradient
    updates: int = 0  # from the first that was traced to the last
    changed: bool = False


@dataclass
class Bootstrapping:
    """The last layer of a network that next values come from."""

    checksum: int
    first_update: int
    updates: int = 0  # from the first that was traced to the last
    is_online: bool = True  # it has always had the weights of a layer that was being fitted
    changed: bool = False


@dataclass
class WeightHistory:
    """What the traced losses showed of the weights, over a whole run."""

    is_bootstrapped: bool = False  # the targets were confirmed to bootstrap
    _trained: dict[tuple[str | None, Hashable], TrainedWeights] = field(default_factory=dict)  # by line and shapes
    _bootstraps: dict[tuple[str | None, int], Bootstrapping] = field(default_factory=dict)
    _finiteness: Finiteness = field(default_factory=lambda: Finiteness(0))
    _suspect: Finiteness | None = None  # a loss or a gradient that isn't finite, whose step may yet be skipped

    def note_loss(
        self,
        line: str | None,
        weights: Sequence[JaxNode],
        loss: JaxNode,
        gradients: Sequence[JaxNode],
        step: int,
        update: int,
    ) -> None:
        checksum = hash(b"".join(one.value.tobytes() for one in weights))
        shapes = [one.shape for one in weights]
        trained = self._trained.setdefault((line, tuple(shapes)), TrainedWeights(shapes, checksum, update))
        trained.changed |= checksum != trained.checksum
        trained.losses += any(one.value.any() for one in gradients)
        trained.updates = update - trained.first_update
        self._look_for_nans(line, weights, loss, gradients, step)

    def note_bootstrap(
        self, heads: Sequence[JaxNode], fitted: Sequence[JaxNode], location: str | None, update: int
    ) -> None:
        online = {head.layer.checksum for head in fitted if head.layer}
        for place, call in enumerate(head.layer for head in heads if head.layer):
            network = self._bootstraps.setdefault((location, place), Bootstrapping(call.checksum, update))
            network.updates = update - network.first_update
            network.is_online &= call.checksum in online
            network.changed |= call.checksum != network.checksum

    def _look_for_nans(
        self, line: str | None, weights: Sequence[JaxNode], loss: JaxNode, gradients: Sequence[JaxNode], step: int
    ) -> None:
        seen = self._finiteness
        seen.looked_at += 1
        if seen.entered is not None:
            return
        if not all(map(_is_finite, weights)):
            unseen = Finiteness(0, "gradient", step, "an update that wasn't replayed left NaNs in the weights", line)
            self._finiteness = self._suspect or unseen
            self._finiteness.looked_at = seen.looked_at
        elif not _is_finite(loss):
            behind = ancestors([loss], lambda node: not _is_finite(node))
            first = next((node for node in behind if np.isnan(node.numbers()).any()), loss)
            what = f"{first.name} gives NaN" if first.inputs else "a NaN is among the numbers that the loss was given"
            self._suspect = self._suspect or Finiteness(0, "loss", step, what, first.location())
        elif not all(map(_is_finite, gradients)):
            self._suspect = self._suspect or Finiteness(0, "gradient", step, "a finite loss has a NaN gradient", line)
        else:
            self._suspect = None

    def finiteness(self) -> Finiteness:
        return self._finiteness

    def evidence(self, updates: int, finished: bool, interval_to_come: int | None) -> Iterator[Weights | TargetNetwork]:
        """What became of the weights, after so many updates."""
        weights = []
        for (line, _), trained in self._trained.items():
            is_judged = (
                max(trained.losses, trained.updates) >= MIN_STILL_LOSSES and trained.updates >= MIN_SPAN * updates
            )
            gradients = max(trained.losses, MIN_STILL_LOSSES) if is_judged and trained.losses else 0
            weights += [
                Weight(f"a {shape} array", True, False, gradients, None, False, trained.changed, line)
                for shape in trained.shapes
            ]
        yield Weights(weights, [], self._finiteness.looked_at, is_functional=True)
        for (line, _), one in self._bootstraps.items() if self.is_bootstrapped else ():
            yield TargetNetwork(
                one.updates,
                finished,
                one.is_online,
                one.changed,
                None,
                interval_to_come,
                line,
                copy_to_come=COPY_UNSEEN,
            )


def _is_finite(node: JaxNode) -> bool:
    return not node.is_float or bool(np.isfinite(node.value).all())
