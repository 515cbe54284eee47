"""The user's own file and line nearest to something, as "train.py:212". It is never used to reach a verdict."""

import ast
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

# These may be installed from a checkout, outside any site-packages.
LIBRARIES = {"rldiag", "stable_baselines3", "sb3_contrib", "gymnasium", "torch"}


@lru_cache(maxsize=4096)
def _is_users(file: str, module: str) -> bool:
    installed = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) or re.search("(site|dist)-packages", file)
    return not installed and module.partition(".")[0] not in LIBRARIES


def _text(file: str, line: int) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return f"{cell[1] if cell else Path(file).name}:{line}"


def _user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_users(frame.f_code.co_filename, str(frame.f_globals.get("__name__"))):
            yield frame
        frame = frame.f_back


def running_line() -> str | None:
    return next((_text(frame.f_code.co_filename, frame.f_lineno) for frame in _user_frames()), None)


def line_defining(owner: Any, *methods: str) -> str | None:
    """That of the first of these methods that the user wrote."""
    for name in methods:
        function = inspect.unwrap(getattr(type(owner), name, len))
        if (code := getattr(function, "__code__", None)) and _is_users(code.co_filename, str(function.__module__)):
            return _text(code.co_filename, code.co_firstlineno)
    return None


def line_filling(path: str) -> str | None:
    """The statement, in the files now running, that puts numbers into a variable such as `agent.notes['r']`."""
    files = dict.fromkeys(frame.f_code.co_filename for frame in _user_frames())
    for name in reversed(re.findall(r"[A-Za-z_]\w*", path)):
        writes = [(rank, file, line) for file in files for written, rank, line in _writes(file) if written == name]
        if writes:
            return _text(*max(writes, key=lambda write: write[0])[1:])
    return None


def _writes(file: str) -> Iterator[tuple[str, tuple[bool, int], int]]:
    """The name written to, a rank that favours filling over assigning and then deep nesting, and the line."""
    with suppress(SyntaxError):  # A notebook's magics are no Python.
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            targets: list[ast.expr] = []
            match node:
                case ast.Expr(ast.Call(ast.Attribute(owner), [_, *_])) | ast.AugAssign(owner):
                    targets = [ast.Subscript(owner, ast.Constant(0), ast.Store())]
                case ast.Assign(assigned):
                    targets = [part for whole in assigned for part in getattr(whole, "elts", [whole])]
            for target in targets:
                for name in re.findall(r"[A-Za-z_]\w*", re.sub(r"\[[^'\]]*\]", "", ast.unparse(target))):
                    yield name, (isinstance(target, ast.Subscript), node.col_offset), node.lineno  # type: ignore[attr-defined]
