"""Intercept method calls without putting anything on the user's objects.

An attribute on a model or an env would be pickled into the user's checkpoints and follow it into copies. So a
hook sits on the class, picks out its objects by identity, and pickles as the function that it replaced.
"""

import copy
import operator
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FunctionType
from typing import Any, Union

# Gets the object, its bound method, and the call's arguments; must call the method and return its result.
Around = Callable[..., Any]
# Gets the object, and says whether the call is wanted.
When = Union[Callable[[Any], Any], "Gate"]

ANY_THREAD = -1
_placing = threading.RLock()  # All threads share the classes.
_open: set["Hooks"] = set()
_awaiting: set[type] = set()  # the classes that tell us of their new subclasses


class Gate:
    """Tells an outermost call from those that wrappers and overrides make inside it.

    As a hook's condition it holds while the gate isn't busy, and costs less than a function would.
    """

    def __init__(self) -> None:
        self.busy = False

    def call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `method` with the gate busy."""
        self.busy = True
        try:
            return method(*args, **kwargs)
        finally:
            self.busy = False


class _Hook:
    """Stands for a function on its class."""

    def __init__(self, hooks: "Hooks", inner: Any, around: Around, when: When) -> None:
        self.hooks, self.inner, self.around = hooks, inner, around
        self.when: Any = when
        self.is_gated = isinstance(when, Gate)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        method = self.inner.__get__(instance, owner)
        if instance is None or (self.when.busy if self.is_gated else not self.when(instance)):
            return method
        return _Intercepted(self.call, instance, method) if self.hooks.thread == threading.get_ident() else method

    def call(self, instance: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The condition is tested again, since someone may have kept the bound method, even past the hook's end."""
        if self.hooks.thread is None or (self.when.busy if self.is_gated else not self.when(instance)):
            return method(*args, **kwargs)
        return self.around(instance, method, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.inner,)


class _Intercepted(partial):
    """Stands for a bound method. As a partial, it is made and called without running any Python."""

    __slots__ = ()

    @property
    def __self__(self) -> Any:
        return self.args[0]

    @property
    def __wrapped__(self) -> Any:
        return self.args[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__wrapped__.__reduce__()


class Hooks:
    """A set of hooks, which see one thread's calls: by default, their maker's. Sets may overlap in any order."""

    def __init__(self, thread: int | None = None) -> None:
        self.thread: int | None = threading.get_ident() if thread is None else thread
        self._placed: set[tuple[type, str, Around]] = set()
        self._links: list[_Hook] = []  # behind the plain functions of `on_definition`
        self._spied: list[type] = []
        self._awaited: list[tuple[type, str, Around, When]] = []
        _open.add(self)

    def on_family(self, base: type, name: str, around: Around, when: When, and_later: bool = False) -> None:
        """Hook every definition of a method in `base` and its subclasses: those that exist by now, or later ones too.

        An override that calls super() passes through two hooks, so `when` should refuse a nested call.
        """
        for cls in _family(base):
            self._place(cls, name, around, when)
        if and_later and self.thread is not None:
            self._awaited.append((base, name, around, when))
            if "__init_subclass__" not in vars(base):
                base.__init_subclass__ = classmethod(partial(_subclass_made, base))  # type: ignore[assignment]
                _awaiting.add(base)

    def on_class_of(self, instance: Any, name: str, around: Around, when: When) -> None:
        """Hook the definition of a method that `instance` uses, if its class has one."""
        self.on_definer(type(instance), name, around, when)

    def on_definer(self, cls: type, name: str, around: Around, when: When) -> None:
        """Hook a method in `cls`, or in the base that it inherits the method from."""
        if definer := next((base for base in cls.__mro__ if name in vars(base)), None):
            self._place(definer, name, around, when)

    def on_definition(self, cls: type, name: str, around: Around, when: Callable[[Any], Any]) -> None:
        """Hook a library's own method, with a plain function: torch's compiler can't follow a descriptor."""
        if (cls, name, around) in self._placed:
            return

        @wraps(vars(cls)[name])
        def hook(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if not when(instance) or self.thread not in (threading.get_ident(), ANY_THREAD):
                return link.inner(instance, *args, **kwargs)
            return link.around(instance, partial(link.inner, instance), *args, **kwargs)

        link = vars(hook)["link"] = _Hook(self, vars(cls)[name], around, when)
        setattr(cls, name, hook)
        self._links.append(link)
        self._placed.add((cls, name, around))

    def on_attribute_reads(self, base: type, getter: Callable[[Any, str], Any]) -> None:
        """This slows every instance of `base`, so keep it brief."""
        base.__getattribute__ = getter  # type: ignore[method-assign, assignment]
        self._spied.append(base)

    def _place(self, cls: type, name: str, around: Around, when: When) -> None:
        with _placing:
            inner = vars(cls).get(name)
            is_jitted = type(inner).__name__ == "PjitFunction"  # JAX's, which binds as a function does
            is_method = is_jitted or isinstance(inner, FunctionType | classmethod | staticmethod | _Hook)
            if is_method and (cls, name, around) not in self._placed:
                setattr(cls, name, _Hook(self, inner, around, when))
                self._placed.add((cls, name, around))

    def remove(self) -> None:
        """Take these hooks off, and leave those of any other set in place."""
        self.thread = None
        _open.discard(self)
        for cls, name, _ in self._placed:
            if _link_of(vars(cls).get(name)) is not None:
                setattr(cls, name, _without_closed(vars(cls)[name]))
        while self._links:  # A cache may keep such a function for good, and mustn't keep the whole run with it.
            self._links.pop().around = _just_call
        self._placed.clear()
        self._awaited.clear()
        for base in _awaiting - {family for hooks in _open for family, *_ in hooks._awaited}:
            del base.__init_subclass__
            _awaiting.discard(base)
        while self._spied:
            delattr(self._spied.pop(), "__getattribute__")


def _just_call(instance: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _subclass_made(base: Any, cls: type, **options: Any) -> None:
    super(base, cls).__init_subclass__(**options)
    for hooks in list(_open):
        for family, name, around, when in hooks._awaited:
            if family is base:
                hooks._place(cls, name, around, when)


def is_(target: Any) -> When:
    """The condition that a hook's object is this very one."""
    return partial(operator.is_, target)


def _without_closed(entry: Any) -> Any:
    if (link := _link_of(entry)) is None:
        return entry
    link.inner = _without_closed(link.inner)
    return link.inner if link.hooks.thread is None else entry


def _link_of(entry: Any) -> _Hook | None:
    link = vars(entry).get("link") if isinstance(entry, FunctionType) else entry
    return link if isinstance(link, _Hook) else None


def _family(base: type) -> Iterator[type]:
    yield base
    subclass: type
    for subclass in type.__subclasses__(base):
        yield from _family(subclass)


def _remove_all() -> None:
    global _placing
    _placing = threading.RLock()  # Another thread may have held it.
    for hooks in list(_open):
        hooks.remove()


# A forked env worker would otherwise go on recording into memory that nobody reads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_all)
