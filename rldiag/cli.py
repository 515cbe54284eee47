"""The command line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rldiag import api
from rldiag import lab as notebooks
from rldiag.checks.catalog import faults
from rldiag.recording import Recording
from rldiag.report import Report
from rldiag.views import explanations

if TYPE_CHECKING:
    from rldiag.comparison import Comparison

FOUND, BAD_INPUT, NOTHING_EXAMINED = 1, 2, 3
FILE = click.Path(dir_okay=False, path_type=Path)
json_option = click.option("--json", "json_file", type=FILE, help="Also write the report to this file, as JSON.")
html_option = click.option(
    "--html", "html_file", type=FILE, help="Also write it as one page, to attach to a bug report."
)


class BadInput(click.ClickException):
    """Ends a command with one sentence, and the status of unreadable input."""

    exit_code = BAD_INPUT


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise BadInput(str(error)) from error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rldiag")
def main() -> None:
    """Find the bugs in reinforcement learning that raise no error.

    Exit status: 0 clean, 1 an error or warning was found, 2 bad usage or unreadable input, 3 what matters
    couldn't be examined, or a check crashed.
    """


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[FOLDER] [JUPYTERLAB'S OPTIONS]")
def lab(arguments: tuple[str, ...]) -> None:
    """Copy the notebooks to FOLDER (./rldiag-notebooks by default) and open them. An edited file is kept."""
    named = bool(arguments) and not arguments[0].startswith("-")
    folder = Path(arguments[0] if named else "rldiag-notebooks")
    if missing := notebooks.missing_packages():
        install = 'in a checkout of rldiag, run: pip install ".[lab]"'
        raise BadInput(f"The notebooks need {', '.join(missing)}, from the extra rldiag[lab]; {install}")
    with plain_errors():
        for name in notebooks.copy_notebooks(folder):
            click.echo(f"Kept your {name}. For a fresh one, move yours and run this again.")
    notebooks.serve(folder, arguments[named:])


@main.command()
@click.argument("code", required=False)
def explain(code: str | None) -> None:
    """Say what a finding's CODE means. With no CODE, list them all."""
    known = faults()
    if code is None:
        click.echo("\n".join(f"{fault.severity:<8} {fault.code}" for fault in known.values()))
    elif code in known:
        click.echo(explanations.as_text(known[code]))
    else:
        near = " or ".join(get_close_matches(code.lower(), known))
        hint = f"Did you mean {near}?" if near else "`rldiag explain` lists them."
        raise BadInput(f"No finding has the code {code!r}. {hint}")


@main.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
@json_option
@html_option
def check(paths: tuple[Path, ...], json_file: Path | None, html_file: Path | None) -> None:
    """Check a log folder, a folder of runs, one log file, or a saved recording. Several paths are one run."""
    with plain_errors():
        report = api.check(*paths)
    sys.exit(deliver(report, json_file, html_file))


@main.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@json_option
@html_option
def compare(a: Path, b: Path, json_file: Path | None, html_file: Path | None) -> None:
    """Say what differs between two saved recordings, or two log folders. Status 0 if nothing does, else 1."""
    with plain_errors():
        comparison = api.compare(a, b)
    show(comparison, json_file, html_file)
    sys.exit(0 if comparison.same else FOUND)


@main.command()
@click.argument("name", metavar="ID | FILE.py:NAME | MODULE:NAME")
@click.option("--steps", type=click.IntRange(min=1), help="Take at most this many steps, however long that takes.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The seed of the first episode.")
@json_option
@html_option
def env(name: str, steps: int | None, seed: int, json_file: Path | None, html_file: Path | None) -> None:
    """Run experiments on an env. NAME is an env, a vector env, or a class or function that makes one."""
    from rldiag.probes.env import naming

    try:
        report = api.check_env(naming.resolve(name), steps=steps, seed=seed)
    except (TypeError, ValueError) as error:
        raise BadInput(str(error)) from error
    sys.exit(deliver(report, json_file, html_file))


