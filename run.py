#!/usr/bin/env python3
"""Install rldiag into .venv if need be, then open the notebooks or run the tests.

This file runs before anything is installed, so it uses the standard library only.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(BIN / "python")
# Put ahead of .venv's own packages, for a second run of the tests.
OLD_FOLDER = VENV / "old-versions"
OLD_VERSIONS = ("stable-baselines3==2.3.2", "sb3-contrib==2.3.0", "gymnasium==0.29.1", "gym==0.23.1")
# Tianshou asks for pandas 2, gym for a package that prints a notice, rsl_rl for ONNX, and gymnax for an older
# Gymnasium. The tests need none of those.
WITHOUT_DEPENDENCIES = ("tianshou==2.1.0", "gym==0.26.2", "rsl-rl-lib==6.1.0", "gymnax==1.1.0")
# `test` runs these only with --all: the notebooks, the heavy frameworks, and the sweeps over whole programs.
SLOW = (
    *("notebooks", "sources/test_frameworks.py", "sources/language", "sources/agents", "runtime/test_ranks.py"),
    *("test_slips.py", "sources/loop/test_styles.py", "sources/loop/test_programs.py", "sources/loop/test_formulas.py"),
    *("sources/objectives/test_programs_read.py", "sources/scores/test_loops.py", "sources/updates/test_self_play.py"),
    *("sources/sb3/test_matrix.py", "probes/test_rehearsal.py", "probes/env/test_unruly.py"),
)
OF_JAX = "tests/in_jax"  # With --all too, and in processes of their own: one that has loaded JAX can't safely fork.
OF_NEW_VERSIONS = ("notebooks", "sources/test_frameworks.py", "sources/language", "runtime/test_ranks.py")
# The parts of .venv. Each command installs those that it needs, and no command takes one away.
PARTS = {"lab": "rldiag and JupyterLab", "dev": "the tools for testing", "old": "the oldest supported versions"}
# Neighbouring tests stay on one worker and share their fixtures, until the other worker runs out of its own.
PYTEST = [PYTHON, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]


def run(*command: str, **variables: str) -> int:
    # Kernels and tools are looked up on PATH, and must be the ones in .venv.
    path = os.pathsep.join([str(BIN), os.environ.get("PATH", "")])
    # The install leaves compiling to each module's first import, so that must be allowed to keep its work.
    env = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": "", **variables}
    with subprocess.Popen(command, cwd=ROOT, env=env) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:
                continue  # The child got the same Ctrl-C, and JupyterLab asks before it quits.


def pip_arguments(part: str) -> list[list[str]]:
    """The calls of `pip install` that add one of PARTS."""
    if part == "old":
        return [["--no-deps", "--upgrade", "--target", str(OLD_FOLDER), *OLD_VERSIONS]]
    project = ["-e", ".[lab,dev]" if part == "dev" else ".[lab]"]
    if sys.version_info < (3, 11):  # The pinned NumPy and pandas, and Tianshou, need Python 3.11.
        return [project]
    pinned = ["-c", "constraints.txt", *project]
    return [pinned, ["--no-deps", *WITHOUT_DEPENDENCIES]] if part == "dev" else [pinned]


def install(*parts: str) -> None:
    """Add to .venv those parts that it lacks. When the requirements change, it lacks them all."""
    wanted = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(wanted + bytes(ROOT) + repr((OLD_VERSIONS, WITHOUT_DEPENDENCIES)).encode()).hexdigest()
    stamp = VENV / "rldiag-installed"  # The digest, and then the parts that were installed for it.
    installed = stamp.read_text().split() if stamp.exists() else []
    if digest not in installed:
        stamp.unlink(missing_ok=True)
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        installed = [digest]
    for part in parts:
        if part in installed:
            continue
        print(f"Installing {PARTS[part]} into .venv. This can take a few minutes, once.", flush=True)
        for arguments in pip_arguments(part):
            if run(PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", *arguments):
                sys.exit("The install failed; pip's message is above. Run the same command to try again.")
        installed.append(part)
        stamp.write_text(" ".join(installed))


def lab(extra: list[str]) -> int:
    install("lab")
    return run(PYTHON, "-m", "rldiag", "lab", "notebooks", *extra)


def test(extra: list[str]) -> int:
    install("lab", "dev")
    is_all, extra = "--all" in extra, [argument for argument in extra if argument != "--all"]
    left_out = [] if is_all else [f"--ignore=tests/{name}" for name in SLOW]
    steps = {
        "tests": [*PYTEST, *left_out, *extra],
        "ruff check": [PYTHON, "-m", "ruff", "check", "."],
        "ruff format": [PYTHON, "-m", "ruff", "format", "--check", "."],
        "import rules": [str(BIN / "lint-imports")],
        "mypy": [PYTHON, "-m", "mypy"],
    }
    with ThreadPoolExecutor(2) as pool:  # The linters take turns beside the tests.
        statuses = pool.map(lambda command: run(*command, OMP_NUM_THREADS="1"), steps.values())
        failed = [name for name, status in zip(steps, statuses, strict=True) if status]
    if is_all and sys.version_info >= (3, 11) and run(*PYTEST, OF_JAX, OMP_NUM_THREADS="1"):
        failed.append("JAX's tests")
    if failed:
        print("Failed:", ", ".join(failed))
    return 1 if failed else 0


def test_old(extra: list[str]) -> int:
    install("lab", "dev", "old")
    left_out = [f"--ignore=tests/{name}" for name in OF_NEW_VERSIONS]
    return run(*PYTEST, *left_out, *extra, OMP_NUM_THREADS="1", PYTHONPATH=str(OLD_FOLDER))


def nbval(extra: list[str]) -> int:
    install("lab", "dev")
    options = ["--dist", "loadscope", "--nbval-lax", "--nbval-current-env", "--nbval-cell-timeout=120"]
    return run(*PYTEST, *options, *(extra or ["notebooks"]), OMP_NUM_THREADS="1")


def notebooks(extra: list[str]) -> int:
    install("lab")
    return run(PYTHON, "scripts/refresh_notebooks.py", *extra)


def main() -> int:
    commands = {"lab": lab, "test": test, "test-old": test_old, "nbval": nbval, "notebooks": notebooks}
    parser = argparse.ArgumentParser(description="Install what a command needs into .venv, then run it.")
    parser.add_argument(
        "command",
        choices=commands,
        help="lab: open JupyterLab; test: run the linters and tests, and with --all the slow ones and notebooks too; "
        "test-old: run the tests on the oldest supported SB3 and Gymnasium; "
        "nbval: run the notebooks as they are saved; "
        "notebooks: run and save them with their pictures",
    )
    parser.add_argument("extra", nargs=argparse.REMAINDER, help="passed on to the command")
    arguments = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036 (any Python can start this file)
        sys.exit(f"rldiag needs Python 3.10 or later; this is {sys.version.split()[0]}.")
    return commands[arguments.command](arguments.extra)


if __name__ == "__main__":
    sys.exit(main())
