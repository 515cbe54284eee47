"""A bounded search of the running frames, for what a loss can't show: a rollout's order, own rewards, and names."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from numbers import Real
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rldiag.evidence.arrays import Array
from rldiag.infer.variables import NamedArray, Variables
from rldiag.instrument.locations import WATCHING, is_top_level, line_filling, locals_of
from rldiag.sources.envs.layers import own

# Bounds on the cost, since a program's variables may reach a replay memory or a whole data set.
MAX_OBJECTS, MAX_DEPTH, MAX_FIELDS = 5000, 5, 256
MAX_ITEMS = 2**15  # of a list: its newest
MAX_NESTED_ITEMS = 2**18  # of a list of episodes' lists
MAX_CELLS = 2**21  # items and fields of all lists together
MAX_NUMBERS = 2**24  # in an array made from a list
MAX_RECORD_FIELDS = 32  # an object with more is no transition
MAX_BUNDLE = 16  # a list of no more may also be a bundle of unrelated things, so each item is looked into
NOT_THE_PROGRAMS = ("torch.", "jax.", *WATCHING)
OUR_RESULTS = ("rldiag.recording", "rldiag.report")  # The program holds these, and they hold copies of its numbers.
OPAQUE = (str, bytes, type, ModuleType, gym.Env, gym.vector.VectorEnv, gym.Space)
NUMERIC = (Real, np.bool_, np.ndarray)


@dataclass(frozen=True)
class TorchTypes:
    """What the search needs to know of torch. All is empty for a program that hasn't imported it."""

    tensors: tuple[type, ...] = ()
    modules: tuple[type, ...] = ()
    opaque: tuple[type, ...] = ()
    module_internals: frozenset[str] = frozenset()


@cache
def _torch_types(torch: Any) -> TorchTypes:
    if torch is None:
        return TorchTypes()
    # What every module has is torch's own bookkeeping, but for the two places where a user's submodules and buffers go.
    internals = frozenset(vars(torch.nn.Module())) - {"_modules", "_buffers"}
    return TorchTypes((torch.Tensor,), (torch.nn.Module,), (torch.optim.Optimizer, torch.nn.Parameter), internals)


def search(outside: FrameType | None, largest: int) -> Variables:
    """Copy each array of at most `largest` numbers that the program's frames reach, up to the frame `outside`."""
    found = _search(sys._getframe(), outside)
    found.arrays = [array for array in found.arrays if array.size <= largest]
    for array in found.arrays:
        _ = array.numbers  # Copied now, before the program changes it.
    return found


def name_of(numbers: Array, outside: FrameType | None) -> str | None:
    """Find the nearest variable that holds just these (n,) numbers."""
    arrays = _search(sys._getframe(), outside).arrays
    return next((one.name for one in arrays if one.size == len(numbers) and np.array_equal(one.numbers, numbers)), None)


def line_keeping_one_array(outside: FrameType | None) -> str | None:
    """Find the line that fills a list with the same array again and again."""
    repeating = [array for array in _search(sys._getframe(), outside).arrays if _repeats_one_array(array.source)]
    longest = max(repeating, key=lambda array: len(array.source), default=None)
    return None if longest is None else line_filling(longest.name)


def _repeats_one_array(items: Any) -> bool:
    """Whether it is a list of arrays, of which fewer than half are distinct objects."""
    return isinstance(items, list) and _is_array(items[0]) and 2 * len(set(map(id, items))) < len(items)


def _search(frame: FrameType | None, outside: FrameType | None) -> Variables:
    """Walk breadth first from the variables of `frame` and its callers, noting arrays and fractions."""
    found, cells, passed_over = Variables(), 0, (*OPAQUE, Real, *_torch_types(sys.modules.get("torch")).opaque)
    seen: dict[int, Any] = {}  # It keeps each object, since an id stands for one only while that lives.
    waiting = deque((name, value, 0) for name, value in _variables(frame, outside))
    while waiting and len(seen) < MAX_OBJECTS and cells < MAX_CELLS:
        name, value, depth = waiting.popleft()
        if isinstance(value, float | np.floating) and 0 < value <= 1:
            found.fractions[float(value)] = None
        if id(value) in seen or isinstance(value, passed_over) or value is None:
            continue
        seen[id(value)] = value
        if type(value).__module__ in OUR_RESULTS:
            continue
        if _is_array(value):
            if value.ndim and len(value):
                found.arrays.append(NamedArray(name, value))
        elif depth < MAX_DEPTH:
            if isinstance(value, list | tuple | deque) and value:
                cells += min(len(value), MAX_ITEMS) * (1 + len(_fields(value[0])))
                if items := _numeric_items(value):
                    found.arrays.append(NamedArray(name, items))
            waiting.extend((name + suffix, part, depth + 1) for suffix, part in islice(_parts(value), MAX_FIELDS))
    return found


