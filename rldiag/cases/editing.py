"""The real library with one line changed."""

import inspect
import textwrap
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def edited(cls: Class, method: str, old: str, new: str) -> Class:
    """A subclass whose `method` is the installed source, with the one place that says `old` saying `new`."""
    function = getattr(cls, method)
    source = getattr(function, "edited_source", None) or textwrap.dedent(inspect.getsource(function))
    if source.count(old) != 1:
        found = f"{cls.__name__}.{method} has it {source.count(old)} times"
        raise ValueError(f"old must match exactly one place, but {found}: {old!r}.")
    source = source.replace(old, new)
    namespace: dict[str, Any] = {}
    exec(compile(source, f"<edited {cls.__name__}.{method}>", "exec"), function.__globals__, namespace)
    namespace[method].edited_source = source
    return type(cls)(f"Edited{cls.__name__.removeprefix('Edited')}", (cls,), namespace)
