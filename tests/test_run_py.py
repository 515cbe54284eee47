"""What each command of run.py installs and starts. The commands are written down here, and not run."""

import importlib.util
import shutil
import sys

import pytest
from helpers import ROOT


class Checkout:
    """run.py in a folder of its own. A command that holds one of the words in `failing` fails."""

    def __init__(self, folder, monkeypatch):
        for name in ("run.py", "pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, folder)
        spec = importlib.util.spec_from_file_location("run", folder / "run.py")
        self.script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.script)
        self.monkeypatch, self.failing = monkeypatch, set()
        monkeypatch.setattr(self.script, "run", self._write_down)
        monkeypatch.setattr(self.script.venv, "create", lambda path, **_: path.mkdir(exist_ok=True))

    def _write_down(self, *command, **variables):
        self.commands.append((command, variables))
        return int(bool(self.failing & set(command)))

    def run(self, *arguments):
        self.commands = []
        self.monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
        return self.script.main()

    def installs(self, *arguments):
        """The last word of each `pip install` that a command makes."""
        assert self.run(*arguments) == 0
        return [command[-1] for command, _ in self.commands if "pip" in command]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    return Checkout(tmp_path, monkeypatch)


def test_each_command_adds_only_what_it_lacks(checkout):
    bare = [checkout.script.WITHOUT_DEPENDENCIES[-1]] if sys.version_info >= (3, 11) else []
    assert checkout.installs("lab") == [".[lab]"]
    assert checkout.installs("notebooks") == []
    assert checkout.installs("test") == [".[lab,dev]", *bare]
    assert checkout.installs("lab") == []
    assert checkout.installs("test-old") == [checkout.script.OLD_VERSIONS[-1]]
    assert [checkout.installs(command) for command in ("lab", "test", "test-old")] == [[], [], []]


def test_the_lab_installs_nothing_after_the_tests(checkout):
    checkout.run("test")
    assert checkout.installs("lab") == []


def test_new_requirements_are_installed_for_each_command_in_its_turn(checkout, tmp_path):
    checkout.run("test")
    (tmp_path / "constraints.txt").write_text("numpy==2.0.0\n")
    assert checkout.installs("lab") == [".[lab]"]
    assert ".[lab,dev]" in checkout.installs("test")


def test_an_install_that_failed_is_tried_again(checkout):
    checkout.failing = {".[lab,dev]"}
    with pytest.raises(SystemExit, match="The install failed"):
        checkout.run("test")
    checkout.failing = set()
    assert checkout.installs("test")[0] == ".[lab,dev]"


@pytest.mark.parametrize(("tool", "step"), [("pytest", "tests"), ("mypy", "mypy")])
def test_a_step_that_fails_is_named_and_stops_no_other(checkout, capsys, tool, step):
    checkout.run("test")
    checkout.failing = {tool}
    assert checkout.run("test") == 1 and len(checkout.commands) == 5
    assert capsys.readouterr().out.endswith(f"Failed: {step}\n")


def test_only_test_old_puts_the_old_versions_first(checkout):
    checkout.run("test")
    assert not any("PYTHONPATH" in variables for _, variables in checkout.commands)
    checkout.failing = {"pytest"}
    assert checkout.run("test-old") == 1
    assert checkout.commands[-1][1]["PYTHONPATH"] == str(checkout.script.OLD_FOLDER)


def test_only_all_runs_the_slow_tests_and_jaxs(checkout):
    def pytest_runs(*arguments):
        checkout.run("test", *arguments)
        return [command[len(checkout.script.PYTEST) :] for command, _ in checkout.commands if "pytest" in command]

    assert pytest_runs() == [tuple(f"--ignore=tests/{name}" for name in checkout.script.SLOW)]
    assert pytest_runs("--all") == [(), *[("tests/in_jax",)] * (sys.version_info >= (3, 11))]
    assert "python3 run.py test --all\n" in (ROOT / ".ci/run").read_text()


def test_the_tests_that_are_left_out_exist(checkout):
    assert all((ROOT / "tests" / name).exists() for name in (*checkout.script.OF_NEW_VERSIONS, *checkout.script.SLOW))
