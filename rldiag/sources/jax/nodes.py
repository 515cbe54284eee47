"""The arrays that a replay computed, each with the operation and the inputs that made it; and walks among them."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import Any

import jax.numpy as jnp
import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.sources.jax.programs import AnyOperation, CallSite

# These keep every number of their one input, and its place in a flat copy.
RESHAPES = {"reshape", "squeeze", "convert_element_type", "copy", "name", "stop_gradient"}
# By primitive, how many of its first operands it rearranges; None for all. The others say how.
MOVES: dict[str, int | None] = {
    **dict.fromkeys(("reshape", "squeeze", "transpose", "broadcast_in_dim", "rev", "slice", "split", "unstack"), 1),
    **dict.fromkeys(("index", "dynamic_slice", "gather", "tile"), 1),
    **dict.fromkeys(("concatenate", "stack")),
    "dynamic_update_slice": 2,
}
WRITES = {"dynamic_update_slice": 1, "scatter": 2}  # each with the place of the operand that is written
_serials = count()


class JaxNode:
    """One array. It is a leaf if no operation made it, or once the tape has let go of its inputs."""

    __slots__ = (
        "grad",
        "has_ids",
        "ids",
        "inputs",
        "is_learned",
        "is_traced",
        "layer",
        "operation",
        "place",
        "serial",
        "site",
        "value",
        "weight",
    )

    def __init__(
        self,
        value: Any,
        site: CallSite,
        operation: AnyOperation | None = None,
        inputs: tuple["JaxNode", ...] = (),
        place: int = 0,
    ) -> None:
        self.value, self.site, self.operation, self.inputs = value, site, operation, inputs
        self.place = place  # among its operation's results
        self.serial = next(_serials)  # above those of all that it was made from
        self.grad = False  # the gradient that is being taken goes through it
        self.is_learned = False  # a layer's output is behind it
        self.is_traced = False  # that, or an env's observation or a gradient
        self.layer: LayerCall | None = None  # whose output it is
        self.weight: Hashable = None  # of an array that a gradient is taken for: its name, the same in each update
        self.ids: Array | None = None  # of its shape: the row that each number belongs to. See `rows`.
        self.has_ids = False  # they have been worked out, even if there are none

    @property
    def name(self) -> str:
        """The name of the JAX primitive that computed this array; empty for a leaf."""
        return self.operation.name if self.operation is not None and self.inputs else ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def is_float(self) -> bool:
        return is_float(self.value.dtype)

    @property
    def is_reshape(self) -> bool:
        """Whether this array holds just its input's numbers, in the same order."""
        name = self.name
        return name in RESHAPES or (name in ("broadcast_in_dim", "slice") and self.inputs[0].size == self.size)

    def location(self) -> str | None:
        """The line of the user's code that computed this array."""
        return (self.operation and self.operation.line) or self.site.location()

    def numbers(self) -> Array:
        return np.asarray(self.value, np.float64)


@dataclass(eq=False)
class LayerCall:
    """One product of a batch with weights, and the bias that was added to it."""

    weights: JaxNode
    output: JaxNode
    width: int  # of its output, for one row
    clock: int  # of the last env step before it
    version: int  # how many optimiser steps came before it
    is_in_loss: bool
    has_bias: bool = False

    @cached_property
    def checksum(self) -> int:
        """Equal for layers with the same weights."""
        return checksum_of(self.weights)

    @cached_property
    def name(self) -> Hashable:
        """The name of its weights if a gradient is taken for them; or else None."""
        return unmoved(self.weights).weight


def checksum_of(node: JaxNode) -> int:
    return hash(node.value.tobytes())


def is_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind == "f" or (dtype.kind == "V" and dtype == jnp.bfloat16))


def ancestors(nodes: Iterable[JaxNode], goes_past: Callable[[JaxNode], bool] = lambda _: True) -> list[JaxNode]:
    """List these arrays and all they were computed from, earliest first, stopping where `goes_past` is false."""
    found = set(waiting := list(nodes))
    while waiting:
        if goes_past(node := waiting.pop()):
            waiting += (new := set(node.inputs) - found)
            found |= new
    return sorted(found, key=attrgetter("serial"))


def since_last_layers(*nodes: JaxNode) -> list[JaxNode]:
    """List the arrays behind these, back to the networks' output layers and to the data combined with them."""
    return ancestors(nodes, lambda node: node.layer is None and (node.is_learned or node.grad))


def own_part(*nodes: JaxNode) -> list[JaxNode]:
    """List the arrays behind these, back to the output layers. If all carry a gradient, follow only that."""
    if not all(node.grad for node in nodes):
        return since_last_layers(*nodes)
    return ancestors(nodes, lambda node: node.layer is None and node.grad)


def heads_behind(*nodes: JaxNode) -> list[JaxNode]:
    """Find the network outputs (heads) that these arrays were computed from."""
    return [node for node in own_part(*nodes) if node.layer is not None]


def unmoved(node: JaxNode) -> JaxNode:
    """Go back through reshapes, transposes and casts, and return the array that they began with."""
    while node.layer is None and (node.is_reshape or node.name == "transpose"):
        node = node.inputs[0]
    return node


def unbroadcast(node: JaxNode) -> JaxNode:
    """Go back through reshapes, casts and broadcasts, and return the array that they began with."""
    while (node := unmoved(node)).name == "broadcast_in_dim":
        node = node.inputs[0]
    return node


def base_of_square(node: JaxNode) -> JaxNode | None:
    """Return x if this array was computed as x squared; else None."""
    if node.operation is None:
        return None
    is_power = node.name == "integer_pow" and node.operation.params["y"] == 2
    is_power |= node.name == "pow" and bool((node.inputs[1].value == 2).all())
    is_product = node.name == "mul" and node.inputs[0] is node.inputs[1]
    return node.inputs[0] if node.name == "square" or is_power or is_product else None


def is_in_a_branch_not_taken(node: JaxNode) -> bool:
    """Whether it is an input of a `cond`'s branch, whose results the first seed throws away.

    Under vmap every branch runs, and JAX stops the gradient at the inputs of each that isn't taken.
    """
    node = unmoved(node)
    return node.name == "select_n" and node.inputs[int(node.inputs[0].value.flat[0]) + 1].name == "stop_gradient"
