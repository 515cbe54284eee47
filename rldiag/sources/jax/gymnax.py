"""Record the steps that gymnax's marks show in a replay. Of many envs, and of several seeds, only the first are."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from rldiag.evidence.arrays import Array, Parts, pick
from rldiag.evidence.steps import Ending, Step
from rldiag.infer.history import History
from rldiag.infer.rows import flat, keys_of
from rldiag.sources.jax.marks import STEP_FIELDS, mapped_first
from rldiag.sources.jax.nodes import JaxNode
from rldiag.sources.jax.programs import CallSite, CannotReplay, JaxOperation
from rldiag.sources.jax.rows import NO_ROW
from rldiag.sources.jax.tape import JaxTape
from rldiag.sources.updates.step_log import StepLog

MAX_ENVS = 64
StepSite = tuple[CallSite, JaxOperation]


def count_envs(mark: JaxOperation, seeds: tuple[int, ...]) -> int:
    """How many envs of one seed a mark stands for."""
    return prod(size for size, _ in mark.params["vmaps"][len(seeds) :])


def followed(value: Array, operand: int, mark: JaxOperation, seeds: tuple[int, ...]) -> Array:
    """(N, ...) the part of a mark's operand that is of the envs which are followed."""
    vmaps = mark.params["vmaps"]
    value = mapped_first(value, operand, vmaps)
    return value.reshape(-1, *value.shape[len(vmaps) :])[: min(MAX_ENVS, count_envs(mark, seeds))]


def _place_of(site: CallSite, mark: JaxOperation) -> Hashable:
    """What tells some envs from the program's others: the lines that step them, their kind and their number."""
    return site.lines, mark.lines, mark.params["label"], tuple(size for size, _ in mark.params["vmaps"])


@dataclass
class SteppedEnvs:
    """The N followed envs that one place in the program steps."""

    history: History
    calls: int = 0
    calls_at_update: int = 0
    times: Array | None = None  # (N,) the steps of each one's episode so far; None if steps went unrecorded
    steps_left: int = 0  # until the first time limit, if no episode terminates


