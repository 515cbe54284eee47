"""Try a policy's loss on other probabilities and other values: which way is it pushed, and where does the push stop?"""

from collections.abc import Iterator
from math import prod

import numpy as np
from scipy.special import log_softmax

from rldiag.evidence.arrays import Array
from rldiag.evidence.objectives import ActionUse, ActorObjective, Entropy, LossPart, OtherTerm, PolicyGradient
from rldiag.evidence.rollout import ACROSS_BATCHES, LogProbs, differ
from rldiag.infer.surrogates import MAX_ROWS, SMALL_SHIFT, swept
from rldiag.sources.jax.acting import ActedOutputs
from rldiag.sources.jax.bootstraps import choice_among, count_critics, takes_actions, temperature_in
from rldiag.sources.jax.lifting import as_recorded, between, evaluate, gradients
from rldiag.sources.jax.nodes import JaxNode, ancestors, own_part, unbroadcast
from rldiag.sources.jax.rows import RowIds, by_row
from rldiag.sources.jax.surrogates import PolicyTerm
from rldiag.sources.jax.terms import LossGraph

SAME_SHAPE = 1e-2  # relative: how closely a gradient must follow the entropy's


def read_surrogate(surrogate: PolicyTerm, loss: JaxNode) -> PolicyGradient:
    """Sweep the ratio of the new probability to the old."""
    node, sign, rows, ratio = surrogate.log_probs, surrogate.sign, surrogate.rows[:MAX_ROWS], surrogate.ratio
    log_ratios, slope = None, 0.0
    if ratio is not None:
        low, high = (evaluate(ratio.inputs[0], {node: node.value + sign * shift}).ravel() for shift in (0, SMALL_SHIFT))
        log_ratios, slope = low, round(float(np.median(high - low)) / SMALL_SHIFT, 3)

    def pushes_at(wanted: float) -> Array:
        shifts = (np.log(wanted) - log_ratios) / slope if log_ratios is not None and slope > 0 else np.log(wanted)
        given = {node: (node.numbers().ravel() + sign * shifts).reshape(node.shape)}
        # With the products held still, what is left is the push of other terms, such as an estimate of the entropy.
        held = {product: evaluate(product, given) for product in surrogate.products}
        return -sign * (gradients(loss, given)[0] - gradients(loss, given | held)[0]).ravel()[rows]

    by_ratio = swept(pushes_at)
    factors, *others = (factor.numbers().ravel()[rows] for factor in surrogate.factors)
    return PolicyGradient(
        location=surrogate.products[0].location(),
        ratios=np.array(list(by_ratio)),
        pushes=np.array(list(by_ratio.values())),
        factors=factors,
        other_factors=next((other for other in others if not np.allclose(other, factors, rtol=1e-4, atol=0)), None),
        log_probs=sign * node.numbers().ravel()[rows],
        log_ratios=None if log_ratios is None else log_ratios[rows],
        ratio_slope=slope,
        has_old=surrogate.old is not None,
        ratio_at=None if ratio is None else ratio.location(),
        clip_at=None if surrogate.clip is None else surrogate.clip.location(),
    )


def first_ratio(
    surrogate: PolicyTerm, reading: PolicyGradient, acted: ActedOutputs | None, update: int
) -> LogProbs | None:
    """The stored log-probabilities beside the new, before any step; None if they differ for no reason that was seen."""
    if (
        surrogate.old is None
        or reading.log_ratios is None
        or abs(reading.ratio_slope) != 1
        or reading.is_product_of_probabilities
    ):
        return None
    now = reading.log_probs
    stored = now - reading.ratio_slope * reading.log_ratios
    is_wrong, rows = differ(stored, now, ACROSS_BATCHES), np.arange(len(now))
    if is_wrong.any() and acted is None:
        return None
    # If the network itself gave other outputs as it acted, the mode is to blame, and not the action.
    collecting = stored if not is_wrong.any() or (acted is not None and acted.differs.any()) else now
    training = np.where(is_wrong, now, collecting)
    return LogProbs(update, rows, 0 * rows, stored, collecting, training, rows >= 0, reading.ratio_at, at_loss=True)


def actions_used(output: JaxNode, head: JaxNode, sign: int, rows: RowIds) -> tuple[Array, Array] | None:
    """The (B,) keys of a head's rows, and the column of each that this output rises with the most."""
    ids = rows.ids_of(head)
    if ids is None or head.layer is None or head.layer.width < 2 or output.size * head.layer.width != head.size:
        return None
    slopes = sign * by_row(gradients(output, {head: np.zeros(head.shape)})[0], ids)
    if not ((slopes > 0).sum(axis=1) == 1).all():
        return None
    return rows.facts(by_row(ids, ids)[:, 0]).keys, slopes.argmax(axis=1)


