"""Keep the nodes that replays make, find the layers among them, and link them to the program's own arrays."""

import weakref
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.infer.rows import Observations
from rldiag.sources.jax.nodes import WRITES, JaxNode, LayerCall, ancestors, is_float, unbroadcast, unmoved
from rldiag.sources.jax.programs import LAYERS, STACKING, AnyOperation, CallSite, on_host
from rldiag.sources.jax.rows import KNOWN, NO_ROW, RowIds, compact

MAX_BYTES = 2**27  # of nodes, beyond which their inputs are let go of, at the next place where that does no harm
MAX_LAYER_CALLS = 2**15  # that are kept, the latest
MAX_CONSTANTS = 256
SHUFFLES = ("stack", "index", "gather", "transpose")
NODE_BYTES = 256  # besides its numbers
NUMBERS_AS_ONE_OPERATION = 2**13  # Computing so many takes as long as the interpreter's own work on one operation.


class JaxTape:
    """The graph of one learner's replays, since it was last cut."""

    def __init__(self, observations: Observations, awaiting_form: Callable[[], Array | None]) -> None:
        """`awaiting_form` gives the (N,) keys of the env's latest observations, once, if no network had them yet."""
        self.rows, self._awaiting_form = RowIds(observations), awaiting_form
        self.calls: dict[LayerCall, None] = {}  # of last layers, in order
        self.stacks: list[JaxNode] = []  # the outputs of scans, in this update
        self.constants: dict[float, None] = {}  # that something was multiplied by
        self.has_gradient = False  # in this update; so any further constant is the optimiser's
        self.version = 0  # optimiser steps
        self.work = 0.0  # operations in this window, the large ones counted as several
        self.seeds: tuple[int, ...] = ()  # as in `JaxProgram`; only the first is read
        self.losses_open = 0  # gradients that are being taken, one inside another
        self.is_backward = False  # Nothing asks how a gradient was computed, so its nodes keep no inputs.
        self.rounding = 0.0  # how far a replayed output of a network was from the real one, as a share of its size
        self.on_sum: Callable[[JaxNode], None] | None = None  # is given each sum, while an optimiser's step is awaited
        self._nodes: list[JaxNode] = []
        self._bytes = self._first_of_loss = 0
        self._links: dict[int, tuple[weakref.ref[Any], JaxNode]] = {}  # by the identity of the program's array

    # The program's arrays

    def linked(self, array: Any) -> JaxNode | None:
        reference, node = self._links.get(id(array), (None, None))
        return node if reference is not None and reference() is array else None

    def node_of(self, array: Any, dtype: Any, site: CallSite) -> JaxNode:
        """The node that computed one of a call's arguments; or else a leaf with a copy of it."""
        if (node := self.linked(array)) is None:
            node = JaxNode(on_host(array, dtype), site)
            self._bytes += node.value.nbytes + NODE_BYTES
            if isinstance(array, jax.Array):  # which can't change, as one of NumPy's can
                self._links[id(array)] = weakref.ref(array), node
        return node

    def link(self, nodes: Sequence[JaxNode], arrays: Sequence[Any]) -> None:
        """Let a replay's results stand for the real call's, and take on their numbers, which round differently."""
        for node, array in zip(nodes, arrays, strict=True):
            self._links[id(array)] = weakref.ref(array), node
            if not (isinstance(node.value, np.ndarray) and node.inputs):
                continue
            real, source = np.array(array), node
            while source.is_reshape and source.layer is None and source.inputs[0].value.dtype == real.dtype:
                source.value, source = real.reshape(source.shape), source.inputs[0]
            if source.layer is not None and (size := float(np.abs(real).max(initial=0))) > 0:
                self.rounding = max(self.rounding, float(np.abs(source.value.ravel() - real.ravel()).max()) / size)
            source.value = real.reshape(source.shape)

    # Forgetting

    def cut(self) -> None:
        """Make a leaf of every node. Each keeps its ids, if those were worked out."""
        for node in self._nodes:
            node.inputs = ()
        self._nodes, self._bytes = [], 0
        self._links = {key: link for key, link in self._links.items() if link[0]() is not None}

    def cut_if_full(self) -> None:
        """Cut the graph if it is large. The observations in it keep their ids, since a loss may yet take them."""
        if self._bytes > MAX_BYTES and not self.losses_open:
            for node in self._nodes:
                if node.is_traced and not node.is_learned:
                    self.rows.ids_of(node)
            # A shuffle keeps its inputs, so that an advantage still leads to the line that computed it.
            shuffles = [node for node in self._nodes if node.is_learned and (node.is_reshape or node.name in SHUFFLES)]
            kept = [(node, node.inputs) for node in shuffles]
            self.cut()
            for node, inputs in kept:
                node.inputs = inputs
            self._nodes = shuffles

    def clear(self) -> None:
        """Forget everything, as a window ends."""
        self.cut()
        self.calls.clear()
        self.rows.clear()
        self._links, self.stacks, self.work, self.on_sum = {}, [], 0.0, None
        self.losses_open, self.is_backward = 0, False

    # Gradients

    def open_loss(self) -> None:
        """Begin the forward pass of a loss."""
        if not self.losses_open:
            self.cut_if_full()
            self._first_of_loss = len(self._nodes)
        self.losses_open += 1

    def close_loss(self, weights: Sequence[JaxNode]) -> None:
        """End its backward pass. What it computed is plain data to any later loss."""
        self.losses_open -= 1
        if not self.losses_open:
            self.is_backward, self.has_gradient = False, True
            for node in (*weights, *self._nodes[self._first_of_loss :]):
                node.grad = False

    # Operations

    def apply(
        self, operation: AnyOperation, inputs: tuple[JaxNode, ...], site: CallSite, is_opaque: bool = False
    ) -> list[JaxNode]:
        """Compute an operation, and return a node for each result. One that `is_opaque` gives leaves."""
        values = operation.on_host(*[one.value for one in inputs])
        self.work += 1 + sum(value.size for value in values) / NUMBERS_AS_ONE_OPERATION
        if self.is_backward or is_opaque:
            return [JaxNode(value, site, operation) for value in values]
        grad = is_learned = is_traced = False
        for one in inputs:
            grad, is_learned, is_traced = grad or one.grad, is_learned or one.is_learned, is_traced or one.is_traced
        name, nodes = operation.name, []
        is_learned &= grad or name not in WRITES  # What a memory holds is data, wherever it came from.
        for place, value in enumerate(values):
            nodes.append(node := JaxNode(value, site, operation, inputs, place))
            node.grad = grad and name != "stop_gradient" and is_float(value.dtype)
            node.is_learned = is_learned and value.dtype != bool  # A flag is data, whatever it was decided by.
            node.is_traced, node.has_ids = is_traced, not inputs
            self._bytes += value.nbytes + NODE_BYTES
        self._nodes += nodes
        if operation is STACKING:
            self.stacks += [node for node in nodes if len(node.shape) <= 2 + len(self.seeds)]
        elif name in LAYERS:
            self._look_for_layer(nodes[0])
        elif name in ("add", "sub"):
            if is_learned:
                self._look_for_bias(nodes[0])
            if self.on_sum is not None:
                self.on_sum(nodes[0])
        elif name == "mul" and len(self.constants) < MAX_CONSTANTS and not self.has_gradient:
            self.constants |= {round(float(one.value), 7): None for one in inputs if one.has_ids and not one.shape}
        return nodes

    def _look_for_layer(self, product: JaxNode) -> None:
        """Note a product as a layer's, if one side has rows and the other is weights, which no layer computed."""
        if all(one.is_learned for one in product.inputs) or (side := self._data_side(product)) is None:
            return
        data, weights = product.inputs[side], product.inputs[1 - side]
        width, has_batches = _width_of(product, side)
        if self.rows.ids_of(data) is None and data.value.any():
            self._adopt(data, _input_width(product, side))
        weights.ids, weights.has_ids = None, True
        if (ids := self.rows.ids_of(product)) is not None:
            if weights.grad and data.is_learned and not data.grad and data.name != "concatenate":
                # It is a stored memory, which mustn't outrank the observations that it is about to meet.
                ids = np.where(compact(ids) >= KNOWN, compact(ids) - KNOWN, compact(ids))
            if has_batches and product.shape[: len(self.seeds)] == self.seeds:
                ids = _of_first_seed(compact(ids), self.seeds)
            product.ids = np.broadcast_to(ids, product.shape)
        product.layer = LayerCall(weights, product, width, self.rows.clock, self.version, self.losses_open > 0)
        product.is_learned = product.is_traced = True
        for earlier in ancestors([data], lambda one: one.is_learned and not one.layer and one.size == data.size):
            if earlier.layer is not None and earlier.layer.width > 1:  # It was a hidden layer.
                self.calls.pop(earlier.layer, None)
        if ids is not None:
            self.calls[product.layer] = None
        if len(self.calls) > MAX_LAYER_CALLS:
            del self.calls[next(iter(self.calls))]

    def _data_side(self, product: JaxNode) -> int | None:
        """Which operand is the batch: 0, as in most libraries, or 1. None if this is only a sum within each row."""
        left, right = product.inputs
        if product.name != "dot_general":
            return 0
        if left.is_learned or right.is_learned:
            side = int(right.is_learned)
        elif left.grad != right.grad:
            side = int(left.grad)
        else:
            side = int(self._claim_to_rows(right) > self._claim_to_rows(left))
        assert product.operation is not None
        summed, batch = (axes[1 - side] for axes in product.operation.params["dimension_numbers"])
        has_free_axes = len(product.inputs[1 - side].shape) > len(summed) + len(batch)
        return side if has_free_axes or len(batch) <= len(self.seeds) else None

    def _claim_to_rows(self, node: JaxNode) -> tuple[bool, int]:
        """Rank a matrix product's operand by how likely it is to be the batch, and not the weights."""
        ids = self.rows.ids_of(node)
        return (False, 0) if ids is None else (bool(compact(ids).max() >= KNOWN), compact(ids).size)

    def _adopt(self, data: JaxNode, width: int) -> None:
        """Give ids to the rows of a first layer's input, as far back as they stay the same rows."""
        rows, later, source = data.size // width, [], data
        while (earlier := _only_array_behind(source)) is not None and _has_rows(earlier, rows):
            later.append(source)
            source = earlier
        if not _has_rows(source, rows) or data.is_learned:
            return
        keys = None if self.rows.has_recognised or self.losses_open else self._awaiting_form()
        self.rows.adopt(source, source.size // rows, keys if keys is not None and len(keys) == rows else None)
        for node in later:
            node.has_ids = False

    def _look_for_bias(self, total: JaxNode) -> None:
        """Take a sum as a layer's output, if it adds one row of weights to the layer's product."""
        for product, bias in (total.inputs, total.inputs[::-1]):
            call = unmoved(product).layer
            if call is None or call.has_bias or total.name != "add" or bias.is_learned or total.size != product.size:
                continue
            if unbroadcast(bias).size <= call.weights.size // max(_inputs_of(call), 1) and bias.grad <= product.grad:
                bias.ids, bias.has_ids = None, True
                call.output, call.has_bias, total.layer = total, True, call
                self.rows.ids_of(total)


def _of_first_seed(ids: Array, seeds: tuple[int, ...]) -> Array:
    """Keep the row ids of the first seed of a vmapped training, and blank the rest. Seed axes come first."""
    first, kept = (0,) * len(seeds), np.full((*seeds, *ids.shape[len(seeds) :]), NO_ROW, np.int32)
    kept[first] = ids[first]
    return kept


def _inputs_of(call: LayerCall) -> int:
    """How many weights go into each of a layer's outputs."""
    product = call.output
    if product.name != "dot_general":
        return call.weights.size // call.width
    return _input_width(product, 0)


def _input_width(product: JaxNode, side: int) -> int:
    """How many numbers of the batch a layer takes for one row."""
    assert product.operation is not None
    numbers, shape = product.operation.params["dimension_numbers"], product.inputs[side].shape
    if product.name == "dot_general":
        return prod(shape[axis] for axis in numbers[0][side])
    return prod(shape) // shape[numbers.lhs_spec[0]]


def _width_of(product: JaxNode, side: int) -> tuple[int, bool]:
    """How many numbers a layer gives for one row, or one pixel; and whether it has several sets of weights."""
    assert product.operation is not None
    numbers, shape = product.operation.params["dimension_numbers"], product.inputs[1 - side].shape
    if product.name != "dot_general":
        return product.shape[numbers.out_spec[1]], False
    summed, batch = (axes[1 - side] for axes in numbers)
    return prod(size for axis, size in enumerate(shape) if axis not in (*summed, *batch)), bool(batch)


def _only_array_behind(node: JaxNode) -> JaxNode | None:
    """Return an array's input, if the operation only reshaped, scaled or shifted that; else None."""
    arrays = [one for one in node.inputs if one.size == node.size]
    return arrays[0] if len(arrays) == 1 and (node.is_reshape or node.name in ("add", "sub", "mul", "div")) else None


def _has_rows(node: JaxNode, rows: int) -> bool:
    """Whether an array can be read as a batch of `rows` rows: its leading axes multiply to that count."""
    return any(prod(node.shape[:axis]) == rows for axis in range(len(node.shape) + 1))
