import json
import shutil

import pandas as pd
import pytest
from helpers import ROOT, finding, passed, small_ppo
from logfiles import curve, evaluations, events, rows, write
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import rldiag
from rldiag.envs import Scripted

RLLIB = ROOT / "notebooks/data/rllib"


def train(folder, second_learn=None):
    model = small_ppo(make_vec_env(Scripted, 2, monitor_dir=str(folder)))
    model.set_logger(configure(str(folder), ["csv", "json", "tensorboard"]))
    eval_env = make_vec_env(Scripted, monitor_dir=str(folder / "scratch"))
    callback = EvalCallback(eval_env, eval_freq=10, n_eval_episodes=2, log_path=str(folder), verbose=0)
    model.learn(96, callback=callback)
    if second_learn is not None:
        model.learn(96, callback=callback, **second_learn)
    model.logger.close()
    eval_env.close()
    shutil.move(folder / "scratch/0.monitor.csv", folder / "other.monitor.csv")


def test_a_real_run_in_three_formats(tmp_path):
    train(tmp_path)
    run = rldiag.load(tmp_path)
    alone = rldiag.load(tmp_path / "progress.json").scalars
    assert sorted(rows(run.scalars, "tag", "step", "value")) == sorted(rows(alone, "tag", "step", "value"))
    training = run.episodes[run.episodes.run == tmp_path.name]
    assert list(training.step[:6]) == [6, 6, 14, 14, 18, 18]
    assert set(run.episodes.run) == {tmp_path.name, "evaluation env"}
    of_files, of_curves = (
        {"log-damaged", "log-overwritten", "step-axis-restarts"},
        {"episodes-not-logged", "non-finite-value"},
    )
    assert passed(rldiag.check(run)) == {"eval-step-drift", "eval-not-logged"} | of_files | of_curves


@pytest.mark.parametrize("reset", [False, True])
def test_a_second_learn(tmp_path, reset):
    train(tmp_path, {"reset_num_timesteps": reset})
    run = rldiag.load(tmp_path)
    assert len(run.scalars) == len(rldiag.load(tmp_path / "progress.csv").scalars)
    assert run.scalars.run.nunique() == 1 + reset
    assert rldiag.check(run).codes == ({"step-axis-restarts"} if reset else set())


@pytest.mark.parametrize(("second", "runs"), [([4, 5], 1), ([3, 4], 1), ([1, 2, 3], 2), ([2, 9], 2)])
def test_event_files_that_follow_or_overlap(tmp_path, second, runs):
    events(tmp_path, [("setting", 0, 1), *curve([1, 2, 3])], time=9)
    events(tmp_path, [("setting", 0, 1), *curve(second)], time=10)
    run = rldiag.load(tmp_path)
    assert len(run.scalars) == 8 + 2 * len(second) and run.scalars.run.nunique() == runs
    assert rldiag.check(run).codes == ({"step-axis-restarts"} if runs == 2 else set())


def test_a_table_joins_the_run_whose_values_it_has(tmp_path):
    events(tmp_path, curve([8, 16]), time=1)
    events(tmp_path, curve([8, 16], offset=10), time=2)
    write(tmp_path, "progress.csv", "time/total_timesteps,loss,extra\n8,1,5\n16,2,6\n")
    scalars = rldiag.load(tmp_path).scalars
    assert len(scalars) == 10 and set(scalars.run[scalars.tag == "extra"]) == {tmp_path.name}


def test_twin_runs_in_two_folders_stay_apart(tmp_path):
    for name in "ab":
        events(tmp_path / name, curve([1, 2]))
    assert list(rldiag.load(tmp_path).scalars.run) == ["a"] * 4 + ["b"] * 4 and rldiag.check(tmp_path).ok


def test_monitors_days_apart_are_two_runs(tmp_path):
    for name, start in [("0", 1000), ("1", 500_000)]:
        write(tmp_path, f"{name}.monitor.csv", f'#{{"t_start": {start}}}\nr,l,t\n1,3,0.5\n1,3,1.5\n')
    assert rows(rldiag.load(tmp_path).episodes, "episode", "step") == [(0, 3), (1, 6)] * 2


MEANS = {10: 1, 20: 5, 30: 5, 40: 7}


@pytest.mark.parametrize("tag", ["eval/mean_reward", "score"])
@pytest.mark.parametrize("places", [("", ""), ("eval", "tb/PPO_1")])
def test_evaluations_against_the_curve(tmp_path, tag, places):
    for name, points in {"fixed": MEANS, "broken": {12: 1, 33: 5}}.items():
        evaluations(tmp_path / name / places[0], MEANS)
        events(tmp_path / name / places[1], [(tag, step, value) for step, value in points.items()])
    assert {"eval-step-drift", "eval-not-logged"} <= passed(rldiag.check(tmp_path / "fixed"))
    report = rldiag.check(tmp_path)
    assert rows(finding(report, "eval-step-drift").evidence, "step", "written_step") == [(10, 12), (30, 33)]
    assert rows(finding(report, "eval-not-logged").evidence, "step", "fate") == [
        (20, "overwritten"),
        (40, "never written"),
    ]


def test_another_runs_curve_accuses_nobody(tmp_path):
    evaluations(tmp_path, MEANS)
    events(tmp_path, [("eval/mean_reward", step, 100 + step) for step in MEANS])
    report = rldiag.check(tmp_path)
    assert not report.findings and "eval-not-logged" not in passed(report)


def test_an_evaluation_lost_to_damage_is_one_finding(tmp_path):
    evaluations(tmp_path, MEANS)
    path = events(tmp_path, [("eval/mean_reward", *point) for point in MEANS.items()])
    path.write_bytes(path.read_bytes()[:-5])
    assert rldiag.check(tmp_path).codes == {"log-damaged"}


@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.parametrize("file", ["", "result.json", "progress.csv"])
def test_rllib_gives_each_episode_once(stack, file):
    truth, run = pd.read_csv(RLLIB / "episodes.csv"), rldiag.load(RLLIB / stack / file)
    assert rows(run.episodes, "episode", "iteration", "reward") == rows(truth, "episode", "iteration", "return")
    assert not run.scalars.duplicated(["tag", "step"]).any() and run.scalars.step.min() == 200
    assert stack == "new" or list(run.episodes.length) == list(truth.length)


@pytest.mark.parametrize("second", [[1, 2, 3], [3, 1, 2]])
def test_rllib_windows_in_either_order(tmp_path, second):
    results = [
        {"training_iteration": n, "episodes_this_iter": count, "hist_stats": {"episode_reward": window}}
        for n, (count, window) in enumerate([(2, [1, 2]), (1, second)], start=1)
    ]
    write(tmp_path, "result.json", "".join(json.dumps(one) + "\n" for one in results))
    assert list(rldiag.load(tmp_path).episodes.reward) == [1, 2, 3]


def test_where_rllib_has_no_episodes_it_says_what_to_log(tmp_path):
    result = {"training_iteration": 1, "env_runners": {"num_episodes": 3, "episode_return_mean": 1.0}}
    write(tmp_path, "result.json", json.dumps(result) + "\n")
    assert rldiag.load(tmp_path).episodes.empty and "item_series" in str(rldiag.check(tmp_path))
