"""Put the notebooks in a folder of the user's, and open JupyterLab there."""

import hashlib
import json
import os
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel has them inside the package, and a checkout beside it.
NOTEBOOKS = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent / "notebooks"
FIRST = "00_start_here.ipynb"
COPIED = ".rldiag-copied.json"  # the digest of each file as we wrote it
EXTRA = ("jupyterlab", "stable_baselines3", "sb3_contrib", "torch")


def missing_packages() -> list[str]:
    return [name for name in EXTRA if find_spec(name) is None]


def copy_notebooks(folder: Path) -> list[str]:
    """Add what is missing and update what is as we left it. Returns the names of the edited files, which are kept."""
    if folder.resolve() == NOTEBOOKS:
        return []
    record = folder / COPIED
    digests: dict[str, str] = json.loads(record.read_bytes()) if record.exists() else {}
    edited = []
    for source in sorted(NOTEBOOKS.rglob("*")):
        name = source.relative_to(NOTEBOOKS).as_posix()
        if source.is_dir() or "/." in f"/{name}":
            continue
        target = folder / name
        if target.exists() and _digest(target) not in (digests.get(name), _digest(source)):
            edited.append(name)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes())
        digests[name] = _digest(source)
    record.write_text(json.dumps(digests, indent=1), encoding="utf-8")
    return edited


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def serve(folder: Path, options: Sequence[str]) -> None:
    """On loopback unless the options say otherwise, with Jupyter's token. Returns when the server stops."""
    from jupyterlab.labapp import LabApp

    # A kernel's shell must find this install's rldiag, also where its environment was never activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    os.chdir(folder)
    LabApp.launch_instance([*defaults_beside(options), *options])


def defaults_beside(options: Sequence[str]) -> list[str]:
    """Jupyter refuses a setting that is given twice."""
    given = {
        option.partition("=")[0].rpartition(".")[2].lstrip("-").replace("-", "_")
        for option in options
        if option[:1] == "-"
    }
    ours = {"ip": "--ServerApp.ip=127.0.0.1", "default_url": f"--LabApp.default_url=/lab/tree/{FIRST}"}
    ours |= {"allow_root": "--allow-root"} if hasattr(os, "geteuid") and os.geteuid() == 0 else {}
    return [option for name, option in ours.items() if name not in given]
