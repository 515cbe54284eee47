"""Run a script or a module as `python` would, and watch it."""

import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType

from rldiag.capture.session import Enough, Session
from rldiag.findings import counted

INTERRUPTED = 130


def can_import(module: str) -> bool:
    """From the working folder, as `python -m` does. Its own package isn't imported to find out."""
    sys.path[0] = os.getcwd()
    top = module.partition(".")[0]
    return top.isidentifier() and importlib.util.find_spec(top) is not None


def run(
    program: Path | str, arguments: Sequence[str], watching: AbstractContextManager[Session]
) -> tuple[int, list[str]]:
    """`program` is a script's path or a module's name. Returns the status that it would have left, and remarks."""
    status, remarks, process = 0, [], os.getpid()
    sys.argv = [str(program), *arguments]
    # runpy would leave `__file__` relative or `sys.argv[0]` absolute, and `__main__` gone before atexit.
    main = sys.modules["__main__"] = ModuleType("__main__")
    threading.excepthook = _unless_enough
    try:
        with watching as session:
            try:
                _execute(program, main)
            except SystemExit:
                _wait_as_python_would(process)
                raise
            _wait_as_python_would(process)
    except Enough:
        remarks.append(f"The script was stopped after {counted(session.updates, 'updates')}")
    except KeyboardInterrupt:
        status = INTERRUPTED
        remarks.append("The script was interrupted")
    except SystemExit as stop:
        if os.getpid() != process:
            raise
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except Exception as error:
        status = 1
        _print_own_traceback(error)
        remarks.append(f"The script crashed with {type(error).__name__}; its traceback is above")
    return status, remarks


def _execute(program: Path | str, main: ModuleType) -> None:
    if isinstance(program, str):
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
    else:
        sys.path[0], main.__file__ = str(program.resolve().parent), str(program.absolute())
        exec(compile(program.read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


def _wait_as_python_would(process: int) -> None:
    """For the threads and processes that aren't daemons, whose learners belong in the report."""
    if os.getpid() == process:
        threading._shutdown()  # type: ignore[attr-defined]
        if (multiprocessing := sys.modules.get("multiprocessing")) is not None:
            for child in multiprocessing.active_children():
                child.join(None if not child.daemon else 0)


def _unless_enough(raised: threading.ExceptHookArgs) -> None:
    if raised.exc_type is not Enough:
        threading.__excepthook__(raised)


def _print_own_traceback(error: Exception) -> None:
    ours = str(Path(__file__).parent)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    print("".join(report.format()), end="", file=sys.stderr)
