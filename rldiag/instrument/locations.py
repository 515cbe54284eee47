"""The user's own file and line nearest to something, as "train.py:212", and what the source there says."""

import ast
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from rldiag.evidence.source_line import SourceLine

# These may be installed from a checkout, outside any site-packages.
LIBRARIES = {"rldiag", "stable_baselines3", "sb3_contrib", "gymnasium", "gym", "torch"}
# The modules whose frames lie between the program's own and a hook.
WATCHING = ("rldiag.instrument.", "rldiag.runtime.", "rldiag.sources.")
_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_DEFINES = re.compile(r"\s*(import|from|class|def|#)\b")


@lru_cache(maxsize=4096)
def _is_users(file: str, module: str) -> bool:
    installed = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) or re.search("(site|dist)-packages", file)
    return not installed and module.partition(".")[0] not in LIBRARIES


def is_users_file(file: str) -> bool:
    return _is_users(file, "") and not file.startswith(_OWN_FOLDER)


def is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return cls.__module__ != "builtins" and _is_users(file, cls.__module__)


def is_users_module(module: Any) -> bool:
    """Whether this is a module of Python source that belongs to no installed package."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and file.endswith(".py") and _is_users(file, module.__name__)


def is_users_function(function: FunctionType) -> bool:
    return _is_users(function.__code__.co_filename, str(function.__globals__.get("__name__")))


def line_in_words(file: str, line: int) -> str:
    """Write a line as "train.py:212", or as a notebook names its cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return SourceLine.of(cell[1] if cell else Path(file).name, line, linecache.getline(file, line))