def read_scored_actions(surrogate: PolicyTerm, rows: RowIds) -> Iterator[ActionUse]:
    heads = surrogate.heads
    if (
        len(heads) == 1
        and not surrogate.is_gaussian
        and (used := actions_used(surrogate.log_probs, heads[0], surrogate.sign, rows))
    ):
        yield ActionUse(
            location=surrogate.log_probs.location(), user="policy", is_discrete=True, keys=used[0], used=used[1]
        )


def read_entropy(
    surrogate: PolicyTerm, loss: JaxNode, scale: float, rows: RowIds, seeds: tuple[int, ...]
) -> Iterator[LossPart]:
    """Measure what else pushes a policy, with the products held still. `scale` is the push for an advantage of 1."""
    held, heads = as_recorded(*surrogate.products), surrogate.heads
    if (log_std := _log_std(surrogate)) is not None:
        # Each row's entropy rises by 1 with each log standard deviation.
        node, pushes = log_std, -gradients(loss, as_recorded(log_std) | held)[0].ravel()
        wanted = np.full(len(pushes), surrogate.log_probs.size / prod(seeds))
        pushes, wanted = (one[: len(one) // prod(seeds)] for one in (pushes, wanted))
    elif len(heads) == 1 and not surrogate.is_gaussian and (ids := rows.ids_of(heads[0])) is not None:
        node, logits = heads[0], np.random.default_rng(0).normal(size=heads[0].shape)
        pushes = -by_row(gradients(loss, {node: logits} | held)[0], ids).ravel()
        log_probs = log_softmax(by_row(logits, ids), axis=1)
        entropies = -(np.exp(log_probs) * log_probs).sum(axis=1, keepdims=True)
        wanted = (-np.exp(log_probs) * (log_probs + entropies)).ravel()
    else:
        return
    apart = set(between([node], loss)) - set(own_part(*surrogate.products)) - set(between(surrogate.products, loss))
    location = max(apart, key=lambda one: one.serial, default=loss).location()
    multiple = float(pushes @ wanted / (wanted @ wanted))
    if np.abs(pushes - multiple * wanted).max() <= SAME_SHAPE * np.abs(pushes).max():
        yield Entropy(location=_line_of_sum(apart, loss) or location, coefficient=multiple / scale, place="loss")
    else:
        yield OtherTerm(location=location)


def _line_of_sum(term: set[JaxNode], loss: JaxNode) -> str | None:
    """The line at which the nodes of one term are added to the rest of the loss, and so get their sign."""
    sums = (node for node in own_part(loss) if node not in term and not term.isdisjoint(node.inputs))
    return next((node.location() for node in sums if node.name in ("add", "sub")), None)


def _log_std(surrogate: PolicyTerm) -> JaxNode | None:
    """The weights whose exponential is a Gaussian policy's standard deviation, if that is the same in every state."""
    exponentials = (node for node in own_part(surrogate.log_probs) if node.name == "exp" and not node.is_learned)
    return next((one for node in exponentials if (one := unbroadcast(node.inputs[0])).weight is not None), None)


def read_actor(graph: LossGraph, rows: RowIds) -> Iterator[LossPart]:
    """Read a loss that would train a policy through critics, whose own weights it leaves alone."""
    loss = graph.loss
    heads = [head for head in graph.nodes if head.layer and head.layer.name is None]
    heads = [head for head in heads if head.grad] or list(filter(takes_actions, heads))
    if not heads or len({head.shape for head in heads}) > 1 or (ids := rows.ids_of(heads[0])) is None:
        return
    slopes = gradients(loss, as_recorded(*heads), through_detach=True)
    has_quantiles = heads[0].layer is not None and heads[0].layer.width > 1
    critics, pushes = 1 if has_quantiles else count_critics(heads, rows), np.array([-one.sum() for one in slopes])
    reading = ActorObjective(location=loss.location(), pushes=pushes, critics=critics)
    if not any(one.any() for one in gradients(loss, as_recorded(*heads))) or not heads[0].grad:
        each = np.hstack([by_row(one, ids) for one in slopes]).sum(axis=1)
        if not each.all() or np.ptp(each) > SAME_SHAPE * np.abs(each).max():
            return  # The values only weight something else.
        has_policy = any(node.layer and node.layer.name for node in ancestors(heads))
        reading.blocked_by = "cut value" if heads[0].grad else "cut action" if has_policy else "stored action"
    reading.critic_choice = choice_among(loss, heads, rows) if critics > 1 else "fixed"
    if (temperature := temperature_in(loss, heads)) is not None:
        reading.temperature, total = temperature
        yield Entropy(location=total.location(), coefficient=reading.temperature * np.sign(pushes.sum()), place="loss")
    yield reading
