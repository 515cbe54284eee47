"""JAX's commonest primitives in NumPy. Any other is left to JAX, which has to compile it for each shape."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from scipy.special import expit

from rldiag.evidence.arrays import Array

# Takes the primitive's operands, and its parameters by name. The caller casts the result to the right dtype.
Rule = Callable[..., Any]

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "abs": np.abs, "sign": np.sign, "floor": np.floor, "ceil": np.ceil},
    **{"exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "logistic": expit},
    **{"sin": np.sin, "cos": np.cos, "sqrt": np.sqrt, "square": np.square, "pow": np.power, "rem": np.fmod},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **dict.fromkeys(("convert_element_type", "stop_gradient", "copy", "name"), np.asarray),
    "is_finite": np.isfinite,
    "div": np.divide,  # The cast to an integer rounds towards zero, as JAX does.
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}
REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{"reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max, "reduce_min": np.min},
    **{"reduce_and": np.bitwise_and.reduce, "reduce_or": np.bitwise_or.reduce},
}


def _broadcast_in_dim(x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _along(axis: int, size: int, rank: int) -> Array:
    """0 to size - 1, along one axis of so many."""
    return np.arange(size).reshape([size if one == axis else 1 for one in range(rank)])


def _select_n(which: Array, *cases: Array, **_: Any) -> Array:
    return reduce(lambda chosen, place: np.where(which == place, cases[place], chosen), range(1, len(cases)), cases[0])


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    """The slices of a dynamic slice, which is moved to fit inside the array."""
    firsts = [min(max(int(start), 0), whole - size) for start, whole, size in zip(starts, x.shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    updated = np.array(x)
    updated[_window(x, starts, update.shape)] = update
    return updated


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dot_general(left: Array, right: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    """The result has the batch axes, then the left operand's free axes, then the right's."""
    matrices, shapes = [], []
    for x, summed, batch in zip((left, right), *dimension_numbers, strict=True):
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        groups = [[x.shape[axis] for axis in axes] for axes in (batch, free, summed)]
        wide = x if x.dtype.itemsize >= 4 else x.astype(np.float32)  # NumPy has no fast product of half floats.
        matrices.append(wide.transpose(*batch, *free, *summed).reshape(list(map(prod, groups))))
        shapes.append(groups)
    return (matrices[0] @ matrices[1].swapaxes(1, 2)).reshape((*shapes[0][0], *shapes[0][1], *shapes[1][1]))


def _gather(
    x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Array:
    numbers, offsets = dimension_numbers, tuple(dimension_numbers.offset_dims)
    rank = indices.ndim - 1 + len(offsets)
    batch_axes, offset_axes = [axis for axis in range(rank) if axis not in offsets], iter(offsets)
    places, is_inside = [], np.ones((), bool)
    for axis, size in enumerate(slice_sizes):
        place = np.zeros((1,) * rank, int)
        if axis in numbers.start_index_map:
            start = np.expand_dims(indices[..., numbers.start_index_map.index(axis)], offsets).astype(int)
            place = np.clip(start, 0, x.shape[axis] - size)
            is_inside = is_inside & (place == start)
        if axis in numbers.operand_batching_dims:
            paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
            place = _along(batch_axes[paired], x.shape[axis], rank)
        elif axis not in numbers.collapsed_slice_dims:
            place = place + _along(next(offset_axes), size, rank)
        places.append(place)
    gathered = x[tuple(places)]
    if mode.name != "FILL_OR_DROP" or is_inside.all():
        return gathered
    return np.where(is_inside, gathered, np.asarray(fill_value, x.dtype))


RULES: dict[str, Rule] = {
    **{name: lambda *operands, _one=one, **_: _one(*operands) for name, one in ELEMENTWISE.items()},
    **{name: lambda x, *, axes, _one=one, **_: _one(x, axis=tuple(axes)) for name, one in REDUCTIONS.items()},
    "argmax": lambda x, *, axes, **_: x.argmax(axes[0]),
    "argmin": lambda x, *, axes, **_: x.argmin(axes[0]),
    "integer_pow": lambda x, *, y: x**y,
    "select_n": _select_n,
    "iota": lambda *, shape, dimension, **_: np.broadcast_to(_along(dimension, shape[dimension], len(shape)), shape),
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "slice": _slice,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "dot_general": _dot_general,
}
