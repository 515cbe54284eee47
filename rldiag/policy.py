"""What a user's CI ignores, fails on and requires: from arguments, or from pyproject.toml."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from rldiag.checks.catalog import faults
from rldiag.evidence.feed import STAGES
from rldiag.findings import SEVERITIES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Names = Iterable[str] | str
FAIL_ON = SEVERITIES[:2]


def _known(given: Names | None, known: Iterable[str], kind: str, listing: str) -> tuple[str, ...]:
    """Each may be several, with commas between."""
    texts: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given or ""]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"Each {kind} must be text, but {given!r} was given.")
    names = dict.fromkeys(name.strip() for text in texts for name in text.split(",") if name.strip())
    for name in (name for name in names if name not in known):
        near = get_close_matches(name.lower(), known, 1, 0.3)
        raise ValueError(f"There is no {kind} {name!r}. {f'Did you mean {near[0]}? ' if near else ''}{listing}.")
    return tuple(names)


def codes(given: Names | None) -> tuple[str, ...]:
    return _known(given, faults(), "finding code", "`rldiag explain` lists them") if given else ()


def stages(given: Names | None) -> tuple[str, ...]:
    return _known(given, STAGES, "stage", f"They are {', '.join(STAGES)}")


def severity(given: Any) -> str:
    if given not in FAIL_ON:
        raise ValueError(f"fail_on must be 'error' or 'warning', but it is {given!r}.")
    return str(given)


@dataclass(frozen=True)
class Policy:
    """That of a command."""

    ignore: tuple[str, ...]
    fail_on: str
    require: tuple[str, ...]

    @classmethod
    def of(cls, ignore: Names, fail_on: str | None, require: Names) -> "Policy":
        """The flags' codes are ignored besides the file's; the other flags replace its settings."""
        path, table = _table()
        try:
            for key in table.keys() - {"ignore", "fail-on", "fail_on", "require"}:
                raise ValueError(f"There is no setting {key!r}; they are ignore, fail-on and require.")
            level = severity(table.get("fail-on", table.get("fail_on", "warning")))
            saved = cls(codes(table.get("ignore")), level, stages(table.get("require")))
        except (TypeError, ValueError) as error:
            raise ValueError(f"In [tool.rldiag] of {path}: {error}") from None
        return cls((*saved.ignore, *codes(ignore)), fail_on or saved.fail_on, stages(require) or saved.require)


def _table() -> tuple[Path | None, dict[str, Any]]:
    """That of the nearest pyproject.toml which has one."""
    for path in (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents)):
        if path.is_file() and b"rldiag" in (content := path.read_bytes()):
            try:
                table = tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("rldiag")
            except ValueError as error:
                raise ValueError(f"{path} can't be read: {error}.") from None
            if isinstance(table, dict):
                return path, table
    return None, {}
