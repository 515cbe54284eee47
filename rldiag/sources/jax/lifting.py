"""Run a part of the tape again on other numbers, and differentiate it."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.sources.jax.nodes import JaxNode, ancestors
from rldiag.sources.jax.programs import AnyOperation


class Instruction(NamedTuple):
    """One node of a lifted function, without its numbers."""

    operation: AnyOperation
    operands: tuple[int, ...]  # places in the list of the function's arguments, followed by all earlier results
    place: int  # among the operation's results


def between(starts: Sequence[JaxNode], output: JaxNode) -> list[JaxNode]:
    """List the arrays on the paths from `starts` to `output`, earliest first."""
    earliest, reached = min((start.serial for start in starts), default=output.serial), set(starts)
    found = []
    for node in ancestors([output], lambda node: node.serial > earliest and node not in reached):
        if node not in reached and not reached.isdisjoint(node.inputs):
            reached.add(node)
            found.append(node)
    return found


def evaluate(output: JaxNode, given: Mapping[JaxNode, Array]) -> Array:
    """What the output would be, if some of the nodes behind it had the `given` values."""
    values = {node: np.asarray(value, node.value.dtype) for node, value in given.items()}
    for node in between(list(given), output):
        assert node.operation is not None
        values[node] = node.operation.on_host(*[values.get(one, one.value) for one in node.inputs])[node.place]
    return np.asarray(values.get(output, output.value), np.float64)


def gradients(output: JaxNode, given: Mapping[JaxNode, Array], through_detach: bool = False) -> list[Array]:
    """The gradient of the output's sum at each of the `given` nodes, when they have these values.

    Each is set apart from what made it. With `through_detach`, a `stop_gradient` stops nothing.
    """
    nodes = between(list(given), output)
    inside = {*given, *nodes}
    if output not in inside:
        return [np.zeros(node.shape) for node in given]
    fixed = list(dict.fromkeys(one for node in nodes for one in node.inputs if one not in inside))
    places = {node: place for place, node in enumerate([*given, *fixed, *nodes])}
    instructions = tuple(
        Instruction(node.operation, tuple(places[one] for one in node.inputs), node.place)
        for node in nodes
        if node.operation
    )
    varied = [np.asarray(value, node.value.dtype) for node, value in given.items()]
    found = _gradient_function(instructions, places[output], through_detach)(varied, [one.value for one in fixed])
    return [np.asarray(one, np.float64) for one in found]


def as_recorded(*nodes: JaxNode) -> dict[JaxNode, Array]:
    return {node: node.value for node in nodes}


@lru_cache(maxsize=64)
def _gradient_function(instructions: tuple[Instruction, ...], output: int, through_detach: bool) -> Callable[..., Any]:
    """Build the jitted gradient of these instructions. It is compiled once for each form of loss."""

    def total(varied: list[Any], fixed: list[Any]) -> Any:
        values = [*varied, *fixed]
        for operation, operands, place in instructions:
            inputs = [values[at] for at in operands]
            is_skipped = through_detach and operation.name == "stop_gradient"
            values.append(inputs[0] if is_skipped else operation.in_jax(*inputs)[place])
        return jnp.sum(values[output].astype(jnp.float32))

    return jax.jit(jax.grad(total))
