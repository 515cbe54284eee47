"""Say which observation each number of an array belongs to.

A row gets an id where it enters: from a gymnax env's mark, by its content, or as the input of a first layer. Ids then
follow the numbers through every operation. Where two meet, as in a recurrent layer, the later observation's stands.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.infer.rows import Observations, keys_of
from rldiag.sources.jax.nodes import MOVES, JaxNode, ancestors
from rldiag.sources.jax.programs import LAYERS

NO_ROW = -1
KNOWN = 2**30  # is added to the id of a row that is an env's observation, which so outranks any other
MAX_LEAF_ROWS = 4096  # that are searched by content; of a replay memory, only what is drawn from it is
MAX_SCATTERED = 2**18  # numbers, of an array that is written into
MIN_KNOWN_SHARE = 0.9  # of single numbers, which may be a discrete env's states by chance


class RowFacts(NamedTuple):
    """What is known of B rows. Arrays are (B,), and are as in `LossTerm`."""

    keys: Array
    clocks: Array
    places: Array
    sizes: Array


class RowIds:
    """Hands out ids, and works out those of any node."""

    def __init__(self, observations: Observations) -> None:
        self.observations = observations
        self.clock = 0  # of the last env step
        self.follows_all = True  # the steps of every env are recorded
        self.has_recognised = False  # some array held observations just as an env gave them
        self._facts, self._count = np.zeros((1024, 4), np.int64), 0
        self._adoptions = 0

    def clear(self) -> None:
        self._facts, self._count = np.zeros((1024, 4), np.int64), 0

    def new(self, forms: Array, clock: int, is_known: bool = True) -> Array:
        """(B,) ids for the rows of one array, whose content has these (B,) keys."""
        first, self._count = self._count, self._count + len(forms)
        if self._count > len(self._facts):
            self._facts = np.resize(self._facts, (2 * self._count, 4))
        facts = self._facts[first : self._count]
        facts[:, 0], facts[:, 1], facts[:, 2], facts[:, 3] = forms.view(np.int64), clock, range(len(forms)), len(forms)
        return np.arange(first, self._count, dtype=np.int32) + KNOWN * is_known

    def facts(self, ids: Array) -> RowFacts:
        forms, clocks, places, sizes = self._facts[ids % KNOWN].T
        return RowFacts(self.observations.resolved(forms.astype(np.uint64)), clocks, places, sizes)

    def adopt(self, node: JaxNode, width: int, keys: Array | None = None) -> None:
        """Give ids to the rows of a first layer's input that is no known observation, `width` numbers each.

        With (B,) `keys`, they are the program's forms of those observations. Without, their clock counts such inputs.
        """
        forms = keys_of(np.asarray(node.value, np.float32).reshape(-1, width))
        if keys is None:
            self._adoptions += 1
            ids = self.new(forms, self._adoptions, is_known=False)
        else:
            self.observations.widths.add(width)
            self.observations.add_forms(forms, keys)
            ids = self.new(forms, self.clock)
        node.ids, node.has_ids = _spread(ids, node.shape, width), True

    def ids_of(self, node: JaxNode) -> Array | None:
        """The id of each of its numbers, NO_ROW for some; None if it has no rows."""
        if not node.has_ids:
            for one in ancestors([node], lambda one: not one.has_ids):
                if not one.has_ids:
                    one.ids, one.has_ids = self._recognised(one, _inherited(one) if one.inputs else None), True
        return node.ids

    def _recognised(self, node: JaxNode, ids: Array | None) -> Array | None:
        """Add ids for those of its rows that have none, and that hold an observation."""
        is_data = not (node.is_learned or node.grad) and isinstance(node.value, np.ndarray) and node.value.dtype != bool
        if (
            not is_data
            or (node.inputs and node.name not in (*MOVES, "jit"))
            or (ids is not None and ids.min() > NO_ROW)
        ):
            return ids
        for width in sorted(
            {prod(node.shape[axis:]) for axis in range(len(node.shape) + 1)} & self.observations.widths
        )[::-1]:
            if not node.size or (not node.inputs and node.size > MAX_LEAF_ROWS * width):
                continue
            rows = np.asarray(node.value, np.float32).reshape(-1, width)
            is_known = self.observations.known.has(forms := keys_of(rows))
            is_telling = rows[is_known].any() or node.value.dtype.kind in "iu"  # Zeros may be a bias, or a memory.
            if not (is_known.any() and is_telling) or (width == 1 and is_known.mean() < MIN_KNOWN_SHARE):
                continue
            self.has_recognised |= not self.observations.has_forms or self.observations.has_parts
            # A row that no env gave is evidence too, unless it may be of an env that isn't followed.
            found = np.where(is_known | (self.follows_all and ids is None), self.new(forms, self.clock), NO_ROW)
            found = _spread(found, node.shape, width)
            return found if ids is None else np.where(ids > NO_ROW, ids, found)
        return ids


def _spread(ids: Array, shape: tuple[int, ...], width: int) -> Array:
    """Repeat (B,) ids over an array whose last axes hold `width` numbers for each."""
    leading = next(axis for axis in range(len(shape), -1, -1) if prod(shape[axis:]) == width)
    return np.broadcast_to(ids.reshape(shape[:leading] + (1,) * (len(shape) - leading)), shape)


def compact(ids: Array) -> Array:
    """Shrink an array of row ids to size 1 on each axis along which it is only broadcast."""
    return ids[tuple(slice(None) if stride else slice(1) for stride in ids.strides)] if ids.ndim else ids


def inner_axes(ids: Array) -> tuple[int, ...]:
    """The axes, longer than 1, that lie within a row: its actions, say, or several critics."""
    small = compact(ids)
    return tuple(axis for axis, size in enumerate(ids.shape) if size > 1 and (small == small.take([0], axis)).all())


def chosen_rows(ids: Array) -> Array:
    """(B,) a place in a flat copy of the array for each row; only for the env's observations, if it has any."""
    every, inner = np.arange(ids.size).reshape(ids.shape), inner_axes(ids)
    places = every[tuple(0 if axis in inner else slice(None) for axis in range(ids.ndim))].ravel()
    return places[ids.ravel()[places] >= (KNOWN if ids.max() >= KNOWN else 0)]


