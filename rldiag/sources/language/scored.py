"""Find, by their numbers, the tensors in which a loss holds its tokens' log-probabilities."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch

from rldiag.evidence.arrays import Array
from rldiag.evidence.completions import SAMPLED
from rldiag.infer.language.token_rows import TokenRow
from rldiag.sources.language.passes import Pass
from rldiag.sources.torch.lifting import LiftedGraph
from rldiag.sources.torch.nodes import Node
from rldiag.sources.torch.replay import NotReplayable

Form = Literal["logarithm", "negative", "probability"]
AS_LOGARITHM: dict[Form, Callable[[Array], Array]] = {
    "logarithm": lambda numbers: numbers,
    "negative": np.negative,
    "probability": lambda numbers: np.log(np.maximum(numbers, np.finfo(float).tiny)),
}
MAX_OFFSETS = 4  # of one tensor, that are tried
CERTAIN = 1e-3  # a log-probability this near 0 may pass no gradient on, and an ignored label's is 0
CLEARLY_BETTER = 3  # times the error of the best offset, that any other must have


class Holder(NamedTuple):
    """A tensor with a row for each of a pass's rows. Its column 0 is for the token in the pass's column `offset`."""

    node: Node
    form: Form
    offset: int


@dataclass
class Scored:
    """The tensors of log-probabilities in one loss. Laid end to end, their n numbers are its cells."""

    graph: LiftedGraph
    forms: dict[Node, Form] = field(default_factory=dict)
    rows: list[TokenRow] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(node.size for node in self.forms)

    def log_probs(self) -> Array:
        """The (n,) log-probabilities in all the tensors, end to end."""
        return np.concatenate([AS_LOGARITHM[form](node.numbers().ravel()) for node, form in self.forms.items()])

    def shifted(self, shifts: torch.Tensor) -> dict[Node, torch.Tensor]:
        """The tensors, with (n,) numbers added to their log-probabilities."""
        parts, tensors = shifts.split([node.size for node in self.forms]), {}
        for (node, form), part in zip(self.forms.items(), parts, strict=True):
            recorded, shift = self.graph.recorded(node), part.reshape(node.shape).to(node.device)
            sign = -1 if form == "negative" else 1
            tensors[node] = recorded * shift.exp() if form == "probability" else recorded + sign * shift
        return tensors

    def free_nodes(self, since_pass: int = 0) -> Iterator[Node]:
        """Yield the loss's tensors, earliest first, that are not known log-probabilities or computed from those."""
        taken = {*self.forms, *self.graph.after(*self.forms)}
        free = [node for node in self.graph.nodes if node.grad and node not in taken and node.version >= since_pass]
        yield from sorted(free, key=lambda node: node.version)

    def holder_of(
        self,
        forward: Pass,
        rows: Array,
        columns: Array,
        numbers: Array,
        tolerance: float,
        reached: Array | None = None,
    ) -> Holder | None:
        """Find the tensor that comes nearest to these (P,) numbers, for the tokens at these rows and columns of a pass.

        `reached` is (B, L + 2): the tokens whose logits got a gradient. The loss can't have pushed any other.
        """
        found: list[tuple[float, Holder]] = []
        for node in self.free_nodes(forward.number):
            if found and node.version > found[0][1].node.version:  # It is a later pass's.
                break
            fits = (fit for fit in _fits(node, forward, rows, columns, numbers) if fit[0] <= tolerance)
            found += [(error, one) for error, one in fits if reached is None or self._pushes_only(one, reached)]
        if not found:
            return None
        # A probability counts only if the loss never takes its logarithm.
        error, best = min(found, key=lambda fit: (fit[1].form == "probability", fit[0]))
        rivals = [other for other, one in found if one.node is best.node and one.offset != best.offset]
        return best if all(other > CLEARLY_BETTER * error for other in rivals) else None

    def push_on(self, node: Node) -> Array:
        """Minus the loss's gradient at one of its tensors, in that tensor's shape."""
        return -self.graph.replay_from([node]).gradients(self.graph.nodes[-1], [node])[0]

    def _pushes_only(self, holder: Holder, reached: Array) -> bool:
        """Whether, laid over the pass in this way, the tensor is pushed only at tokens whose logits got a gradient."""
        node = holder.node
        try:
            pushes = self.push_on(node)
        except NotReplayable:
            return True  # That is reported later.
        is_pushed = ((pushes != 0) & (np.abs(node.numbers()) > CERTAIN)).reshape(len(reached), -1)
        return not (is_pushed & ~reached[:, holder.offset :][:, : is_pushed.shape[1]]).any()

    def add(self, forward: Pass, holder: Holder, reached: Array | None = None) -> None:
        """Tell each token of a pass which cell is its own. `reached` is as for `holder_of`."""
        assert forward.rows is not None
        width, first, numbers = holder.node.size // len(forward.ids), self.size, holder.node.numbers().ravel()
        for row in forward.rows:
            places = row.begin + np.arange(len(row.tokens))
            columns = places - holder.offset
            cells = row.row * width + columns.clip(0, width - 1)
            # A label that is ignored, as by `cross_entropy`, leaves a 0 that passes no gradient on.
            is_ignored = (numbers[cells] == 0) & (reached is None or ~reached[row.row, places])
            row.cells = np.where((columns >= 0) & (columns < width) & ~is_ignored, first + cells, -1)
        self.forms[holder.node] = holder.form
        self.rows += forward.rows

    def add_by_completion(self, rows: Sequence[TokenRow], tolerance: float) -> None:
        """Look for a tensor for each completion, that begins with the log-probabilities with which it was sampled."""
        free = [node for node in self.free_nodes() if node.size == max(node.shape, default=1)]
        # The longest go first, since a short one may begin as another does.
        for row in sorted(rows, key=lambda row: -(row.roles >= SAMPLED).sum()):
            places = np.flatnonzero(row.roles >= SAMPLED)
            sizes = range(len(places), len(row.tokens) - places[0] + 2) if len(places) else ()
            fitting = (node for node in free if node.size in sizes and node not in self.forms)
            if found := _first_with(fitting, np.arange(len(places)), row.draws["log_prob"][places], tolerance):
                own = row.cells[places[0] : places[0] + found[0].size]  # The row may lack its last token.
                own[:] = self.size + np.arange(len(own))
                self._take(*found, free)
                self.rows.append(row)

    def add_by_draw(self, rows: Sequence[TokenRow], tolerance: float) -> None:
        """Look for a tensor for each draw of a batch that was sampled with gradients: one number for each row."""
        free = [node for node in self.free_nodes() if node.size == len(rows)]
        for column in range(len(rows[0].tokens)):
            sampled = np.array([row.draws["log_prob"][column] for row in rows])
            known = np.flatnonzero(np.isfinite(sampled))
            if len(known) and (found := _first_with(iter(free), known, sampled[known], tolerance)):
                for place, row in enumerate(rows):
                    row.cells[column] = self.size + place
                self._take(*found, free)
        self.rows += [row for row in rows if (row.cells >= 0).any()]

    def _take(self, node: Node, form: Form, free: list[Node]) -> None:
        self.forms[node] = form
        used = {node, *self.graph.after(node)}
        free[:] = [other for other in free if other not in used]