@main.command(context_settings={"allow_interspersed_args": False})
@json_option
@html_option
@click.option("--updates", type=click.IntRange(min=1), help="Stop the script after this many updates.")
@click.option("--save", "saved", type=FILE, help="Also save the recording, to step through in a notebook.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str,
    is_module: bool,
    arguments: tuple[str, ...],
    updates: int | None,
    saved: Path | None,
    json_file: Path | None,
    html_file: Path | None,
) -> None:
    """Run a training script as it stands, and audit it. Whatever follows SCRIPT is passed to it."""
    from rldiag import watching
    from rldiag.capture import script as scripts

    if is_module and not scripts.can_import(script):
        raise BadInput(f"No module named {script!r} can be imported from {Path.cwd()}.")
    if not (is_module or Path(script).is_file()):
        problem = "is a folder" if Path(script).is_dir() else "doesn't exist"
        raise BadInput(f"The script {script!r} {problem}. For a module, use -m.")
    # The script may change the working folder.
    saved, json_file, html_file = (path and path.resolve() for path in (saved, json_file, html_file))
    for path in filter(None, (saved, json_file, html_file)):
        if not path.parent.is_dir():
            raise BadInput(f"{path} can't be written, because its folder doesn't exist.")
    streams, recording = (sys.stdout, sys.stderr), Recording()
    recording.program, program = Path(script).name, script if is_module else Path(script)
    failure, recording.remarks = scripts.run(program, arguments, watching.program(recording, updates))
    sys.stdout, sys.stderr = streams
    click.echo()
    status = deliver(api.check(recording), json_file, html_file)
    if saved:
        with plain_errors():
            recording.save(saved)
    sys.exit(failure or status)


def show(report: "Report | Comparison", json_file: Path | None, html_file: Path | None) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(report.to_text().encode(encoding, "backslashreplace").decode(encoding))
    with plain_errors():
        if json_file:
            json_file.write_text(report.to_json(), encoding="utf-8")
        if html_file:
            html_file.write_text(report.to_page(), encoding="utf-8")


def deliver(report: Report, json_file: Path | None, html_file: Path | None) -> int:
    """Print and write a report, and return its exit status."""
    show(report, json_file, html_file)
    if report.crashed:
        return NOTHING_EXAMINED
    return FOUND if report.codes else 0 if report.ok else NOTHING_EXAMINED


@main.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--csv", "csv_file", type=FILE, help="Write the CSV to this new file, and not to the terminal.")
@click.option(
    "--tensorboard",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a TensorBoard run, with the episode's number as its step, to this new folder.",
)
def export(path: Path, csv_file: Path | None, folder: Path | None) -> None:
    """Write out every single episode of a run: as CSV, or as a TensorBoard run."""
    from rldiag.logs import writing

    for target in filter(None, (csv_file, folder)):
        if target.is_file() or (target.is_dir() and any(target.iterdir())):
            raise BadInput(f"{target} exists already; name a new one, so that nothing is overwritten.")
    with plain_errors():
        run = api.read_logs(path)
    for damaged in run.damage.itertuples():
        click.echo(f"Left out {damaged.file}, {damaged.place}: {damaged.problem}.", err=True)
    for note in run.notes:
        click.echo(f"{note}.", err=True)
    if run.episodes.empty:
        hint = "" if run.notes else " With SB3, give Monitor a filename, or pass rldiag.EpisodeLogger() to learn."
        click.echo(f"{path} holds no single episodes.{hint}", err=True)
        sys.exit(NOTHING_EXAMINED)
    with plain_errors():
        if csv_file:
            csv_file.write_text(writing.as_csv(run.episodes), encoding="utf-8")
        if folder:
            writing.to_tensorboard(run.episodes, folder)
    if csv_file or folder:
        click.echo(f"Wrote {len(run.episodes):,} episodes.", err=True)
    else:
        click.echo(writing.as_csv(run.episodes), nl=False)
