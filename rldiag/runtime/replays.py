"""Replay one compiled call for a learner: pass the marks in it on as that learner's steps and updates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rldiag.runtime.learner import Learner
from rldiag.sources.jax.interpreter import Interpreter, StopReplay
from rldiag.sources.jax.nodes import JaxNode, is_in_a_branch_not_taken
from rldiag.sources.jax.programs import CallSite, CannotReplay, JaxOperation, program_of
from rldiag.sources.jax.reader import JaxReader
from rldiag.sources.updates.windows import Tracing


def reader_of(learner: Learner) -> JaxReader:
    assert learner.jax is not None
    return learner.jax


@contextmanager
def guarded(learner: Learner) -> Iterator[None]:
    """End a learner's replays for good at one that can't be made, or at a fault in rldiag."""
    try:
        yield
    except Exception as error:
        learner.schedule.stop()
        learner.feed.idle = False
        reader_of(learner).give_up(
            f"rldiag can't replay this JAX code: {error}" if isinstance(error, CannotReplay) else ""
        )
        if not isinstance(error, CannotReplay):
            learner.update_crashed(error)


class CallReplay:
    """One replay. It stops as soon as the learner's window has ended, or its update has shown enough."""

    def __init__(self, learner: Learner, after_update: Callable[[], None], loop: JaxOperation | None = None) -> None:
        """Each turn of the training `loop`, if the call has one, ends an update."""
        self._learner, self._reader, self._after_update, self._loop = learner, reader_of(learner), after_update, loop
        self.has_read_a_loss = False
        self._has_steps = False  # the call steps an env
        self._is_past_update = False  # that has been read, though more of its losses are to come
        self._is_discarded = False  # the loss at hand

    def run(self, jaxpr: Any, arguments: Sequence[Any], site: CallSite) -> list[JaxNode] | None:
        """Replay a compiled call, and return the nodes of its results; None if the replay stopped early."""
        tape, program = self._reader.tape, program_of(jaxpr)
        self._has_steps = "step" in program.marks
        tape.cut_if_full()
        pairs = zip(arguments, program.inputs, strict=True)
        nodes = [tape.node_of(argument, variable.aval.dtype, site) for argument, variable in pairs]
        try:
            with np.errstate(all="ignore"):
                return Interpreter(tape, self).run(jaxpr, nodes, site)
        except StopReplay:
            return None

    def on_mark(self, mark: JaxOperation, operands: Sequence[JaxNode], site: CallSite) -> Sequence[JaxNode]:
        reader = self._reader
        match mark.params["kind"]:
            case "reset":
                return reader.gymnax.reset(mark, operands, site)
            case "step":
                return self._step(mark, operands, site)
            case "weights" if not reader.tape.losses_open and is_in_a_branch_not_taken(operands[0]):
                self._is_discarded = True
                return operands
            case kind if self._is_past_update or self._is_discarded:
                self._is_discarded &= kind != "gradients"
                return [JaxNode(one.value, site) for one in operands]  # The weights mustn't seem to be made of outputs.
            case "weights":
                return self._begin_loss(mark, operands, site)
            case "loss":
                reader.on_loss(operands[0])
                return operands
        return reader.on_gradients(operands, site)

    def after_turn(self, loop: JaxOperation) -> None:
        if self._reader.tape.losses_open:
            return
        # With no env step to end an update, each turn of a loop that takes gradients is one.
        if loop is self._loop or not self._learner.log.steps:
            self._is_past_update = False
            self._end_update()

    def _step(self, mark: JaxOperation, operands: Sequence[JaxNode], site: CallSite) -> Sequence[JaxNode]:
        learner, reader, self._is_past_update = self._learner, self._reader, False
        if not reader.tape.losses_open:
            self._end_update()
            reader.tape.cut_if_full()
        if not learner.log.steps:
            learner.feed.subject = f"the program's own loop on {mark.params['label'].name}"
        results, history, step = reader.gymnax.step(mark, operands, site)
        learner.schedule.calls += 1
        reader.after_recorded_step(history, step)
        return results

    def _begin_loss(self, mark: JaxOperation, weights: Sequence[JaxNode], site: CallSite) -> Sequence[JaxNode]:
        learner, reader = self._learner, self._reader
        if reader.update.tracing is Tracing.ENOUGH and not reader.tape.losses_open:
            if not self._has_steps:
                reader.pause()
                raise StopReplay
            self._end_update()
            self._is_past_update = True
            return weights
        if not learner.updating_in_jax():
            raise StopReplay
        self.has_read_a_loss = True
        return reader.on_weights(mark, weights, site)

    def _end_update(self) -> None:
        if self._learner.is_updating:
            self._learner.end_update()
            self._after_update()
        if not self._learner.schedule.is_open:
            raise StopReplay