def by_row(numbers: Array, ids: Array) -> Array:
    """(B, K) the numbers of the rows that `chosen_rows` gives, from an array with these ids."""
    inner = inner_axes(ids)
    lasts = range(-len(inner), 0)
    rows = np.moveaxis(numbers, inner, lasts).reshape(-1, prod(ids.shape[axis] for axis in inner))
    firsts = np.moveaxis(ids, inner, lasts).reshape(rows.shape)[:, 0]
    return rows[firsts >= (KNOWN if ids.max() >= KNOWN else 0)]


def _inherited(node: JaxNode) -> Array | None:
    """The ids that a node gets from its inputs."""
    assert node.operation is not None
    name, inputs, params = node.name, node.inputs[node.name == "select_n" :], node.operation.params
    if all(one.ids is None for one in inputs) or not node.size:
        return None
    if node.grad and node.is_learned and name not in LAYERS and any(one.grad and one.ids is not None for one in inputs):
        inputs = tuple(one for one in inputs if one.grad)  # An advantage has been through later rows than its own.
    if name in MOVES or (name == "scatter" and node.size <= MAX_SCATTERED):
        return _moved(node)
    if name == "dot_general":
        found = [_through_product(one.ids, side, node) for side, one in enumerate(inputs) if one.ids is not None]
    elif name == "conv_general_dilated" and inputs[0].ids is not None:
        batch, result = params["dimension_numbers"].lhs_spec[0], params["dimension_numbers"].out_spec[0]
        ids = np.moveaxis(compact(inputs[0].ids), batch, 0)
        found = [np.moveaxis(ids.max(axis=tuple(range(1, ids.ndim)), keepdims=True), 0, result)]
    elif "axes" in params and inputs[0].ids is not None:  # A mean over the batch belongs to no row.
        ids = compact(inputs[0].ids)
        found = [ids.max(axis=params["axes"])] if (np.ptp(ids, axis=params["axes"]) == 0).all() else []
    else:
        found = [compact(one.ids) for one in inputs if one.ids is not None]
    found = [ids for ids in found if _fits(ids.shape, node.shape)]
    return np.broadcast_to(np.maximum.reduce(np.broadcast_arrays(*found)), node.shape) if found else None


def _fits(small: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return not small or (
        len(small) == len(shape) and all(one in (1, size) for one, size in zip(small, shape, strict=True))
    )


def _through_product(ids: Array, side: int, product: JaxNode) -> Array:
    """The ids of one operand of a `dot_general`, laid out as its result is."""
    assert product.operation is not None
    summed, batch = (axes[side] for axes in product.operation.params["dimension_numbers"])
    free = [axis for axis in range(ids.ndim) if axis not in (*summed, *batch)]
    kept = compact(ids).transpose(*batch, *free, *summed).max(axis=tuple(range(ids.ndim - len(summed), ids.ndim)))
    others, start = len(product.shape) - kept.ndim, len(batch) if side else kept.ndim
    return np.expand_dims(kept, tuple(range(start, start + others)))


def _moved(node: JaxNode) -> Array | None:
    """Rearrange the ids as the operation rearranges the numbers."""
    assert node.operation is not None
    places = (0, 2) if node.name == "scatter" else range(MOVES[node.name] or len(node.inputs))
    if any(node.inputs[place].ids is not None for place in places):
        operands = [one.value for one in node.inputs]
        for place in places:
            ids = node.inputs[place].ids
            operands[place] = np.broadcast_to(np.int32(NO_ROW), node.inputs[place].shape) if ids is None else ids
        changes = {"fill_value": NO_ROW} if node.name == "gather" else {}
        return np.asarray(node.operation.rearranged(*operands, **changes)[node.place], np.int32)
    if node.name != "gather" or (ids := node.inputs[1].ids) is None:
        return None
    # A table of weights, such as an embedding, is looked up by observation.
    return np.broadcast_to(
        np.expand_dims(ids.max(axis=-1), node.operation.params["dimension_numbers"].offset_dims), node.shape
    )
