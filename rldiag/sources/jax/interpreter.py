"""Run a jaxpr on the host, one operation after another, onto a tape."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from rldiag.sources.jax.marks import MARK
from rldiag.sources.jax.nodes import JaxNode
from rldiag.sources.jax.programs import (
    CALLS,
    PRINTS,
    STACKING,
    CallSite,
    CannotReplay,
    JaxOperation,
    indexing,
    on_host,
    program_of,
)
from rldiag.sources.jax.tape import JaxTape

MAX_WORK = 4e6  # operations in one window, as `JaxTape.work` counts them: about a minute


class StopReplay(Exception):
    """Ends a replay that has shown all that is wanted of it."""


class MarkListener(Protocol):
    def on_mark(self, mark: JaxOperation, operands: Sequence[JaxNode], site: CallSite) -> Sequence[JaxNode]:
        """Take note of a mark, and return the nodes that stand for its results."""

    def after_turn(self, loop: JaxOperation) -> None:
        """After each turn of a loop whose body takes a gradient."""


class Interpreter:
    """Replays calls. It leaves out prints, and refuses whatever else could act outside JAX."""

    def __init__(self, tape: JaxTape, listener: MarkListener) -> None:
        self._tape, self._listener = tape, listener

    def run(self, jaxpr: Any, arguments: Sequence[JaxNode], site: CallSite) -> list[JaxNode]:
        """Compute a jaxpr's outputs. `site` is that of its body."""
        program, tape = program_of(jaxpr), self._tape
        nodes = dict(zip(program.inputs, arguments, strict=True))
        for variable, value in zip(program.constants, getattr(jaxpr, "consts", ()), strict=True):
            nodes[variable] = tape.node_of(value, variable.aval.dtype, site)
        if tape.work > MAX_WORK:
            raise CannotReplay("it takes too many operations to reach an update")
        for operation in program.operations:
            equation = operation.equation
            inputs = tuple([_constant(one, site) if type(one) is Literal else nodes[one] for one in equation.invars])
            nodes.update(zip(equation.outvars, self._apply(operation, inputs, site), strict=False))
        return [_constant(one, site) if type(one) is Literal else nodes[one] for one in program.outputs]

    def _apply(self, operation: JaxOperation, inputs: tuple[JaxNode, ...], site: CallSite) -> Sequence[JaxNode]:
        name, params = operation.name, operation.params
        if name == MARK:
            return self._listener.on_mark(operation, inputs, site)
        if name in PRINTS or (name == "io_callback" and not operation.equation.outvars):
            return ()
        is_followed = not operation.is_of_env and any(one.is_traced for one in inputs)  # as into a shuffle
        if operation.inner and (is_followed or not operation.is_compiled_whole):
            inside = site.inside(operation)
            if name in CALLS:
                return self.run(params[CALLS[name]], inputs, inside)
            if name == "scan":
                return self._scan(operation, inputs, inside)
            if name == "while":
                return self._while(operation, inputs, inside)
            if name == "cond":
                branch = int(np.clip(inputs[0].value, 0, len(params["branches"]) - 1))
                return self.run(params["branches"][branch], inputs[1:], inside)
        if not operation.is_pure or any(program.marks for program in operation.inner):
            raise CannotReplay(f"it uses {name}, at {operation.line or site.location()}")
        return self._tape.apply(operation, inputs, site, is_opaque=operation.is_of_env)

    def _scan(self, loop: JaxOperation, inputs: tuple[JaxNode, ...], site: CallSite) -> list[JaxNode]:
        params, tape = loop.params, self._tape
        fixed, carried = params["num_consts"], params["num_carry"]
        constants, carry, arrays = inputs[:fixed], list(inputs[fixed : fixed + carried]), inputs[fixed + carried :]
        way, turns = -1 if params["reverse"] else 1, []
        for turn in range(params["length"])[::way]:
            rows = [tape.apply(indexing(turn), (array,), site)[0] for array in arrays]
            outputs = self.run(params["jaxpr"], [*constants, *carry, *rows], site)
            carry = outputs[:carried]
            turns.append(outputs[carried:])
            self._after_turn(loop)
        if not turns:
            return self._tape.apply(loop, inputs, site)
        return [*carry, *(tape.apply(STACKING, parts, site)[0] for parts in zip(*turns[::way], strict=True))]

    def _while(self, loop: JaxOperation, inputs: tuple[JaxNode, ...], site: CallSite) -> list[JaxNode]:
        params = loop.params
        of_test, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = list(inputs[fixed:])
        while (goes_on := self.run(params["cond_jaxpr"], [*inputs[:of_test], *carry], site)[0].value).any():
            outputs = self.run(params["body_jaxpr"], [*inputs[of_test:fixed], *carry], site)
            # Under vmap, some loops end before others, and keep what they had.
            carry = (
                outputs
                if goes_on.all()
                else [_either(goes_on, new, old) for new, old in zip(outputs, carry, strict=True)]
            )
            self._after_turn(loop)
        return carry

    def _after_turn(self, loop: JaxOperation) -> None:
        if any("gradients" in program.marks for program in loop.inner):
            self._listener.after_turn(loop)


def _constant(literal: Any, site: CallSite) -> JaxNode:
    node = JaxNode(on_host(literal.val, literal.aval.dtype), site)
    node.has_ids = True
    return node


def _either(is_new: Any, new: JaxNode, old: JaxNode) -> JaxNode:
    """Merge the states of a vmapped while loop: `new` where `is_new` is true, and `old` elsewhere."""
    chosen = is_new.reshape(is_new.shape + (1,) * (len(new.shape) - is_new.ndim))
    where = np.where if isinstance(new.value, np.ndarray) else jnp.where
    return JaxNode(where(chosen, new.value, old.value), new.site)
