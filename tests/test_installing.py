import os
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner
from hatchling.builders.wheel import WheelBuilder
from helpers import ROOT

from rldiag import lab
from rldiag.cli import main


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"]))).extractall(
        folder
    )
    return folder


def test_a_wheel_brings_the_notebooks_and_their_data(wheel, tmp_path):
    script = "import pathlib, rldiag.lab as lab; lab.copy_notebooks(pathlib.Path('mine')); print(lab.NOTEBOOKS)"
    env = {**os.environ, "PYTHONPATH": str(wheel)}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)
    assert said.strip() == str(wheel / "rldiag" / "notebooks")
    for source in [*lab.NOTEBOOKS.glob("*.ipynb"), *lab.NOTEBOOKS.glob("data/**/*.*")]:
        assert (tmp_path / "mine" / source.relative_to(lab.NOTEBOOKS)).read_bytes() == source.read_bytes()
    assert (wheel / "rldiag/py.typed").exists() and (wheel / "rldiag/views/templates/page.html").exists()


def test_the_base_install_asks_for_no_framework(wheel):
    lines = next(wheel.glob("*.dist-info/METADATA")).read_text(encoding="utf-8").splitlines()
    base = " ".join(line for line in lines if line.startswith("Requires-Dist") and "extra ==" not in line)
    assert "pandas" in base and not any(name in base for name in ("torch", "baselines", "sb3", "jupyterlab"))


def test_an_edited_notebook_is_kept_and_an_untouched_one_is_updated(tmp_path, monkeypatch):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ours.mkdir()
    monkeypatch.setattr(lab, "NOTEBOOKS", ours)
    for release in ("first", "second", "third"):
        for name in ("edited", "untouched", "deleted"):
            (ours / name).write_text(release)
        assert lab.copy_notebooks(theirs) == ([] if release == "first" else ["edited"])
        assert (theirs / "untouched").read_text() == (theirs / "deleted").read_text() == release
        assert (theirs / "edited").read_text() == ("first" if release == "first" else "mine")
        (theirs / "edited").write_text("mine")
        (theirs / "deleted").unlink()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    result = CliRunner().invoke(main, ["lab", str(tmp_path / "new")])
    assert result.exit_code == 2 and "jupyterlab" in result.output and "rldiag[lab]" in result.output
    assert not (tmp_path / "new").exists()