def _variables(frame: FrameType | None, outside: FrameType | None) -> Iterator[tuple[str, Any]]:
    """Yield the variables of the program's frames, by name, and each frame's code, for its constants.

    A global counts only if running code names it: a notebook also holds the arrays of earlier runs.
    """
    while frame is not None and frame is not outside:
        code = frame.f_code
        if not str(frame.f_globals.get("__name__")).startswith(NOT_THE_PROGRAMS):
            yield from locals_of(frame).items()
            yield from ((name, frame.f_globals[name]) for name in code.co_names if name in frame.f_globals)
            yield "", code
        frame = None if is_top_level(frame) else frame.f_back


def _is_array(value: Any) -> bool:
    """Whether it is a dense array or tensor of real numbers."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_complex() or value.is_meta)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _newest(items: Any) -> list[Any]:
    return list(islice(reversed(items), MAX_ITEMS))[::-1]


def _numeric_items(items: Any) -> list[Any] | None:
    """The newest items, if all are numbers or arrays. A list of episodes' lists counts as one list."""
    newest = _newest(items)
    if all(isinstance(item, list) for item in newest):
        newest = list(islice(chain.from_iterable(newest), MAX_NESTED_ITEMS))
    if not newest or not all(isinstance(item, Real | np.bool_) or _is_array(item) for item in newest):
        return None
    return newest if NamedArray("", newest[:1]).size * len(newest) <= MAX_NUMBERS else None


def _fields(value: Any) -> Mapping[str, Any]:
    """The parts of a container or an object, by the text that reaches each: ".reward", "['reward']", "[2]"."""
    if isinstance(value, dict):
        return {f"[{key!r}]": part for key, part in islice(value.items(), MAX_FIELDS)}
    if isinstance(value, tuple) and hasattr(type(value), "_fields"):
        return {f".{name}": part for name, part in zip(value._fields, value, strict=True)}  # type: ignore[attr-defined]
    if isinstance(value, list | tuple | deque):
        return {f"[{place}]": part for place, part in enumerate(value)} if len(value) <= MAX_BUNDLE else {}
    if isinstance(value, np.ndarray):
        return {f"[{name!r}]": value[name] for name in value.dtype.names or ()}
    torch = _torch_types(sys.modules.get("torch"))
    if isinstance(value, (*OPAQUE, *NUMERIC, *torch.tensors, *torch.opaque)) or value is None:
        return {}
    hidden = torch.module_internals if isinstance(value, torch.modules) else frozenset()
    return {f".{name}": part for name, part in _attributes(value).items() if name not in hidden}


def _attributes(value: Any) -> dict[str, Any]:
    """An object's `__dict__` and slots. It never calls getattr, which would run the program's own properties."""
    attributes = dict(own(value, "__dict__") or {}) if type(value).__dictoffset__ else {}
    for cls in type(value).__mro__:
        for member in vars(cls).values():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):  # The slot is empty.
                    attributes[member.__name__] = member.__get__(value)
    return attributes


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what to look into next, each with the text to add to its owner's name.

    Of a function, that is its constants and defaults, one of which may be gamma.
    """
    if isinstance(value, MethodType):
        value = value.__func__
    if isinstance(value, FunctionType | CodeType):
        constants = value.co_consts if isinstance(value, CodeType) else (value.__code__, *(value.__defaults__ or ()))
        yield from (("", constant) for constant in constants if isinstance(constant, CodeType | float))
        return
    if isinstance(value, list | tuple | deque) or (isinstance(value, np.ndarray) and value.dtype == object):
        yield from _columns(value)
    yield from _fields(value).items()


def _columns(records: Sequence[Any] | Array) -> Iterator[tuple[str, Any]]:
    """Yield a list of records, such as transitions, as one list for each field."""
    if getattr(records, "ndim", 1) != 1 or len(records) < 2:
        return
    first = next(iter(records))
    names = [] if isinstance(first, NUMERIC) else list(_fields(first))
    if not 0 < len(names) <= MAX_RECORD_FIELDS:
        return
    rows = [_fields(record) for record in _newest([item for item in records if item is not None])]
    for name in names:
        if all(name in row for row in rows):
            yield f"[:]{name}", [row[name] for row in rows]
