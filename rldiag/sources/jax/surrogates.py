"""Find where a loss multiplies the log-probabilities of actions, or their ratio, by advantages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.sources.jax.lifting import as_recorded, gradients
from rldiag.sources.jax.nodes import JaxNode, ancestors, base_of_square, heads_behind, own_part, unbroadcast, unmoved
from rldiag.sources.jax.rows import RowIds, chosen_rows, inner_axes

LOGARITHMS, SUMS, CLIPS = ("log", "log1p"), ("add", "sub", "reduce_sum"), ("max", "min", "clamp")
ROUNDING = 1e-6  # of the log-probability of an action that is certain


@dataclass(eq=False)
class PolicyTerm:
    """The log-probabilities of some actions, and their products with the advantages: two, if the ratio is clipped."""

    log_probs: JaxNode
    sign: int  # -1 if that node holds their negatives
    rows: Array  # (B,) places in a flat copy of it
    ratio: JaxNode | None = None
    old: JaxNode | None = None  # the stored log-probabilities, in the ratio
    clip: JaxNode | None = None
    products: list[JaxNode] = field(default_factory=list)
    factors: list[JaxNode] = field(default_factory=list)  # of each product

    @property
    def heads(self) -> list[JaxNode]:
        return [head for head in heads_behind(self.log_probs) if head.grad]

    @property
    def is_gaussian(self) -> bool:
        return any(node.grad and node.is_learned and base_of_square(node) for node in own_part(self.log_probs))


def find_surrogates(nodes: Sequence[JaxNode], rows: RowIds) -> list[PolicyTerm]:
    """Find a loss's policy-gradient terms. `nodes` are the loss's arrays, earliest first."""
    found: dict[JaxNode, PolicyTerm] = {}
    weighted: set[JaxNode] = set()  # A later factor is a mask, or a sample's weight.
    for node in nodes:
        if not weighted.isdisjoint(node.inputs):
            weighted.add(node)
        elif node.name == "mul" and node.grad and (ids := rows.ids_of(node)) is not None and not inner_axes(ids):
            for score, factor in (node.inputs, node.inputs[::-1]):
                if _may_be_advantages(factor, node) and (new := _surrogate_behind(score, rows)) is not None:
                    surrogate = found.setdefault(new.log_probs, new)
                    surrogate.products.append(node)
                    surrogate.factors.append(factor)
                    surrogate.clip = new.clip or surrogate.clip
                    weighted.add(node)
                    break
    return list(found.values())


def _may_be_advantages(factor: JaxNode, product: JaxNode) -> bool:
    """Whether a product's factor could be advantages: one number for each row, and not a 0/1 mask."""
    is_constant = factor.operation is None and not factor.shape
    return unbroadcast(factor).size == product.size and not is_constant and not np.isin(factor.value, (0, 1)).all()


def _surrogate_behind(node: JaxNode, rows: RowIds) -> PolicyTerm | None:
    """Go back through any clip, scale and ratio, and see whether log-probabilities are behind these numbers."""
    ratio = old = clip = None
    while old is None and node.layer is None and len(learned := [one for one in node.inputs if one.grad]) == 1:
        (earlier,), others = learned, [one for one in node.inputs if not one.grad]
        has_data = any(unbroadcast(one).size == node.size > 1 for one in others)
        is_scaled = node.name == "neg" or (node.name in ("mul", "div") and not has_data)
        if earlier.size != node.size or not node.grad:
            break
        if node.name == "exp" and ratio is None:
            ratio = node
        elif node.name in CLIPS:
            clip = clip or node
        elif node.name in ("sub", "add") and (has_data or node.size == 1) and (ratio or clip):
            old = others[0]
        elif not (is_scaled or node.is_reshape or node.name == "transpose"):
            break
        node = earlier
    while node.layer is None and node.grad and (node.is_reshape or node.name == "neg"):
        node = node.inputs[0]
    if not node.grad or (ids := rows.ids_of(node)) is None or not (sign := sign_of_log_probs(node)):
        return None
    return PolicyTerm(node, sign, chosen_rows(ids), ratio, old, clip)


def sign_of_log_probs(node: JaxNode) -> int:
    """1 if an array with a number for each row holds log-probabilities, -1 if their negatives, and 0 if neither."""
    own = {one for one in own_part(node) if one.is_learned and one.layer is None and one.grad == node.grad}
    if (square := _gaussians_square(node, own)) is not None:  # A density falls as that grows.
        (slopes,) = gradients(node, as_recorded(square), through_detach=True)
        return -int(np.sign(slopes.sum())) if node.name in SUMS else 0
    names = {one.name for one in own}
    is_of_a_softmax = not (names.isdisjoint(LOGARITHMS) or names.isdisjoint(("exp", "logistic")) or "tanh" in names)
    if is_of_a_softmax and (node.value <= ROUNDING).all():
        return 1
    return -1 if is_of_a_softmax and (node.value >= -ROUNDING).all() else 0


def _gaussians_square(density: JaxNode, own: set[JaxNode]) -> JaxNode | None:
    """The square of an action's distance from the mean, or of the noise that it was drawn with.

    `own` are the nodes between the density and its network. A square inside a logarithm only corrects for a tanh.
    """
    outer = ancestors([density], lambda one: one in own and one.name not in LOGARITHMS)
    summands = ancestors([density], lambda one: one.name in (*SUMS, "mul", "neg") or one.is_reshape)
    distances = [one for one in outer if one in own and _squares_a_distance(one)]
    noises = [one for one in summands if not one.is_learned and one.size >= density.size and base_of_square(one)]
    return next(iter(distances or (noises if density.name in SUMS else ())), None)


def _squares_a_distance(node: JaxNode) -> bool:
    """Whether an array is ((a - b) / scale)², as in a Gaussian's density, and not a plain square like a variance."""
    base = base_of_square(node)
    while base is not None and base.layer is None and (base.is_reshape or base.name in ("div", "mul", "neg")):
        base = next((one for one in base.inputs if unmoved(one).name in ("add", "sub")), base.inputs[0])
    return base is not None and base.layer is None and base.name in ("add", "sub")
