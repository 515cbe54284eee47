"""The names that classes and fields have in a saved recording, so that their Python names are free to change."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)

CLASSES: dict[str, type] = {}  # by saved name
NAMES: dict[type, str] = {}
RENAMED: dict[type, dict[str, str]] = {}  # a field's saved name, where that isn't its Python name


def saved(name: str, **renamed: str) -> Callable[[Class], Class]:
    """Let a dataclass into the saved format. A new field needs a default; any other change needs a migration."""

    def register(cls: Class) -> Class:
        CLASSES[name], NAMES[cls], RENAMED[cls] = cls, name, renamed
        return cls

    return register
