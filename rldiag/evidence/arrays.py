"""Array types, and observations of any space as a flat mapping of arrays."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# An observation, or many: one array for each key of a Dict space, or a single array under the key "".
Parts = dict[str, Array]

FLOAT32_EPS = float(np.finfo(np.float32).eps)
_NUMBERS = (float, np.floating, np.integer)


def to_numpy(value: Any) -> Array:
    """Convert an array, a tensor on any device, or a list of either.

    A tensor is copied: one that has shared its memory with NumPy can never be resized again.
    """
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "detach"):
        tensor = value.detach().to("cpu", copy=True)
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()  # NumPy has no bfloat16.
    if isinstance(value, list | tuple):
        return np.array([to_numpy(item) for item in value])
    return np.asarray(value)


def leading_bytes(tensor: Any, numbers: int) -> bytes:
    """The bytes of a tensor's first numbers, as NumPy would hold them."""
    if tensor.is_cpu and tensor.is_contiguous() and type(tensor).__name__ == "Parameter" and tensor.element_size() > 2:
        return ctypes.string_at(tensor.data_ptr(), min(numbers, tensor.numel()) * tensor.element_size())  # 10x quicker
    return to_numpy(tensor.detach().reshape(-1)[:numbers]).tobytes()


def as_parts(observation: Any) -> Parts:
    """Copy an observation, so that an env that reuses its array can't change the record."""
    if isinstance(observation, np.ndarray):
        return {"": observation.copy()}
    if not isinstance(observation, Mapping | tuple):
        return {"": np.array(to_numpy(observation))}
    items = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
    return {
        f"{key}.{name}" if name else str(key): part for key, inner in items for name, part in as_parts(inner).items()
    }


def from_parts(parts: Parts) -> Any:
    return parts.get("", parts)


def pick(parts: Parts, index: Any) -> Parts:
    return {key: part[index] for key, part in parts.items()}


def stack(many: Sequence[Parts]) -> Parts:
    return {key: np.array([parts[key] for parts in many]) for key in many[0]}


def rows_differ(first: Parts, second: Parts, axes: int) -> Array:
    """Which entries of the `axes` leading axes differ by more than narrowing to float32 would explain."""
    masks = []
    for key, ours in first.items():
        lead = ours.shape[:axes]
        ours, other = ours.reshape(*lead, -1), second[key].reshape(*lead, -1)
        unequal = ours != other
        if unequal.any() and "f" in (ours.dtype.kind, other.dtype.kind):
            wide = ours[unequal].astype(np.float64), other[unequal].astype(np.float64)
            unequal[unequal] = ~np.isclose(*wide, rtol=2 * FLOAT32_EPS, atol=1e-37, equal_nan=True)
        masks.append(unequal.any(axis=-1))
    return np.logical_or.reduce(masks)


def cast_like(parts: Parts, model: Parts) -> Parts:
    with np.errstate(all="ignore"):
        return {key: part.astype(model[key].dtype) for key, part in parts.items()}


def identical(first: Parts, second: Parts) -> bool:
    """Bit for bit, which is quick to tell."""
    return first.keys() == second.keys() and all(part.tobytes() == second[key].tobytes() for key, part in first.items())


def same(first: Parts, second: Parts) -> bool:
    if first.keys() != second.keys() or any(first[key].size != second[key].size for key in first):
        return False
    return not rows_differ(first, second, axes=0)


def size_in_bytes(value: Any) -> int:
    """The bytes held by the arrays in a piece of evidence."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, dict):
        return sum(map(size_in_bytes, value.values()))
    if hasattr(value, "__dataclass_fields__"):
        fields = (getattr(value, name) for name in value.__dataclass_fields__)
        return sum(size_in_bytes(field) for field in {id(field): field for field in fields}.values())
    return 8


def count_leading(flags: Array) -> int:
    """Count the leading True values of a (n,) boolean array."""
    return int(np.cumprod(flags).sum())


def brief(value: Any, most: int = 4) -> str:
    """A short, readable form of a number, an array or an observation."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={brief(part)}" if key else brief(part, most) for key, part in value.items())
    array = np.asarray(value)
    if array.ndim >= 3 and array.size > most:
        return f"{'×'.join(map(str, array.shape))}, mean {array.mean():.4g}"
    numbers = [f"{number + 0:.4g}" if array.dtype.kind == "f" else str(number) for number in array.flat[:most]]
    if array.size == 1:
        return numbers[0]
    return f"[{', '.join(numbers)}{', …' if array.size > most else ''}]"


