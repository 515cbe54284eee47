import io
import json
import re
import subprocess
import sys

import pandas as pd
import pytest
from click.testing import CliRunner
from helpers import ROOT
from logfiles import MONITOR, curve, events, rows, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rldiag
from rldiag.cases.catalog import CASES
from rldiag.cli import main

HOSTILE = "<script>alert(1)</script>$x_{"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_each_exit_status(tmp_path):
    events(tmp_path / "clean", curve([1, 2]))
    events(tmp_path / "restarted", curve([1, 2, 1]))
    write(tmp_path, "empty/notes.csv", "a,b\n1,2\n")
    names = ["clean", "restarted", "missing", "empty/notes.csv", "empty"]
    results = [command("check", tmp_path / name, "--json", tmp_path / "report.json") for name in names]
    assert [result.exit_code for result in results] == [0, 1, 2, 2, 3]
    assert "monitor.csv" in results[-1].output and "result.json" in results[-1].output
    command("check", tmp_path / "restarted", "--json", tmp_path / "report.json")
    (found,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (found["code"], found["severity"]) == ("step-axis-restarts", "warning")


def test_checking_logs_loads_no_framework(tmp_path):
    events(tmp_path, curve([1, 2]))
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rldiag", "check", tmp_path], capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "pandas" in loaded and not loaded & {"torch", "stable_baselines3"}


def test_export_as_csv_keeps_text_as_text(tmp_path):
    write(tmp_path, "monitor.csv", "r,l,t,=name\n-1.5,3,0.1,=1+1\n")
    table = pd.read_csv(io.StringIO(command("export", tmp_path).stdout))
    assert rows(table, "episode", "reward", "length", "'=name") == [(0, -1.5, 3, "'=1+1")]


def test_export_to_tensorboard_overwrites_nothing(tmp_path):
    path = write(tmp_path, "monitor.csv", MONITOR)
    assert command("export", path, "--tensorboard", tmp_path / "out").exit_code == 0
    points = EventAccumulator(str(tmp_path / "out")).Reload().Scalars("episode/reward")
    assert [(point.step, point.value) for point in points] == [(0, 1.5), (1, -2.25), (2, 1234.5)]
    assert command("export", path, "--csv", path).exit_code == 2 and path.read_text(encoding="utf-8") == MONITOR


def test_export_with_no_episodes_says_how_to_get_them(tmp_path):
    result = command("export", events(tmp_path, curve([1, 2])))
    assert result.exit_code == 3 and "EpisodeLogger" in result.stderr


@pytest.mark.parametrize("name", [HOSTILE, "$x_{$"])
def test_names_stay_text(tmp_path, name):
    events(tmp_path, curve([1, 2, 1], tags=[name]))
    write(tmp_path, "monitor.csv", f"r,l,t,{name}\n1,3,0.1,5\n")
    assert "<script>" not in rldiag.check(tmp_path).to_html()
    assert rldiag.plot_episodes(tmp_path, value=name)._repr_png_()


def test_every_code_is_explained_and_has_a_notebook():
    codes = [line.split()[1] for line in command("explain").output.splitlines()]
    assert len(codes) == 100 and {code for case in CASES for code in case.codes} <= set(codes)
    for code in codes:
        text = command("explain", code).output
        assert all(f"\n  {label} " in text for label in ("harm", "fix", "unless"))
        assert (ROOT / re.search(r"notebooks/\w+\.ipynb", text)[0]).exists()


def test_a_misspelt_code_gets_a_suggestion():
    result = command("explain", "done-shifted")
    assert result.exit_code == 2 and "Did you mean dones-shifted" in result.output
