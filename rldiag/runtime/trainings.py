"""Follow a whole training that runs in one compiled JAX call."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rldiag.runtime.learner import Learner
from rldiag.runtime.replays import CallReplay, guarded, reader_of
from rldiag.sources.jax.dispatch import CompiledCall
from rldiag.sources.jax.programs import CallSite, JaxOperation, program_of
from rldiag.sources.jax.snapshots import MAX_TRIES, LoopSnapshot, Snapshots, arguments_of, can_take_snapshots

ONLY_THE_START = "Of a training that runs in one compiled call, only the first {:,} env steps were checked"


class CompiledTraining:
    """Replays its first updates before the call runs; and after that, those before which it sent a snapshot."""

    def __init__(self, learner: Learner, loop: JaxOperation, body: CallSite, after_update: Callable[[], None]) -> None:
        """Each turn of the `loop` is an update, and `body` is its site."""
        self.learner, self._reader, self._after_update = learner, reader_of(learner), after_update
        self._loop, self._body = loop, body
        self._steps = sum((program.steps(body) for program in loop.inner), Counter[Any]())  # in a turn, at each site
        self._snapshots: Snapshots | None = None
        self._turns = 0  # whose steps have been counted

    @property
    def length(self) -> int | None:
        """How many updates a call makes, if its loop has a fixed length."""
        return self._loop.params.get("length")

    def replay_the_start(self, call: CompiledCall) -> None:
        """Replay a call from its arguments, for as long as the learner's first window is open."""
        learner, schedule = self.learner, self.learner.schedule
        if not schedule.is_open:
            return
        is_first = not learner.log.steps
        with guarded(learner):
            self._reader.tape.seeds = program_of(call.jaxpr).seeds
            CallReplay(learner, self._after_update, self._loop).run(call.jaxpr, call.arguments, self._body.root)
            if is_first and schedule.kind != "samples" and can_take_snapshots(call, self._loop):
                self._snapshots = self._new_snapshots(call)
            elif is_first and not schedule.is_open:
                learner.feed.remark(ONLY_THE_START.format(learner.log.steps))

    def _new_snapshots(self, call: CompiledCall) -> Snapshots:
        """Set up snapshots of the training: regular ones, and some near a time limit unless one was seen already."""
        targets, envs = self._reader.targets, {site: self._reader.gymnax.at(*site) for site in self._steps}
        sites = [site for site, one in envs.items() if one and one.history.columns[0] in targets.rollouts.columns]
        steps = max((self._steps[site] for site in sites), default=0)
        return Snapshots(
            call, self._loop, {mark for _, mark in sites}, steps, 0 if targets.saw_time_limit else MAX_TRIES
        )

    def run(self, call: CompiledCall) -> Sequence[Any]:
        """Run a call, and read the snapshots that it sends."""
        if self._snapshots is None:
            results = call.run()
            with guarded(self.learner):
                self._skip_to(self._turns + (self.length or 0))
            return results
        results, received = self._snapshots.run(call)
        with guarded(self.learner):
            for snapshot in received:
                is_wanted = snapshot.is_regular or not self._reader.targets.saw_time_limit
                if is_wanted and snapshot.turn >= self._reader.count and not self._reader.has_given_up:
                    self._replay(snapshot)
            self._skip_to(self._snapshots.turns)
        return results

    def _skip_to(self, turn: int) -> None:
        """Count the steps and the updates of the turns before this one."""
        if turn > self._turns:
            steps = Counter({site: calls * (turn - self._turns) for site, calls in self._steps.items()})
            self.learner.schedule.calls += self._reader.gymnax.skip(steps)
            self._reader.skip_to(turn)
            self._turns = turn

    def _replay(self, snapshot: LoopSnapshot) -> None:
        self._skip_to(snapshot.turn)
        self.learner.schedule.open_for_one_update()
        # The call is over, so a finding can't stop it any more, and waits for its results to be returned.
        CallReplay(self.learner, lambda: None).run(
            self._loop.params["jaxpr"], arguments_of(snapshot, self._loop), self._body
        )
        if self.learner.is_updating:
            self.learner.end_update()