def brief_pair(first: float, second: float) -> tuple[str, str]:
    """Two numbers, with enough digits to tell them apart."""
    digits = next((n for n in range(4, 10) if f"{first:.{n}g}" != f"{second:.{n}g}"), 4)
    return f"{first + 0:.{digits}g}", f"{second + 0:.{digits}g}"


def brief_apart(first: Parts, second: Parts) -> tuple[str, str]:
    """Two observations in brief; or, if they look alike in brief, the first entry at which they differ."""
    if brief(first) == brief(second):
        for key, part in first.items():
            for place in np.flatnonzero(part.ravel() != second[key].ravel())[:1]:
                ours, other = brief_pair(float(part.flat[place]), float(second[key].flat[place]))
                name = f"{key or 'entry'}[{place}] = " if part.size > 1 or key else ""
                return name + ours, name + other
    return brief(first), brief(second)


def is_finite(value: Any) -> bool:
    """Of a number, an array, a tensor or any nest of them. It runs at every step, so it is quick to say yes."""
    kind = type(value)
    if kind is np.ndarray:
        return (
            value.dtype.kind != "f"
            or math.isfinite(sum(value.ravel().tolist()) if value.size <= 64 else np.vdot(value, value))
            or bool(np.isfinite(value).all())
        )
    if kind is float or kind is int or isinstance(value, _NUMBERS):
        return math.isfinite(value)
    if isinstance(value, Mapping | tuple | list):
        return all(map(is_finite, value.values() if isinstance(value, Mapping) else value))
    if hasattr(value, "isfinite"):
        return bool((value.detach().coalesce().values() if value.is_sparse else value.detach()).isfinite().all())
    # Any other library's array gives its numbers to NumPy. What doesn't, such as text, has none.
    return not hasattr(kind, "__array__") or is_finite(np.asarray(value))


def flat_action(action: Any) -> Array:
    """(A,) of an action of any space. Text is left out."""
    action = dict(sorted(action.items())) if isinstance(action, Mapping) else action
    parts = [part.ravel() for part in as_parts(action).values() if part.dtype.kind in "biuf"]
    return np.concatenate(parts or [np.empty(0)], dtype=float)


def entry_name(key: str, shape: tuple[int, ...], place: int, whole: str = "obs") -> str:
    """Such as "obs[2]" or "obs['stock'][0, 1]", for a place in the flattened part."""
    keys = "".join(f"[{name}]" if name.isdigit() else f"[{name!r}]" for name in key.split(".") if name)
    return whole + keys + (str([int(at) for at in np.unravel_index(place, shape)]) if shape else "")


def first_not_finite(value: Any) -> tuple[str, float]:
    """Words such as "[2] is ", and the number."""
    for key, part in as_parts(value).items():
        if part.dtype.kind == "f" and not np.isfinite(part).all():
            place = np.argwhere(~np.isfinite(np.atleast_1d(part)))[0]
            entry = f"{key}{place.tolist()}" if part.size > 1 else key
            return f"{entry} is " if entry else "it is ", float(np.atleast_1d(part)[tuple(place)])
    return "it is ", math.nan


def differing_entry(first: Parts, second: Parts) -> tuple[str, int] | None:
    """The key, and the place in the flattened part, of the first number that differs by more than rounding."""
    for key, part in first.items():
        if key in second and part.shape == second[key].shape and part.dtype.kind in "biuf" and part.size:
            for place in np.flatnonzero(rows_differ({"": part.ravel()}, {"": second[key].ravel()}, axes=1))[:1]:
                return key, int(place)
    return None


def first_difference(first: Parts, second: Parts) -> tuple[str, str, str] | None:
    """Its name, and the two values."""
    if (entry := differing_entry(first, second)) is None:
        return None if same(first, second) else ("obs", brief(first), brief(second))
    key, place = entry
    values = brief_pair(float(first[key].flat[place]), float(second[key].flat[place]))
    return entry_name(key, first[key].shape, place), *values