def _fits(node: Node, forward: Pass, rows: Array, columns: Array, numbers: Array) -> Iterator[tuple[float, Holder]]:
    """Yield the greatest error of each way to lay a tensor over a pass."""
    batch, length = forward.ids.shape
    width = node.size // batch
    if node.size % batch or width > length + 1 or (len(node.shape) > 1 and node.shape[0] == 1 < batch):
        return
    offsets = np.arange(max(0, columns.max() - width + 1), min(columns.min(), length + 1 - width) + 1)
    for form, as_logarithm in AS_LOGARITHM.items() if len(offsets) else ():
        table = as_logarithm(node.numbers().reshape(batch, width))
        errors = np.nan_to_num(np.abs(table[rows, columns - offsets[:, None]] - numbers), nan=np.inf).max(axis=1)
        for place in np.argsort(errors)[:MAX_OFFSETS]:
            yield float(errors[place]), Holder(node, form, int(offsets[place]))


def _first_with(nodes: Iterator[Node], cells: Array, log_probs: Array, tolerance: float) -> tuple[Node, Form] | None:
    """Find the first tensor that has these log-probabilities at these cells, and the form in which it has them."""
    for node in nodes:
        for form, as_logarithm in AS_LOGARITHM.items():
            if np.abs(as_logarithm(node.numbers().ravel()[cells]) - log_probs).max() <= tolerance:
                return node, form
    return None
