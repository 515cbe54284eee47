import json

import pytest
from helpers import Calls, small_ppo, verdict
from learners import episodes, gae

import rldiag
from rldiag.envs import Scripted


def report_with(*mistakes):
    data, last = episodes(0, 32, 2)
    return rldiag.check_rollout(**data, advantages=gae(data, last, 0.9, 0.8, *mistakes), gamma=0.9, gae_lambda=0.8)


def test_every_form_tells_the_same_story():
    report = report_with("dones-shifted", "truncation-as-termination")
    expected = [("dones-shifted", "error"), ("truncation-as-termination", "warning")]
    assert [(one["code"], one["severity"]) for one in json.loads(report.to_json())["findings"]] == expected
    table = report.to_dataframe()
    assert list(table[table.status == "found"][["code", "severity"]].itertuples(index=False)) == expected
    assert table.code.is_unique
    headline, first = str(report).split("\n\n")[:2]
    assert headline.startswith("FAILED (1 error, 1 warning): the arrays of a rollout. Examined: targets. Not")
    assert first.startswith(f"ERROR dones-shifted: {report.findings[0].message}")
    assert all(one.message in report._repr_html_() for one in report.findings)


def test_raising():
    report_with().raise_if_failed()
    with pytest.raises(AssertionError, match="rewards-shifted"):
        report_with("rewards-shifted").raise_if_failed()


def test_the_users_text_stays_text():
    def evaluate(callback):
        if callback.n_calls == 3:
            env = Scripted()
            env.step(callback.model.predict(env.reset()[0])[0])
            callback.logger.record("<script>$x_{", 1.0)

    page = verdict(small_ppo(), callback=Calls(evaluate)).to_html()
    assert "&lt;script&gt;" in page and "<script" not in page