class GymnaxSteps:
    """Turns marks into the steps of a learner's log, and gives their observations' rows ids."""

    def __init__(self, log: StepLog, tape: JaxTape) -> None:
        self._log, self._tape = log, tape
        self._envs: dict[Hashable, SteppedEnvs] = {}
        self.replayed: Counter[StepSite] = Counter()  # since `skip` was last called
        self.envs_for_each_followed = 1.0
        self._last_reset: Parts = {}  # (N, ...)

    def at(self, site: CallSite, mark: JaxOperation) -> SteppedEnvs | None:
        """The envs that this mark is of, if a step of theirs has been recorded."""
        return self._envs.get(_place_of(site, mark))

    @property
    def steps_to_time_limit(self) -> int:
        """The steps left until some recorded env reaches its time limit; 0 if none is known."""
        return min((envs.steps_left for envs in self._envs.values() if envs.steps_left), default=0)

    def reset(self, mark: JaxOperation, operands: Sequence[JaxNode], site: CallSite) -> list[JaxNode]:
        """Note a reset's observations, and return the nodes that stand for them."""
        self._last_reset = self._parts(mark, operands, 0)
        self._log.observations.add(self._last_reset, len(next(iter(self._last_reset.values()))))
        return [*self._with_ids(mark, operands, 0, self._last_reset, site), *operands[len(self._last_reset) :]]

    def step(
        self, mark: JaxOperation, operands: Sequence[JaxNode], site: CallSite
    ) -> tuple[list[JaxNode], History, Step]:
        """Record a step. Returns the nodes that stand for the mark's results, and what was recorded."""
        log, seeds, first_part = self._log, self._tape.seeds, len(STEP_FIELDS)
        first_final = first_part + len(mark.params["label"].parts)
        fields = (followed(node.value, place, mark, seeds) for place, node in enumerate(operands[:first_part]))
        actions, rewards, terminated, truncated, time_before, time_after, limit = fields
        if rewards.size != len(rewards):
            raise CannotReplay("its env gives several rewards for one step")
        observations, finals = self._parts(mark, operands, first_part), self._parts(mark, operands, first_final)
        if (envs := self.at(site, mark)) is None:
            envs = self._envs[_place_of(site, mark)] = SteppedEnvs(log.new_history(len(rewards)))
        self._go_on_from(envs, time_before)
        envs.calls, envs.times, envs.steps_left = envs.calls + 1, time_after, int((limit - time_after).min())
        self.replayed[site, mark] += 1
        log.clock = self._tape.rows.clock = log.clock + 1
        log.steps += count_envs(mark, seeds)
        self.envs_for_each_followed = count_envs(mark, seeds) / len(rewards)
        if self.envs_for_each_followed > 1 or prod(seeds) > 1:
            log.has_gaps, self._tape.rows.follows_all = True, False
        endings = {
            env: Ending(bool(terminated[env]), bool(truncated[env]), pick(finals, env))
            for env in np.flatnonzero(np.logical_or(terminated, truncated)).tolist()
        }
        nowhere = np.zeros(len(rewards), bool)
        step = Step(
            log.clock, {}, actions, observations, rewards.ravel(), endings, time_before == 0, nowhere, False, envs.calls
        )
        step.since_update = envs.calls - envs.calls_at_update
        envs.history.add(step)
        results = [
            *operands[:first_part],
            *self._with_ids(mark, operands, first_part, observations, site),
            *self._with_ids(mark, operands, first_final, finals, site),
        ]
        return results, envs.history, step

    def _go_on_from(self, envs: SteppedEnvs, times: Array) -> None:
        """Tell the history if these envs are in another state than their last recorded step left them in."""
        if envs.times is not None and np.array_equal(envs.times, times):
            return
        if not times.any() and len(next(iter(self._last_reset.values()), ())) == len(times):
            envs.history.was_reset(self._last_reset, None, envs.calls)
        else:
            envs.history.current, self._log.has_gaps = None, True
        self._last_reset = {}

    def skip(self, steps: Counter[StepSite]) -> int:
        """Count the steps of some calls, so many at each site, less those that were replayed. Returns the most."""
        skipped, self.replayed = steps - self.replayed, Counter()
        for (site, mark), calls in skipped.items():
            self._log.steps, self._log.has_gaps = self._log.steps + calls * count_envs(mark, self._tape.seeds), True
            if (envs := self.at(site, mark)) is not None:
                envs.calls = envs.calls_at_update = envs.calls + calls
                envs.times, envs.steps_left = None, 0
        return max(skipped.values(), default=0)

    def end_update(self) -> None:
        for envs in self._envs.values():
            envs.calls_at_update = envs.calls

    def _parts(self, mark: JaxOperation, operands: Sequence[JaxNode], first: int) -> Parts:
        names = enumerate(mark.params["label"].parts, start=first)
        return {name: followed(operands[place].value, place, mark, self._tape.seeds) for place, name in names}

    def _with_ids(
        self, mark: JaxOperation, operands: Sequence[JaxNode], first: int, parts: Parts, site: CallSite
    ) -> list[JaxNode]:
        """A leaf for each part of some observations, whose followed rows have new ids."""
        envs = len(next(iter(parts.values())))
        ids, leaves = self._tape.rows.new(keys_of(flat(parts, envs)), self._log.clock), []
        for place in range(first, first + len(parts)):
            leaves.append(leaf := JaxNode(operands[place].value, site))
            leaf.has_ids = leaf.is_traced = True
            # One array that is yet to be repeated for each env is known by its content, once it has been.
            if all(axes[place] is not None for _, axes in mark.params["vmaps"]):
                places = followed(np.arange(leaf.size).reshape(leaf.shape), place, mark, self._tape.seeds)
                leaf.ids = np.full(leaf.shape, NO_ROW, np.int32)
                leaf.ids.reshape(-1)[places.reshape(envs, -1)] = ids[:, None]
        self._tape.rows.has_recognised = True
        return leaves