def is_users_frame(frame: FrameType) -> bool:
    return _is_users(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


def is_top_level(frame: FrameType) -> bool:
    """Whether it runs a module's or a cell's own code, whose variables are its globals."""
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_locals is frame.f_globals


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's own variables; none if they are its globals.

    Before Python 3.13, asking leaves a copy in the frame, which would keep alive whatever the program then deletes.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {} if is_top_level(frame) else dict(frame.f_locals)
    held = frame.f_locals
    variables = dict(held)
    if type(held) is dict and sys.getrefcount(held) <= 3:  # The program doesn't hold it too, from `locals()`.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            held.pop(name, None)
    return variables


def user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users_frame(frame):
            yield frame
        frame = frame.f_back


class Site(NamedTuple):
    """One instruction, in the nearest code that is neither torch's nor ours."""

    code: CodeType
    instruction: int
    is_users: bool
    distribution_method: str  # the function of `torch.distributions` that it called, if any: "log_prob"

    @property
    def in_distribution(self) -> bool:
        return bool(self.distribution_method)

    @property
    def line(self) -> int:
        """Looking it up costs too much to do for every operation."""
        lines = (line for start, end, line in self.code.co_lines() if start <= self.instruction < end)
        return next(lines, None) or self.code.co_firstlineno

    def location(self) -> str | None:
        """In a library's code, that of the user's line which is running now."""
        return line_in_words(self.code.co_filename, self.line) if self.is_users else running_line()


_kinds: dict[str, str] = {}  # by file


def running_site() -> Site:
    frame, method = sys._getframe(2), ""
    while True:
        if (kind := _kinds.get(file := frame.f_code.co_filename)) is None:
            kind = _kinds[file] = _kind_of(file, str(frame.f_globals.get("__name__")))
        if kind in ("user", "library") or frame.f_back is None:
            return Site(frame.f_code, frame.f_lasti, kind == "user", method)
        if kind == "distribution":
            method = frame.f_code.co_name
        frame = frame.f_back


def _kind_of(file: str, module: str) -> str:
    if module.startswith("torch.distributions"):
        return "distribution"
    is_plumbing = module.partition(".")[0] == "torch" or module.startswith(WATCHING)
    return "plumbing" if is_plumbing else "user" if _is_users(file, module) else "library"


def running_line() -> str | None:
    return next((line_in_words(frame.f_code.co_filename, frame.f_lineno) for frame in user_frames()), None)


def is_called_from(modules: Container[str]) -> bool:
    """Whether a function of one of these modules is running in this thread."""
    return any(frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(sys._getframe()))


def line_raising(error: BaseException) -> str | None:
    """The innermost of the user's."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users_frame(frame)]
    return line_in_words(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else None


def line_defining(owner: Any, *methods: str) -> str | None:
    """That of the first of these methods that the user wrote."""
    for name in methods:
        function = inspect.unwrap(getattr(type(owner), name, len))
        if (code := getattr(function, "__code__", None)) and _is_users(code.co_filename, str(function.__module__)):
            return line_in_words(code.co_filename, code.co_firstlineno)
    return None


def line_filling(path: str) -> str | None:
    """The statement, in the files now running, that puts numbers into a variable such as `agent.notes['r']`."""
    files = dict.fromkeys(frame.f_code.co_filename for frame in user_frames())
    # A library's variable may be reached from a `self` that has nothing to do with any in the user's files.
    for name in reversed(re.findall(r"[A-Za-z_]\w*", path.removeprefix("self."))):
        writes = [
            (rank, file, line) for file in files for written, rank, line in _writes(source_of(file)) if written == name
        ]
        if writes:
            return line_in_words(*max(writes, key=lambda write: write[0])[1:])
    return None


def line_filling_in(frames: Iterable[FrameType], path: str) -> str | None:
    """As `line_filling`, but only in these frames' own code, the innermost first: others may use the name too."""
    name = re.findall(r"[A-Za-z_]\w*", path)[-1:]
    for code in (frame.f_code for frame in frames):
        own = {line for _, _, line in code.co_lines()}
        writes = _writes(source_of(code.co_filename))
        if found := [(rank, line) for written, rank, line in writes if [written] == name and line in own]:
            return line_in_words(code.co_filename, max(found)[1])
    return None


def line_naming(*words: str) -> str | None:
    """The last line that has run, or else the first, that holds all these words and isn't an import or a definition."""
    for frame in user_frames():
        lines = enumerate(linecache.getlines(file := frame.f_code.co_filename), start=1)
        found = [n for n, line in lines if all(word in line for word in words) and not _DEFINES.match(line)]
        if found:
            return line_in_words(file, max((n for n in found if n <= frame.f_lineno), default=found[0]))
    return None


def line_spoiling(is_spoiled: Callable[[Any], bool]) -> tuple[str, str] | None:
    """Of the variables of the running function that hold such a value, the one that was assigned first, and where."""
    for frame in user_frames():
        variables = frame.f_globals if is_top_level(frame) else locals_of(frame)
        names, file = {name for name, value in variables.items() if is_spoiled(value)}, frame.f_code.co_filename
        lines = range(frame.f_code.co_firstlineno, frame.f_lineno + 1)
        latest = {
            name: line
            for name, _, line in sorted(_writes(source_of(file)), key=lambda write: write[2])
            if line in lines
        }
        if assigned := names & latest.keys():
            return (name := min(assigned, key=latest.__getitem__)), line_in_words(file, latest[name])
    return None


def source_of(file: str) -> str:
    return "".join(linecache.getlines(file))


@lru_cache(maxsize=16)
def _writes(source: str) -> list[tuple[str, tuple[bool, int], int]]:
    """The name written to, a rank that favours filling over assigning and then deep nesting, and the line."""
    writes = []
    with suppress(SyntaxError):  # A notebook's magics are no Python.
        for node in ast.walk(ast.parse(source)):
            targets: list[ast.expr] = []
            match node:
                case ast.Expr(ast.Call(ast.Attribute(owner), [_, *_])) | ast.AugAssign(owner):
                    targets = [ast.Subscript(owner, ast.Constant(0), ast.Store())]
                case ast.Assign(assigned):
                    targets = [part for whole in assigned for part in getattr(whole, "elts", [whole])]
            for target in targets:
                for name in re.findall(r"[A-Za-z_]\w*", re.sub(r"\[[^'\]]*\]", "", ast.unparse(target))):
                    writes.append((name, (isinstance(target, ast.Subscript), node.col_offset), node.lineno))  # type: ignore[attr-defined]
    return writes
