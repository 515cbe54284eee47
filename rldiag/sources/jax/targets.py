"""Convert a loss's terms to plain arrays, and tell the reader of targets what a replay shows of the critics."""

from collections.abc import Hashable, Iterable, Iterator
from math import prod
from types import FrameType

import jax.numpy as jnp
import numpy as np

from rldiag.evidence.arrays import FLOAT32_EPS, Array
from rldiag.evidence.coverage import Role
from rldiag.evidence.feed import Feed
from rldiag.infer.agent_rollouts import UpdatePart
from rldiag.infer.critics import NetworkOutput
from rldiag.infer.history import StepRows
from rldiag.infer.loss_terms import ADDED, Intermediate, LossTerm, Makeup
from rldiag.infer.rows import UNKNOWN, keys_of
from rldiag.infer.variables import NamedArray, Variables
from rldiag.sources.jax.bootstraps import NextValuePart, bootstrap_in, gain_of
from rldiag.sources.jax.lifting import as_recorded, evaluate, gradients
from rldiag.sources.jax.nodes import JaxNode, LayerCall, ancestors, since_last_layers
from rldiag.sources.jax.regressions import CriticTerm
from rldiag.sources.jax.rows import KNOWN, NO_ROW, by_row, chosen_rows
from rldiag.sources.jax.surrogates import PolicyTerm
from rldiag.sources.jax.tape import JaxTape
from rldiag.sources.jax.terms import stages_of
from rldiag.sources.jax.weights import WeightHistory
from rldiag.sources.updates.step_log import StepLog
from rldiag.sources.updates.targets import TargetReader

GREATEST = -1  # as a column of a network's output
ROUNDING_MARGIN = 2  # times the largest difference that was seen between a replay and the real call
HALF_PRECISION_CUT = 16  # The checks allow many steps of rounding, which of a half float would hide any fault.
CENTRED = 1e-4  # a mean, as a share of the spread
MAX_CRITICS = 4  # that are replayed on final observations


