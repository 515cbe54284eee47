import json

import numpy as np
import pytest
from logfiles import MONITOR, evaluations, rows, write

import rldiag
from rldiag.api import read_logs
from rldiag.logs import limits

EPISODES = [(0, 3, 1.5, 3, 7), (1, 7, -2.25, 4, 8), (2, 12, 1234.5, 5, 9)]
BODY = MONITOR.partition("\n")[2]
SAVED_AS = {
    "clean": MONITOR,
    "CR CR LF": MONITOR.replace("\n", "\r\r\n"),
    "CR": MONITOR.replace("\n", "\r"),
    "BOM": MONITOR.encode("utf-8-sig"),
    "UTF-16": MONITOR.encode("utf-16"),
    "Windows": MONITOR.encode("cp1252"),
    "decimal commas": '"#{""t_start"": 1000.5";" ""env_id"": ""x""}";;\n' + BODY.replace(",", ";").replace(".", ","),
    "thousands": BODY.replace(",", ";").replace(".", ",").replace("1234,5", "1.234,5"),
    "quoted decimal commas": MONITOR.replace("-2.25", '"-2,25"'),
    "re-quoted": '"#{""t_start"": 1000.5"," ""env_id"": ""x""}",,\n' + BODY,
    "Baselines": MONITOR.replace("#{", "# {"),
    "listed rewards": MONITOR.replace("1.5,3", "[1.5],3").replace("-2.25", "tensor(-2.25)"),
    "empty rows": MONITOR.replace("7\n", "7\n\n,,,\n"),
    "no last line break": MONITOR.rstrip(),
    "spaced thousands": BODY.replace(",", ";").replace(".", ",").replace("1234,5", "1\xa0234,5"),
    "negatives in brackets": MONITOR.replace("-2.25", "(2.25)"),
    "minus signs last": MONITOR.replace("-2.25", "2.25-"),
    "tabs": MONITOR.replace(",", "\t"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_monitor_as_people_save_it(tmp_path, form):
    run = rldiag.load(write(tmp_path, "monitor.csv", SAVED_AS[form]))
    assert rows(run.episodes, "episode", "step", "reward", "length", "café") == EPISODES


def test_a_number_that_could_be_two_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 2, 1,234 in column r"):
        rldiag.load(write(tmp_path, "monitor.csv", "r;l;t\n1,234;3;1\n"))


@pytest.mark.parametrize("tail", ["9", "9.0,2", "9.0,2,", "9.0,2,0.5"])
def test_a_half_written_line_is_not_a_row(tmp_path, tail):
    run = read_logs(write(tmp_path, "monitor.csv", "r,l,t\n1.0,3,0.125432\n2.0,4,0.251234\n" + tail))
    assert list(run.episodes.reward) == [1, 2]
    assert run.damage.place[0] == "line 4" and "half written" in run.damage.problem[0]


@pytest.mark.parametrize("line", ["oops", '"2.0,4,0.2,8', "x,4,0.2,8", "2.0,4.5,0.2,8", "\0\0\0", "1,2,3,4,5"])
def test_a_bad_line_costs_only_itself(tmp_path, line):
    run = read_logs(write(tmp_path, "monitor.csv", MONITOR.replace("-2.25,4,0.251234,8", line)))
    assert list(run.episodes.reward) == [1.5, 1234.5] and list(run.damage.place) == ["line 4"]
    assert list(run.episodes.step.isna()) == [False, True]


def test_a_monitor_with_no_header_and_one_with_no_episodes(tmp_path):
    assert list(rldiag.load(write(tmp_path, "a/monitor.csv", "1.0,3,0.1\n2.0,4,0.2\n")).episodes.length) == [3, 4]
    report = rldiag.check(write(tmp_path, "b/monitor.csv", '#{"t_start": 1}\r\nr,l,t\r\r\n'))
    assert not report.findings and not report.passed


def test_progress_with_both_spellings_lists_and_nan(tmp_path):
    text = f"time/total timesteps,a,time/total_timesteps,b\n5,nan,,[1, 2]\n,[2.5],{2**33},\n,3,,\n"
    scalars = rldiag.load(write(tmp_path, "progress.csv", text)).scalars
    assert list(scalars.step.fillna(-1)) == [5, 2**33, -1]
    np.testing.assert_array_equal(scalars.value, [np.nan, 2.5, 3])


def test_bad_json_lines_cost_only_themselves(tmp_path):
    good = [json.dumps({"a": n, "time/total_timesteps": n}) for n in (1, 2)]
    lines = [good[0], "[" * 10**5, '{"a":' * 100 + "1" + "}" * 100, good[1], '{"a": 3, "time/to']
    run = read_logs(write(tmp_path, "progress.json", "\n".join(lines)))
    assert list(run.scalars.value) == [1, 2] and list(run.damage.place) == ["line 2", "line 3", "line 5"]


def test_chart_exports(tmp_path):
    write(tmp_path, "run-PPO_1-tag-train_loss.csv", "Wall time,Step,Value\n1.5,10,0.5\n2.5,20,0.25\n")
    write(
        tmp_path,
        "wandb.csv",
        '"Step","a - r","a - r__MIN","a - r__MAX","b - r"\n"1","2","2","2",""\n"2","3","3","3","4"\n',
    )
    expected = [
        ("PPO_1", "train_loss", 10, 0.5),
        ("PPO_1", "train_loss", 20, 0.25),
        ("a", "r", 1, 2),
        ("a", "r", 2, 3),
        ("b", "r", 2, 4),
    ]
    assert rows(rldiag.load(tmp_path).scalars, "run", "tag", "step", "value") == expected


def test_evaluations_with_a_third_axis(tmp_path):
    np.savez(tmp_path / "evaluations.npz", timesteps=[10, 20], results=np.arange(4.0).reshape(2, 2, 1))
    assert rows(rldiag.load(tmp_path).evaluations, "step", "episode", "reward") == [
        (10, 0, 0),
        (10, 1, 1),
        (20, 0, 2),
        (20, 1, 3),
    ]


def test_a_pickle_is_never_loaded_and_costs_only_its_file(tmp_path):
    np.savez(tmp_path / "evaluations.npz", timesteps=[1], results=np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="pickled"):
        rldiag.load(tmp_path)
    write(tmp_path, "monitor.csv", MONITOR)
    assert len(read_logs(tmp_path).episodes) == 3 and rldiag.check(tmp_path).codes == {"log-damaged"}


@pytest.mark.parametrize("limit", ["UNPACKED_BYTES", "TEXT_FILE_BYTES", "LINE_CHARACTERS"])
def test_past_a_limit_a_file_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 20)
    evaluations(tmp_path, {1: 1}) if limit == "UNPACKED_BYTES" else write(tmp_path, "monitor.csv", MONITOR)
    with pytest.raises(ValueError, match="the limit of"):
        rldiag.load(tmp_path)


def test_a_chart_s_export_after_a_spreadsheet(tmp_path):
    text = "Wall time;Step;Value\n17.5;1 000;1,5\n18.5;2 000;-0,125\nTotal;3 000;1,38\n"
    run = read_logs(write(tmp_path, "run-a-tag-loss.csv", text))
    assert rows(run.scalars, "step", "value") == [(1000, 1.5), (2000, -0.125)] and list(run.damage.place) == ["line 4"]
    run = read_logs(write(tmp_path, "chart.csv", "Step,a - x,a - x__MIN,a - x__MAX\n1,1.5E+00,1.5,2\n"))
    assert rows(run.scalars, "tag", "value") == [("x", 1.5), ("x__MAX", 2)]
