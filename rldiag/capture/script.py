"""Run a script as `python` would, and watch it."""

import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from rldiag.capture.session import Enough, Session
from rldiag.findings import counted

INTERRUPTED = 130


def run(path: Path, arguments: Sequence[str], session: Session) -> tuple[int, list[str]]:
    """The status that the script would have left, and remarks on how it ended."""
    status, remarks = 0, []
    sys.argv = [str(path), *arguments]
    sys.path[0] = str(path.resolve().parent)
    # runpy would leave `__file__` relative or `sys.argv[0]` absolute, and `__main__` gone before atexit.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, process = str(path.absolute()), os.getpid()
    try:
        with session:
            exec(compile(path.read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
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


def _print_own_traceback(error: Exception) -> None:
    ours = str(Path(__file__).parent)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    print("".join(report.format()), end="", file=sys.stderr)
