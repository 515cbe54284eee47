"""Wait for the program to import a framework. Importing it ourselves would cost seconds, and precede its settings."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import wrapt

_waiting: list[tuple[str, Callable[[], None]]] = []


def when_imported(module: str, action: Callable[[], None]) -> Callable[[], None]:
    """At once, if it has been. Returns a function that stops the waiting."""
    entry = module, action
    if module in sys.modules and sys.modules[module] is None:  # The program forbids its import.
        return lambda: None
    if module in sys.modules:
        action()
    else:
        _waiting.append(entry)
        _await(module)
    return lambda: _waiting.remove(entry) if entry in _waiting else None


@cache
def _await(module: str) -> None:
    def imported(_: Any) -> None:
        for entry in [entry for entry in _waiting if entry[0] == module]:
            _waiting.remove(entry)
            entry[1]()

    wrapt.register_post_import_hook(imported, module)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)
