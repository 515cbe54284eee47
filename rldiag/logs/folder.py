"""Read a file, a run folder or a folder of runs."""

import os
from pathlib import Path, PurePosixPath

from tqdm.auto import tqdm

from rldiag.evidence.run import Run
from rldiag.logs import assembly, formats, limits
from rldiag.logs.contents import Contents

SECONDS_BEFORE_PROGRESS = 2


def load(path: Path) -> Run:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder at {path}.")
    root, paths = (path, _candidates(path)) if path.is_dir() else (path.parent, [path])
    sizes = [found.stat().st_size for found in paths]
    files: dict[PurePosixPath, Contents] = {}
    refusals = []
    with tqdm(
        total=sum(sizes),
        unit="B",
        unit_scale=True,
        desc="Reading",
        delay=SECONDS_BEFORE_PROGRESS,
        leave=False,
        disable=None,
    ) as bar:
        for found, size in zip(paths, sizes, strict=True):
            name, before = PurePosixPath(found.relative_to(root).as_posix()), bar.n
            try:
                contents = formats.read(found, lambda reached: bar.update(before + reached - bar.n))  # noqa: B023
            except (limits.Unreadable, OSError) as error:
                reason = getattr(error, "strerror", None) or str(error)
                refusals.append(f"{name} can't be read: {reason}.")
                contents = Contents("unreadable", damage=[("the whole file", reason)])
            if contents is not None:
                files[name] = contents
            bar.update(before + size - bar.n)
    # Beside files that can be read, one that can't is damage, and costs only itself.
    if refusals and len(refusals) == len(files):
        raise limits.Unreadable(" ".join(refusals))
    if not files and not path.is_dir():
        raise limits.Unreadable(f"{path.name} isn't a log that rldiag reads. It reads {formats.LOOKED_FOR}.")
    return assembly.assemble(root.resolve().name, files)


def _candidates(root: Path) -> list[Path]:
    found, visited = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        # A link such as "latest" leads to a run that is read under its own name, or round in a circle.
        links = [name for name in subfolders if Path(folder, name).is_symlink()]
        inside = {name for name in links if Path(folder, name).resolve().is_relative_to(root.resolve())}
        if (real := Path(folder).resolve()) in visited or Path(folder, "pyvenv.cfg").exists():
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__")) and name not in inside)
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("._"))
        found += [path for path in paths if formats.may_be_a_log(path) and path.is_file()]
    return found
