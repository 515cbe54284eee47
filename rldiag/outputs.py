"""Write a command's files: never over an input or each other, and each whole or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from rldiag.drafts import drafted, is_special

SOURCES = (".py", ".ipynb")


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def prepared(outputs: Mapping[str, Path | None], inputs: Iterable[Path | str]) -> dict[str, Path]:
    """By flag, those that were asked for. They are absolute, since a script may change the working folder."""
    paths = {flag: Path(os.path.abspath(path)) for flag, path in outputs.items() if path is not None}
    files = {flag: path for flag, path in paths.items() if not is_special(path)}
    read = [Path(one) for one in inputs if os.path.exists(one)] if files else []
    for flag, path in files.items():
        if any(_is_same(path, one) for one in read) or (path.suffix in SOURCES and path.exists()):
            raise ValueError(f"{flag} would overwrite {outputs[flag]}, which is an input; name another file.")
        if other := next((other for other in files if other != flag and _is_same(path, files[other])), None):
            raise ValueError(f"{flag} and {other} both name {outputs[flag]}; give each its own.")
        if not path.parent.is_dir():
            raise ValueError(f"{path} can't be written, because its folder doesn't exist.")
        try:
            os.rmdir(tempfile.mkdtemp(dir=Path(os.path.realpath(path)).parent, prefix=".rldiag-"))
            if path.is_file():
                path.open("ab").close()
        except OSError as error:
            raise ValueError(f"{path} can't be written: {error.strerror}.") from None
    return paths


def write_each(paths: Mapping[str, Path], writers: Mapping[str, Callable[[Path], object]]) -> list[str]:
    """One that fails doesn't cost the others. Returns a sentence for each that did."""
    failures = []
    for flag, path in paths.items():
        try:
            with drafted(path) as draft:
                writers[flag](draft)
        except (OSError, ValueError) as error:
            failures.append(f"{path} wasn't written: {getattr(error, 'strerror', None) or error}.")
    return failures


def as_text(make: Callable[[], str]) -> Callable[[Path], object]:
    return lambda path: path.write_bytes(make().encode("utf-8", "backslashreplace"))
