"""Write a file or a folder whole, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def is_special(path: Path) -> bool:
    """Such as /dev/stdout."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file or a folder that is made at the path which this yields takes the place of `path` once it is whole."""
    if is_special(path):
        yield path
        return
    real = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=real.parent, prefix=".rldiag-") as scratch:
        yield (draft := Path(scratch, real.name))
        if real.exists():
            shutil.copymode(real, draft)
        os.replace(draft, real)