class JaxTargets(TargetReader):
    """Reads the targets of a JAX learner."""

    def __init__(
        self,
        feed: Feed,
        log: StepLog,
        tape: JaxTape,
        weights: WeightHistory,
        gives_targets: bool,
        outside: FrameType | None,
    ) -> None:
        super().__init__(feed, log, gives_targets, outside)
        self._tape, self._weights = tape, weights
        self._fitted: dict[tuple[int, ...], set[int]] = {}  # by a critic's last weights' shape, the value's columns
        self._final_values: list[NetworkOutput] = []
        # The line of each critic that advantages were made of, by the checksum of its weights.
        self._used_critics: dict[Hashable, str | None] = {}

    # The terms of one loss

    def add_regression(self, regression: CriticTerm, loss: JaxNode, turn: int) -> tuple[LossTerm, NextValuePart | None]:
        """Keep a critic's term, the `turn`-th of its loss. Returns it as arrays, and its bootstrap if it has one."""
        error, pushes = regression.errors[0], gradients(loss, as_recorded(*regression.errors))
        is_trained = np.any([one.ravel() for one in pushes], axis=0)
        rows = regression.rows = self._without_padding(regression.prediction, regression.rows, is_trained)

        def at_rows(numbers: Array) -> Array:
            return np.broadcast_to(numbers, error.shape).ravel()[rows]

        numbers = sum(sign * at_rows(part.numbers()) for sign, part in regression.target)
        term = self._term("target", turn, error, regression.prediction, rows, np.asarray(numbers), regression.heads)
        term.trained = is_trained[rows]
        term.moves_weights = any(part.grad for _, part in regression.target)
        self._note_fitted(regression, term)
        sign, whole = max(regression.target, key=lambda pair: (pair[1].is_learned, pair[1].size))
        _, source = stages_of(whole)
        term.makeup = Makeup(location=source.location() if sign > 0 and whole.inputs else None)
        self._note_maker(source)
        places = at_rows(np.arange(whole.size).reshape(whole.shape))
        bootstrap = bootstrap_in(whole) if whole.is_learned else None
        nodes: dict[Hashable, LayerCall | None] = {}
        if bootstrap is not None:
            nodes["value"] = bootstrap.values[0].layer
            others = sum(own * at_rows(part.numbers()) for own, part in regression.target if part is not whole)
            self._read_bootstrap(term, bootstrap, regression, sign, places, others)
        elif not whole.is_learned:  # It may have left JAX on its way.
            term.intermediates |= self._recent_values(len(rows))
        if self._gives_targets or bootstrap is not None:
            self.add(term, nodes)
        return term, bootstrap

    def add_surrogate(self, surrogate: PolicyTerm, loss: JaxNode, turn: int) -> LossTerm:
        """Keep a policy's term, the `turn`-th of its loss. Returns it as arrays."""
        factor, product = surrogate.factors[0], surrogate.products[0]
        is_trained = gradients(loss, as_recorded(surrogate.log_probs))[0].ravel() != 0
        rows = surrogate.rows = self._without_padding(surrogate.log_probs, surrogate.rows, is_trained)
        term = self._term(
            "advantage", turn, product, surrogate.log_probs, rows, factor.numbers().ravel()[rows], surrogate.heads
        )
        term.predictions = surrogate.sign * term.predictions
        term.trained = is_trained[rows]
        changes, source = stages_of(factor)
        # Numbers that were centred, and not yet scaled, would be taken for the advantages themselves.
        counts = [
            count for count, (_, earlier) in enumerate(changes, 1) if count == len(changes) or not _is_centred(earlier)
        ]
        term.earlier_stages = [_undone(factor, changes[:count]).ravel()[rows] for count in counts]
        term.moves_weights = factor.grad
        self._note_maker(source)
        if self._gives_targets:
            self.add(term, {})
        return term

    def _without_padding(self, output: JaxNode, rows: Array, is_trained: Array) -> Array:
        """Leave out the rows that are masked and hold no observation, as those do that give a batch a fixed size."""
        ids = self._tape.rows.ids_of(output)
        assert ids is not None
        is_real = is_trained[rows] | self._log.observations.are_known(self._tape.rows.facts(ids.ravel()[rows]).keys)
        return rows[is_real] if is_real.any() else rows

    def _note_maker(self, source: JaxNode) -> None:
        """Take the line of the first sum that a loss's advantages or targets lead back to, for the findings on them."""
        if source.operation is not None and source.operation.name in ("add", "sub", "select_n"):
            self.rollouts.filled_at = self.rollouts.filled_at or source.location()

    def _term(
        self,
        role: Role,
        turn: int,
        meeting: JaxNode,
        output: JaxNode,
        rows: Array,
        numbers: Array,
        heads: list[JaxNode],
    ) -> LossTerm:
        ids = self._tape.rows.ids_of(output)
        assert ids is not None
        keys, clocks, places, sizes = self._tape.rows.facts(ids.ravel()[rows])
        dtypes = {node.value.dtype for node in (meeting, output, *heads) if node.is_float}
        precision = max(FLOAT32_EPS, *(float(jnp.finfo(dtype).eps) / HALF_PRECISION_CUT for dtype in dtypes))
        return LossTerm(
            site=(role, (meeting.location(), turn)),
            role=role,
            location=meeting.location(),
            keys=keys,
            numbers=numbers,
            predictions=output.numbers().ravel()[rows],
            forward_clock=np.where(ids.ravel()[rows] >= KNOWN, clocks, self._log.clock),
            forward_row=places,
            forward_size=sizes,
            shape=output.shape if output.size == len(rows) else (len(rows),),
            precision=max(precision, ROUNDING_MARGIN * self._tape.rounding),
            network=next((head.layer.name for head in heads if head.layer), None),
        )

    def _read_bootstrap(
        self,
        term: LossTerm,
        bootstrap: NextValuePart,
        regression: CriticTerm,
        sign: int,
        places: Array,
        others: Array | int,
    ) -> None:
        """Fill in the next values, their discount, and all else that the target adds up."""
        node, whole, rows = bootstrap.node, bootstrap.target, self._tape.rows
        ids = rows.ids_of(node) if node.size == whole.size else None
        keys = np.full(len(places), UNKNOWN, np.uint64)
        if ids is not None:
            keys = np.where(ids.ravel()[places] > NO_ROW, rows.facts(np.maximum(ids.ravel()[places], 0)).keys, keys)
        values = np.broadcast_to(node.numbers().ravel(), whole.size)[places]
        gain, own_gain = gain_of(node, bootstrap.values), gain_of(regression.prediction, regression.heads)
        term.intermediates["value"] = Intermediate(
            values, keys, is_in_value_units=bool(np.isclose(gain, own_gain, rtol=1e-3))
        )
        added = sign * evaluate(whole, {node: np.zeros(node.shape)}).ravel()[places] + others
        term.intermediates[ADDED] = Intermediate(added)
        behind = since_last_layers(whole)
        data = [one for one in behind if not one.is_learned and one.size == whole.size]
        term.intermediates |= {place: Intermediate(one.numbers().ravel()[places]) for place, one in enumerate(data)}
        (slopes,) = gradients(whole, as_recorded(node), through_detach=True)
        if slopes.any() and node.size == whole.size and term.intermediates["value"].is_in_value_units:
            term.makeup.discount = sign * float(np.quantile(slopes[slopes != 0], 0.5, method="nearest"))
        sums = [one for one in behind if one.name in ("add", "sub") and one.serial > node.serial]
        term.makeup.adds_data = bool(added.any()) or any(part in data for one in sums for part in one.inputs)
        term.makeup.is_auxiliary = node is whole and len(regression.target) == 1
        if whole.name in ("max", "min") and len(regression.target) == 1:
            changes, _ = stages_of(whole)
            clips = [earlier for later, earlier in changes if later.name in ("max", "min")]
            term.makeup.unclamped = sign * clips[-1].numbers().ravel()[places] if clips else None

    def _recent_values(self, rows: int) -> dict[Hashable, Intermediate]:
        """What critics gave for as many rows since the last env step, outside any loss; of actions, the greatest."""
        recent = (call for call in self._tape.calls if call.clock == self._log.clock and not call.is_in_loss)
        outputs = [output for call in recent for output in self._outputs(call) if len(output.values) == rows][
            -MAX_CRITICS:
        ]
        return {("recent", place): Intermediate(one.values, one.keys) for place, one in enumerate(outputs)}

    def _note_fitted(self, regression: CriticTerm, term: LossTerm) -> None:
        """Note the shape of a critic's last layer, and which of its outputs is the value, if the same one always is."""
        for head in regression.heads:
            assert head.layer is not None
            columns = self._fitted.setdefault(head.layer.weights.shape, set())
            if not columns and (ids := self._tape.rows.ids_of(head)) is not None:
                outputs = by_row(head.numbers(), ids).T
                same = [place for place, column in enumerate(outputs) if np.array_equal(column, term.predictions)]
                columns |= {0} if head.layer.width == 1 else {*same[:1], GREATEST}

    # The critics' values

    def _outputs(self, call: LayerCall) -> Iterator[NetworkOutput]:
        """Yield each column of a layer's output that may be a critic's value."""
        is_fitted = call.weights.shape in self._fitted
        ids = self._tape.rows.ids_of(call.output) if is_fitted or call.width == 1 else None
        if ids is None or ids.max() == NO_ROW or (outputs := by_row(call.output.numbers(), ids)).shape[1] != call.width:
            return
        keys = self._tape.rows.facts(ids.ravel()[chosen_rows(ids)]).keys if ids.max() >= KNOWN else None
        for column in self._fitted.get(call.weights.shape) or {0}:
            numbers = outputs.max(axis=1) if column == GREATEST else outputs[:, column]
            yield NetworkOutput(
                (call.checksum, column), call.clock, call.version, keys, numbers, column != GREATEST, is_fitted
            )

    def _value_final_observations(self, steps: StepRows) -> None:
        self._final_values = []
        acting = (call for call in self._tape.calls if not call.is_in_loss and call.output.inputs and call.width == 1)
        calls = {call.checksum: call for call in acting if call.version == self._tape.version}
        for observations in map(np.stack, self._final_observations(steps)):
            for call in list(calls.values())[:MAX_CRITICS]:
                self._final_values += self._replayed(call, observations)

    def _replayed(self, call: LayerCall, observations: Array) -> Iterator[NetworkOutput]:
        """What a critic would have given for (B, D) observations, had they stood in place of those that it got."""
        behind = ancestors([call.output])
        sources = [one for one in behind if not one.inputs and one.ids is not None and one.ids.max() >= KNOWN]
        ids = call.output.ids
        if len(sources) != 1 or ids is None or (source_ids := sources[0].ids) is None:
            return
        (source,), found = sources, []
        slots = np.flatnonzero(source_ids.ravel() >= KNOWN)
        if len(slots) != (rows := len(chosen_rows(ids))) * observations.shape[1]:
            return
        for start in range(0, len(observations), rows):
            some, batch = observations[start : start + rows], np.array(source.value)
            batch.reshape(-1)[slots[: some.size]] = some.ravel()
            found.append(by_row(evaluate(call.output, {source: batch}), ids)[: len(some), 0])
        yield NetworkOutput((call.checksum, 0), call.clock, call.version, keys_of(observations), np.concatenate(found))

    def _search_variables(self, largest: int) -> Variables:
        """Copy the program's arrays, and also the outputs of its scans, which have no names."""
        variables, seeds = super()._search_variables(largest), self._tape.seeds
        envs = max((history.envs for history in self._log.histories), default=1)
        for node in self._tape.stacks:
            if node.is_float and node.shape[1 : 1 + len(seeds)] == seeds:
                by_step = node.numbers().reshape(node.shape[0], prod(seeds), -1)[:, 0, :envs]
                variables.arrays += [NamedArray("", by_step)] if by_step.size <= largest else []
        return variables

    def _parts_of(self, terms: list[LossTerm], steps: StepRows) -> Iterable[UpdatePart]:
        outputs = [output for call in self._tape.calls for output in self._outputs(call)]
        outputs.sort(key=lambda output: (output.version, not output.is_fitted))
        return [UpdatePart(terms, steps, outputs, self._final_values)]

    @property
    def unfitted_critics(self) -> dict[Hashable, str | None]:
        return {} if self._fitted else self._used_critics

    @property
    def _has_critic(self) -> bool:
        return bool(self._fitted or self._used_critics)

    def _plain_numbers(self) -> Iterable[float]:
        return [number for number in self._tape.constants if number != 1]  # JAX multiplies by 1 to make a float.

    def _note_critic(self, head: Hashable) -> None:
        calls = (call for call in self._tape.calls if head in ((call.checksum, 0), (call.checksum, GREATEST)))
        if not self._fitted and (call := next(calls, None)) is not None:
            self._used_critics[call.checksum] = call.output.location()

    def _note_bootstrap(self, node: LayerCall) -> None:
        self._weights.is_bootstrapped = True


def _undone(numbers: JaxNode, changes: list[tuple[JaxNode, JaxNode]]) -> Array:
    """Recompute advantages without their latest changes, such as normalisation, which `stages_of` lists."""
    value, results = changes[-1][1].value, [result for result, _ in changes]
    next_inputs = [numbers, *(earlier for _, earlier in changes[:-1])]  # Only shuffles lie between each and its result.
    for result, later in zip(results[::-1], next_inputs[::-1], strict=True):
        value = evaluate(later, {result: value.reshape(result.shape)})
    return value


def _is_centred(node: JaxNode) -> bool:
    return bool(abs(node.numbers().mean()) < CENTRED * node.numbers().std())
