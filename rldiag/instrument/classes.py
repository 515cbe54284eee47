"""Find the classes that define certain methods: those that exist, and those that the program goes on to define.

Every class statement calls `builtins.__build_class__`. A function in its place would add a frame, and libraries such as
pydantic and overrides read the frame that defines a class. So our code runs only before that call, and after it.
"""

import builtins
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any

from rldiag.instrument.locations import LIBRARIES, is_users_frame

_build_class = builtins.__build_class__
_watches: list["ClassWatch"] = []


class ClassWatch:
    """Calls `found` with each class whose own body defines one of `methods`, until it is closed."""

    def __init__(self, methods: frozenset[str], found: Callable[[type], None]) -> None:
        global _build_class
        self.methods, self._found = methods, found
        self._known: dict[int, type] = {}  # by identity, since a metaclass may redefine equality
        for family in list(_families()):
            for cls in family:
                if not methods.isdisjoint(vars(cls)):
                    self.tell(cls)
        if not isinstance(builtins.__build_class__, _Builder):
            _build_class, builtins.__build_class__ = builtins.__build_class__, _Builder()
        _watches.append(self)

    def tell(self, cls: type) -> bool:
        """Returns whether the class is new."""
        if is_new := id(cls) not in self._known:
            self._known[id(cls)] = cls
            self._found(cls)
        return is_new

    def close(self) -> None:
        self._known.clear()
        if self in _watches:
            _watches.remove(self)
        if not _watches:
            _close_all()


def _families() -> Iterator[list[type]]:
    """The direct subclasses of each class that has any, the newest last. Those nearest to `object` come first."""
    seen, waiting = set(), deque([object])
    while waiting:
        if (family := type.__subclasses__(base := waiting.popleft())) and id(base) not in seen:
            seen.add(id(base))
            waiting += family
            yield family


class _Builder:
    """Stands for `__build_class__`. Its `__call__` picks the function to call, and has returned before that runs."""

    @property
    def __call__(self) -> Callable[..., Any]:
        frame = sys._getframe(1)
        name, methods = _class_being_defined(frame)
        # Looking for a class takes milliseconds, and libraries define many with just one such method.
        least = 1 if is_users_frame(frame) else 2
        watches = [watch for watch in _watches if len(watch.methods & methods) >= least]
        is_known = str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARIES
        # Numba compiles every attribute of a jitclass, and refuses one that is no plain function.
        if not watches or is_known or "jitclass" in frame.f_code.co_names:
            return _build_class
        build = _BuildAndTell(_build_class)
        build.name, build.watches = name, watches
        return build


class _BuildAndTell(partial):
    """Builds one class, with no frame of its own. Python drops it as it returns, and it then finds the class."""

    name: str
    watches: list[ClassWatch]

    def __del__(self) -> None:
        for family in _families():
            newest = family[-1]
            # An older class of a library's may have the same name, as pandas has a `Table`.
            watches = (watch for watch in self.watches if not watch.methods.isdisjoint(vars(newest)))
            if newest.__name__ == self.name and sum(watch.tell(newest) for watch in watches):
                return


def _class_being_defined(frame: FrameType) -> tuple[str, set[str]]:
    """The name of the class whose statement this frame is running, and those of the functions in its body."""
    line = frame.f_lineno or 0  # Each look at it walks the whole module's table of lines.
    bodies = [body for body in _bodies_in(frame.f_code) if body.co_firstlineno <= line]
    if not bodies:
        return "", set()
    return bodies[-1].co_name, {held.co_name for held in bodies[-1].co_consts if isinstance(held, CodeType)}


def _bodies_in(code: CodeType) -> list[CodeType]:
    """The bodies of the classes that a module or a function defines, in the order of their lines."""
    bodies = (held for held in code.co_consts if isinstance(held, CodeType) and "__qualname__" in held.co_names)
    return sorted(bodies, key=lambda body: body.co_firstlineno)


def _close_all() -> None:
    _watches.clear()
    if isinstance(builtins.__build_class__, _Builder):
        builtins.__build_class__ = _build_class


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
