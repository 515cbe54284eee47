"""Have a whole training in one jit send the host a copy of its state, before a few of its later updates.

The call is traced again from its jaxpr, with some counters beside its own state, and is compiled once, in place of the
original. Only integers are computed, and only what lies in memory between two updates is read, so no rounding changes.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from rldiag.sources.jax.dispatch import CompiledCall
from rldiag.sources.jax.gymnax import followed
from rldiag.sources.jax.marks import MARK, NO_LIMIT, STEP_FIELDS
from rldiag.sources.jax.programs import JaxOperation, JaxProgram, program_of

FIRST_TURN, GROWTH = 8, 8  # Copies are sent before this update, and then before updates ever so many times later.
MAX_TRIES = 8  # more copies, each sent when an episode would reach its time limit in the update to come
MAX_BYTES = 2**26  # of one copy; a state with more holds a replay memory
TIME_AFTER, TIME_LIMIT = STEP_FIELDS.index("time_after"), STEP_FIELDS.index("time_limit")


class LoopCounters(NamedTuple):
    """What the compiled code chooses by. Each is a scalar of int32."""

    turn: Any  # of the training loop, over all calls
    due: Any  # the turn of the next regular copy
    tries: Any  # copies that may yet be sent for a time limit
    steps_left: Any  # until the first time limit among the followed envs


@dataclass
class LoopSnapshot:
    """The arguments of the training loop's body, at one turn."""

    turn: int
    is_regular: bool  # and not only sent for a time limit
    arguments: list[Any]


class Snapshots:
    """Runs the calls of one compiled training, and collects the copies that they send."""

    def __init__(
        self, call: CompiledCall, loop: JaxOperation, marks: Collection[JaxOperation], steps: int, tries: int
    ) -> None:
        """`marks` are those of the envs that are learned from, which take so many `steps` in a turn of the `loop`."""
        self._loop, self._marks, self._steps, self._seeds = loop, marks, steps, program_of(call.jaxpr).seeds
        self._counters = LoopCounters(*np.array([0, FIRST_TURN, tries, NO_LIMIT], np.int32))
        self._received: list[LoopSnapshot] = []
        self._compiled = jax.jit(partial(self._run, call.jaxpr), donate_argnums=[place + 1 for place in call.donated])
        self._compiled.trace(self._counters, *call.arguments)  # so that a fault shows while the original can still run

    @property
    def turns(self) -> int:
        """How many the loop has taken, in all calls so far."""
        return int(self._counters.turn)

    def run(self, call: CompiledCall) -> tuple[list[Any], list[LoopSnapshot]]:
        """Run a call to its end. Returns its results, and the copies that it sent."""
        results, counters = self._compiled(self._counters, *call.arguments)
        self._counters = jax.device_get(counters)
        jax.effects_barrier()
        received, self._received = self._received, []
        return results, sorted(received, key=lambda snapshot: snapshot.turn)

    def _run(self, jaxpr: Any, counters: LoopCounters, *arguments: Any) -> tuple[list[Any], LoopCounters]:
        """Trace a closed jaxpr, and pass the counters into each part of it that steps an env."""
        program = program_of(jaxpr)
        values = dict(zip((*program.constants, *program.inputs), (*jaxpr.consts, *arguments), strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [one.val if type(one) is Literal else values[one] for one in variables]

        for operation in program.operations:
            inputs, steps = read(operation.equation.invars), any("step" in inner.marks for inner in operation.inner)
            if operation.name == MARK:
                results = inputs
                counters = self._after_step(operation, inputs, counters) if operation in self._marks else counters
            elif steps and operation.name == "jit":
                results, counters = self._run(operation.params["jaxpr"], counters, *inputs)
            elif steps and operation.name == "scan":
                results, counters = self._scan(operation, inputs, counters)
            else:
                with operation.equation.ctx.manager:
                    results = operation.in_jax(*inputs)
            values.update(zip(operation.equation.outvars, results, strict=True))
        return read(program.outputs), counters

    def _scan(self, loop: JaxOperation, inputs: list[Any], counters: LoopCounters) -> tuple[list[Any], LoopCounters]:
        fixed, carried = loop.params["num_consts"], loop.params["num_carry"]

        def body(
            state: tuple[list[Any], LoopCounters], rows: list[Any]
        ) -> tuple[tuple[list[Any], LoopCounters], list[Any]]:
            arguments, counters = [*inputs[:fixed], *state[0], *rows], state[1]
            counters = self._before_turn(arguments, counters) if loop is self._loop else counters
            results, counters = self._run(loop.params["jaxpr"], counters, *arguments)
            return (results[:carried], counters), results[carried:]

        options = {name: loop.params[name] for name in ("length", "reverse", "unroll")}
        state, arrays = (inputs[fixed : fixed + carried], counters), inputs[fixed + carried :]
        (carry, counters), stacked = jax.lax.scan(body, state, arrays, **options)
        return [*carry, *stacked], counters

    def _after_step(self, mark: JaxOperation, operands: list[Any], counters: LoopCounters) -> LoopCounters:
        def of_followed(place: int) -> Any:
            operand = jnp.asarray(operands[place])
            places = followed(np.arange(operand.size).reshape(operand.shape), place, mark, self._seeds)
            return operand.ravel()[np.asarray(places).ravel()].astype(jnp.int32)

        return counters._replace(steps_left=(of_followed(TIME_LIMIT) - of_followed(TIME_AFTER)).min())

    def _before_turn(self, arguments: list[Any], counters: LoopCounters) -> LoopCounters:
        turn, due, tries, steps_left = counters
        is_regular, is_near_limit = turn == due, (steps_left <= self._steps) & (tries > 0)
        plain = [jax.random.key_data(one) if _is_key(one) else one for one in arguments]
        send = partial(jax.debug.callback, self._receive, turn, is_regular, *plain)
        jax.lax.cond(is_regular | is_near_limit, send, lambda: None)
        return LoopCounters(turn + 1, jnp.where(is_regular, due * GROWTH, due), tries - is_near_limit, steps_left)

    def _receive(self, turn: Any, is_regular: Any, *arguments: Any) -> None:
        """Runs in XLA's own thread, where JAX mustn't be used."""
        self._received.append(LoopSnapshot(int(turn), bool(is_regular), list(map(np.array, arguments))))


def arguments_of(snapshot: LoopSnapshot, loop: JaxOperation) -> list[Any]:
    """A snapshot's arguments, with each PRNG key as a key again."""
    avals = loop.params["jaxpr"].in_avals
    return [
        jax.random.wrap_key_data(value, dtype=aval.dtype) if _is_key(aval) else value
        for value, aval in zip(snapshot.arguments, avals, strict=True)
    ]


def can_take_snapshots(call: CompiledCall, loop: JaxOperation) -> bool:
    """Whether the loop is a scan of a small state, that only scans and calls lead to."""
    if loop.name != "scan" or not call.is_plain:
        return False
    size = sum(prod(aval.shape) * aval.dtype.itemsize for aval in loop.params["jaxpr"].in_avals)
    return size <= MAX_BYTES and _leads_to(program_of(call.jaxpr), loop)


def _leads_to(program: JaxProgram, loop: JaxOperation) -> bool:
    calls = (one for one in program.operations if one.name in ("jit", "scan") and one.inner[0].trains)
    return any(one is loop or _leads_to(one.inner[0], loop) for one in calls)


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
